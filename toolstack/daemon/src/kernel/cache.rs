//! Keeps the kernels and ramdisks of recent creates, unpacked, in memory that Linux takes back
//! when it needs to. What is missing is read from the volume again.
//!
//! A volume's id and length change with its content, unless it is reverted or a guest writes to
//! it. Only this Toolstack can let either happen, and has the cache forget the volume then.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use linux_agent::Purgeable;
use xen_abi::DomId;
use xoar_guests::host::{BootFiles, Footprint, Image};
use xoar_guests::sync::{Monitor, NameGuard, NameLocks};

use super::footprint;
use super::image::Elf;
use crate::error::{Error, Result};
use crate::storage::catalog::{Catalog, Content, Located};
use crate::storage::editions::Editions;

const CHUNK: usize = 256 << 10;
/// More of one image would only push its own start out of this VM's memory.
const MAX_CHUNKS: u64 = (96 << 20) / CHUNK as u64;
const MAX_IMAGES: usize = 16;
/// So many creates may have volumes attached while they wait for the Builder. Each takes up to two
/// of this VM's sixteen disks, and the one that has the Builder must be able to get its own.
const MAX_LOADING: usize = 4;

pub struct ImageCache {
    catalog: Arc<Catalog>,
    entries: Monitor<Entries>,
    /// Whatever outdates a cached kernel outdates a spare too.
    pub editions: Editions,
    /// One create at a time loads a volume, and the others then find it in the cache.
    volumes_loading: NameLocks,
    creates_loading: Monitor<usize>,
}

/// The files that a create needs.
pub struct Wanted<'a> {
    pub kernel: Located,
    pub ramdisk: Option<Located>,
    /// The shim unpacks a PV kernel inside the guest.
    pub is_pv: bool,
    /// The guest's memory in bytes.
    pub memory: u64,
    pub has_writer: &'a dyn Fn(DomId, &str) -> bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// The volume's bytes.
    Raw,
    /// The ELF file in it.
    Unpacked,
}

#[derive(Clone, PartialEq)]
struct Key {
    backend: DomId,
    name: String,
    id: u64,
    bytes: u64,
    form: Form,
}

impl Key {
    fn of(Located { backend, volume }: &Located, form: Form) -> Self {
        let (name, id, bytes) = (volume.name.clone(), volume.id, volume.bytes);
        Self { backend: backend.domain.id, name, id, bytes, form }
    }
}

#[derive(Default)]
struct Entry {
    /// The image's size, once it has passed its checks. Until then only its loader uses the entry.
    checked_size: OnceLock<u64>,
    chunks: Monitor<BTreeMap<u64, Purgeable>>,
}

/// The entry that was used least recently comes first.
#[derive(Default)]
struct Entries(Vec<(Key, Arc<Entry>)>);

impl Entries {
    fn has(&self, key: &Key) -> bool {
        self.0.iter().any(|(known, entry)| known == key && entry.checked_size.get().is_some())
    }

    /// Returns the image's entry if it is checked, and otherwise a new one to load it into.
    fn enter(&mut self, key: Key) -> Arc<Entry> {
        let found = self.0.iter().position(|(known, _)| *known == key);
        let found = found.map(|index| self.0.remove(index).1);
        let entry = found.filter(|it| it.checked_size.get().is_some()).unwrap_or_default();
        if self.0.len() == MAX_IMAGES {
            self.0.remove(0);
        }
        self.0.push((key, entry.clone()));
        entry
    }

    fn forget(&mut self, backend: DomId, name: &str) {
        self.0.retain(|(key, _)| key.backend != backend || key.name != name);
    }
}

/// A create's right to load its volumes, until it is dropped.
struct Loading<'a> {
    cache: &'a ImageCache,
    _volumes: NameGuard<'a>,
}

impl Drop for Loading<'_> {
    fn drop(&mut self) {
        self.cache.creates_loading.update(|count| *count -= 1);
    }
}

