//! Chooses the backend for a device, and says what is in the way when none will do.
//!
//! The choice is only advice, because Xen judges each link when it is made.

use xen_abi::{DomId, Info, sys};

use crate::device::{Device, Kind};
use crate::error::{Error, Result};

/// A backend that has a device's volume or its bridge.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub id: DomId,
    pub name: String,
    /// The constraint group of its guests, or `None` if it has no guests.
    pub group: Option<String>,
    /// That group is another Toolstack's, so no guest of this one is in it.
    pub is_foreign: bool,
    /// Xen has refused to link the device to it.
    pub is_refused: bool,
}

impl From<&Info> for Candidate {
    fn from(info: &Info) -> Self {
        Self {
            id: info.domid,
            name: info.name().into(),
            group: info.group().filter(|_| info.linked_guests > 0).map(String::from),
            is_foreign: info.is(sys::XOAR_STATE_other_group),
            is_refused: false,
        }
    }
}

/// Prefers a backend that serves the device's group already, which keeps the others free.
pub fn choose(device: &Device, candidates: &[Candidate]) -> Result<DomId> {
    let mut open = candidates.iter().filter(|it| !it.is_refused);
    let serving =
        open.clone().find(|it| !it.is_foreign && it.group.as_ref() == Some(&device.group));
    let chosen = serving.or_else(|| open.find(|it| it.group.is_none()));
    chosen.map(|it| it.id).ok_or_else(|| refusal(device, candidates))
}

/// Names the backends that are in the way and their groups, but never a guest.
fn refusal(device: &Device, candidates: &[Candidate]) -> Error {
    let guests = |group: Option<&str>| match group {
        Some("") => "untagged guests".to_owned(),
        Some(group) => format!("constraint group `{group}`"),
        None => "another constraint group".to_owned(),
    };
    let obstacles =
        candidates.iter().map(|Candidate { name, group, is_foreign, .. }| match group {
            Some(tag) if *is_foreign && *tag == device.group => format!(
                "{name} serves another Toolstack's group `{tag}`, which is not in the host's \
             shared_groups"
            ),
            _ => format!("{name} serves {}", guests(group.as_deref())),
        });
    Error::Constraint {
        device: device.to_string(),
        obstacles: Vec::from_iter(obstacles).join(", "),
        needed: match &device.kind {
            Kind::Disk { volume, .. } => format!("a BlkBack with volume {volume}"),
            Kind::Vif { bridge, .. } => format!("a NetBack with bridge {bridge}"),
        },
        group: guests(Some(&device.group)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(groups: &[Option<&str>]) -> Vec<Candidate> {
        let candidate = |(id, group): (DomId, &Option<&str>)| Candidate {
            id,
            name: format!("net{id}"),
            group: group.map(String::from),
            is_foreign: false,
            is_refused: false,
        };
        (0..).zip(groups).map(candidate).collect()
    }

    fn vif(group: &str) -> Device {
        let (mac, bridge) = ("00:16:3e:00:00:01".parse().unwrap(), "xenbr0".into());
        Device { kind: Kind::vif(mac, bridge), devid: 0, group: group.into() }
    }

    #[test]
    fn a_group_stays_together_and_never_joins_another() {
        let candidates = candidates(&[None, Some("red"), Some("blue"), Some("")]);
        let chosen = ["blue", "", "green"].map(|group| choose(&vif(group), &candidates).unwrap());
        assert_eq!(chosen, [2, 3, 0]);
    }

    #[test]
    fn another_toolstacks_tag_is_another_group() {
        let mut candidates = candidates(&[Some("blue"), None]);
        candidates[0].is_foreign = true;
        assert_eq!(choose(&vif("blue"), &candidates).unwrap(), 1);
    }

    #[test]
    fn a_refusal_says_what_is_in_the_way_and_what_would_do() {
        assert_eq!(
            choose(&vif("blue"), &candidates(&[Some("red"), Some("")])).unwrap_err().to_string(),
            "vif 0 has no backend: net0 serves constraint group `red`, net1 serves untagged \
             guests; it needs a NetBack with bridge xenbr0 that serves constraint group `blue` \
             or no guest"
        );
    }
}
