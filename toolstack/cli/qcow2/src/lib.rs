//! Reads the disk in a qcow2 file, by QEMU's `docs/interop/qcow2.txt`. The file is not trusted: no
//! other file is opened for it, and no more of it is used than it holds. [`Writer`] makes
//! such a file.

mod writer;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

pub use writer::Writer;

pub const MAGIC: &[u8] = b"QFI\xfb";
/// QEMU's own limit.
const MAX_L1_BYTES: u64 = 32 << 20;
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const ZEROS: u64 = 1;
/// An image that was not closed has wrong reference counts, which reading does not use.
const DIRTY: u64 = 1;
const COMPRESSION_TYPE: u64 = 1 << 3;
const FEATURES: [(u64, &str); 3] = [
    (1 << 1, "the mark of a corrupt image"),
    (1 << 2, "an external data file"),
    (1 << 4, "extended L2 entries"),
];

/// An offset in the disk, and the bytes there.
pub type Cluster = (u64, Vec<u8>);

/// The clusters that hold data, in order.
pub struct Clusters<'a> {
    file: &'a File,
    /// Of the disk.
    pub size: u64,
    cluster_bits: u32,
    zstd: bool,
    l1: Vec<u64>,
    /// The table that covers `position`.
    l2: Vec<u64>,
    position: u64,
    length: u64,
    /// What is left of `length`. It bounds the work on a file whose entries share their bytes.
    unused: u64,
}

fn damaged(why: &str) -> io::Error {
    io::Error::other(format!("the qcow2 image is damaged: {why}"))
}

fn unsupported(what: &str) -> io::Error {
    io::Error::other(format!(
        "the qcow2 image has {what}; if you trust it, `qemu-img convert` makes a plain one"
    ))
}

impl<'a> Clusters<'a> {
    pub fn open(file: &'a File, length: u64) -> io::Result<Self> {
        let mut header = [0; 112];
        file.read_exact_at(&mut header, 0).map_err(|_| damaged("it has no whole header"))?;
        let field = |at: usize, bytes: usize| {
            header[at..at + bytes].iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let features = match field(4, 4) {
            _ if !header.starts_with(MAGIC) => return Err(damaged("it does not start as one")),
            2 => 0,
            3 => field(72, 8) & !DIRTY,
            version => return Err(unsupported(&format!("version {version}"))),
        };
        let zstd = features & COMPRESSION_TYPE != 0;
        if field(8, 8) != 0 {
            return Err(unsupported("a backing file"));
        } else if field(32, 4) != 0 {
            return Err(unsupported("encryption"));
        } else if let Some((_, name)) = FEATURES.iter().find(|(bit, _)| features & bit != 0) {
            return Err(unsupported(name));
        } else if features & !COMPRESSION_TYPE != 0 || zstd && field(104, 1) != 1 {
            return Err(unsupported("an unknown feature"));
        }
        let (size, cluster_bits) = (field(24, 8), field(20, 4) as u32);
        if !(9..=21).contains(&cluster_bits) {
            return Err(damaged("its clusters are not of 512 bytes to 2 MiB"));
        }
        let (l1, l2) = (Vec::new(), Vec::new());
        let mut image =
            Self { file, size, cluster_bits, zstd, l1, l2, position: 0, length, unused: length };
        let tables = size.div_ceil(image.table_span());
        if tables > field(36, 4).min(MAX_L1_BYTES / 8) {
            return Err(damaged("its L1 table does not suit its size"));
        }
        image.l1 = image.table(field(40, 8), tables * 8)?;
        Ok(image)
    }

    fn cluster_bytes(&self) -> u64 {
        1 << self.cluster_bits
    }

    /// How much of the disk one L2 table covers.
    fn table_span(&self) -> u64 {
        self.cluster_bytes() / 8 * self.cluster_bytes()
    }

    fn spend(&mut self, bytes: u64) -> io::Result<()> {
        let left = self.unused.checked_sub(bytes);
        self.unused = left.ok_or_else(|| damaged("it uses some of its bytes twice"))?;
        Ok(())
    }

    fn read(&self, offset: u64, bytes: u64) -> io::Result<Vec<u8>> {
        if offset >= self.length || bytes > self.length - offset {
            return Err(damaged("it points beyond its end; was it copied whole?"));
        }
        let mut buffer = vec![0; bytes as usize];
        self.file.read_exact_at(&mut buffer, offset).map(|()| buffer)
    }

    fn read_aligned(&mut self, offset: u64, bytes: u64) -> io::Result<Vec<u8>> {
        if !offset.is_multiple_of(self.cluster_bytes()) {
            return Err(damaged("it points into the middle of a cluster"));
        }
        let buffer = self.read(offset, bytes)?;
        self.spend(bytes).map(|()| buffer)
    }

    fn table(&mut self, offset: u64, bytes: u64) -> io::Result<Vec<u64>> {
        let bytes = self.read_aligned(offset, bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect())
    }

    fn decompress(&mut self, entry: u64, bytes: u64) -> io::Result<Vec<u8>> {
        let offset_bits = 62 - (self.cluster_bits - 8);
        let offset = entry & ((1 << offset_bits) - 1);
        let sectors = 1 + ((entry & (COMPRESSED - 1)) >> offset_bits);
        // The file may end before the last sector does.
        let stored = (sectors * 512 - offset % 512).min(self.length.saturating_sub(offset));
        let packed = self.read(offset, stored)?;
        let (mut rest, mut cluster) = (packed.as_slice(), vec![0; bytes as usize]);
        let unpacked = if self.zstd {
            let decoder = ruzstd::decoding::StreamingDecoder::new(&mut rest);
            decoder.map_err(io::Error::other).and_then(|mut from| from.read_exact(&mut cluster))
        } else {
            flate2::bufread::DeflateDecoder::new(&mut rest).read_exact(&mut cluster)
        };
        unpacked.map_err(|_| damaged("a compressed cluster cannot be unpacked"))?;
        self.spend(stored - rest.len() as u64).map(|()| cluster)
    }

    fn next_cluster(&mut self) -> io::Result<Option<Cluster>> {
        while self.position < self.size {
            let (at, span) = (self.position, self.table_span());
            if at.is_multiple_of(span) {
                let offset = self.l1[(at / span) as usize] & OFFSET;
                if offset == 0 {
                    self.position += span;
                    continue;
                }
                self.l2 = self.table(offset, self.cluster_bytes())?;
            }
            self.position += self.cluster_bytes();
            let entry = self.l2[((at % span) >> self.cluster_bits) as usize];
            let bytes = self.cluster_bytes().min(self.size - at);
            if entry & COMPRESSED != 0 {
                return Ok(Some((at, self.decompress(entry, bytes)?)));
            } else if entry & ZEROS == 0 && entry & OFFSET != 0 {
                return Ok(Some((at, self.read_aligned(entry & OFFSET, bytes)?)));
            }
        }
        Ok(None)
    }
}

impl Iterator for Clusters<'_> {
    type Item = io::Result<Cluster>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_cluster().transpose()
    }
}

#[cfg(test)]
mod tests;
