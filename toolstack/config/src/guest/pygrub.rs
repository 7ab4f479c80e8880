//! What a config tells pygrub: `kernel`, `ramdisk`, the command line and `bootloader_args`.

use serde::{Deserialize, Serialize};

use super::reader::Reader;
use crate::syntax::Value;
use crate::unsupported::Verdict;
use crate::{Diagnostic, Located, settings};

/// These only change what pygrub prints.
const HARMLESS: [&str; 5] = ["-q", "--quiet", "-i", "--interactive", "--debug"];

/// What GRUB starts in place of its menu's default. The paths are on the guest's own disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pygrub {
    pub kernel: Option<String>,
    pub ramdisk: Option<String>,
    pub entry: Option<String>,
}

impl Pygrub {
    /// As the items of `bootloader_args`.
    pub fn options(&self) -> impl Iterator<Item = String> {
        let options =
            [("kernel", &self.kernel), ("ramdisk", &self.ramdisk), ("entry", &self.entry)];
        options
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)))
    }
}

impl Reader {
    /// As in `xl`, these override the keys of the same meaning.
    pub(super) fn bootloader_args(&mut self, is_pygrub: bool) -> Result<(), Diagnostic> {
        let key = "bootloader_args";
        let Some(Located { value, span }) = self.settings.value(key) else { return Ok(()) };
        let words: Vec<String> = match value {
            Value::Text(text) => text.split_whitespace().map(String::from).collect(),
            Value::List(items) => {
                let words = items.into_iter().map(|item| Ok(settings::text(key, item)?.value));
                words.collect::<Result<_, Diagnostic>>()?
            }
        };
        let mut words = words.iter().map(String::as_str).filter(|word| !HARMLESS.contains(word));
        while let Some(word) = words.next() {
            if !is_pygrub {
                let help = "it goes with bootloader = \"pygrub\"; remove it";
                self.note(Verdict::passed_over(key, help), &span);
                break;
            }
            let (option, value) = match word.split_once('=') {
                Some((option, value)) => (option, Some(value.into())),
                None => (word, words.next().map(String::from)),
            };
            match (option, value) {
                ("--kernel", value @ Some(_)) => self.guest.pygrub.kernel = value,
                ("--ramdisk", value @ Some(_)) => self.guest.pygrub.ramdisk = value,
                ("--entry", value @ Some(_)) => self.guest.pygrub.entry = value,
                ("--args", value @ Some(_)) => self.guest.cmdline = value,
                _ => {
                    let help = "give --kernel, --ramdisk, --args or --entry, each with a value";
                    self.note(Verdict::refused(&format!("{key} {word}"), help), &span);
                }
            }
        }
        Ok(())
    }
}
