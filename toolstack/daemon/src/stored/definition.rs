//! One stored guest. It keeps its disks and vifs as they were last plugged, and its [`Identity`].
//!
//! The config's text stays as its user wrote it. A changed list is an override, whose other
//! entries are still the user's words.

use manifest::{Change, Manifest};
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xoar_api::DefineGuest;
use xoar_config::{Application, Checked, Disk, Guest, Mac, PRIVATE_ROLE, Refusal, Source, Vif};
use xoar_config::{add_override, allow_entries, quoted, quoted_list, rule_refusal};
use xoar_guests::device::{Bus, Device, random_mac, random_uuid};

use crate::error::Result;

const DEFAULT_ORDER: u32 = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub config: String,
    pub overrides: Vec<String>,
    pub autostart: bool,
    pub order: u32,
}

/// What the host chooses for a guest whose config does not, and keeps when that config changes.
#[derive(Default)]
pub struct Identity {
    /// Those of its vifs, in order.
    macs: Vec<Option<Mac>>,
    uuid: Option<Uuid>,
    /// The volume of its UEFI variables, if that is not named after the guest.
    nvram: Option<String>,
}

impl From<&xoar_guests::guest::Guest> for Identity {
    fn from(guest: &xoar_guests::guest::Guest) -> Self {
        let macs = guest.devices.iter().filter_map(Device::mac).map(Some).collect();
        Self { macs, uuid: guest.config.uuid, nvram: guest.config.nvram.clone() }
    }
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
        None => Disk::number_in(spec) == Some(device.devid),
    }
}

impl Definition {
    pub fn new(DefineGuest { config, overrides }: DefineGuest) -> Self {
        Self { config, overrides, autostart: false, order: DEFAULT_ORDER }
    }

    fn read(&self) -> Result<Checked<Guest>> {
        Ok(Guest::parse(&Source::new("config", &self.config), &self.overrides)?)
    }

    pub fn parse(&self) -> Result<Guest> {
        Ok(self.read()?.value)
    }

    pub fn warnings(&self) -> Result<Vec<String>> {
        Ok(self.read()?.warnings.iter().map(|it| format!("{}; {}", it.message, it.help)).collect())
    }

    /// Returns the config if a host can run it as the guest of that name.
    pub fn check(&self, name: &str) -> Result<Guest> {
        let guest = self.parse()?;
        guest.runnable()?;
        if guest.name != name {
            let message = format!("the new config is that of `{}`, not `{name}`", guest.name);
            let refusal = Refusal::new(message, "`xoar rename` changes a guest's name");
            return Err(xoar_guests::Error::BadArgument(refusal).into());
        }
        Ok(guest)
    }

    /// Adds overrides to the config of the guest called `name`.
    pub fn amend(&mut self, name: &str, overrides: &[String]) -> Result<()> {
        let identity = self.identity();
        overrides.iter().for_each(|text| add_override(&mut self.overrides, text));
        self.check(name)?;
        self.keep(&identity)
    }

    /// Its UEFI variables stay in the volume that they are in.
    pub fn rename(&mut self, name: &str) {
        if let Some(nvram) = self.parse().ok().and_then(|guest| guest.nvram()) {
            self.set("nvram", &nvram);
        }
        self.set("name", name);
    }

    fn set(&mut self, key: &str, text: &str) {
        add_override(&mut self.overrides, &format!("{key}={}", quoted(text)));
    }

    pub fn identity(&self) -> Identity {
        let Guest { uuid, nvram, .. } = self.parse().unwrap_or_default();
        Identity { macs: self.macs(), uuid, nvram }
    }

    /// Takes from `earlier` what the config leaves open, and chooses what is still missing.
    pub fn keep(&mut self, earlier: &Identity) -> Result<()> {
        let guest = self.parse()?;
        if guest.uuid.is_none() {
            self.set("uuid", &earlier.uuid.map_or_else(random_uuid, Ok)?.to_string());
        }
        if let (Some(nvram), None, Some(_)) = (&earlier.nvram, &guest.nvram, guest.nvram()) {
            self.set("nvram", nvram);
        }
        self.fix_macs(&earlier.macs)
    }

