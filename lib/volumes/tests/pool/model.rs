//! Random work on a pool, compared with a model that keeps each volume's sectors by themselves.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use volumes::{BLOCK, Io, Outcome, Pool};

use crate::disk::Disk;
use crate::*;

const SECTOR: u64 = 512;
/// Maps of every height have their ends near these blocks.
const PLACES: [u64; 6] = [0, 502, 1007, 254_014, 254_520, 128_024_062];

/// Each sector that is not zeros has the byte that fills it.
#[derive(Clone, Default)]
struct Volume {
    sectors: BTreeMap<u64, u8>,
    bytes: u64,
}

impl Volume {
    fn bytes_at(&self, offset: u64, length: u64) -> Vec<u8> {
        let sector = |number| [self.sectors.get(&number).copied().unwrap_or(0); SECTOR as usize];
        Vec::from_iter((offset / SECTOR..(offset + length) / SECTOR).map(sector)).into_flattened()
    }

    fn blocks(&self) -> BTreeSet<u64> {
        self.sectors.keys().map(|sector| sector * SECTOR / BLOCK * BLOCK).collect()
    }

    fn content(&self) -> Content {
        let block = |offset| (offset, self.bytes_at(offset, BLOCK.min(self.bytes - offset)));
        self.blocks().into_iter().map(block).collect()
    }

    /// Returns an offset and a length, which often are whole blocks.
    fn pick(&self, random: &mut Rng) -> (u64, u64) {
        let unit = if random.bool() { BLOCK } else { SECTOR };
        let place = PLACES[random.usize(..PLACES.len())] * BLOCK;
        let offset = (place + random.u64(..4 * BLOCK / unit) * unit) % self.bytes;
        (offset, (random.u64(1..=2 * BLOCK / unit) * unit).min(self.bytes - offset))
    }
}

struct Run {
    disk: Disk,
    pool: Pool,
    volumes: BTreeMap<String, Volume>,
    random: Rng,
}

impl Run {
    fn any(&mut self) -> String {
        self.random.choice(self.volumes.keys()).unwrap().clone()
    }

    /// A read beside a write of the same sectors may see either, but nothing else.
    fn batch(&mut self) {
        let mut plans = Vec::<(String, bool, u64, Vec<u8>)>::new();
        for _ in 0..self.random.usize(1..8) {
            let (name, write) = (self.any(), self.random.u8(..3) > 0);
            let (offset, length) = self.volumes[&name].pick(&mut self.random);
            plans.push((name, write, offset, vec![self.random.u8(1..200); length as usize]));
        }
        let mut requests = Vec::from_iter(plans.iter_mut().map(|(name, write, offset, data)| Io {
            volume: self.pool.key(name),
            write: *write,
            offset: *offset,
            data,
        }));
        let outcomes = self.pool.serve(&mut requests);
        assert!(outcomes[0] != Outcome::Later);
        let mut written = BTreeSet::new();
        for ((name, write, offset, data), outcome) in plans.iter().zip(&outcomes) {
            let sectors = offset / SECTOR..(offset + data.len() as u64) / SECTOR;
            if *write && *outcome == Outcome::Done {
                // The order of two writes to one sector is not defined, so the pool is asked.
                for sector in sectors {
                    let is_contested = !written.insert((name, sector));
                    let (mut found, offset) = ([data[0]; SECTOR as usize], sector * SECTOR);
                    if is_contested {
                        let volume = self.pool.key(name);
                        self.pool.serve(&mut [Io {
                            volume,
                            write: false,
                            offset,
                            data: &mut found,
                        }]);
                    }
                    self.volumes.get_mut(name).unwrap().sectors.insert(sector, found[0]);
                }
            }
        }
        for ((name, write, offset, data), outcome) in plans.iter().zip(outcomes) {
            assert!(matches!(outcome, Outcome::Done | Outcome::Zeros | Outcome::Later));
            for (sector, found) in (offset / SECTOR..).zip(data.chunks(SECTOR as usize)) {
                let found = if outcome == Outcome::Zeros { 0 } else { found[0] };
                let expected = self.volumes[name].sectors.get(&sector).copied().unwrap_or(0);
                let is_right =
                    found == expected || written.contains(&(name, sector)) && found < 200;
                assert!(*write || outcome == Outcome::Later || is_right, "{name} {sector}");
            }
        }
    }

