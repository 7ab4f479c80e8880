//! Volumes, through the BlkBacks that are delegated to this Toolstack. BlkBack decides whose
//! each one is.

use std::io::Read;
use std::os::unix::fs::FileExt;

use ring::digest::{Context, SHA256};
use xen_abi::{Class, Info, PAGE_SIZE};
use xoar_api::extents::{self, Decoder, Encoder, Piece};
use xoar_api::{CreateVolume, ImportQuery, InitDisk, Volume};

use crate::Toolstack;
use crate::builder::Source;
use crate::devices::OwnDisk;
use crate::error::{Result, refusal};

/// How much of an import may wait in this VM's small memory.
const MAX_DIRTY: usize = 8 << 20;

/// A volume and the BlkBack that holds it.
pub struct Held {
    pub backend: Info,
    pub volume: volumes::Volume,
}

/// A volume's content, to its exact length.
pub struct Content<'a> {
    pub disk: OwnDisk<'a>,
    length: u64,
    position: u64,
}

impl<'a> Content<'a> {
    pub fn extents(self) -> impl Read + 'a {
        Encoder::new(self.length, extents::pieces(self))
    }
}

impl Source for Content<'_> {
    fn size(&self) -> u64 {
        self.length
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        Ok(self.disk.file.read_exact_at(buffer, offset)?)
    }
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let wanted = (self.length - self.position).min(buffer.len() as u64) as usize;
        self.disk.file.read_exact_at(&mut buffer[..wanted], self.position)?;
        self.position += wanted as u64;
        Ok(wanted)
    }
}

impl Toolstack {
    fn volume_client(&self, backend: &Info) -> Result<volumes::Client> {
        Ok(volumes::Client::open(backend.domid, self.domid)?)
    }

    fn first_blkback(&self, name: Option<&str>) -> Result<Info> {
        Ok(self.backends(Class::BlkBack, name)?[0])
    }

    /// Every whole volume of the one name that `path` means. The result is never empty.
    pub fn holders(&self, path: &str, backend: Option<&str>) -> Result<Vec<Held>> {
        let mut holders = self.search(&volumes::names_for(path), backend)?;
        let name = holders[0].volume.name.clone();
        holders.retain(|held| held.volume.complete);
        if holders.is_empty() {
            return Err(volumes::Error::Incomplete(name).into());
        }
        Ok(holders)
    }

    /// The holders of the first of `names` that has any.
    fn search(&self, names: &[String], backend: Option<&str>) -> Result<Vec<Held>> {
        use volumes::Error::{Blank, Foreign, NotFound};
        let (backends, mut holders) = (self.backends(Class::BlkBack, backend)?, Vec::new());
        for name in names {
            for &backend in &backends {
                match self.volume_client(&backend)?.find(name) {
                    Ok(volume) => holders.push(Held { backend, volume }),
                    Err(NotFound(_) | Blank | Foreign) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            if !holders.is_empty() {
                return Ok(holders);
            }
        }
        let names = Vec::from_iter(names.iter().rev().map(String::as_str)).join("` or `");
        let searched = Vec::from_iter(backends.iter().map(Info::name)).join(" or ");
        Err(refusal!(
            NotFound,
            "there is no volume `{names}` on {searched}; add it with `xoar volume import`"
        ))
    }

    fn sole_holder(&self, name: &str, backend: Option<&str>) -> Result<Held> {
        let mut holders = self.search(&[name.into()], backend)?;
        if holders.len() > 1 {
            let names =
                Vec::from_iter(holders.iter().map(|held| held.backend.name())).join(" and ");
            return Err(refusal!(Conflict, "{names} each hold a volume `{name}`; name a backend"));
        }
        Ok(holders.remove(0))
    }

    fn describe_volume(&self, backend: &Info, volume: volumes::Volume) -> Volume {
        let users = self.ledger.lock().users(backend.domid, &volume.name);
        Volume {
            used_by: users.into_iter().map(|(guest, _)| guest).collect(),
            name: volume.name,
            backend: backend.name().into(),
            size_bytes: volume.bytes,
        }
    }

    pub fn volumes(&self) -> Result<Vec<Volume>> {
        let mut all = Vec::new();
        let backends = self.backends(Class::BlkBack, None)?;
        for backend in &backends {
            let volumes = match self.volume_client(backend)?.list() {
                Err(volumes::Error::Blank | volumes::Error::Foreign) if backends.len() > 1 => {
                    continue;
                }
                other => other?,
            };
            let whole = volumes.into_iter().filter(|volume| volume.complete);
            all.extend(whole.map(|volume| self.describe_volume(backend, volume)));
        }
        Ok(all)
    }

    pub fn init_disk(&self, request: &InitDisk) -> Result<()> {
        let backend = self.first_blkback(request.backend.as_deref())?;
        Ok(self.volume_client(&backend)?.init(request.erase)?)
    }

    pub fn create_volume(&self, request: &CreateVolume) -> Result<Volume> {
        let backend = self.first_blkback(request.backend.as_deref())?;
        let volume = self.volume_client(&backend)?.create(&request.name, request.size_bytes)?;
        Ok(self.describe_volume(&backend, volume))
    }

    pub fn clone_volume(&self, source: &str, backend: Option<&str>, name: &str) -> Result<Volume> {
        let Held { backend, .. } = self.sole_holder(source, backend)?;
        let volume = self.volume_client(&backend)?.clone_volume(source, name)?;
        Ok(self.describe_volume(&backend, volume))
    }

    pub fn resize_volume(&self, name: &str, backend: Option<&str>, bytes: u64) -> Result<Volume> {
        let Held { backend, .. } = self.sole_holder(name, backend)?;
        let volume = self.volume_client(&backend)?.resize(name, bytes, false)?;
        Ok(self.describe_volume(&backend, volume))
    }

    pub fn delete_volume(&self, name: &str, backend: Option<&str>) -> Result<()> {
        let Held { backend, .. } = self.sole_holder(name, backend)?;
        Ok(self.volume_client(&backend)?.delete(name)?)
    }

    pub fn read_volume(&self, Held { backend, volume }: &Held) -> Result<Content<'_>> {
        let disk = self.attach_own(backend.domid, &volume.name, false)?;
        Ok(Content { disk, length: volume.bytes, position: 0 })
    }

    pub fn export_volume(&self, name: &str, backend: Option<&str>) -> Result<Content<'_>> {
        let held = self.sole_holder(name, backend)?;
        if !held.volume.complete {
            return Err(volumes::Error::Incomplete(name.into()).into());
        }
        self.read_volume(&held)
    }

