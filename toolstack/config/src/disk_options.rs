//! The keys of a disk that say how BlkBack serves it.

use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Serialize};

use crate::settings::choose;
use crate::size::{parse_size, show_size};
use crate::{Refusal, spec};

/// A lower limit would make one request wait for longer than a guest's drivers do.
const LEAST_BPS: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DiskOptions {
    /// The guest is not offered discard.
    pub no_discard: bool,
    /// The most requests in a second.
    pub iops: Option<NonZeroU32>,
    /// The most bytes in a second, read and written together.
    pub bps: Option<NonZeroU64>,
    /// A transaction has given the volume a guard. No spec can say this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub guarded: bool,
}

impl DiskOptions {
    pub(crate) const KEYS: [&str; 3] = ["discard", "iops", "bps"];

    /// Takes one of [`Self::KEYS`].
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Result<(), Refusal> {
        match key {
            "discard" => {
                let choices = [("on", false), ("1", false), ("off", true), ("0", true)];
                self.no_discard = choose(key, value, &choices)?;
            }
            "iops" => self.iops = Some(spec::parse(key, value, "500, or leave it out")?),
            _ => {
                let bytes = parse_size(value.strip_suffix("/s").unwrap_or(value)).ok();
                let refusal = || {
                    let help = format!("write bps=20M; the least is {}", show_size(LEAST_BPS));
                    Refusal::new(format!("`{value}` is not a valid bps"), help)
                };
                self.bps =
                    NonZeroU64::new(bytes.filter(|it| *it >= LEAST_BPS).ok_or_else(refusal)?);
            }
        }
        Ok(())
    }

    /// Returns the parts of a spec that give these options.
    pub fn words(self) -> impl Iterator<Item = String> {
        let discard = self.no_discard.then(|| "no-discard".into());
        let iops = self.iops.map(|count| format!("iops={count}"));
        let bps = self.bps.map(|bytes| format!("bps={}", show_size(bytes.get())));
        [discard, iops, bps].into_iter().flatten()
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

#[cfg(test)]
mod tests {
    use crate::Disk;

    #[test]
    fn the_options_are_read_and_written_back() {
        let disk: Disk = "data,raw,xvdb,ro,no-discard,iops=500,bps=20 MiB/s".parse().unwrap();
        assert_eq!(Vec::from_iter(disk.options.words()), ["no-discard", "iops=500", "bps=20M"]);
        assert_eq!(disk.to_spec().parse(), Ok(disk));
        assert!("data,raw,xvda,discard".parse::<Disk>().unwrap().options.is_default());
    }

    #[test]
    fn a_limit_that_would_have_no_effect_or_stop_the_disk_is_refused() {
        for (spec, why) in [
            ("data,raw,xvda,iops=0", "not a valid iops"),
            ("data,raw,xvda,iops=1k", "not a valid iops"),
            ("data,raw,xvda,bps=20", "not a valid bps"),
            ("data,raw,xvda,iops=1,iops=2", "given twice"),
            ("vdev=xvda,target=data,iops=500", "part of the target"),
        ] {
            assert!(spec.parse::<Disk>().unwrap_err().message.contains(why), "{spec}");
        }
    }
}
