//! One stored guest. It keeps its disks and vifs as they were last plugged, and its MAC addresses.
//!
//! The config's text stays as its user wrote it. A changed list is an override, whose other
//! entries are still the user's words.

use serde::{Deserialize, Serialize};
use xoar_config::{Disk, Guest, Mac, Source, Vif};
use xoar_guests::device::{Bus, Device, random_mac};
use xoar_guests::guest::{quoted, quoted_list};

use crate::error::Result;

const DEFAULT_ORDER: u32 = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub config: String,
    pub overrides: Vec<String>,
    pub autostart: bool,
    pub order: u32,
}

fn key(bus: Bus) -> &'static str {
    match bus {
        Bus::Vbd => "disk",
        Bus::Vif => "vif",
    }
}

fn assignment(bus: Bus, specs: &[String]) -> String {
    format!("{}={}", key(bus), quoted_list(specs))
}

fn mac_in(spec: &str) -> Option<Mac> {
    spec.parse::<Vif>().ok()?.mac
}

fn with_mac(spec: &str, mac: Mac) -> String {
    match spec.trim().trim_end_matches(',') {
        _ if mac_in(spec).is_some() => spec.into(),
        "" => format!("mac={mac}"),
        others => format!("{others},mac={mac}"),
    }
}

/// Whether `spec` is in the place of `device`.
fn describes(spec: &str, device: &Device) -> bool {
    match device.mac() {
        Some(mac) => mac_in(spec) == Some(mac),
        None => spec.parse().is_ok_and(|disk: Disk| disk.number() == Ok(device.devid)),
    }
}

impl Definition {
    pub fn new(config: String, overrides: Vec<String>) -> Self {
        Self { config, overrides, autostart: false, order: DEFAULT_ORDER }
    }

    pub fn parse(&self) -> Result<Guest> {
        Ok(Guest::parse(&Source::new("config", &self.config), &self.overrides)?.value)
    }

    fn specs(&self, bus: Bus) -> Result<Vec<String>> {
        Ok(Guest::list(&Source::new("config", &self.config), &self.overrides, key(bus))?)
    }

    fn edit(&mut self, bus: Bus, edit: impl FnOnce(&mut Vec<String>) -> Result<()>) -> Result<()> {
        let before = self.specs(bus)?;
        let mut after = before.clone();
        edit(&mut after)?;
        if after != before {
            let outdated = assignment(bus, &before);
            self.overrides.retain(|text| *text != outdated);
            self.overrides.push(assignment(bus, &after));
        }
        Ok(())
    }

    /// Returns the MAC addresses of its vifs, in order.
    pub fn macs(&self) -> Vec<Option<Mac>> {
        self.specs(Bus::Vif).unwrap_or_default().iter().map(|spec| mac_in(spec)).collect()
    }

    /// Gives each vif that has no MAC address the one in its place in `earlier`, or a new one.
    pub fn fix_macs(&mut self, earlier: &[Option<Mac>]) -> Result<()> {
        let written = self.macs();
        self.edit(Bus::Vif, |specs| {
            for (index, spec) in specs.iter_mut().enumerate() {
                let former = earlier.get(index).filter(|mac| !written.contains(mac));
                *spec = with_mac(spec, former.copied().flatten().map_or_else(random_mac, Ok)?);
            }
            Ok(())
        })
    }

    /// Takes the MAC addresses out of its vifs.
    pub fn forget_macs(&mut self) -> Result<()> {
        let is_mac = |part: &&str| part.split_once('=').is_some_and(|(key, _)| key.trim() == "mac");
        let without =
            |spec: &str| Vec::from_iter(spec.split(',').filter(|it| !is_mac(it))).join(",");
        self.edit(Bus::Vif, |specs| {
            specs.iter_mut().for_each(|spec| *spec = without(spec));
            Ok(())
        })
    }

    /// Lets `redirect` change each path that means a volume, and a disk's backend. It is also given
    /// the disk's vdev, or else `kernel` or `ramdisk`.
    pub fn redirect(
        &mut self,
        redirect: impl Fn(&str, &mut String, &mut Option<String>),
    ) -> Result<()> {
        let before = self.parse()?;
        for (key, path) in [("kernel", before.kernel), ("ramdisk", before.ramdisk)] {
            let Some(old) = path else { continue };
            let mut new = old.clone();
            redirect(key, &mut new, &mut None);
            self.overrides.extend((new != old).then(|| format!("{key}={}", quoted(&new))));
        }
        let mut disks = before.disks.clone();
        disks.iter_mut().for_each(|it| redirect(&it.vdev, &mut it.target, &mut it.backend));
        self.edit(Bus::Vbd, |specs| {
            if disks != before.disks {
                *specs = disks.iter().map(Disk::to_spec).collect();
            }
            Ok(())
        })
    }

    /// Adds the device that was attached as `spec`.
    pub fn attach(&mut self, device: &Device, spec: &str) -> Result<()> {
        self.edit(device.bus(), |specs| {
            specs.retain(|other| !describes(other, device));
            specs.push(device.mac().map_or(spec.into(), |mac| with_mac(spec, mac)));
            Ok(())
        })?;
        // A later start would refuse a seventeenth device, for one.
        Ok(self.parse()?.runnable()?)
    }

    pub fn detach(&mut self, device: &Device) -> Result<()> {
        self.edit(device.bus(), |specs| {
            specs.retain(|other| !describes(other, device));
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use xoar_guests::device::Kind;

    fn stored(devices: &str) -> Definition {
        let config = format!("name = 'web'\r\nkernel = 'k'\r\n{devices} # as written");
        Definition { config, overrides: vec!["memory=64".into()], autostart: true, order: 1 }
    }

    fn disk(vdev: &str) -> Device {
        let kind = Kind::disk(vdev, "v", true);
        Device { kind, devid: Disk::number_of(vdev).unwrap(), group: String::new() }
    }

    #[test]
    fn plugging_changes_one_entry_and_leaves_one_override() {
        let mut web = stored("disk = ['/srv/root,raw,xvda,rw', 'phy:/dev/vg/swap,xvdb,w']");
        web.attach(&disk("xvdc"), "/srv/it's \"new\",raw,xvdc,rw").unwrap();
        web.detach(&disk("xvdb")).unwrap();
        web.detach(&disk("xvdz")).unwrap();
        let specs = web.specs(Bus::Vbd).unwrap();
        assert_eq!(specs, ["/srv/root,raw,xvda,rw", "/srv/it's \"new\",raw,xvdc,rw"]);
        assert_eq!(web.overrides.len(), 2);
    }

    #[test]
    fn a_vif_keeps_its_mac_address_also_when_its_config_is_replaced() {
        let vifs = "vif = ['', 'bridge=a,', 'mac=00:16:3e:00:00:01']";
        let mut web = stored(vifs);
        web.fix_macs(&[]).unwrap();
        let (first, macs) = (web.clone(), web.macs());
        assert!(macs.iter().all(Option::is_some) && macs[0] != macs[1], "{macs:?}");
        web.fix_macs(&[]).unwrap();
        assert_eq!(web, first);

        let mut again = stored(vifs);
        again.fix_macs(&macs).unwrap();
        assert_eq!(again, first);

        // The address that was third is written first, so the new third vif needs another.
        let mut moved = stored("vif = ['mac=00:16:3e:00:00:01', '', '']");
        moved.fix_macs(&macs).unwrap();
        assert_eq!(moved.macs()[..2], [macs[2], macs[1]]);
        assert_ne!(moved.macs()[2], macs[2]);
    }
}
