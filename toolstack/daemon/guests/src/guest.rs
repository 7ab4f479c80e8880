//! What a guest is: its settings, and the devices that it has at present.
//!
//! A [`Guest`] holds no domain id and names no backend, so it means the same on any host. A reboot
//! starts a new run of the same `Guest`.

use std::sync::LazyLock;

use serde::ser::Error as _;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use vm_settings::Permit;
use vm_settings::qemu::NicModel;
use xoar_api::word;
use xoar_config::{Affinity, Disk, Schedule};
pub use xoar_config::{Guest as Config, quoted, quoted_list};

use crate::device::{Bus, Device, Kind, Slot, Usage, address_list, is_temporary};
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guest {
    /// `devices` takes the place of its disks and vifs. What is left in `disks` are the emulated CD
    /// drives, each as it is when it is empty. Its secrets are on its seed, and not here.
    #[serde(serialize_with = "without_defaults")]
    pub config: Config,
    /// Each disk has its volume's name, and each vif its bridge and its MAC address.
    pub devices: Vec<Device>,
}

/// Most settings have their defaults, and leaving those out makes a record half as long.
fn without_defaults<S: Serializer>(config: &Config, to: S) -> std::result::Result<S::Ok, S::Error> {
    static DEFAULTS: LazyLock<Value> = LazyLock::new(|| serde_json::json!(Config::default()));
    let mut settings = serde_json::to_value(config).map_err(S::Error::custom)?;
    if let Value::Object(settings) = &mut settings {
        settings.retain(|key, value| DEFAULTS[key] != *value);
    }
    settings.serialize(to)
}

impl Guest {
    /// Returns the emulated CD drive with that device number.
    pub fn cd_drive(&self, slot: Slot) -> Option<&Disk> {
        self.config
            .disks
            .iter()
            .find(|drive| drive.number().map(|it| Slot(Bus::Vbd, it)) == Ok(slot))
    }

    /// Refuses a guest that could not be brought back, because a disk of its goes when it ends.
    pub fn require_lasting(&self) -> Result<()> {
        let mut own = self.devices.iter().filter(|device| device.usage() != Usage::Seed);
        match own.any(|device| device.volume().is_some_and(is_temporary)) {
            true => Err(Error::HasScratch(self.config.name.clone())),
            false => Ok(()),
        }
    }

    pub fn empty_drives(&self) -> impl Iterator<Item = &Disk> {
        let is_filled =
            |drive: &Disk| self.devices.iter().any(|it| self.cd_drive(it.slot()) == Some(drive));
        self.config.disks.iter().filter(move |drive| !is_filled(drive))
    }

    /// Writes the guest as a config file. `backend` gives the name of each device's backend.
    pub fn to_config(&self, backend: impl Fn(&Device) -> String) -> String {
        let config = &self.config;
        let mut settings = vec![
            ("name", quoted(&config.name)),
            ("type", quoted(&word(config.kind))),
            ("memory", config.memory().to_string()),
            ("vcpus", config.vcpu_count().to_string()),
        ];
        settings.extend(share_settings(config));
        for (key, text) in
            [("kernel", &config.kernel), ("ramdisk", &config.ramdisk), ("cmdline", &config.cmdline)]
        {
            settings.extend(text.as_ref().map(|text| (key, quoted(text))));
        }
        settings.extend(config.bootloader.then(|| ("bootloader", quoted("pygrub"))));
        let options = Vec::from_iter(config.pygrub.options());
        settings.extend((!options.is_empty()).then(|| ("bootloader_args", quoted_list(&options))));
        settings.extend(config.machine_settings());
        for (key, bus) in [("disk", Bus::Vbd), ("vif", Bus::Vif)] {
            let on_bus =
                self.devices.iter().filter(|it| it.bus() == bus && it.usage() == Usage::Asked);
            let mut specs = Vec::from_iter(on_bus.map(|device| spec(device, &backend(device))));
            if bus == Bus::Vbd {
                specs.extend(self.empty_drives().map(Disk::to_spec));
            }
            settings.push((key, quoted_list(&specs)));
        }
        let allowed = xoar_config::allow_entries(self.devices.iter().filter_map(Device::manifest));
        settings.extend((!allowed.is_empty()).then(|| ("allow", quoted_list(&allowed))));
        let actions = [
            ("on_poweroff", config.on_poweroff),
            ("on_reboot", config.on_reboot),
            ("on_watchdog", config.on_watchdog),
            ("on_crash", config.on_crash),
        ];
        settings.extend(actions.map(|(key, action)| (key, quoted(&word(action)))));
        settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
    }
}

fn spec(device: &Device, backend: &str) -> String {
    let mut pairs = vec![format!("backend={backend}")];
    if !device.group.is_empty() {
        pairs.push(format!("constraint_group={}", device.group));
    }
    match &device.kind {
        Kind::Disk { vdev, volume, writable, cdrom, options } => {
            pairs.extend(options.words());
            pairs.extend(cdrom.then(|| "devtype=cdrom".into()));
            let access = if *writable { "rw" } else { "ro" };
            pairs.push(format!("vdev={vdev},access={access},target={volume}"));
        }
        Kind::Vif { mac, bridge, ip, permit, model, mtu, rate, manifest, recorder: _ } => {
            pairs.push(format!("bridge={bridge},mac={mac}"));
            pairs.extend(address_list(ip).map(|addresses| format!("ip={addresses}")));
            pairs.extend((!permit.is_empty()).then(|| format!("permit={}", Permit::join(permit))));
            pairs.extend(mtu.map(|mtu| format!("mtu={mtu}")));
            pairs.extend(rate.map(|rate| format!("rate={rate}")));
            pairs.extend(manifest.as_ref().map(|it| format!("manifest={}", it.name)));
            match model {
                NicModel::Rtl8139 => {}
                NicModel::E1000 => pairs.push("model=e1000".into()),
                NicModel::None => pairs.push("type=vif".into()),
            }
        }
    }
    pairs.join(",")
}

