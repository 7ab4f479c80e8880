//! A pool whose records have been edited and given right checksums. Whatever they say, nothing
//! panics, hangs or goes outside the disk, and the table at the disk's start is never written over.

use std::sync::LazyLock;

use volumes::protocol::{Pair, Request};
use volumes::{BLOCK, Io, Outcome, Owner, Pool, UPDATES};

use crate::disk::{Disk, SECTOR, Sectors};

const WORDS: usize = SECTOR / 8 - 1;
/// An edit is the number of a word in two bytes, a way to change it, and a number.
const EDIT: usize = 11;
/// A volume may claim any size, so only this many steps of long work are taken.
const STEPS: usize = 8;

struct Sound {
    sectors: Sectors,
    /// Each word that is in use has its sector and its index, and so has the one after it.
    words: Vec<(u64, usize)>,
}

fn owner() -> Owner {
    Owner::named("a")
}

fn copy(source: &str, name: &str) -> Request {
    Request::Copy { pairs: vec![Pair::new(source, name)], read_only: false, complete: true }
}

fn create(name: &str, bytes: u64, reserved: bool) -> Request {
    Request::Create { name: name.into(), bytes, complete: true, reserved }
}

fn write(pool: &mut Pool, name: &str, offset: u64) {
    if let Ok((volume, _)) = pool.find(owner(), name) {
        pool.serve(&mut [Io { volume, write: true, offset, data: &mut [1; SECTOR] }]);
    }
}

static SOUND: LazyLock<Sound> = LazyLock::new(|| {
    let disk = Disk::default();
    let mut pool = Pool::format(disk.clone(), false).unwrap();
    for request in [create("one", 1 << 40, false), create(UPDATES, 2 * BLOCK, false)] {
        pool.run(owner(), &request).unwrap();
    }
    [0, BLOCK, 1 << 30].into_iter().for_each(|offset| write(&mut pool, "one", offset));
    pool.run(owner(), &copy("one", "two")).unwrap();
    write(&mut pool, "two", 0);
    // These bring a checkpoint, so that the records are in their pages.
    for number in 0..28 {
        pool.run(owner(), &create(&number.to_string(), 1, false)).unwrap();
        pool.delete(owner(), &number.to_string()).unwrap();
    }
    let sectors = disk.0.take();
    // A page's two copies are alike, and only the first is edited.
    let is_record = |(number, sector): &(&u64, &[u8; SECTOR])| {
        *number % 16 < 8 && sectors.get(&(*number + 8)) == Some(sector)
    };
    let used = |(&number, sector): (&u64, &[u8; SECTOR])| {
        let words = sector.as_chunks::<8>().0;
        let is_used = |index: &usize| {
            words[index.saturating_sub(1)..=*index].iter().any(|word| *word != [0; 8])
        };
        Vec::from_iter((0..WORDS).filter(is_used).map(|index| (number, index)))
    };
    let words = sectors.iter().filter(is_record).flat_map(used).collect();
    Sound { sectors, words }
});

fn edit(sectors: &mut Sectors, [low, high, way, number @ ..]: [u8; EDIT]) {
    let (sector, index) =
        SOUND.words[usize::from(u16::from_le_bytes([low, high])) % SOUND.words.len()];
    let mut bytes = sectors[&sector];
    let before = crc32fast::hash(&bytes[..8 * WORDS]);
    let (word, number) = (&mut bytes.as_chunks_mut().0[index], u64::from_le_bytes(number));
    let old = u64::from_le_bytes(*word);
    *word = [number, old ^ 1 << (number % 64), old.wrapping_add(number % 256), 0]
        [usize::from(way % 4)]
    .to_le_bytes();
    let change = (before ^ crc32fast::hash(&bytes[..8 * WORDS])).to_le_bytes();
    bytes[8 * WORDS..].iter_mut().zip(change).for_each(|(sum, change)| *sum ^= change);
    sectors.extend([(sector, bytes), (sector + 8, bytes)]);
}

pub fn open(input: &[u8]) {
    let mut sectors = SOUND.sectors.clone();
    input.as_chunks().0.iter().take(32).for_each(|bytes| edit(&mut sectors, *bytes));
    let disk = Disk::holding(sectors);
    let Ok(mut pool) = Pool::open(disk.clone()) else { return };
    let _ = pool.run(owner(), &Request::List { from: 0 });
    for request in [copy("two", "three"), create("four", 1, false), Request::Space] {
        let _ = pool.apply(owner(), 1, &request, &Unused);
    }
    for name in ["one", "two", "three", UPDATES] {
        let Ok((key, volume)) = pool.find(owner(), name) else { continue };
        [0, 1 << 35].into_iter().for_each(|offset| write(&mut pool, name, offset));
        let _ = (0..STEPS).find(|_| pool.discard(key, 512..3 * BLOCK) != Outcome::Later);
        let ranges = Request::Ranges { volume: volume.handle(), since: None, from: 0 };
        for request in [ranges, Request::Delete { volume: volume.handle(), wait: false }] {
            let _ = pool.apply(owner(), 2, &request, &Unused);
        }
    }
    (0..STEPS).for_each(|_| drop(pool.reclaim()));
    assert!(disk.0.borrow()[&1].starts_with(b"EFI PART"));
}

struct Unused;

impl volumes::Host for Unused {
    fn use_of(&self, _: volumes::Key) -> volumes::Use {
        volumes::Use::Unused
    }

    fn is_hosts_toolstack(&self) -> bool {
        true
    }
}

/// These edits change nothing until they are mutated.
pub fn seeds() -> Vec<Vec<u8>> {
    let idle = |number: usize| {
        let [low, high] = ((number * SOUND.words.len() / 64) as u16).to_le_bytes();
        [low, high, 2, 0, 0, 0, 0, 0, 0, 0, 0]
    };
    (0..16).map(|first| (first..64).step_by(16).flat_map(idle).collect()).collect()
}
