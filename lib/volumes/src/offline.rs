//! Whole requests, imports and exports on a disk file that no BlkBack has open.

use std::io::{Read, Write};

use crate::medium::{chunks, is_zero};
use crate::protocol::{Answer, Finish, Handle, Request};
use crate::random::random_id;
use crate::{Error, Extent, Host, Medium, Owner, Progress, Table, Use};

/// A disk file that nothing else uses.
struct Offline;

impl Host for Offline {
    fn use_of(&self, _: &Extent) -> Use {
        Use::Unused
    }

    fn should_pause(&self) -> bool {
        false
    }
}

impl<M: Medium> Table<M> {
    /// Carries out a whole request.
    pub fn run(&mut self, owner: Owner, request: &Request) -> Result<Answer, Error> {
        let id = random_id()?;
        loop {
            if let Progress::Done(answer) = self.apply(owner, id, request, &Offline)? {
                return Ok(answer);
            }
        }
    }

    pub fn delete(&mut self, owner: Owner, name: &str) -> Result<(), Error> {
        let volume = Handle { name: name.into(), id: self.find(owner, name)?.id };
        self.run(owner, &Request::Delete { volume, wait: true }).map(drop)
    }

    /// Makes a volume of the next `bytes` bytes of `content`.
    pub fn import(
        &mut self,
        owner: Owner,
        name: &str,
        bytes: u64,
        mut content: impl Read,
    ) -> Result<(), Error> {
        let create = Request::Create { name: name.into(), bytes, complete: false, reserved: true };
        self.run(owner, &create)?;
        let Extent { id, offset, .. } = *self.find(owner, name)?;
        let medium = &mut self.gpt.medium;
        for (offset, length) in chunks(offset, bytes) {
            let mut buffer = vec![0; length.next_multiple_of(medium.sector_size() as usize)];
            content.read_exact(&mut buffer[..length])?;
            if !is_zero(&buffer) {
                medium.write_at(offset, &buffer)?;
            }
        }
        let volume = Handle { name: name.into(), id };
        let volumes = vec![Finish { volume, bytes: None, stamp: None, read_only: false }];
        self.run(owner, &Request::Finish { volumes }).map(drop)
    }

    pub fn export(&mut self, owner: Owner, name: &str, mut sink: impl Write) -> Result<(), Error> {
        let Extent { offset, bytes, .. } = *self.find_complete(owner, name)?;
        let medium = &mut self.gpt.medium;
        for (offset, length) in chunks(offset, bytes) {
            let mut buffer = vec![0; length.next_multiple_of(medium.sector_size() as usize)];
            medium.read_at(offset, &mut buffer)?;
            sink.write_all(&buffer[..length])?;
        }
        Ok(())
    }
}
