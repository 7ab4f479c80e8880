//! Writes a disk as a plain qcow2 image of version 3, in one pass.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::{MAGIC, MAX_L1_BYTES};

const CLUSTER_BITS: u32 = 16;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
/// How many entries a cluster of a table holds, and how many reference counts a block of them does.
const ENTRIES: u64 = CLUSTER / 8;
const COUNTS: u64 = CLUSTER / 2;
/// This bit of an entry says that its cluster has one reference, as each has here.
const COPIED: u64 = 1 << 63;

/// The header and the L1 table come first in the file, and the reference counts last. The file is
/// no image until [`Writer::finish`] has written its header.
pub struct Writer<'a> {
    file: &'a File,
    size: u64,
    l1: Vec<u64>,
    /// The L2 table that is being filled, and its index in the L1 table.
    l2: Vec<u64>,
    l2_index: usize,
    /// The bytes of the file that are in use.
    length: u64,
}

impl<'a> Writer<'a> {
    /// The file must be empty. QEMU counts in sectors, so the size is rounded up to one.
    pub fn new(file: &'a File, size: u64) -> io::Result<Self> {
        let tables = size.div_ceil(ENTRIES * CLUSTER);
        if tables > MAX_L1_BYTES / 8 {
            return Err(io::Error::other("the disk is too large for a qcow2 image"));
        }
        let (l1, l2) = (vec![0; tables as usize], Vec::new());
        let length = CLUSTER + (tables * 8).next_multiple_of(CLUSTER);
        Ok(Self { file, size: size.next_multiple_of(512), l1, l2, l2_index: 0, length })
    }

    /// The offsets must ascend, and lie in the disk. Whatever is not written reads as zeros.
    pub fn write(&mut self, mut offset: u64, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (cluster, inside) = (offset / CLUSTER, offset % CLUSTER);
            let (table, entry) = ((cluster / ENTRIES) as usize, (cluster % ENTRIES) as usize);
            if table != self.l2_index {
                self.close_table()?;
                self.l2_index = table;
            }
            self.l2.resize(ENTRIES as usize, 0);
            if self.l2[entry] == 0 {
                self.l2[entry] = self.allocate(1) | COPIED;
            }
            let (now, later) = bytes.split_at(bytes.len().min((CLUSTER - inside) as usize));
            self.file.write_all_at(now, (self.l2[entry] & !COPIED) + inside)?;
            (offset, bytes) = (offset + now.len() as u64, later);
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.close_table()?;
        self.write_table(CLUSTER, &self.l1)?;
        // The reference counts also count their own clusters.
        let (used, mut blocks) = (self.length / CLUSTER, 0u64);
        while blocks * COUNTS < used + blocks + blocks.div_ceil(ENTRIES) {
            blocks += 1;
        }
        let table_clusters = blocks.div_ceil(ENTRIES);
        let (first_block, table) = (self.allocate(blocks), self.allocate(table_clusters));
        let offsets = Vec::from_iter((0..blocks).map(|block| first_block + block * CLUSTER));
        self.write_table(table, &offsets)?;
        for (block, offset) in (0..).zip(offsets) {
            let counts = (self.length / CLUSTER).saturating_sub(block * COUNTS).min(COUNTS);
            self.file.write_all_at(&1u16.to_be_bytes().repeat(counts as usize), offset)?;
        }
        self.file.set_len(self.length)?;

        let mut header = [0; 104];
        let mut set = |at: usize, bytes: usize, value: u64| {
            header[at..at + bytes].copy_from_slice(&value.to_be_bytes()[8 - bytes..]);
        };
        set(4, 4, 3);
        set(20, 4, CLUSTER_BITS.into());
        set(24, 8, self.size);
        set(36, 4, self.l1.len() as u64);
        set(40, 8, CLUSTER);
        set(48, 8, table);
        set(56, 4, table_clusters);
        // A reference count has 2^4 bits.
        set(96, 4, 4);
        set(100, 4, 104);
        header[..MAGIC.len()].copy_from_slice(MAGIC);
        self.file.write_all_at(&header, 0)
    }

    fn allocate(&mut self, clusters: u64) -> u64 {
        self.length += clusters * CLUSTER;
        self.length - clusters * CLUSTER
    }

    fn close_table(&mut self) -> io::Result<()> {
        let table = std::mem::take(&mut self.l2);
        if table.is_empty() {
            return Ok(());
        }
        let offset = self.allocate(1);
        self.l1[self.l2_index] = offset | COPIED;
        self.write_table(offset, &table)
    }

    fn write_table(&self, offset: u64, entries: &[u64]) -> io::Result<()> {
        let bytes = Vec::from_iter(entries.iter().flat_map(|entry| entry.to_be_bytes()));
        self.file.write_all_at(&bytes, offset)
    }
}
