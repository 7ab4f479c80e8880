//! Writes the volume stream that a host sends to a file, a device or a pipe.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use xoar_api::stream::{Decoder, Summary, expect_end};

use super::source::Format;
use super::{draft, progress};

/// Writes a stream's volume to `path`, where `-` is the standard output.
pub fn export(stream: impl Read, path: &Path, format: Format) -> Result<()> {
    let mut stream = BufReader::new(stream);
    let written = if path == Path::new("-") {
        pour(&mut stream, io::stdout().lock(), format)
    } else if path.metadata().is_ok_and(|found| !found.is_file()) {
        // A device or a pipe is written, never replaced.
        File::options().write(true).open(path).and_then(|file| pour(&mut stream, file, format))
    } else {
        draft::replace(path, |file| fill(&mut stream, file, format))
    };
    written.with_context(|| format!("cannot export to {}", path.display()))?;
    // The host frees its snapshot before it ends the answer.
    Ok(expect_end(stream)?)
}

/// Copies one stream as it is, and fails unless it is whole.
pub fn save(stream: impl Read, sink: impl Write, doing: String) -> io::Result<Summary> {
    let mut decoder = Decoder::new(Tee(stream, BufWriter::new(sink)))?;
    let bar = progress::bar(doing, decoder.header().size);
    while let Some(extent) = decoder.extent()? {
        bar.set_position(extent.range.end);
    }
    let content = decoder.finish()?;
    decoder.into_inner().1.flush().map(|()| content)
}

/// Writes whatever is read through it.
struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.write_all(&buffer[..count]).map(|()| count)
    }
}

fn each_extent(
    mut decoder: Decoder<impl Read>,
    mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let bar = progress::bar("Receiving".into(), decoder.header().size);
    while let Some(extent) = decoder.extent()? {
        write(extent.range.start, extent.bytes.unwrap_or_default())?;
        bar.set_position(extent.range.end);
    }
    write(decoder.header().size, &[])
}

/// Fills an empty file, in which zeros take no room.
fn fill(stream: impl Read, file: &File, format: Format) -> io::Result<()> {
    if format == Format::Stream {
        return save(stream, file, "Receiving".into()).map(drop);
    }
    let decoder = Decoder::new(stream)?;
    let size = decoder.header().size;
    if format == Format::Qcow2 {
        let mut image = qcow2::Writer::new(file, size)?;
        each_extent(decoder, |offset, bytes| image.write(offset, bytes))?;
        return image.finish();
    }
    file.set_len(size)?;
    each_extent(decoder, |offset, bytes| file.write_all_at(bytes, offset))?;
    super::exported::mark(file);
    Ok(())
}

/// Writes from start to end, and a raw volume's zeros too.
fn pour(stream: impl Read, mut sink: impl Write, format: Format) -> io::Result<()> {
    match format {
        Format::Stream => drop(save(stream, &mut sink, "Receiving".into())?),
        // An image's tables are known only at its end.
        Format::Qcow2 => {
            let mut image = tempfile::tempfile()?;
            fill(stream, &image, format)?;
            image.rewind()?;
            io::copy(&mut image, &mut sink)?;
        }
        Format::Raw => {
            let mut position = 0;
            each_extent(Decoder::new(stream)?, |offset, bytes| {
                io::copy(&mut io::repeat(0).take(offset - position), &mut sink)?;
                position = offset + bytes.len() as u64;
                sink.write_all(bytes)
            })?;
        }
    }
    sink.flush()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use xoar_api::extents::pieces;
    use xoar_api::stream::{PieceReader, encode};

    use super::super::Source;
    use super::*;

    fn stream(content: &[u8]) -> impl Read {
        PieceReader::new(encode(content.len() as u64, pieces(content)))
    }

    #[test]
    fn an_export_is_sparse_in_a_file_and_whole_in_a_pipe() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        let content = [vec![0; 1 << 20], vec![7; 10], vec![0; 8 << 20]].concat();
        export(stream(&content), &path, Format::Raw).unwrap();
        assert!(std::fs::read(&path).unwrap() == content);
        assert!(path.metadata().unwrap().blocks() * 512 < 1 << 20);
        let mut poured = Vec::new();
        pour(stream(&content), &mut poured, Format::Raw).unwrap();
        assert!(poured == content);
    }

    #[test]
    fn each_format_is_the_same_in_a_pipe_and_imports_as_the_same_volume() {
        let folder = tempfile::tempdir().unwrap();
        let content = [vec![0; 70_000], vec![7; 1000], vec![0; 168]].concat();
        let mut expected = Vec::new();
        stream(&content).read_to_end(&mut expected).unwrap();
        for name in ["disk.img", "disk.qcow2", "disk.xoar"] {
            let path = folder.path().join(name);
            let (format, mut poured, mut sent) = (Format::named(&path), Vec::new(), Vec::new());
            export(stream(&content), &path, format).unwrap();
            pour(stream(&content), &mut poured, format).unwrap();
            assert!(poured == std::fs::read(&path).unwrap(), "{name}");
            let source = Source::open(&path, None).unwrap();
            PieceReader::new(source.stream().unwrap()).read_to_end(&mut sent).unwrap();
            assert!(sent == expected, "{name}");
        }
    }

    #[test]
    fn an_export_is_imported_as_it_is_until_its_file_is_changed() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk.gz");
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        packer.write_all(&[7; 4096]).unwrap();
        let packed = packer.finish().unwrap();
        let size = || Source::open(&path, None).unwrap().read().unwrap().0;
        export(stream(&packed), &path, Format::Raw).unwrap();
        let has_attributes =
            rustix::fs::setxattr(folder.path(), "user.a", b"", rustix::fs::XattrFlags::empty());
        assert_eq!(size(), if has_attributes.is_ok() { packed.len() as u64 } else { 4096 });
        std::fs::write(&path, packed.repeat(2)).unwrap();
        assert_eq!(size(), 8192);
    }

    #[test]
    fn an_export_that_fails_leaves_the_old_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("disk");
        std::fs::write(&path, "old").unwrap();
        for format in [Format::Raw, Format::Qcow2, Format::Stream] {
            assert!(export(stream(b"new").take(70), &path, format).is_err());
            assert_eq!(std::fs::read(&path).unwrap(), b"old");
            assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        }
    }
}
