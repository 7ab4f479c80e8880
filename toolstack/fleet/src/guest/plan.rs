//! Turns a Guest into its sizes and its config. A tenant wrote the Guest, so it names no volume,
//! backend, address or permit, and its text reaches the config only in quotes.

use std::collections::BTreeMap;

use kube::ResourceExt;
use xoar_config::{quoted, quoted_list};

use crate::names::{self, Identity, MAX_NAMESPACE_AND_NAME, group_tag, image_volume};
use crate::resources::{Format, Guest, Place, Source};

pub struct Plan<'a> {
    guest: &'a Guest,
    source: &'a Source,
    pub memory_mib: u64,
    /// The first is the clone of the image.
    pub disk_bytes: Vec<u64>,
}

/// Reads a size such as `512Mi` as MiB.
fn mib(field: &str, size: &str) -> Result<u64, String> {
    let in_unit = |(unit, shift): (&str, u32)| {
        Some(u64::from(size.strip_suffix(unit)?.parse::<u32>().ok()?) << shift)
    };
    let mib = [("Mi", 0), ("Gi", 10), ("Ti", 20)].into_iter().find_map(in_unit);
    mib.filter(|mib| (1..=1 << 30).contains(mib)).ok_or_else(|| {
        format!("{field} is {size:?}; write a size such as 512Mi or 20Gi, up to 1024Ti")
    })
}

impl<'a> Plan<'a> {
    pub fn new(guest: &'a Guest, source: &'a Source) -> Result<Self, String> {
        let (spec, image_mib) = (&guest.spec, source.size_bytes.div_ceil(1 << 20));
        let length = guest.namespace().unwrap_or_default().len() + guest.name_any().len();
        if length > MAX_NAMESPACE_AND_NAME {
            return Err(format!(
                "its namespace and its name have {length} characters together, and \
                 {MAX_NAMESPACE_AND_NAME} fit the name of a VM"
            ));
        }
        let root = spec.disk.as_ref().map_or(Ok(image_mib), |size| mib("disk", size))?;
        if root < image_mib {
            return Err(format!(
                "its disk has {root}Mi, and the Image {} needs {image_mib}Mi",
                spec.image
            ));
        }
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if let Some(bridge) = spec.bridges.iter().flatten().find(|it| !it.chars().all(is_plain)) {
            return Err(format!("{bridge:?} cannot be a bridge's name"));
        }
        let data = spec.data_disks.iter().map(|size| mib("a data disk", size));
        let disk_bytes = [Ok(root)].into_iter().chain(data).map(|mib| mib.map(|mib| mib << 20));
        let (disk_bytes, memory_mib) =
            (disk_bytes.collect::<Result<_, _>>()?, mib("memory", &spec.memory)?);
        Ok(Self { guest, source, memory_mib, disk_bytes })
    }

    /// Refuses what any host would, before the Guest takes a place.
    pub fn check(&self) -> Result<(), String> {
        let (netback, blkback) = ("netback".into(), "blkback".into());
        let config = self.config(&Place { netback, blkback, ..Place::default() });
        let parsed = xoar_config::Guest::parse(&xoar_config::Source::new("config", &config), &[]);
        let parsed = parsed.map_err(|error| format!("{}; {}", error.message, error.help))?;
        parsed.value.runnable().map_err(|refusal| refusal.to_string())
    }

    /// What a Toolstack wants to find free beside the guest's own memory.
    pub fn overhead_mib(&self) -> u64 {
        self.guest.spec.vcpus + self.memory_mib.div_ceil(256)
    }

    pub fn disk_mib(&self) -> u64 {
        self.disk_bytes.iter().sum::<u64>() >> 20
    }

    pub fn node_selector(&self) -> BTreeMap<String, String> {
        let bridges = self.guest.spec.bridges.iter().flatten();
        let bridges = bridges.map(|bridge| (names::bridge_label(bridge), String::new()));
        self.guest.spec.node_selector.clone().into_iter().chain(bridges).collect()
    }

