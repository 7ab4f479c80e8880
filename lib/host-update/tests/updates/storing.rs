//! What the host's Toolstack refuses, and what a power cut leaves of the volume.

use std::cell::{Cell, RefCell};
use std::io;

use host_update::{Disk, Error, HEAD_BYTES, Label, Slot, Status, Volume};

use crate::{HOST, OTHER_KEY, SLOTS, label, store, update, update_with};

/// A disk that keeps its writes as a list, and loses power after some of them and of its flushes.
#[derive(Clone, Default)]
struct Fragile {
    writes: RefCell<Vec<(u64, Vec<u8>)>>,
    flushed: Cell<usize>,
    steps_left: Cell<Option<usize>>,
}

impl Fragile {
    fn step(&self) -> io::Result<()> {
        let Some(left) = self.steps_left.get() else { return Ok(()) };
        self.steps_left.set(Some(left.checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?));
        Ok(())
    }

    /// Returns the disk with each choice of the writes that were not flushed.
    fn outcomes(&self) -> Vec<Self> {
        let writes = self.writes.borrow();
        let (safe, unsure) = writes.split_at(self.flushed.get());
        let outcome = |choice: usize| {
            let kept = unsure.iter().enumerate().filter(|(index, _)| choice >> index & 1 == 1);
            let writes = safe.iter().chain(kept.map(|(_, write)| write)).cloned().collect();
            Self { writes: RefCell::new(writes), ..Self::default() }
        };
        (0..1 << unsure.len()).map(outcome).collect()
    }
}

impl Disk for &Fragile {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        buffer.fill(0);
        for (at, bytes) in self.writes.borrow().iter() {
            let start = offset.max(*at);
            let end = (offset + buffer.len() as u64).min(at + bytes.len() as u64);
            if start < end {
                let within = |base: u64| (start - base) as usize..(end - base) as usize;
                buffer[within(offset)].copy_from_slice(&bytes[within(*at)]);
            }
        }
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.step().map(|()| self.writes.borrow_mut().push((offset, bytes.into())))
    }

    fn flush(&self) -> io::Result<()> {
        self.step().map(|()| self.flushed.set(self.writes.borrow().len()))
    }
}

fn install(disk: &Fragile, name: &str, running: Option<Slot>) -> Result<(), Error> {
    let mut volume = Volume::open(disk, label())?;
    store(&mut volume, &update(name), running)?;
    let (slot, image, _) = volume.slots().all().next().unwrap();
    let report = host_update::Report { slot: Some(slot), is_trial: true, ..Default::default() };
    let image = image.clone();
    volume.change(|slots| {
        slots.settle(name, &report, &image);
        Ok(())
    })?;
    volume.change(|slots| Ok(slots.end_trial(slot, Status::Good))).map(drop)
}

#[test]
fn a_power_cut_at_any_point_leaves_whole_updates_and_the_last_good_one() {
    let before = Fragile::default();
    for (name, running, former) in
        [("4", None, None), ("5", Some(Slot::A), Some("4")), ("6", Some(Slot::B), Some("5"))]
    {
        for steps in 0.. {
            let disk = before.clone();
            disk.steps_left.set(Some(steps));
            let is_done = install(&disk, name, running).is_ok();
            for disk in disk.outcomes() {
                let volume = Volume::open(&disk, label()).unwrap();
                for (slot, image, _) in volume.slots().all() {
                    let mut found = update(&image.name);
                    (&disk).read(SLOTS[slot as usize], &mut found).unwrap();
                    assert!(found == update(&image.name), "{name} after {steps} steps");
                }
                let next = volume.slots().next().map(|image| &*image.name);
                assert!(next == Some(name) || next == former && !is_done, "{name} {steps}");
            }
            if is_done {
                break;
            }
        }
        install(&before, name, running).unwrap();
    }
}

#[test]
fn a_bad_update_is_refused_with_its_cause_and_never_boots() {
    let good = update("4");
    let flipped = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
    for (bytes, cause) in [
        (Vec::new(), "no update"),
        (vec![0; 2 * HEAD_BYTES], "no update"),
        (update_with(HOST, "4", &OTHER_KEY, ""), "not signed with the key"),
        (flipped(1), "changed or damaged"),
        (flipped(100), "changed or damaged"),
        (flipped(HEAD_BYTES - 1), "changed or damaged"),
        (flipped(HEAD_BYTES), "changed or damaged"),
        (flipped(good.len() - 1), "changed or damaged"),
        ([&good[..], b"more"].concat(), "changed or damaged"),
        (good[..good.len() - 1].into(), "cut short"),
    ] {
        let disk = Fragile::default();
        let error = store(&mut Volume::open(&disk, label()).unwrap(), &bytes, None).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(Volume::open(&disk, label()).unwrap().slots().next(), None);
    }
}

#[test]
fn other_data_is_left_alone_and_another_mediums_updates_are_forgotten() {
    let disk = Fragile::default();
    (&disk).write(1080, b"\x53\xef").unwrap();
    assert!(matches!(Volume::open(&disk, label()), Err(Error::ForeignVolume)));
    assert_eq!(disk.writes.borrow().len(), 1);

    let disk = Fragile::default();
    install(&disk, "4", None).unwrap();
    for _ in 0..2 {
        assert_eq!(Volume::open(&disk, Label::new(&[2; 32])).unwrap().slots().next(), None);
    }
}