    pub fn import_volume(
        &self,
        name: &str,
        query: &ImportQuery,
        length: u64,
        content: &mut impl Read,
    ) -> Result<Volume> {
        let unreadable = |error| refusal!(Invalid, "{error}");
        let backend = query.backend.as_deref();
        if query.extents {
            if query.sha256.is_some() {
                return Err(refusal!(
                    Invalid,
                    "extents end in their own SHA-256; leave out sha256"
                ));
            }
            let mut stream = Decoder::new(content).map_err(unreadable)?;
            return self
                .fill_volume(name, backend, stream.size(), || stream.extent().map_err(unreadable));
        }
        let (mut pieces, mut hash) = (extents::pieces(content), Context::new(&SHA256));
        self.fill_volume(name, backend, length, || {
            if let Some(piece) = pieces.next().transpose().map_err(unreadable)? {
                hash.update(&piece.1);
                return Ok(Some(piece));
            }
            match (hex::encode(hash.clone().finish()), &query.sha256) {
                (found, Some(stated)) if !found.eq_ignore_ascii_case(stated) => Err(refusal!(
                    Invalid,
                    "the content's SHA-256 is {found}, not {stated}; import it again"
                )),
                _ => Ok(None),
            }
        })
    }

    /// Until it is whole, the volume is of no use to a guest and the next import replaces it.
    fn fill_volume(
        &self,
        name: &str,
        backend: Option<&str>,
        size: u64,
        next: impl FnMut() -> Result<Option<Piece>>,
    ) -> Result<Volume> {
        let backend = self.first_blkback(backend)?;
        let mut client = self.volume_client(&backend)?;
        let volume = client.begin_import(name, size)?;
        let filled =
            self.attach_own(backend.domid, name, true).and_then(|disk| fill(&disk.file, next));
        if let Err(error) = filled {
            // The first failure is the one to report.
            let _ = client.delete(name);
            return Err(error);
        }
        Ok(self.describe_volume(&backend, client.finish_import(&volume)?))
    }

    /// Attaches a volume that the Toolstack keeps for itself, and makes it first if need be.
    pub fn own_volume(&self, name: &str, bytes: u64) -> Result<OwnDisk<'_>> {
        let backend = self.first_blkback(None)?;
        match self.volume_client(&backend)?.create(name, bytes) {
            Ok(_) | Err(volumes::Error::Exists(_)) => self.attach_own(backend.domid, name, true),
            Err(error) => Err(error.into()),
        }
    }
}

/// Copies into a volume of zeros, skipping zeros.
fn fill(volume: &std::fs::File, mut next: impl FnMut() -> Result<Option<Piece>>) -> Result<()> {
    let mut dirty = 0;
    while let Some((offset, bytes)) = next()? {
        for (offset, data) in extents::nonzero(offset, &bytes) {
            volume.write_all_at(data, offset)?;
            dirty += data.len().next_multiple_of(PAGE_SIZE);
        }
        if dirty >= MAX_DIRTY {
            volume.sync_data()?;
            dirty = 0;
        }
    }
    Ok(volume.sync_data()?)
}
