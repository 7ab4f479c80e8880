//! A guest's part of its host: its memory and vCPUs, how far they can grow, and its share of the
//! CPUs. All of it but `maxvcpus` can change while the guest runs.

use domain_builder::{EMULATED_MIB, MAX_GROWTH, MAX_MEMORY_MIB, MAX_VCPUS};
use serde::{Deserialize, Serialize};

use super::cpus::{Affinity, CpuSet};
use super::reader::Reader;
use crate::syntax::Value;
use crate::unsupported::Verdict;
use crate::{Diagnostic, Guest, GuestType, Located, Refusal, settings};

/// As in `xl`.
const DEFAULT_MEMORY_MIB: u32 = 32;
/// The least that the Builder lays a domain out in.
const MIN_MEMORY_MIB: u32 = 2;
/// OVMF unpacks itself into the guest's memory.
const MIN_UEFI_MEMORY_MIB: u32 = 128;
/// What the shim is built for.
const MAX_PV_VCPUS: u32 = 32;
/// Credit2's.
const DEFAULT_WEIGHT: u32 = 256;
const MAX_WEIGHT: u32 = u16::MAX as u32;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Schedule {
    pub weight: u32,
    /// In percent of one CPU, and 0 for none.
    pub cap: u32,
    pub cpus: Affinity,
    pub cpus_soft: Affinity,
}

impl Default for Schedule {
    fn default() -> Self {
        let (cap, cpus, cpus_soft) = Default::default();
        Self { weight: DEFAULT_WEIGHT, cap, cpus, cpus_soft }
    }
}

impl Guest {
    pub fn memory(&self) -> u32 {
        self.memory_mib.or(self.max_memory_mib).unwrap_or(DEFAULT_MEMORY_MIB)
    }

    pub fn max_memory(&self) -> u32 {
        self.max_memory_mib.unwrap_or(self.memory())
    }

    pub fn vcpu_count(&self) -> u32 {
        self.vcpus.unwrap_or(1)
    }

    pub fn max_vcpu_count(&self) -> u32 {
        self.max_vcpus.unwrap_or(self.vcpu_count())
    }

    /// The cap that Xen is to hold the guest to. Nothing stops a guest from starting all of its
    /// `maxvcpus`, so one that should have fewer gets no more time than those could use.
    pub fn enforced_cap(&self) -> u32 {
        let online = (self.vcpu_count() < self.max_vcpu_count()).then(|| 100 * self.vcpu_count());
        let asked = Some(self.schedule.cap).filter(|cap| *cap != 0);
        online.into_iter().chain(asked).min().unwrap_or(0)
    }

    /// Whether a host can give the guest its sizes and its schedule.
    pub fn check_shares(&self) -> Result<(), Refusal> {
        let (memory, maxmem) = (self.memory(), self.max_memory());
        let (vcpus, maxvcpus) = (self.vcpu_count(), self.max_vcpu_count());
        let least = match self.nvram() {
            Some(_) => MIN_UEFI_MEMORY_MIB,
            None => MIN_MEMORY_MIB + if self.kind == GuestType::Hvm { EMULATED_MIB } else { 0 },
        };
        let most_vcpus = if self.kind == GuestType::Pv { MAX_PV_VCPUS } else { MAX_VCPUS };
        let vcpu_range = || format!("this type of guest has 1 to {most_vcpus}");
        let (message, help) = if !(least..=MAX_MEMORY_MIB).contains(&memory) {
            ("`memory` is out of range", format!("give {least} to {MAX_MEMORY_MIB} MiB"))
        } else if maxmem > MAX_MEMORY_MIB {
            ("`maxmem` is out of range", format!("give at most {MAX_MEMORY_MIB} MiB"))
        } else if maxmem < memory {
            ("`memory` is above `maxmem`", format!("they would be {memory} and {maxmem} MiB"))
        } else if maxmem > MAX_GROWTH * memory {
            let help = format!(
                "it can be {MAX_GROWTH} times as much, and they would be {maxmem} and {memory} MiB"
            );
            ("`maxmem` is too far above `memory`", help)
        } else if !(1..=most_vcpus).contains(&vcpus) {
            ("`vcpus` is out of range", vcpu_range())
        } else if maxvcpus > most_vcpus {
            ("`maxvcpus` is out of range", vcpu_range())
        } else if maxvcpus < vcpus {
            (
                "`vcpus` is above `maxvcpus`",
                format!("give at most {maxvcpus}, or create the guest with a higher maxvcpus"),
            )
        } else if !(1..=MAX_WEIGHT).contains(&self.schedule.weight) {
            ("`cpu_weight` is out of range", format!("give 1 to {MAX_WEIGHT}"))
        } else if self.schedule.cap > 100 * maxvcpus {
            (
                "`cap` is out of range",
                format!("give at most {}, which is 100 for each vCPU", 100 * maxvcpus),
            )
        } else {
            return Ok(());
        };
        Err(Refusal::new(message, help))
    }
}

