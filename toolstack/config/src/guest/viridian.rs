//! The Hyper-V interfaces that Xen offers a guest, as `xl` names them.

use vm_settings::qemu::Pc;

use super::reader::Reader;
use crate::unsupported::Verdict;
use crate::{Diagnostic, GuestType, spelling};

/// Each has the bit of Xen's `HVMPV_*` flag for it. That of `freq` turns it off.
const GROUPS: [&str; 13] = [
    "base",
    "freq",
    "time_ref_count",
    "reference_tsc",
    "hcall_remote_tlb_flush",
    "apic_assist",
    "crash_ctl",
    "synic",
    "stimer",
    "hcall_ipi",
    "ex_processor_masks",
    "no_vp_limit",
    "cpu_hotplug",
];
const DEFAULTS: [&str; 7] =
    ["base", "freq", "time_ref_count", "apic_assist", "crash_ctl", "no_vp_limit", "cpu_hotplug"];
const BASE: u32 = 1;
const FREQ: u32 = 2;

fn bits(groups: &[&str]) -> u32 {
    (0..).zip(GROUPS).filter(|(_, name)| groups.contains(name)).map(|(bit, _)| 1 << bit).sum()
}

/// Names the groups that a PC has.
pub fn groups(pc: &Pc) -> Vec<String> {
    let on = if pc.viridian == 0 { 0 } else { pc.viridian ^ FREQ };
    GROUPS.into_iter().filter(|name| on & bits(&[name]) != 0).map(String::from).collect()
}

impl Reader {
    /// Returns Xen's flags.
    pub(super) fn viridian(&mut self) -> Result<u32, Diagnostic> {
        let words = self.settings.strings("viridian")?;
        let (mut on, mut off) = (0, 0);
        for word in &words {
            let name = word.trim_start_matches('!');
            let group = match (name, name.parse::<u32>()) {
                (_, Ok(0)) => 0,
                ("defaults", _) | (_, Ok(_)) => bits(&DEFAULTS),
                ("all", _) => bits(&GROUPS),
                _ if GROUPS.contains(&name) => bits(&[name]),
                _ => {
                    let help =
                        spelling::one_of(name, ["defaults", "all"].into_iter().chain(GROUPS));
                    return Err(word.span.error(format!("unknown group `{name}`"), help));
                }
            };
            *(if word.starts_with('!') { &mut off } else { &mut on }) |= group;
        }
        on &= !off;
        let Some(first) = words.first().filter(|_| on != 0) else { return Ok(0) };
        if self.guest.kind != GuestType::Hvm {
            let help = "only a guest with type = \"hvm\" gets Hyper-V's interfaces; remove it";
            self.note(Verdict::passed_over("viridian", help), &first.span);
        } else if on & BASE == 0 {
            return Err(first.span.error("every other group needs `base`", "add it"));
        }
        // As in `xl`, the timers bring with them what they are built on.
        let implied =
            if on & bits(&["stimer"]) != 0 { bits(&["synic", "time_ref_count"]) } else { 0 };
        Ok((on | implied) ^ FREQ)
    }
}