    fn specs(&self, bus: Bus) -> Result<Vec<String>> {
        Ok(Guest::list(&Source::new("config", &self.config), &self.overrides, key(bus))?)
    }

    fn edit(&mut self, bus: Bus, edit: impl FnOnce(&mut Vec<String>) -> Result<()>) -> Result<()> {
        let before = self.specs(bus)?;
        let mut after = before.clone();
        edit(&mut after)?;
        if after != before {
            add_override(&mut self.overrides, &assignment(bus, &after));
        }
        Ok(())
    }

    /// Returns the MAC addresses of its vifs, in order.
    fn macs(&self) -> Vec<Option<Mac>> {
        self.specs(Bus::Vif).unwrap_or_default().iter().map(|spec| mac_in(spec)).collect()
    }

    /// Gives each vif that has no MAC address the one in its place in `earlier`, or a new one.
    fn fix_macs(&mut self, earlier: &[Option<Mac>]) -> Result<()> {
        let written = self.macs();
        self.edit(Bus::Vif, |specs| {
            for (index, spec) in specs.iter_mut().enumerate() {
                let former = earlier.get(index).filter(|mac| !written.contains(mac));
                *spec = with_mac(spec, former.copied().flatten().map_or_else(random_mac, Ok)?);
            }
            Ok(())
        })
    }

    /// Makes it the config of a copy, which has a UUID and MAC addresses of its own. Its UEFI
    /// variables start blank, unless [`Self::redirect`] is to give it a copy of those.
    pub fn make_distinct(&mut self, has_nvram: bool) -> Result<()> {
        self.autostart = false;
        self.set("uuid", &random_uuid()?.to_string());
        if !has_nvram && self.parse()?.nvram.is_some() {
            self.set("nvram", "");
        }
        let is_mac = |part: &&str| part.split_once('=').is_some_and(|(key, _)| key.trim() == "mac");
        let without =
            |spec: &str| Vec::from_iter(spec.split(',').filter(|it| !is_mac(it))).join(",");
        self.edit(Bus::Vif, |specs| {
            specs.iter_mut().for_each(|spec| *spec = without(spec));
            Ok(())
        })
    }