impl ImageCache {
    pub fn new(catalog: &Arc<Catalog>) -> Self {
        let (entries, editions, volumes_loading, creates_loading) = Default::default();
        Self { catalog: catalog.clone(), entries, editions, volumes_loading, creates_loading }
    }

    pub fn forget(&self, backend: DomId, name: &str) {
        self.entries.lock().forget(backend, name);
        self.editions.changed(backend, name);
    }

    /// Attaches whatever is not in the cache, so that the Builder does not wait for that.
    pub fn open(&self, wanted: &Wanted) -> Result<BootFiles<'_>> {
        let form = if wanted.is_pv { Form::Raw } else { Form::Unpacked };
        let loading = self.begin_loading(wanted, form);
        let mut kernel = self.reader(wanted, &wanted.kernel, form)?;
        let footprint = match wanted.is_pv {
            // The shim knows more ways of packing, and says so itself if this is no kernel.
            true => match self.reader(wanted, &wanted.kernel, Form::Unpacked) {
                Ok(mut elf) => footprint::measure(&mut kernel, &mut elf)?,
                Err(_) => Footprint::default(),
            },
            false => Footprint::default(),
        };
        let ramdisk =
            wanted.ramdisk.as_ref().map(|it| self.reader(wanted, it, Form::Raw)).transpose()?;
        kernel._loading = loading;
        Ok(BootFiles {
            kernel_name: wanted.kernel.volume.name.clone(),
            kernel: Box::new(kernel),
            ramdisk: ramdisk.map(|ramdisk| Box::new(ramdisk) as _),
            footprint,
        })
    }

    /// Returns `None` if there is nothing to load. A PV kernel is measured on its volume each time.
    fn begin_loading(&self, wanted: &Wanted, form: Form) -> Option<Loading<'_>> {
        let mut keys = vec![Key::of(&wanted.kernel, form)];
        keys.extend(wanted.ramdisk.as_ref().map(|ramdisk| Key::of(ramdisk, Form::Raw)));
        let is_missing = || wanted.is_pv || !keys.iter().all(|key| self.entries.lock().has(key));
        let names = Vec::from_iter(keys.iter().map(|key| key.name.as_str()));
        let _volumes =
            is_missing().then(|| self.volumes_loading.lock(&names)).filter(|_| is_missing())?;
        *self.creates_loading.lock_when(|count| *count < MAX_LOADING) += 1;
        Some(Loading { cache: self, _volumes })
    }

    fn reader(&self, wanted: &Wanted, located: &Located, form: Form) -> Result<Reader<'_>> {
        let key = Key::of(located, form);
        // A writer reserves the volume and then has it forgotten. So either this sees the
        // reservation, or the entry is there in time to be forgotten.
        let mut entry = self.entries.lock().enter(key.clone());
        if (wanted.has_writer)(key.backend, &key.name) {
            self.forget(key.backend, &key.name);
            entry = Arc::default();
        }
        let (known, memory, located) =
            (entry.checked_size.get().copied(), wanted.memory, located.clone());
        let mut reader = Reader {
            cache: self,
            located,
            form,
            memory,
            entry,
            size: 0,
            volume: None,
            _loading: None,
        };
        reader.size = known.map_or_else(|| reader.attach().map(|elf| elf.size()), Ok)?;
        Ok(reader)
    }
}

/// A volume as the Builder reads it. It is attached only if something is missing.
struct Reader<'a> {
    cache: &'a ImageCache,
    located: Located,
    form: Form,
    memory: u64,
    entry: Arc<Entry>,
    size: u64,
    volume: Option<(Elf, Content)>,
    _loading: Option<Loading<'a>>,
}

