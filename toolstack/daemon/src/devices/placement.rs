//! Which backend a device should try first, and what to say when none will do.
//!
//! This is only advice: Xen judges each link when it is made.

use xen_abi::DomId;

use super::{Device, Kind};
use crate::error::{Error, refusal};

/// A backend as Xen describes it.
#[derive(Clone, Debug)]
pub struct Backend {
    pub domid: DomId,
    pub name: String,
    /// The group of its guests; `None` if it has none.
    pub group: Option<String>,
    /// That tag is another Toolstack's, so no guest of this one is in the group.
    pub foreign: bool,
}

impl From<&xen_abi::Info> for Backend {
    fn from(info: &xen_abi::Info) -> Self {
        let group = info.group().filter(|_| info.linked_guests > 0).map(String::from);
        let foreign = info.is(xen_abi::sys::XOAR_STATE_other_group);
        Self { domid: info.domid, name: info.name().into(), group, foreign }
    }
}

/// Those that can serve `group`. The ones that do already come first, to keep the others free.
pub fn rank<'a>(backends: &'a [Backend], group: &str) -> impl Iterator<Item = &'a Backend> {
    let serving = backends.iter().filter(move |b| !b.foreign && b.group.as_deref() == Some(group));
    serving.chain(backends.iter().filter(|backend| backend.group.is_none()))
}

/// Names the backends that are in the way and their groups, but never a guest.
pub fn refuse(device: &Device, backends: &[Backend]) -> Error {
    let guests = |group: Option<&str>| match group {
        Some("") => "untagged guests".to_owned(),
        Some(group) => format!("constraint group `{group}`"),
        None => "another constraint group".to_owned(),
    };
    let taken = backends.iter().map(|Backend { name, group, foreign, .. }| match group {
        Some(tag) if *foreign && *tag == device.group => format!(
            "{name} serves another Toolstack's group `{tag}`, which is not in the host's \
             shared_groups"
        ),
        _ => format!("{name} serves {}", guests(group.as_deref())),
    });
    let needed = match &device.kind {
        Kind::Disk { volume, .. } => format!("a BlkBack with volume {volume}"),
        Kind::Vif { bridge, .. } => format!("a NetBack with bridge {bridge}"),
    };
    refusal!(
        Constraint,
        "{device} has no backend: {}; it needs {needed} that serves {} or no guest",
        taken.collect::<Vec<_>>().join(", "),
        guests(Some(&device.group)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backends(groups: &[Option<&str>]) -> Vec<Backend> {
        let backend = |(domid, group): (DomId, &Option<&str>)| Backend {
            domid,
            name: format!("net{domid}"),
            group: group.map(String::from),
            foreign: false,
        };
        (0..).zip(groups).map(backend).collect()
    }

    #[test]
    fn a_group_stays_together_and_never_joins_another() {
        let backends = backends(&[None, Some("red"), Some("blue"), Some("")]);
        let ranked = |group| rank(&backends, group).map(|b| b.domid).collect::<Vec<_>>();
        assert_eq!(ranked("blue"), [2, 0]);
        assert_eq!(ranked(""), [3, 0]);
        assert_eq!(ranked("green"), [0]);
    }

    #[test]
    fn another_toolstacks_tag_is_another_group() {
        let mut backends = backends(&[Some("blue"), None]);
        backends[0].foreign = true;
        assert_eq!(rank(&backends, "blue").map(|b| b.domid).collect::<Vec<_>>(), [1]);
    }

    #[test]
    fn a_refusal_says_what_is_in_the_way_and_what_would_do() {
        let mac = "00:16:3e:00:00:01".parse().unwrap();
        let kind = Kind::Vif {
            mac,
            bridge: "xenbr0".into(),
            ip: vec![],
            permit: vec![],
            model: Default::default(),
        };
        let device = Device { kind, devid: 0, backend: 0, group: "blue".into() };
        assert_eq!(
            refuse(&device, &backends(&[Some("red"), Some("")])).to_string(),
            "vif 0 has no backend: net0 serves constraint group `red`, net1 serves untagged \
             guests; it needs a NetBack with bridge xenbr0 that serves constraint group `blue` \
             or no guest"
        );
    }
}