    /// Lets `redirect` change each path that means a volume, and a disk's backend. It is also given
    /// the disk's vdev, or else `kernel`, `ramdisk`, `nvram`, `private` or `base`.
    pub fn redirect(
        &mut self,
        redirect: impl Fn(&str, &mut String, &mut Option<String>),
    ) -> Result<()> {
        let before = self.parse()?;
        for (key, old) in before.other_volumes().filter(|(key, _)| *key != PRIVATE_ROLE) {
            let mut new = old.clone();
            redirect(key, &mut new, &mut None);
            if new != old {
                self.set(key, &new);
            }
        }
        let mut after = before.clone();
        for path in after.private.iter_mut().flat_map(Application::volumes) {
            redirect(PRIVATE_ROLE, path, &mut None);
        }
        if after.private != before.private {
            add_override(&mut self.overrides, &format!("private={}", after.private_setting()));
        }
        let mut disks = before.disks.clone();
        for disk in &mut disks {
            redirect(&disk.vdev, &mut disk.target, &mut disk.backend);
            disk.base.iter_mut().for_each(|base| redirect("base", base, &mut None));
        }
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

    /// A manifest's rules go with its last vif.
    pub fn detach(&mut self, device: &Device) -> Result<()> {
        let vifs = self.parse().unwrap_or_default().vifs;
        self.edit(device.bus(), |specs| {
            specs.retain(|other| !describes(other, device));
            Ok(())
        })?;
        let stays = |vif: &&Vif| device.mac().is_none_or(|mac| vif.mac != Some(mac));
        self.set_rules(&vifs, vifs.iter().filter(stays).flat_map(|vif| &vif.manifest));
        Ok(())
    }

    pub fn change_rules(&mut self, manifest: &str, change: &Change) -> Result<()> {
        let vifs = self.parse()?.vifs;
        let mut all = Vec::from_iter(vifs.iter().filter_map(|vif| vif.manifest.clone()));
        for Manifest { rules, .. } in all.iter_mut().filter(|it| it.name == manifest) {
            *rules = rules.changed(change).map_err(rule_refusal)?;
        }
        self.set_rules(&vifs, &all);
        self.parse().map(drop)
    }

    fn set_rules<'a>(&mut self, before: &[Vif], manifests: impl IntoIterator<Item = &'a Manifest>) {
        let entries = allow_entries(manifests);
        if entries != allow_entries(before.iter().flat_map(|vif| &vif.manifest)) {
            add_override(&mut self.overrides, &format!("allow={}", quoted_list(&entries)));
        }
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
    fn an_edit_replaces_its_own_earlier_one_and_keeps_the_guests_identity() {
        let mut web = stored("vif = ['']");
        web.keep(&Identity::default()).unwrap();
        let (before, count) = (web.parse().unwrap(), web.overrides.len());
        web.amend("web", &["memory=96".into(), "vif=['bridge=b']".into()]).unwrap();
        let after = web.parse().unwrap();
        assert_eq!((after.memory(), after.vifs[0].bridge.as_deref()), (96, Some("b")));
        assert!(before.uuid.is_some() && after.uuid == before.uuid);
        assert_eq!((after.vifs[0].mac, web.overrides.len()), (before.vifs[0].mac, count));
        for bad in ["name=other", "memory=1", "vcpus=x"] {
            assert!(web.clone().amend("web", &[bad.into()]).is_err(), "{bad}");
        }
    }

    #[test]
    fn the_uefi_variables_follow_a_rename_and_a_new_config() {
        let uefi = || stored("kernel=''; type='hvm'; bios='ovmf'");
        let (mut web, mut again) = (uefi(), uefi());
        ["shop", "store"].into_iter().for_each(|name| web.rename(name));
        again.set("name", "store");
        again.keep(&web.identity()).unwrap();
        assert_eq!(again.parse().unwrap().nvram().unwrap(), "web.nvram");
    }

    #[test]
    fn a_copy_shares_no_identity_with_its_original() {
        let mut web = stored("kernel=''; type='hvm'; bios='ovmf'; vif=['']");
        web.keep(&Identity::default()).unwrap();
        let copy = |has_nvram| {
            let mut copy = web.clone();
            copy.rename("shop");
            copy.make_distinct(has_nvram).unwrap();
            copy.redirect(|_, path, _| *path = path.replace("web", "shop+web")).unwrap();
            copy.parse().unwrap()
        };
        assert_eq!(copy(true).nvram().unwrap(), "shop+web.nvram");
        assert_eq!(copy(false).nvram().unwrap(), "shop.nvram");
        assert_ne!(copy(true).uuid, web.parse().unwrap().uuid);
        assert_eq!(copy(true).vifs[0].mac, None);
    }

    #[test]
    fn rules_are_changed_in_their_own_manifest_and_go_with_its_last_vif() {
        let mut web =
            stored("vif = ['manifest=a', 'manifest=b']; allow = ['a: icmp:any', 'b: icmp:any']");
        web.keep(&Identity::default()).unwrap();
        let allow = vec!["in:tcp:any:80".parse().unwrap()];
        web.change_rules("b", &Change { clear: true, allow, ..Change::default() }).unwrap();
        let entries = |web: &Definition| {
            allow_entries(web.parse().unwrap().vifs.iter().flat_map(|vif| &vif.manifest))
        };
        assert_eq!(entries(&web), ["a: icmp:any", "b: in:tcp:any:80"]);
        let kind = Kind::vif(web.macs()[0].unwrap(), String::new());
        web.detach(&Device { kind, devid: 0, group: String::new() }).unwrap();
        assert_eq!(entries(&web), ["b: in:tcp:any:80"]);
    }

    #[test]
    fn a_base_follows_its_volume() {
        let mut web = stored("disk = ['root,raw,xvda,rw,base=old']");
        web.redirect(|_, path, _| *path = path.replace("old", "new")).unwrap();
        assert_eq!(web.parse().unwrap().disks[0].base.as_deref(), Some("new"));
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
