//! Whole requests, imports and exports on disks that no BlkBack has open.

use std::io::{Read, Write};

use crate::medium::{Buffer, CHUNK, chunks, is_zero};
use crate::protocol::{Answer, Finish, Identity, Range, Request};
use crate::random::random_id;
use crate::{
    BLOCK, Controller, Error, Host, Io, Key, Medium, Outcome, Owner, Pool, Progress, Use, Volume,
};

struct Offline;

impl Host for Offline {
    fn use_of(&self, _: Key) -> Use {
        Use::Unused
    }

    fn is_hosts_toolstack(&self) -> bool {
        true
    }
}

impl<M> Controller<M> {
    /// The disks' serial numbers are `0`, `1` and so on.
    pub fn of(disks: impl IntoIterator<Item = M>) -> Self {
        let identity =
            |index: usize| Identity { model: String::new(), serial: index.to_string(), bytes: 0 };
        Self(disks.into_iter().enumerate().map(|(index, disk)| (identity(index), disk)).collect())
    }
}

impl Pool {
    /// Opens a pool that has only this disk.
    pub fn open(disk: impl Medium + Clone + 'static) -> Result<Self, Error> {
        Controller::of([disk]).open()
    }

    /// As [`Self::open`], but makes a pool on a blank disk, or with `erase` on any that has none.
    pub fn format(disk: impl Medium + Clone + 'static, erase: bool) -> Result<Self, Error> {
        Controller::of([disk]).init(erase, Some("0"))
    }

    /// Carries out a whole request.
    pub fn run(&mut self, owner: Owner, request: &Request) -> Result<Answer, Error> {
        let id = random_id()?;
        loop {
            match self.apply(owner, id, request, &Offline)? {
                Progress::Done(answer) => return Ok(answer),
                Progress::Unfinished { .. } => self.reclaim()?,
            }
        }
    }

    /// Returns an owner's volumes in the order of their names, including the unfinished ones.
    pub fn volumes(&mut self, owner: Owner) -> Result<Vec<Volume>, Error> {
        let (mut all, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let Answer::List(page) = self.run(owner, &Request::List { from })? else { break };
            all.extend(page.items);
            next = page.next;
        }
        all.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    pub fn delete(&mut self, owner: Owner, name: &str) -> Result<(), Error> {
        let volume = self.find(owner, name)?.1.handle();
        self.run(owner, &Request::Delete { volume, wait: true }).map(drop)
    }

    /// Makes a volume of the next `bytes` bytes of `content`. Its blocks of zeros take no room.
    pub fn import(
        &mut self,
        owner: Owner,
        name: &str,
        bytes: u64,
        mut content: impl Read,
    ) -> Result<(), Error> {
        let create = Request::Create { name: name.into(), bytes, complete: false, reserved: false };
        self.run(owner, &create)?;
        let ((key, volume), mut buffer) = (self.find(owner, name)?, Buffer::default());
        for (offset, length) in chunks(0, bytes) {
            let chunk = buffer.take(length.next_multiple_of(BLOCK as usize));
            chunk[length..].fill(0);
            content.read_exact(&mut chunk[..length])?;
            let blocks = (offset..).step_by(BLOCK as usize).zip(chunk.chunks_mut(BLOCK as usize));
            let blocks = blocks.filter(|(_, data)| !is_zero(data));
            let mut writes = Vec::from_iter(blocks.map(|(offset, data)| Io {
                volume: key,
                write: true,
                offset,
                data,
            }));
            self.serve_all(owner, &mut writes)?;
        }
        self.run(owner, &Request::Finish { volumes: vec![Finish::of(&volume)] }).map(drop)
    }

    /// Carries out every request, and gives a read of unmapped blocks its zeros.
    pub fn serve_all(&mut self, owner: Owner, mut requests: &mut [Io]) -> Result<(), Error> {
        while !requests.is_empty() {
            for outcome in self.serve(requests) {
                match outcome {
                    Outcome::Done => {}
                    Outcome::Zeros => requests[0].data.fill(0),
                    Outcome::Later => break,
                    Outcome::Full { .. } => {
                        let available = self.space(owner)?.available;
                        return Err(Error::Full {
                            wanted: requests[0].data.len() as u64,
                            available,
                        });
                    }
                    Outcome::Failed => {
                        let place = requests[0].offset;
                        return Err(Error::Io(format!(
                            "the volume is damaged or out of reach at byte {place}"
                        )));
                    }
                }
                requests = &mut requests[1..];
            }
        }
        Ok(())
    }

    /// Returns all ranges of a volume that are mapped, or that differ from the volume `since`.
    pub fn all_ranges(
        &mut self,
        owner: Owner,
        name: &str,
        since: Option<&str>,
    ) -> Result<Vec<Range>, Error> {
        let mut handle = |name| self.find(owner, name).map(|(_, volume)| volume.handle());
        let (volume, since) = (handle(name)?, since.map(handle).transpose()?);
        let (mut all, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let request = Request::Ranges { volume: volume.clone(), since: since.clone(), from };
            let Answer::Ranges(page) = self.run(owner, &request)? else { break };
            all.extend(page.items);
            next = page.next;
        }
        Ok(all)
    }

    /// Passes a volume's mapped bytes to `sink`, each piece with its offset, in ascending order.
    pub fn read_mapped(
        &mut self,
        owner: Owner,
        name: &str,
        mut sink: impl FnMut(u64, &[u8]) -> std::io::Result<()>,
    ) -> Result<(), Error> {
        let (volume, mut buffer) = (self.find(owner, name)?.0, Buffer::default());
        for range in self.all_ranges(owner, name, None)? {
            for (offset, length) in chunks(range.offset, range.bytes) {
                let data = buffer.take(length);
                self.serve_all(owner, &mut [Io { volume, write: false, offset, data }])?;
                sink(offset, data)?;
            }
        }
        Ok(())
    }

    /// Writes all bytes of a volume that is complete.
    pub fn export(&mut self, owner: Owner, name: &str, mut sink: impl Write) -> Result<(), Error> {
        let (volume, zeros, mut done) = (self.find(owner, name)?.1, vec![0; CHUNK as usize], 0);
        if !volume.complete {
            return Err(Error::Incomplete(name.into()));
        }
        let mut write = |offset: u64, data: &[u8]| {
            chunks(done, offset - done)
                .try_for_each(|(_, length)| sink.write_all(&zeros[..length]))?;
            done = offset + data.len() as u64;
            sink.write_all(data)
        };
        self.read_mapped(owner, name, &mut write)?;
        Ok(write(volume.bytes, &[])?)
    }
}
