//! What a guest is: its settings, and the devices that it has at present.
//!
//! A [`Guest`] holds no domain id and names no backend, so it means the same on any host. A reboot
//! starts a new run of the same `Guest`.

use std::sync::LazyLock;

use serde::ser::Error as _;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use vm_settings::Permit;
use vm_settings::qemu::{BootDevice, NicModel, Pc};
use xoar_api::word;
pub use xoar_config::Guest as Config;

use crate::device::{Bus, Device, Kind, address_list};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guest {
    /// Its lists of disks and vifs are empty, because `devices` takes their place.
    #[serde(serialize_with = "without_defaults")]
    pub config: Config,
    /// Each disk has its volume's name, and each vif its bridge and its MAC address.
    pub devices: Vec<Device>,
}

/// Most settings have their defaults, and leaving those out makes a record half as long.
fn without_defaults<S: Serializer>(config: &Config, to: S) -> Result<S::Ok, S::Error> {
    static DEFAULTS: LazyLock<Value> = LazyLock::new(|| serde_json::json!(Config::default()));
    let mut settings = serde_json::to_value(config).map_err(S::Error::custom)?;
    if let Value::Object(settings) = &mut settings {
        settings.retain(|key, value| DEFAULTS[key] != *value);
    }
    settings.serialize(to)
}

impl Guest {
    /// Writes the guest as a config file. `backend` gives the name of each device's backend.
    pub fn to_config(&self, backend: impl Fn(&Device) -> String) -> String {
        let config = &self.config;
        let mut settings = vec![
            ("name", quoted(&config.name)),
            ("type", quoted(&word(config.kind))),
            ("memory", config.memory().to_string()),
            ("vcpus", config.vcpu_count().to_string()),
        ];
        for (key, text) in
            [("kernel", &config.kernel), ("ramdisk", &config.ramdisk), ("cmdline", &config.cmdline)]
        {
            settings.extend(text.as_ref().map(|text| (key, quoted(text))));
        }
        settings.extend(config.bootloader.then(|| ("bootloader", quoted("pygrub"))));
        let options = Vec::from_iter(config.pygrub.options());
        settings.extend((!options.is_empty()).then(|| ("bootloader_args", quoted_list(&options))));
        settings.extend(config.pc.iter().flat_map(pc_settings));
        for (key, bus) in [("disk", Bus::Vbd), ("vif", Bus::Vif)] {
            let on_bus = self.devices.iter().filter(|device| device.bus() == bus);
            let specs = Vec::from_iter(on_bus.map(|device| spec(device, &backend(device))));
            settings.push((key, quoted_list(&specs)));
        }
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

/// Writes a string of the config language.
pub fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// Writes a list of strings of the config language.
pub fn quoted_list(items: &[String]) -> String {
    format!("[{}]", Vec::from_iter(items.iter().map(|item| quoted(item))).join(", "))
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
        Kind::Vif { mac, bridge, ip, permit, model, mtu, rate } => {
            pairs.push(format!("bridge={bridge},mac={mac}"));
            pairs.extend(address_list(ip).map(|addresses| format!("ip={addresses}")));
            pairs.extend((!permit.is_empty()).then(|| format!("permit={}", Permit::join(permit))));
            pairs.extend(mtu.map(|mtu| format!("mtu={mtu}")));
            pairs.extend(rate.map(|rate| format!("rate={rate}")));
            match model {
                NicModel::Rtl8139 => {}
                NicModel::E1000 => pairs.push("model=e1000".into()),
                NicModel::None => pairs.push("type=vif".into()),
            }
        }
    }
    pairs.join(",")
}

fn pc_settings(pc: &Pc) -> [(&'static str, String); 6] {
    let letter = |device: &BootDevice| if *device == BootDevice::Disk { 'c' } else { 'd' };
    let either = |on, word| quoted(if on { word } else { "none" });
    [
        ("boot", quoted(&pc.boot.iter().map(letter).collect::<String>())),
        ("vga", quoted(&word(pc.vga))),
        ("vnc", u8::from(pc.vnc).to_string()),
        ("serial", either(pc.serial, "pty")),
        ("usbdevice", either(pc.tablet, "tablet")),
        ("xen_platform_pci", u8::from(pc.platform_pci).to_string()),
    ]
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
            "bootloader='pygrub'; on_crash='preserve'; on_reboot='destroy'",
            "bootloader='pygrub'; kernel='/k'; extra='a'; bootloader_args=['--entry', 'b c']",
            "type='hvm'; boot='dc'; vga='stdvga'; vnc=0; usbdevice='tablet'; xen_platform_pci=0",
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
            },
        ]
        .map(|kind| Device { kind, devid: 0, group: "blue".into() });
        let guest = Guest { config: read("name='a'; type='hvm'"), devices: devices.into() };
        let guest = read(&guest.to_config(|device| device.bus().to_string()));
        let (disk, vif) = (&guest.disks[0], &guest.vifs[0]);
        assert!(disk.cdrom && !disk.writable && disk.target == "cd" && disk.vdev == "hdc");
        assert_eq!(disk.options, options);
        assert_eq!((vif.mac, &vif.ip, &vif.permit, vif.model), (Some(mac), &ip, &permit, model));
        assert_eq!((vif.mtu, vif.rate), (mtu, rate));
        let named = [&disk.backend, &vif.backend, &disk.constraint_group, &vif.constraint_group];
        assert_eq!(named.map(|name| name.as_deref().unwrap()), ["vbd", "vif", "blue", "blue"]);
    }
}
