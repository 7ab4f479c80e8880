//! What the boot medium says of its choice. It comes from GRUB through the command lines of the
//! Bootstrapper and of the host's Toolstack, and is trusted.

use crate::{Formats, Image, Slot};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The medium's own image.
    pub medium: Image,
    /// Where the running image is, unless it is the medium's.
    pub slot: Option<Slot>,
    /// Whether this is an update's first boot.
    pub is_trial: bool,
    /// The slots that GRUB tried first, and could not verify or load.
    pub refused: Vec<Slot>,
}

impl Report {
    /// The words with which a start script passes GRUB's variables on.
    pub const WORDS: &str = "xoar.medium=$xoar_medium xoar.formats=$xoar_formats \
                             xoar.slot=$xoar_slot xoar.trial=$xoar_trial xoar.refused=$xoar_refused";

    /// Returns `None` if no medium has started this image.
    pub fn parse(command_line: &str) -> Option<Self> {
        let value = |key: &str| {
            let mut words = command_line.split_whitespace();
            words.find_map(|word| word.strip_prefix("xoar.")?.strip_prefix(key)?.strip_prefix('='))
        };
        let names = |key, slot: &Slot| value(key).is_some_and(|it| it.contains(slot.name()));
        Some(Self {
            medium: Image {
                name: value("medium")?.into(),
                formats: Formats(value("formats")?.into()),
            },
            slot: Slot::ALL.into_iter().find(|slot| names("slot", slot)),
            is_trial: value("trial") == Some("1"),
            refused: Slot::ALL.into_iter().filter(|slot| names("refused", slot)).collect(),
        })
    }
}
