//! Sets of the host's CPUs, in `xl`'s notation. The text may be a tenant's.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use xen_abi::sys::XOAR_MAX_CPUS;

use crate::Refusal;

/// A bit for each CPU, as Xen takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CpuSet(pub [u64; XOAR_MAX_CPUS as usize / 64]);

impl CpuSet {
    pub const ALL: Self = Self([u64::MAX; _]);
    const NONE: Self = Self([0; _]);

    fn has(&self, cpu: u32) -> bool {
        self.0[cpu as usize / 64] >> (cpu % 64) & 1 == 1
    }

    fn set(&mut self, cpu: u32, is_in: bool) {
        let word = &mut self.0[cpu as usize / 64];
        *word = *word & !(1 << (cpu % 64)) | u64::from(is_in) << (cpu % 64);
    }
}

/// Reads a list such as `0-3,8,^2` or `all,^0`, from left to right.
impl FromStr for CpuSet {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let last = XOAR_MAX_CPUS - 1;
        let refusal = |why| {
            let help = format!("write all, or numbers up to {last} as in \"0-3,8,^2\"");
            Refusal::new(format!("`{}` {why}", text.escape_debug()), help)
        };
        let number = |word: &str| word.trim().parse().ok().filter(|cpu| *cpu <= last);
        let mut set = Self::NONE;
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let range = item.strip_prefix('^').unwrap_or(item);
            let (first, end) = range.split_once('-').unwrap_or((range, range));
            let bounds =
                if item == "all" { Some((0, last)) } else { number(first).zip(number(end)) };
            let (first, end) = bounds
                .filter(|(first, end)| first <= end)
                .ok_or_else(|| refusal("is not a list of CPUs"))?;
            (first..=end).for_each(|cpu| set.set(cpu, range == item));
        }
        if set == Self::NONE { Err(refusal("leaves no CPU")) } else { Ok(set) }
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if *self == Self::ALL {
            return f.write_str("all");
        }
        let cpus = Vec::from_iter((0..XOAR_MAX_CPUS).filter(|cpu| self.has(*cpu)));
        let ranges = cpus.chunk_by(|one, next| one + 1 == *next).map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        });
        f.write_str(&Vec::from_iter(ranges).join(","))
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for CpuSet {
    type Error = Refusal;

    fn try_from(text: String) -> Result<Self, Refusal> {
        text.parse()
    }
}

/// The CPUs of a guest's vCPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Affinity {
    Same(CpuSet),
    /// A vCPU beyond the list has all CPUs.
    Each(Vec<CpuSet>),
}

impl Default for Affinity {
    fn default() -> Self {
        Self::Same(CpuSet::ALL)
    }
}

impl Affinity {
    pub fn of(&self, vcpu: u32) -> CpuSet {
        match self {
            Self::Same(set) => *set,
            Self::Each(sets) => sets.get(vcpu as usize).copied().unwrap_or(CpuSet::ALL),
        }
    }

    /// Changes one of a guest's `count` vCPUs, or all of them.
    pub fn pin(&mut self, vcpu: Option<u32>, set: CpuSet, count: u32) {
        let new = |other| if vcpu.is_none_or(|it| it == other) { set } else { self.of(other) };
        let sets = Vec::from_iter((0..count).map(new));
        *self = if sets.iter().all(|it| *it == set) { Self::Same(set) } else { Self::Each(sets) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_xl_reads_it_and_written_in_its_shortest_form() {
        for (text, shortest) in [
            ("all", "all"),
            ("0-255", "all"),
            ("2-7,^4", "2-3,5-7"),
            (" 64 , 0 - 1,63,", "0-1,63-64"),
            ("all,^0", "1-255"),
            ("^3,3", "3"),
        ] {
            assert_eq!(text.parse::<CpuSet>().unwrap().to_string(), shortest);
        }
        for text in ["", "^1", "1,^1", "^all", "256", "3-1", "-1", "1-", "x", "0-99999999999"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }

    #[test]
    fn pinning_one_vcpu_leaves_the_others() {
        let ([one, two], mut affinity) =
            (["1", "2"].map(|it| it.parse().unwrap()), Affinity::default());
        affinity.pin(None, one, 3);
        affinity.pin(Some(1), two, 3);
        assert_eq!(affinity, Affinity::Each(vec![one, two, one]));
        affinity.pin(Some(1), one, 3);
        assert_eq!(affinity, Affinity::Same(one));
    }
}
