//! The pool, on disks in memory.

mod controller;
mod conversion;
mod damage;
mod direct;
mod disk;
mod format;
mod guards;
mod model;
mod power_cuts;
mod requests;
mod scale;
mod shares;

use std::collections::BTreeMap;

use disk::Disk;
use volumes::protocol::{Answer, Pair, Request};
use volumes::{BLOCK, Error, Host, Io, Key, Outcome, Owner, Pool, Progress, Use};

const MIB: u64 = 1 << 20;

/// Every volume is in the given use.
struct Busy(Use);

impl Host for Busy {
    fn use_of(&self, _: Key) -> Use {
        self.0
    }

    fn is_hosts_toolstack(&self) -> bool {
        true
    }
}

fn alice() -> Owner {
    Owner::named("alice")
}

fn bob() -> Owner {
    Owner::named("bob")
}

fn create(name: &str, bytes: u64) -> Request {
    Request::Create { name: name.into(), bytes, complete: true, reserved: false }
}

fn reserve(name: &str, bytes: u64) -> Request {
    Request::Create { name: name.into(), bytes, complete: true, reserved: true }
}

fn resize(name: &str, bytes: u64) -> Request {
    Request::Resize { name: name.into(), bytes }
}

fn pairs(names: &[(&str, &str)]) -> Vec<Pair> {
    names.iter().map(|(source, target)| Pair::new(source, target)).collect()
}

fn snapshot(source: &str, name: &str) -> Request {
    Request::Copy { pairs: pairs(&[(source, name)]), read_only: true, complete: true }
}

fn clone(source: &str, name: &str) -> Request {
    Request::Copy { pairs: pairs(&[(source, name)]), read_only: false, complete: true }
}

fn revert(name: &str, source: &str) -> Request {
    Request::Revert { pairs: pairs(&[(source, name)]), consume: false }
}

fn pattern(bytes: usize) -> Vec<u8> {
    (1..=251).collect::<Vec<u8>>().repeat(bytes / 251 + 1)[..bytes].to_vec()
}

/// Only the blocks that are not zeros, by their offsets.
type Content = BTreeMap<u64, Vec<u8>>;

/// What Alice does.
trait Alice {
    fn pool(&mut self) -> &mut Pool;

    fn ask(&mut self, request: &Request) -> Result<Answer, Error> {
        self.pool().run(alice(), request)
    }

    /// Carries out a request that has the same id each time, and frees what it has left.
    fn repeat(&mut self, request: &Request) {
        let pool = self.pool();
        while let Progress::Unfinished { .. } =
            pool.apply(alice(), 7, request, &Busy(Use::Unused)).unwrap()
        {
            pool.reclaim().unwrap();
        }
        while pool.is_freeing().unwrap() {
            pool.reclaim().unwrap();
        }
    }

    fn volume(&mut self, name: &str) -> volumes::Volume {
        self.pool().find(alice(), name).unwrap().1
    }

    fn key(&mut self, name: &str) -> Key {
        self.pool().find(alice(), name).unwrap().0
    }

    fn deletion(&mut self, name: &str) -> Request {
        Request::Delete { volume: self.volume(name).handle(), wait: true }
    }

    fn put(&mut self, name: &str, bytes: u64) {
        self.pool().import(alice(), name, bytes, &pattern(bytes as usize)[..]).unwrap();
    }

    fn get(&mut self, name: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.pool().export(alice(), name, &mut bytes).unwrap();
        bytes
    }

    fn content(&mut self, name: &str) -> Content {
        let mut content = Content::new();
        let keep = |offset: u64, data: &[u8]| {
            let blocks = (offset..).step_by(BLOCK as usize).zip(data.chunks(BLOCK as usize));
            let blocks = blocks.filter(|(_, data)| *data != &[0; BLOCK as usize][..data.len()]);
            content.extend(blocks.map(|(offset, data)| (offset, data.to_vec())));
            Ok(())
        };
        self.pool().read_mapped(alice(), name, keep).unwrap();
        content
    }

    fn write(&mut self, name: &str, offset: u64, bytes: &[u8]) -> Outcome {
        let volume = self.key(name);
        self.pool().serve(&mut [Io { volume, write: true, offset, data: &mut bytes.to_vec() }])[0]
    }

    fn trim(&mut self, name: &str, range: std::ops::Range<u64>) -> Outcome {
        let volume = self.key(name);
        let mut outcomes = std::iter::repeat_with(|| self.pool().discard(volume, range.clone()));
        outcomes.find(|outcome| *outcome != Outcome::Later).unwrap()
    }

    fn used(&mut self) -> u64 {
        self.pool().space(alice()).unwrap().used
    }

    /// Deletes every volume, and checks that nothing is left in use.
    fn empty(&mut self) {
        let pool = self.pool();
        for owner in pool.owners().unwrap() {
            for volume in pool.volumes(owner).unwrap() {
                pool.run(owner, &Request::Delete { volume: volume.handle(), wait: true }).unwrap();
            }
        }
        self.repeat(&Request::Space);
        let space = self.pool().space(alice()).unwrap();
        assert_eq!((space.used, space.free), (0, space.size));
    }
}

impl Alice for Pool {
    fn pool(&mut self) -> &mut Pool {
        self
    }
}

fn new_pool(disk: &Disk) -> Pool {
    Pool::format(disk.clone(), false).unwrap()
}