impl Reader<'_> {
    fn attach(&mut self) -> Result<&mut Elf> {
        let volume = match self.volume.take() {
            Some(volume) => volume,
            None => {
                let content = self.cache.catalog.read(&self.located)?;
                let (name, bytes) = (&self.located.volume.name, self.located.volume.bytes);
                let elf = match self.form {
                    Form::Raw => Elf::raw(name, content.file(), bytes)?,
                    Form::Unpacked => Elf::open(name, content.file(), bytes, self.memory)?,
                };
                (elf, content)
            }
        };
        Ok(&mut self.volume.insert(volume).0)
    }

    /// Reads a chunk from the volume, and says how long it is. Those that the unpacker passes on
    /// the way are cached too, since the Builder reads a kernel's notes first and then goes back.
    fn fetch(&mut self, wanted: u64, chunk: &mut [u8]) -> Result<usize> {
        let mut count = 0;
        let first = self.attach()?.start_for(wanted * CHUNK as u64) / CHUNK as u64;
        for index in first..=wanted {
            count = self.attach()?.read(index * CHUNK as u64, chunk)?;
            if count == 0 {
                break;
            }
            if index < MAX_CHUNKS {
                self.entry.chunks.lock().insert(index, Purgeable::copy_of(&chunk[..count])?);
            }
        }
        Ok(count)
    }

    /// The same for a part of a chunk. It still returns the whole chunk's length.
    fn fetch_piece(&mut self, index: u64, start: usize, piece: &mut [u8]) -> Result<usize> {
        if piece.len() == CHUNK {
            return self.fetch(index, piece);
        }
        let mut chunk = vec![0; CHUNK];
        let count = self.fetch(index, &mut chunk)?;
        piece.copy_from_slice(&chunk[start..start + piece.len()]);
        Ok(count)
    }
}

impl Image for Reader<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> xoar_guests::Result<()> {
        while !buffer.is_empty() {
            let (index, start) = (offset / CHUNK as u64, offset as usize % CHUNK);
            let piece;
            (piece, buffer) = buffer.split_at_mut(buffer.len().min(CHUNK - start));
            let cached = self.entry.chunks.lock().get(&index).and_then(|it| it.read(start, piece));
            if cached != Some(piece.len()) {
                let (end, count) = (start + piece.len(), self.fetch_piece(index, start, piece)?);
                if count < end {
                    return Err(Error::KernelCutShort(self.located.volume.name.clone()).into());
                }
            }
            offset += piece.len() as u64;
        }
        Ok(())
    }

    fn finish(&mut self) -> xoar_guests::Result<()> {
        if let Some((elf, _)) = &mut self.volume {
            elf.finish()?;
            if elf.is_size_exact() {
                self.entry.checked_size.get_or_init(|| self.size);
            }
        }
        Ok(())
    }
}

impl Drop for Reader<'_> {
    /// Only an image that has passed its checks is cached.
    fn drop(&mut self) {
        if self.entry.checked_size.get().is_none() {
            self.cache.entries.lock().0.retain(|(_, entry)| !Arc::ptr_eq(entry, &self.entry));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: u64) -> Key {
        Key { backend: 5, name: "vmlinuz".into(), id, bytes: 9, form: Form::Unpacked }
    }

    #[test]
    fn only_the_same_volume_is_found_and_only_once_it_is_checked() {
        let mut entries = Entries::default();
        let entry = entries.enter(key(1));
        assert!(!entries.has(&key(1)));
        entry.checked_size.set(9).unwrap();
        assert!(entries.has(&key(1)) && Arc::ptr_eq(&entries.enter(key(1)), &entry));
        for other in [key(2), Key { bytes: 10, ..key(1) }, Key { form: Form::Raw, ..key(1) }] {
            assert!(!entries.has(&other));
        }
    }

    #[test]
    fn a_volume_that_gets_a_writer_during_a_build_is_not_kept() {
        let mut entries = Entries::default();
        let entry = entries.enter(key(1));
        entries.forget(5, "vmlinuz");
        entry.checked_size.set(9).unwrap();
        assert!(!entries.has(&key(1)));
    }
}
