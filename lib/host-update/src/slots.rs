//! Which update each of the two slots holds, and what has become of it. GRUB and the host's
//! Toolstack share this as one sector, so each change is whole or absent after a power cut.
//!
//! ```text
//!        GRUB          its Toolstack      `xoar host confirm`
//!   new ─────► tried ───────────────► started ─────────────► good
//! ```
//!
//! GRUB starts only what is `new` or `good`. An update that stops anywhere in between is therefore
//! never started again, and the image that boots in its place writes down why.
//!
//! The sector is not trusted. It only chooses among updates whose signatures GRUB checks.

use std::collections::BTreeMap;

use crate::volume::environment_block;
use crate::{Error, Formats, Image, Report};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slot {
    #[default]
    A,
    B,
}

impl Slot {
    pub const ALL: [Self; 2] = [Self::A, Self::B];

    pub(crate) fn name(self) -> &'static str {
        ["a", "b"][self as usize]
    }

    fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    New,
    Tried,
    Started,
    Good,
    GivenUp(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The host booted, and GRUB did not try it.
    Unseen,
    /// GRUB could not verify it, or could not load it.
    Refused,
    /// GRUB started it, and its Toolstack never reached the disk.
    Failed,
    /// It came up, and the host was reset before its trial had ended.
    Interrupted,
    /// Its trial ran out.
    Unconfirmed,
    Withdrawn,
    /// The boot medium is newer.
    Superseded,
}

impl Status {
    const WORDS: [(Self, &str); 11] = [
        (Self::New, "new"),
        (Self::Tried, "tried"),
        (Self::Started, "started"),
        (Self::Good, "good"),
        (Self::GivenUp(Reason::Unseen), "unseen"),
        (Self::GivenUp(Reason::Refused), "refused"),
        (Self::GivenUp(Reason::Failed), "failed"),
        (Self::GivenUp(Reason::Interrupted), "interrupted"),
        (Self::GivenUp(Reason::Unconfirmed), "unconfirmed"),
        (Self::GivenUp(Reason::Withdrawn), "withdrawn"),
        (Self::GivenUp(Reason::Superseded), "superseded"),
    ];