impl Reader {
    pub fn shares(&mut self) -> Result<(), Diagnostic> {
        (self.guest.memory_mib, self.guest.max_memory_mib) = self.size("memory", "maxmem")?;
        (self.guest.vcpus, self.guest.max_vcpus) = self.size("vcpus", "maxvcpus")?;
        let weight = self.settings.count("cpu_weight")?.map_or(DEFAULT_WEIGHT, |it| it.value);
        let cap = self.settings.text("cap")?.map_or(Ok(0), |cap| {
            settings::number("cap", cap.trim()).map_err(|refusal| refusal.at(&cap.span))
        })?;
        let (cpus, cpus_soft) = (self.affinity("cpus")?, self.affinity("cpus_soft")?);
        self.guest.schedule = Schedule { weight, cap, cpus, cpus_soft };
        Ok(())
    }

    fn size(
        &mut self,
        key: &'static str,
        most: &'static str,
    ) -> Result<(Option<u32>, Option<u32>), Diagnostic> {
        match (self.settings.count(key)?, self.settings.count(most)?) {
            (Some(size), Some(limit)) if limit.value < size.value => {
                let (message, help) =
                    (format!("`{most}` is below `{key}`"), format!("remove {most}"));
                Err(limit.span.error(message, help).against(&size.span))
            }
            (size, limit) => Ok((size.map(|it| it.value), limit.map(|it| it.value))),
        }
    }

    /// A string is for every vCPU, and a list has an item for each.
    fn affinity(&mut self, key: &'static str) -> Result<Affinity, Diagnostic> {
        match self.settings.value(key) {
            None => Ok(Affinity::default()),
            Some(Located { value: Value::List(items), .. }) => {
                let sets = items.into_iter().take(MAX_VCPUS as usize);
                sets.map(|item| self.cpu_set(key, item))
                    .collect::<Result<_, _>>()
                    .map(Affinity::Each)
            }
            Some(text) => self.cpu_set(key, text).map(Affinity::Same),
        }
    }

    fn cpu_set(&mut self, key: &str, value: Located<Value>) -> Result<CpuSet, Diagnostic> {
        let Located { value, span } = settings::text(&format!("an item of {key}"), value)?;
        if value.contains("node") {
            let help = "a Toolstack knows no NUMA nodes; list their CPUs";
            self.note(Verdict::passed_over(&format!("{key} = {value:?}"), help), &span);
            return Ok(CpuSet::ALL);
        }
        // Old files say this for any CPU.
        if value.trim().is_empty() {
            return Ok(CpuSet::ALL);
        }
        value.parse().map_err(|refusal: Refusal| refusal.at(&span))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Source;

    fn read(settings: &str) -> Guest {
        let text = format!("name='a'; type='pvh'; kernel='k'; {settings}");
        Guest::parse(&Source::new("test", &text), &[]).unwrap().value
    }

    #[test]
    fn each_limit_refuses_just_past_its_edge() {
        for (good, bad, said) in [
            ("memory=64; maxmem=2048", "memory=64; maxmem=2049", "too far above"),
            ("maxmem=1048576", "memory=99999; maxmem=1048577", "`maxmem` is out of range"),
            ("maxvcpus=128", "maxvcpus=129", "`maxvcpus` is out of range"),
            ("type='pv'; maxvcpus=32", "type='pv'; maxvcpus=33", "1 to 32"),
            ("cpu_weight=65535", "cpu_weight=65536", "1 to 65535"),
            ("maxvcpus=2; cap=200", "maxvcpus=2; cap=201", "at most 200"),
        ] {
            assert_eq!(read(good).runnable(), Ok(()), "{good}");
            let refusal = read(bad).runnable().unwrap_err().to_string();
            assert!(refusal.contains(said), "{refusal}");
        }
    }

    #[test]
    fn offline_vcpus_bring_no_time() {
        let caps = ["vcpus=2", "vcpus=2; cap=150", "vcpus=2; maxvcpus=4", "maxvcpus=4; cap=150"];
        assert_eq!(caps.map(|settings| read(settings).enforced_cap()), [0, 150, 200, 100]);
    }

    #[test]
    fn a_list_of_cpus_has_an_item_for_each_vcpu() {
        let Schedule { cpus, cpus_soft, .. } = read("cpus=[2, '3-4']; cpus_soft=5").schedule;
        assert_eq!([0, 1, 2].map(|vcpu| cpus.of(vcpu).to_string()), ["2", "3-4", "all"]);
        assert_eq!(cpus_soft.of(7).to_string(), "5");
    }
}
