//! Decides whether a file that starts as a packed one is a disk image to unpack. Kernels and
//! initrds stay packed. So does the export of a raw disk, to which a guest can write any header.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::packing::Packing;
use super::sparse::Sparse;

const SECTOR: u64 = 512;
/// Where an ELF file, a bzImage and each kind of cpio archive have their marks.
const BOOT_MARKS: [(usize, &[u8]); 4] =
    [(0, b"\x7fELF"), (0x202, b"HdrS"), (0, b"070701"), (0, b"070702")];
const BOOT_NAMES: [&str; 4] = ["vmlinu", "initrd", "initramfs", "ramdisk"];
const DISK_ENDINGS: [&str; 3] = ["raw", "qcow2", "iso"];
const TAR_MARK: (usize, &[u8]) = (257, b"ustar");

/// What follows the last dot of a file's name, in lower case.
pub fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

/// The disk in `file`, or `None` if the file is to be taken as it is. A pipe has no `name`.
pub fn unpacked(mut file: &File, name: Option<&Path>) -> Result<Option<File>> {
    let Some(packing) = Packing::of(file)? else { return Ok(None) };
    let mut start = [0; 1024];
    // This ends with an error as soon as the buffer is full.
    let _ = packing.unpack(file, &mut start.as_mut_slice());
    let has = |(at, mark): (usize, &[u8])| start[at..].starts_with(mark);
    let path = name.unwrap_or(Path::new(""));
    let is_named_packed = Packing::is_ending(&ending(path));
    let is_named_disk =
        is_named_packed && DISK_ENDINGS.contains(&&*ending(&path.with_extension("")));
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    let boots =
        BOOT_MARKS.into_iter().any(has) || BOOT_NAMES.iter().any(|it| file_name.starts_with(it));
    if boots && !is_named_disk {
        return Ok(None);
    }
    let packer = packing.name();
    if !is_named_packed {
        let length = file.seek(SeekFrom::End(0))?;
        let may_be_disk = length.is_multiple_of(SECTOR);
        if may_be_disk
            && (ends_in_zeros(file, length)? || packing.unpack(file, &mut io::sink()).is_err())
        {
            return Ok(None);
        }
        if may_be_disk || name.is_some() {
            bail!(
                "it looks packed with {packer}; to have it unpacked, import a file whose name has \
                 the ending of {packer}, or give --format raw to import its bytes"
            );
        }
    }
    if has(TAR_MARK) && !is_named_disk {
        bail!(
            "it is a tar archive; import the disk that `tar -xf` takes out of it, \
             or give --format raw to import its bytes"
        );
    }
    let disk = Sparse::filled(|disk| packing.unpack(file, disk));
    Ok(Some(disk.with_context(|| format!("it cannot be unpacked as {packer}"))?))
}

/// No packer's output does, but a disk with a packed file at its start usually does.
fn ends_in_zeros(file: &File, length: u64) -> io::Result<bool> {
    let mut end = [0; 16];
    file.read_exact_at(&mut end, length - 16).map(|()| end == [0; 16])
}

#[cfg(test)]
mod tests;
