//! Pages whose contents we do not control: a peer's grants, or the recovery box.
//!
//! No plain reference into them is ever made, since a peer may write at any time. Each read copies once
//! and is [`Tainted`]. Offsets are our own, so one that is out of range panics.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use anyhow::{Context, Result};
use tainted::Tainted;
use zerocopy::{FromBytes, IntoBytes};

use crate::device;
use crate::memory::Mapping;

const MAP_GRANT_REF: u64 = device::request(b'G', 0, 24);
const ALLOC_GREF: u64 = device::request(b'G', 5, 24);

/// Dropping it unmaps the pages. The mapping keeps its device open, so that also ends the grants.
#[derive(Debug)]
pub struct SharedPages {
    pub(crate) mapping: Mapping,
}

impl SharedPages {
    /// Maps the grants `references` of `domid`, writable and one after the other.
    pub fn map(domid: u16, references: &[u32]) -> Result<Self> {
        let file = device::open("/dev/xen/gntdev")?;
        // struct ioctl_gntdev_map_grant_ref: count, padding, the offset that comes back, grants.
        let mut request = vec![u32::try_from(references.len())?, 0, 0, 0];
        request.extend(references.iter().flat_map(|&reference| [domid.into(), reference]));
        anyhow::ensure!(!references.is_empty(), "domain {domid} names no grant to map");
        // SAFETY: the request reads as many grants as its count says, and writes the offset.
        let mapping = unsafe { device::ioctl(&file, MAP_GRANT_REF, &mut request[..]) }
            .map(|_| u64::from(request[3]) << 32 | u64::from(request[2]))
            .and_then(|offset| Mapping::of_device(&file, offset, references.len()))
            .with_context(|| format!("cannot map the grants {references:?} of domain {domid}"))?;
        Ok(Self { mapping })
    }

    /// Grants `domid` zeroed, writable pages, and returns them with their references.
    pub fn give(domid: u16, pages: usize) -> Result<(Self, Vec<u32>)> {
        const WRITABLE: u32 = 1 << 16;
        let file = device::open("/dev/xen/gntalloc")?;
        // struct ioctl_gntalloc_alloc_gref: domain, flags, count, then the offset and the grants.
        let mut request = vec![u32::from(domid) | WRITABLE, u32::try_from(pages)?];
        request.resize(6 + pages, 0);
        // SAFETY: the request writes the offset, and as many grants as its count says.
        let mapping = unsafe { device::ioctl(&file, ALLOC_GREF, &mut request[..]) }
            .map(|_| u64::from(request[3]) << 32 | u64::from(request[2]))
            .and_then(|offset| Mapping::of_device(&file, offset, pages))
            .with_context(|| format!("cannot grant domain {domid} {pages} pages"))?;
        Ok((Self { mapping }, request[4..][..pages].to_vec()))
    }

    /// Sets how many pages [`Self::give`] may have granted at one time.
    pub fn allow_giving(pages: usize) -> Result<()> {
        std::fs::write("/sys/module/xen_gntalloc/parameters/limit", pages.to_string())
            .context("cannot set the limit on granted pages")
    }

    /// Has Linux set up its pool of addresses for [`Self::map`], which costs as much as thousands of
    /// mappings. Call it before the snapshot, so that no life has to.
    pub fn prepare_mapping() -> Result<()> {
        let (file, mut request) = (device::open("/dev/xen/gntdev")?, [1, 0, 0, 0, 0, 0u32]);
        // SAFETY: as in `map`. Nothing is mapped, and closing the file gives the address back.
        unsafe { device::ioctl(&file, MAP_GRANT_REF, &mut request) }
            .context("cannot set addresses aside for grants")?;
        Ok(())
    }

    /// Zeroed pages of this program's own, as for a recovery box. It needs no Xen.
    pub fn private(pages: usize) -> Result<Self> {
        Ok(Self { mapping: Mapping::resident(pages)? })
    }

    pub(crate) fn never_unmapped(mut self) -> Self {
        self.mapping.permanent = true;
        self
    }

    /// All of the pages, for a layer that taints what it reads by itself.
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the pages are aligned and mapped, and atomics may change under a reference.
        unsafe { std::slice::from_raw_parts(self.mapping.start.cast(), self.size() / 4) }
    }

    /// The same in words of 64 bits. Use one size of word for any one place.
    pub fn double_words(&self) -> &[AtomicU64] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.mapping.start.cast(), self.size() / 8) }
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.mapping.size
    }

    /// Reads an index. What was written before the index is visible afterwards.
    pub fn load_u32(&self, offset: usize) -> Tainted<u32> {
        Tainted::new(self.word(offset).load(Ordering::SeqCst))
    }

    /// Writes an index in one step, after all earlier writes and before all later reads.
    pub fn store_u32(&self, offset: usize, value: u32) {
        self.word(offset).store(value, Ordering::SeqCst);
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> Tainted<T> {
        let mut value = T::new_zeroed();
        self.copy_out(offset, value.as_mut_bytes());
        Tainted::new(value)
    }

    pub fn read_into<'a>(&self, offset: usize, buffer: &'a mut [u8]) -> Tainted<&'a [u8]> {
        self.copy_out(offset, buffer);
        Tainted::new(buffer)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.range(offset, bytes.len());
        // SAFETY: the range is mapped, and no plain reference points into it.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub(crate) fn copy_out(&self, offset: usize, buffer: &mut [u8]) {
        let source = self.range(offset, buffer.len());
        // SAFETY: the range is mapped, and any bytes are valid in `buffer`.
        unsafe { source.copy_to_nonoverlapping(buffer.as_mut_ptr(), buffer.len()) };
        // Or the compiler could read the page again in place of the copy.
        fence(Ordering::Acquire);
        std::hint::black_box(buffer);
    }

    fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4), "unaligned index");
        &self.words()[offset / 4]
    }

    fn range(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.size() && length <= self.size() - offset, "outside the pages");
        self.mapping.start.wrapping_add(offset)
    }
}
