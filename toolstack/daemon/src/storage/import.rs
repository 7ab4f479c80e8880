//! Fills a new volume from a client's stream, which is not trusted.

use std::io::Read;
use std::os::unix::fs::FileExt;

use ring::digest::{Context, SHA256};
use volumes::Origin;
use xen_abi::{Info, PAGE_SIZE};
use xoar_api::extents::{self, Decoder, Piece};
use xoar_api::{ImportQuery, Volume};

use super::unfinished::{Filling, expect_leftovers};
use crate::Toolstack;
use crate::error::{Result, refusal};

/// How much of an import may wait in this VM's small memory.
const MAX_DIRTY: usize = 8 << 20;

impl Toolstack {
    pub fn import_volume(
        &self,
        name: &str,
        query: &ImportQuery,
        length: u64,
        content: &mut impl Read,
    ) -> Result<Volume> {
        let unreadable = |error| refusal!(Invalid, "{error}");
        let backend = self.first_blkback(query.backend.as_deref())?;
        let origin = query.path.as_deref().map(Origin::imported).unwrap_or_default();
        let import = |size, next: &mut dyn FnMut() -> Result<Option<Piece>>| {
            Ok(self
                .describe_volume(&backend, self.fill_volume(&backend, name, size, origin, next)?))
        };
        if query.extents {
            if query.sha256.is_some() {
                return Err(refusal!(
                    Invalid,
                    "extents end in their own SHA-256; leave out sha256"
                ));
            }
            let mut stream = Decoder::new(content).map_err(unreadable)?;
            return import(stream.size(), &mut || stream.extent().map_err(unreadable));
        }
        let (mut pieces, mut hash) = (extents::pieces(content), Context::new(&SHA256));
        import(length, &mut || {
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
    pub(super) fn fill_volume(
        &self,
        backend: &Info,
        name: &str,
        size: u64,
        origin: Origin,
        next: impl FnMut() -> Result<Option<Piece>>,
    ) -> Result<volumes::Volume> {
        let (_filling, mut client) = (Filling::begin(name), self.change_volumes(backend)?);
        let volume = client.begin_import(name, size).inspect_err(|_| expect_leftovers())?;
        let finish = || {
            fill(&self.attach_own(backend.domid, name, true)?.file, next)?;
            if origin != Origin::default() {
                client.set_origin(&volume, origin)?;
            }
            Ok(client.finish_import(&volume)?)
        };
        // The first failure is the one to report.
        finish().inspect_err(|_| client.delete(&volume).unwrap_or_else(|_| expect_leftovers()))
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