/// Leaves out those that have their defaults.
fn share_settings(config: &Config) -> impl Iterator<Item = (&'static str, String)> {
    let written = |Schedule { weight, cap, cpus, cpus_soft }: &Schedule| {
        let affinity = |affinity: &Affinity| match affinity {
            Affinity::Same(set) => quoted(&set.to_string()),
            Affinity::Each(sets) => {
                quoted_list(&Vec::from_iter(sets.iter().map(|it| it.to_string())))
            }
        };
        [
            ("cpu_weight", weight.to_string()),
            ("cap", cap.to_string()),
            ("cpus", affinity(cpus)),
            ("cpus_soft", affinity(cpus_soft)),
        ]
    };
    let defaults = written(&Schedule::default());
    let limits = [("maxmem", config.max_memory_mib), ("maxvcpus", config.max_vcpus)];
    let limits = limits.into_iter().filter_map(|(key, most)| Some((key, most?.to_string())));
    limits.chain(written(&config.schedule).into_iter().filter(move |it| !defaults.contains(it)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use xoar_config::Source;

    fn read(text: &str) -> Config {
        let checked = Config::parse(&Source::new("test", text), &[]).unwrap();
        assert!(checked.warnings.is_empty(), "{text}");
        checked.value
    }

    #[test]
    fn each_kind_of_guest_reads_back_as_itself() {
        for settings in [
            r#"type='pvh'; kernel='/k'; ramdisk='r'; root='/dev/xvda'; extra="a='\"\\\n\x1b é #""#,
            "kernel='k'; maxmem=200; maxvcpus=3; cpu_weight=9; cap=50; cpus=['1','2-4']; cpus_soft=3",
            "bootloader='pygrub'; on_crash='preserve'; on_reboot='destroy'",
            "bootloader='pygrub'; kernel='/k'; extra='a'; bootloader_args=['--entry', 'b c']",
            "type='hvm'; boot='dc'; vga='stdvga'; vnc=0; usbdevice='tablet'; xen_platform_pci=0",
            "type='hvm'; boot='nc'; hdtype='ahci'; viridian=['all', '!freq']; disk=[',,hdc,cdrom']",
            "type='hvm'; firmware='uefi'; nvram='v'; uuid='3f0c8d52-71aa-4c07-9b1e-000000000007'",
            "kernel='k'; localtime=1; timezone='EST5EDT,M3.2.0,M11.1.0'; rtc_timeoffset=-60",
            r##"kernel='k'; hostname='a.b'; instance_id='i'; user_data="#a\n'\""; netmask=24"##,
            "kernel='k'; ssh_keys='ssh-rsa AAAA é'; netmask=8; gateway='10.0.0.1'; dns=['::1']",
            "kernel='k'; gate='netmask=8,gateway=10.0.0.1,dns=10.0.0.2 10.0.0.3'",
            r#"kernel='k'; transaction=1; tx_end='ask'; tx_check="kernel='scan'\n""#,
        ] {
            let config = read(&format!("name='a\"b'; memory=99; vcpus=2; {settings}"));
            let guest = Guest { config, devices: Vec::new() };
            assert_eq!(read(&guest.to_config(|_| String::new())), guest.config);
            let saved = serde_json::to_string(&guest).unwrap();
            assert_eq!(serde_json::from_str::<Guest>(&saved).unwrap(), guest);
        }
    }

    #[test]
    fn devices_keep_their_backends_groups_and_addresses() {
        let (mac, ip) = ("00:16:3e:00:00:01".parse().unwrap(), vec!["::1".parse().unwrap(); 2]);
        let (permit, model) = (vec![Permit::Ipv4, Permit::Router], NicModel::E1000);
        let (mtu, rate) = (Some(9000), "10Mb/s@20ms".parse().ok());
        let rules = "tcp:*.example.org:443 in:udp:[::1]:53".parse().unwrap();
        let manifest = Some(manifest::Manifest { name: "build".into(), rules });
        let options = xoar_config::DiskOptions { iops: 9.try_into().ok(), ..Default::default() };
        let devices = [
            Kind::Disk {
                vdev: "hdc".into(),
                volume: "cd".into(),
                writable: false,
                cdrom: true,
                options,
            },
            Kind::Vif {
                mac,
                bridge: "br".into(),
                ip: ip.clone(),
                permit: permit.clone(),
                model,
                mtu,
                rate,
                manifest: manifest.clone(),
                recorder: None,
            },
        ]
        .map(|kind| Device { kind, devid: 0, group: "blue".into() });
        let guest = Guest { config: read("name='a'; type='hvm'"), devices: devices.into() };
        let guest = read(&guest.to_config(|device| device.bus().to_string()));
        let (disk, vif) = (&guest.disks[0], &guest.vifs[0]);
        assert!(disk.cdrom && !disk.writable && disk.target == "cd" && disk.vdev == "hdc");
        assert_eq!(disk.options, options);
        assert_eq!((vif.mac, &vif.ip, &vif.permit, vif.model), (Some(mac), &ip, &permit, model));
        assert_eq!((vif.mtu, vif.rate, &vif.manifest), (mtu, rate, &manifest));
        let named = [&disk.backend, &vif.backend, &disk.constraint_group, &vif.constraint_group];
        assert_eq!(named.map(|name| name.as_deref().unwrap()), ["vbd", "vif", "blue", "blue"]);
    }
}