    /// Every block that differs is in the difference, and an unmapped range is zeros.
    fn compare(&mut self, name: &str, since: &str) {
        let ranges = self.pool.all_ranges(alice(), name, Some(since)).unwrap();
        assert!(ranges.is_sorted_by(|one, next| one.offset + one.bytes <= next.offset));
        let (new, old) = (&self.volumes[name], &self.volumes[since]);
        for &offset in new.blocks().union(&old.blocks()).filter(|offset| **offset < new.bytes) {
            let range =
                ranges.iter().find(|it| (it.offset..it.offset + it.bytes).contains(&offset));
            let expected = match range {
                Some(range) if range.mapped => continue,
                Some(_) => vec![0; BLOCK as usize],
                None => old.bytes_at(offset, BLOCK),
            };
            assert!(new.bytes_at(offset, BLOCK) == expected, "{name} since {since} at {offset}");
        }
    }

    fn step(&mut self, number: usize) {
        let (name, other, new) = (self.any(), self.any(), format!("v{number}"));
        let volume = self.volumes[&name].clone();
        match self.random.u8(..20) {
            0..3 if self.volumes.len() < 24 => {
                self.pool.ask(&clone(&name, &new)).unwrap();
                self.volumes.insert(new, volume);
            }
            3 if name != other => {
                self.pool.ask(&revert(&other, &name)).unwrap();
                self.volumes.insert(other, volume);
            }
            4 | 5 if self.volumes.len() > 2 => {
                let volume = self.pool.volume(&name).handle();
                self.pool.ask(&Request::Delete { volume, wait: false }).unwrap();
                self.volumes.remove(&name);
            }
            6 => {
                self.pool.ask(&Request::Unreserve { name: name.clone() }).unwrap();
                let bytes = volume.bytes.max((PLACES[self.random.usize(..6)] + 5) * BLOCK + SECTOR);
                self.pool.ask(&resize(&name, bytes)).unwrap();
                self.volumes.insert(name, Volume { bytes, ..volume });
            }
            7 | 8 => {
                let [one, other] = [0, 1].map(|_| volume.pick(&mut self.random));
                let end =
                    if self.random.bool() { one.0 + one.1 } else { one.0.max(other.0 + other.1) };
                assert_eq!(self.pool.trim(&name, one.0..end), Outcome::Done);
                let sectors = &mut self.volumes.get_mut(&name).unwrap().sectors;
                sectors.retain(|sector, _| !(one.0..end).contains(&(sector * SECTOR)));
            }
            9 => self.pool = Pool::open(self.disk.clone()).unwrap(),
            10 | 11 => self.pool.reclaim().unwrap(),
            12 => self.compare(&name, &other),
            13 => assert!(self.pool.content(&name) == volume.content(), "{name}"),
            _ => self.batch(),
        }
    }
}

#[test]
fn random_work_leaves_every_volume_as_its_model_and_the_pool_clean() {
    for seed in 0..6 {
        let (sector, has_write_zeroes) = (if seed % 3 == 0 { 4096 } else { 512 }, seed % 2 == 0);
        let disk = Disk { sector, has_write_zeroes, is_recording: false, ..Disk::used(400) };
        // Two of the runs start from a converted volume, whose map is one extent.
        let bytes = 1009 * BLOCK + SECTOR;
        let mut pool = if seed < 4 {
            let mut pool = new_pool(&disk);
            pool.ask(&create("first", bytes)).map(|_| pool).unwrap()
        } else {
            conversion::write_format_1(&disk, &[("alice", "first", MIB, bytes, 0)]);
            disk.put(MIB, &vec![0; bytes.next_multiple_of(sector) as usize]);
            Pool::open(disk.clone()).unwrap()
        };
        pool.ask(&clone("first", "second")).unwrap();
        let volumes =
            ["first", "second"].map(|name| (name.into(), Volume { bytes, ..Volume::default() }));
        let mut run = Run { disk, pool, volumes: volumes.into(), random: Rng::with_seed(seed) };
        (0..400).for_each(|number| run.step(number));

        let mut pool = Pool::open(run.disk.clone()).unwrap();
        for (name, volume) in &run.volumes {
            assert!(pool.content(name) == volume.content(), "seed {seed}: {name}");
            let ranges = pool.all_ranges(alice(), name, None).unwrap();
            let mapped: u64 = ranges.iter().map(|range| range.bytes.next_multiple_of(BLOCK)).sum();
            assert_eq!(pool.volume(name).mapped_bytes, mapped);
        }
        pool.empty();
        let is_data = |sector: &[u8]| (1..200).contains(&sector[0]) && *sector == [sector[0]; 512];
        assert_eq!(run.disk.find(|piece| piece.chunks(512).any(is_data)), [0; 0], "seed {seed}");
    }
}