    pub fn word(self) -> &'static str {
        Self::WORDS.iter().find(|entry| entry.0 == self).map_or("", |entry| entry.1)
    }

    fn from_word(word: &str) -> Option<Self> {
        Self::WORDS.iter().find(|entry| entry.1 == word).map(|entry| entry.0)
    }

    fn boots(self) -> bool {
        matches!(self, Self::New | Self::Good)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slots {
    /// The slot that GRUB looks at first, which has the newer update.
    first: Slot,
    updates: [Option<(Image, Status)>; 2],
    /// The latest boot whose report has been taken into account.
    boot_id: String,
}

impl Slots {
    /// Takes a slot that makes no sense as empty, as GRUB does.
    pub(crate) fn decode(sector: &[u8]) -> Self {
        let text = String::from_utf8_lossy(sector);
        let lines = text.lines().filter_map(|line| line.strip_prefix("xoar_")?.split_once('='));
        // Values that are short and plain can be shown, and always fit the sector again.
        let is_plain = |value: &str, most| {
            let plain = |c: char| c.is_ascii_alphanumeric() || "-:,".contains(c);
            value.len() <= most && value.chars().all(plain)
        };
        let values = BTreeMap::from_iter(lines);
        let value = |key: &str, most| values.get(key).copied().filter(|it| is_plain(it, most));
        let update = |slot: Slot| {
            let field = |suffix, most| value(&format!("{}{suffix}", slot.name()), most);
            let formats = Formats(field("_formats", Formats::MAX_BYTES)?.into());
            let image = Image { name: field("_image", 24)?.into(), formats };
            Some((image, Status::from_word(field("", 16)?)?))
        };
        Self {
            first: if value("first", 1) == Some("b") { Slot::B } else { Slot::A },
            updates: Slot::ALL.map(update),
            boot_id: value("boot", 32).unwrap_or_default().into(),
        }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut values =
            vec![("xoar_first".into(), self.first.name()), ("xoar_boot".into(), &self.boot_id)];
        for (slot, image, status) in self.all() {
            let key = |suffix| format!("xoar_{}{suffix}", slot.name());
            values.push((key(""), status.word()));
            values.push((key("_image"), &image.name));
            values.push((key("_formats"), &image.formats.0));
        }
        environment_block(values.iter().map(|(key, value): &(String, _)| (&**key, *value)))
    }

    /// Lists the updates, the newer one first.
    pub fn all(&self) -> impl Iterator<Item = (Slot, &Image, Status)> {
        [self.first, self.first.other()].into_iter().filter_map(|slot| {
            self.updates[slot as usize].as_ref().map(|(image, status)| (slot, image, *status))
        })
    }

    /// Returns the update that the next boot starts, unless that starts the medium's image.
    pub fn next(&self) -> Option<&Image> {
        self.all().find(|(_, _, status)| status.boots()).map(|(_, image, _)| image)
    }

    pub fn status(&self, slot: Slot) -> Option<Status> {
        self.updates[slot as usize].as_ref().map(|(_, status)| *status)
    }

    fn set(&mut self, slot: Slot, new: Status) {
        if let Some((_, status)) = &mut self.updates[slot as usize] {
            *status = new;
        }
    }

    /// Writes down what a boot has made of the updates. A second call in one boot does nothing.
    pub fn settle(&mut self, boot_id: &str, report: &Report, running: &Image) {
        if self.boot_id == boot_id {
            return;
        }
        self.boot_id = boot_id.into();
        for slot in Slot::ALL {
            let update = &mut self.updates[slot as usize];
            if report.slot == Some(slot) {
                let status = if report.is_trial { Status::Started } else { Status::Good };
                *update = Some((running.clone(), status));
            } else if let Some((image, status)) = update {
                *status = Status::GivenUp(match *status {
                    Status::GivenUp(reason) => reason,
                    _ if image.name <= report.medium.name => Reason::Superseded,
                    _ if report.refused.contains(&slot) => Reason::Refused,
                    Status::New => Reason::Unseen,
                    Status::Tried => Reason::Failed,
                    Status::Started => Reason::Interrupted,
                    Status::Good => continue,
                });
            }
        }
    }

    /// Empties a slot for an update, and keeps the one that a boot may need meanwhile.
    pub(crate) fn vacate(&mut self, running: Option<Slot>) -> Slot {
        let good = self.all().find(|(_, _, status)| *status == Status::Good).map(|it| it.0);
        let slot = running.or(good).map_or(self.first, Slot::other);
        self.updates[slot as usize] = None;
        running.into_iter().for_each(|running| self.set(running, Status::Good));
        slot
    }

    /// Has the next boot try an update, with the running image as its fallback.
    pub(crate) fn add(&mut self, slot: Slot, image: Image, running: Option<Slot>) {
        (self.first, self.updates[slot as usize]) = (slot, Some((image, Status::New)));
        if running.is_none() && self.status(slot.other()).is_some_and(Status::boots) {
            self.set(slot.other(), Status::GivenUp(Reason::Withdrawn));
        }
    }

    /// Ends the trial of the update in `slot` with that status, and says whether it has it now.
    pub fn end_trial(&mut self, slot: Slot, verdict: Status) -> bool {
        if self.status(slot) == Some(Status::Started) {
            self.set(slot, verdict);
        }
        self.status(slot) == Some(verdict)
    }

    /// Keeps an update from booting again.
    pub fn withdraw(&mut self, name: &str) -> Result<(), Error> {
        let is_it = |(_, image, status): &(Slot, &Image, Status)| {
            image.name == name && !matches!(status, Status::GivenUp(_))
        };
        let (slot, ..) = self.all().find(is_it).ok_or_else(|| Error::NoSuchUpdate(name.into()))?;
        self.set(slot, Status::GivenUp(Reason::Withdrawn));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::volume::SECTOR;

    const AFTER_MEDIUM: &str = "xoar.medium=3 xoar.formats=";

    fn image(name: &str) -> Image {
        Image { name: name.into(), formats: Formats("table:1".into()) }
    }

    /// Slot A has the good update 4, and slot B the update 5.
    fn slots(status: Status) -> Slots {
        let updates = [Some((image("4"), Status::Good)), Some((image("5"), status))];
        Slots { first: Slot::B, updates, boot_id: "earlier".into() }
    }

    fn after_boot(status: Status, words: &str) -> [&'static str; 2] {
        let mut slots = slots(status);
        slots.settle(
            "now",
            &Report::parse(&format!("{words} {AFTER_MEDIUM}")).unwrap(),
            &image("4"),
        );
        Slot::ALL.map(|slot| slots.status(slot).unwrap().word())
    }

    #[test]
    fn the_image_that_boots_says_why_another_did_not() {
        for (status, words, expected) in [
            (Status::New, "xoar.slot=", ["good", "unseen"]),
            (Status::Tried, "xoar.slot=a", ["good", "failed"]),
            (Status::Tried, "xoar.slot=a xoar.refused=b", ["good", "refused"]),
            (Status::Started, "xoar.slot=a", ["good", "interrupted"]),
            (Status::GivenUp(Reason::Unconfirmed), "xoar.slot=a", ["good", "unconfirmed"]),
            (Status::Good, "xoar.refused=ba", ["refused", "refused"]),
            (Status::Good, "xoar.medium=9 xoar.refused=ba", ["superseded", "superseded"]),
            (Status::Tried, "xoar.slot=b xoar.trial=1", ["good", "started"]),
        ] {
            assert_eq!(after_boot(status, words), expected, "{status:?} {words}");
        }
    }

    #[test]
    fn a_restart_of_the_toolstack_gives_up_no_update_that_waits() {
        let mut slots = slots(Status::New);
        slots.settle("earlier", &Report::parse(AFTER_MEDIUM).unwrap(), &image("3"));
        assert_eq!(slots.next(), Some(&image("5")));
    }

    #[test]
    fn the_fallback_of_an_update_is_the_image_that_took_it() {
        for (running, fallback) in [(Some(Slot::A), "4"), (Some(Slot::B), "5"), (None, "medium")] {
            let mut slots = slots(Status::Good);
            let slot = slots.vacate(running);
            assert!(slots.next().is_some());
            slots.add(slot, image("6"), running);
            assert_eq!(slots.next(), Some(&image("6")));
            slots.withdraw("6").unwrap();
            assert_eq!(slots.next().map_or("medium", |image| &image.name), fallback);
        }
    }

    #[test]
    fn a_trial_has_one_verdict() {
        let (mut slots, late) = (slots(Status::Started), Status::GivenUp(Reason::Unconfirmed));
        assert!(slots.end_trial(Slot::B, Status::Good) && slots.end_trial(Slot::B, Status::Good));
        assert!(!slots.end_trial(Slot::B, late));
        assert_eq!(slots.next(), Some(&image("5")));
    }

    #[test]
    fn whatever_is_read_from_the_sector_fits_it_again() {
        let long = Image { name: "1".repeat(24), formats: Formats("f".repeat(Formats::MAX_BYTES)) };
        let update = Some((long, Status::GivenUp(Reason::Interrupted)));
        let full =
            Slots { first: Slot::B, updates: [update.clone(), update], boot_id: "0".repeat(32) };
        let sector = full.encode();
        assert_eq!((sector.len(), Slots::decode(&sector)), (SECTOR, full));
        for (at, byte) in (0..SECTOR).flat_map(|at| [(at, b'\\'), (at, b'1'), (at, 0xff)]) {
            let mut damaged = sector.clone();
            damaged[at] = byte;
            assert_eq!(Slots::decode(&damaged).encode().len(), SECTOR);
        }
    }
}