    pub fn config(&self, Place { netback, blkback, .. }: &Place) -> String {
        let (id, spec, image) = (Identity::of(self.guest), &self.guest.spec, &self.source.spec);
        let group =
            group_tag(self.guest).map(|tag| format!(",constraint_group={tag}")).unwrap_or_default();
        let disks = ('a'..='z').take(self.disk_bytes.len()).enumerate().map(|(index, letter)| {
            format!("backend={blkback}{group},vdev=xvd{letter},access=rw,target={}", id.disk(index))
        });
        let bridges = match &spec.bridges {
            Some(bridges) => bridges.iter().map(|bridge| format!(",bridge={bridge}")).collect(),
            None => vec![String::new()],
        };
        let vifs = bridges.iter().enumerate().map(|(index, bridge)| {
            format!("backend={netback}{group},mac={}{bridge}", id.mac(index))
        });
        let mut settings = vec![
            ("name", quoted(&id.vm)),
            ("uuid", quoted(&id.uid)),
            ("type", quoted("pvh")),
            ("memory", self.memory_mib.to_string()),
            ("vcpus", spec.vcpus.to_string()),
            ("disk", quoted_list(&Vec::from_iter(disks))),
            ("vif", quoted_list(&Vec::from_iter(vifs))),
        ];
        settings.extend(
            image
                .boot_files()
                .map(|(key, file)| (key, quoted(&image_volume(file, Format::Raw, blkback)))),
        );
        settings.extend(image.kernel.is_none().then(|| ("bootloader", quoted("pygrub"))));
        let cmdline = format!("{} {}", image.cmdline, spec.cmdline);
        settings.extend(
            Some(cmdline.trim()).filter(|it| !it.is_empty()).map(|it| ("cmdline", quoted(it))),
        );
        if spec.user_data.is_some() || !spec.ssh_keys.is_empty() {
            settings.push(("hostname", quoted(&self.guest.name_any())));
            let user_data = spec.user_data.as_ref().map(|it| it.trim_start_matches('\u{feff}'));
            settings.extend(user_data.map(|text| ("user_data", quoted(text))));
            settings.extend(
                (!spec.ssh_keys.is_empty()).then(|| ("ssh_keys", quoted_list(&spec.ssh_keys))),
            );
        }
        settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn guest(namespace: &str, mut spec: Value) -> Guest {
        (spec["memory"], spec["vcpus"]) = ("1Gi".into(), 1.into());
        let uid = "0000000a-0000-4000-8000-000000000000";
        let metadata = json!({"namespace": namespace, "name": "web", "uid": uid});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn parsed(guest: &Guest) -> Result<xoar_config::Guest, String> {
        let source = Source { size_bytes: 1, ..Source::default() };
        let plan = Plan::new(guest, &source)?;
        plan.check()?;
        let config =
            plan.config(&Place { netback: "n".into(), blkback: "b".into(), ..Place::default() });
        Ok(xoar_config::Guest::parse(&xoar_config::Source::new("", &config), &[]).unwrap().value)
    }

    #[test]
    fn a_tenants_text_stays_text_in_its_config() {
        let text = "#\"'\r\ndisk = ['theirs,raw,xvdb,rw']\n\\";
        let config = parsed(&guest("blue", json!({"userData": text, "group": text}))).unwrap();
        assert_eq!(config.disks.len(), 1);
        assert!(config.cloud.unwrap().secrets.user_data.unwrap().contains("theirs"));
        let refusal = parsed(&guest("blue", json!({"bridges": ["xenbr0,permit=router"]})));
        assert!(refusal.unwrap_err().contains("cannot be a bridge's name"));
        // The command line reads a file for this, and the controller must not.
        assert!(parsed(&guest("blue", json!({"userData": "/etc/hostname"}))).is_err());
    }

    #[test]
    fn the_same_guest_in_two_namespaces_shares_no_name_disk_or_group() {
        let [a, b] =
            ["blue", "red"].map(|it| parsed(&guest(it, json!({"group": "prod"}))).unwrap());
        assert!(a.name != b.name && a.disks[0].target != b.disks[0].target);
        assert_ne!(a.disks[0].constraint_group, b.disks[0].constraint_group);
        assert_eq!(a.disks[0].constraint_group, a.vifs[0].constraint_group);
    }
}
