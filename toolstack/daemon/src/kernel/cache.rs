//! Keeps the kernels and ramdisks of recent creates, unpacked, in memory that Linux takes back
//! when it needs to. What is missing is read from the volume again.
//!
//! A volume's id and length change with its content, unless a guest writes to it. Only this
//! Toolstack's guests can, so it forgets a volume that it gives to a writer.

use std::collections::BTreeMap;

use linux_agent::Purgeable;
use xen_abi::DomId;

use super::Elf;
use crate::Toolstack;
use crate::builder::Source;
use crate::error::Result;
use crate::storage::{Content, Located};

const CHUNK: usize = 256 << 10;
/// Of one image. More would only push its own start out of this VM's memory.
const MAX_CHUNKS: u64 = (96 << 20) / CHUNK as u64;
const MAX_IMAGES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// The volume's bytes.
    Raw,
    /// The ELF file in it.
    Unpacked,
}

#[derive(PartialEq)]
struct Key {
    backend: DomId,
    name: String,
    id: u64,
    bytes: u64,
    form: Form,
}

#[derive(Default)]
struct Chunks {
    size: u64,
    chunks: BTreeMap<u64, Purgeable>,
}

/// Oldest first. An image that a build is using has only its key here.
#[derive(Default)]
pub struct Images(Vec<(Key, Option<Chunks>)>);

impl Images {
    pub fn forget(&mut self, backend: DomId, name: &str) {
        self.0.retain(|(key, _)| key.backend != backend || key.name != name);
    }

    fn lend(&mut self, key: Key) -> Option<Chunks> {
        let found = self.0.iter().position(|(known, _)| *known == key);
        let kept = found.and_then(|index| self.0.remove(index).1);
        if self.0.len() == MAX_IMAGES {
            self.0.remove(0);
        }
        self.0.push((key, None));
        kept
    }

    /// Drops it if its volume was forgotten in the meantime.
    fn give_back(&mut self, key: &Key, kept: Chunks) {
        if let Some((_, place)) = self.0.iter_mut().find(|(known, _)| known == key) {
            *place = Some(kept);
        }
    }
}

/// A volume as the Builder reads it. It is attached only if something is missing.
pub struct Cached<'a> {
    toolstack: &'a Toolstack,
    located: &'a Located,
    form: Form,
    /// The guest's, in bytes.
    memory: u64,
    kept: Chunks,
    volume: Option<(Elf<'a>, Content<'a>)>,
}

fn key(Located { backend, volume }: &Located, form: Form) -> Key {
    let (name, id, bytes) = (volume.name.clone(), volume.id, volume.bytes);
    Key { backend: backend.domid, name, id, bytes, form }
}

impl Toolstack {
    /// The caller holds the Builder, so no other build has the image.
    pub fn open_image<'a>(
        &'a self,
        located: &'a Located,
        form: Form,
        memory: u64,
    ) -> Result<Cached<'a>> {
        let kept = {
            // A writer is put in the ledger first, and then the volume is forgotten.
            let ledger = self.ledger.lock();
            let users = ledger.users(located.backend.domid, &located.volume.name);
            let quiet = users.iter().all(|(_, writes)| !writes);
            quiet.then(|| self.images.lock().lend(key(located, form))).flatten()
        };
        let known = kept.is_some();
        let kept = kept.unwrap_or_default();
        let mut image = Cached { toolstack: self, located, form, memory, kept, volume: None };
        if !known {
            image.kept.size = image.attach()?.size;
        }
        Ok(image)
    }
}

impl<'a> Cached<'a> {
    fn attach(&mut self) -> Result<&mut Elf<'a>> {
        let volume = match self.volume.take() {
            Some(volume) => volume,
            None => {
                let content = self.toolstack.read_volume(self.located)?;
                let (name, bytes) = (&self.located.volume.name, self.located.volume.bytes);
                let elf = match self.form {
                    Form::Raw => Elf::raw(name, &content.disk.file, bytes)?,
                    Form::Unpacked => super::open(name, &content.disk.file, bytes, self.memory)?,
                };
                (elf, content)
            }
        };
        Ok(&mut self.volume.insert(volume).0)
    }

    /// Returns a chunk from the volume. Those that the unpacker passes on the way are kept too,
    /// since the Builder reads a kernel's notes first and then goes back.
    fn fetch(&mut self, wanted: u64) -> Result<Vec<u8>> {
        let mut chunk = vec![0; CHUNK];
        let first = self.attach()?.start_for(wanted * CHUNK as u64) / CHUNK as u64;
        for index in first..=wanted {
            let count = self.attach()?.read(index * CHUNK as u64, &mut chunk)?;
            chunk.truncate(count);
            if count == 0 {
                break;
            }
            if index < MAX_CHUNKS {
                self.kept.chunks.insert(index, Purgeable::copy_of(&chunk)?);
            }
        }
        Ok(chunk)
    }
}

impl Source for Cached<'_> {
    fn size(&self) -> u64 {
        self.kept.size
    }

    fn read_at(&mut self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let (index, start) = (offset / CHUNK as u64, offset as usize % CHUNK);
            let piece;
            (piece, buffer) = buffer.split_at_mut(buffer.len().min(CHUNK - start));
            let kept = self.kept.chunks.get(&index).and_then(|chunk| chunk.read(start, piece));
            if kept != Some(piece.len()) {
                match self.fetch(index)?.get(start..start + piece.len()) {
                    Some(bytes) => piece.copy_from_slice(bytes),
                    None => return Err(self.attach()?.cut_short()),
                }
            }
            offset += piece.len() as u64;
        }
        Ok(())
    }

    /// Only an image that has passed its checks is kept.
    fn finish(&mut self) -> Result<()> {
        if let Some((elf, _)) = &mut self.volume {
            elf.finish()?;
            if !elf.exact {
                return Ok(());
            }
        }
        let kept = std::mem::take(&mut self.kept);
        self.toolstack.images.lock().give_back(&key(self.located, self.form), kept);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(id: u64) -> Key {
        Key { backend: 5, name: "vmlinuz".into(), id, bytes: 9, form: Form::Unpacked }
    }

    fn holding(id: u64) -> Images {
        let mut images = Images::default();
        assert!(images.lend(key(id)).is_none());
        images.give_back(&key(id), Chunks::default());
        images
    }

    #[test]
    fn only_the_same_volume_is_found() {
        assert!(holding(1).lend(key(1)).is_some());
        assert!(holding(1).lend(key(2)).is_none());
        assert!(holding(1).lend(Key { bytes: 10, ..key(1) }).is_none());
        assert!(holding(1).lend(Key { form: Form::Raw, ..key(1) }).is_none());
    }

    #[test]
    fn a_volume_that_gets_a_writer_during_a_build_is_not_kept() {
        let mut images = holding(1);
        let kept = images.lend(key(1)).unwrap();
        images.forget(5, "vmlinuz");
        images.give_back(&key(1), kept);
        assert!(images.lend(key(1)).is_none());
    }
}
