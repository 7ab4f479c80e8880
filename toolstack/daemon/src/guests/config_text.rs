//! Writes a running guest out as a config, with the devices and MAC addresses that it has now.

use vm_settings::Permit;
use vm_settings::qemu::{BootDevice, NicModel, Pc};
use xoar_api::{DefineGuest, word};
use xoar_config::Guest;

use crate::Toolstack;
use crate::devices::{Bus, Device, Kind};
use crate::error::Result;

/// As a string of the config language.
pub fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn spec(device: &Device, backend: &str) -> String {
    let mut pairs = vec![format!("backend={backend}")];
    if !device.group.is_empty() {
        pairs.push(format!("constraint_group={}", device.group));
    }
    match &device.kind {
        Kind::Disk { vdev, volume, writable, cdrom } => {
            pairs.extend(cdrom.then(|| "devtype=cdrom".into()));
            let access = if *writable { "rw" } else { "ro" };
            pairs.push(format!("vdev={vdev},access={access},target={volume}"));
        }
        Kind::Vif { mac, bridge, ip, permit, model } => {
            pairs.push(format!("bridge={bridge},mac={mac}"));
            let addresses = Vec::from_iter(ip.iter().map(ToString::to_string)).join(" ");
            pairs.extend((!ip.is_empty()).then(|| format!("ip={addresses}")));
            pairs.extend((!permit.is_empty()).then(|| format!("permit={}", Permit::join(permit))));
            match model {
                NicModel::Rtl8139 => {}
                NicModel::E1000 => pairs.push("model=e1000".into()),
                NicModel::None => pairs.push("type=vif".into()),
            }
        }
    }
    quoted(&pairs.join(","))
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

/// Each device comes with the name of its backend.
fn text(guest: &Guest, devices: &[(&Device, String)]) -> String {
    let mut settings = vec![
        ("name", quoted(&guest.name)),
        ("type", quoted(&word(guest.kind))),
        ("memory", guest.memory().to_string()),
        ("vcpus", guest.vcpu_count().to_string()),
    ];
    let texts =
        [("kernel", &guest.kernel), ("ramdisk", &guest.ramdisk), ("cmdline", &guest.cmdline)];
    settings.extend(texts.iter().filter_map(|(key, text)| Some((*key, quoted(text.as_ref()?)))));
    settings.extend(guest.bootloader.then(|| ("bootloader", quoted("pygrub"))));
    let options = Vec::from_iter(guest.pygrub.options().map(|option| quoted(&option))).join(", ");
    settings.extend((!options.is_empty()).then(|| ("bootloader_args", format!("[{options}]"))));
    settings.extend(guest.pc.iter().flat_map(pc_settings));
    for (key, bus) in [("disk", Bus::Vbd), ("vif", Bus::Vif)] {
        let on_bus = devices.iter().filter(|(device, _)| device.bus() == bus);
        let specs = Vec::from_iter(on_bus.map(|(device, backend)| spec(device, backend)));
        settings.push((key, format!("[{}]", specs.join(", "))));
    }
    let actions = [
        ("on_poweroff", guest.on_poweroff),
        ("on_reboot", guest.on_reboot),
        ("on_watchdog", guest.on_watchdog),
        ("on_crash", guest.on_crash),
    ];
    settings.extend(actions.map(|(key, action)| (key, quoted(&word(action)))));
    settings.iter().map(|(key, value)| format!("{key} = {value}\n")).collect()
}

impl Toolstack {
    pub fn guest_config(&self, guest: &str) -> Result<DefineGuest> {
        let (record, mut devices) = (self.record(guest)?, Vec::new());
        for device in record.devices.iter().filter(|it| Some(*it) != record.unsettled.as_ref()) {
            devices.push((device, self.xen.info(device.backend)?.name().into()));
        }
        Ok(DefineGuest { config: text(&record.config, &devices), overrides: Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use xoar_config::Source;

    fn read(text: &str) -> Guest {
        let checked = Guest::parse(&Source::new("test", text), &[]).unwrap();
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
            let guest = read(&format!("name='a\"b'; memory=99; vcpus=2; {settings}"));
            assert_eq!(read(&text(&guest, &[])), guest);
        }
    }

    #[test]
    fn devices_keep_their_backends_groups_and_addresses() {
        let (mac, ip) = ("00:16:3e:00:00:01".parse().unwrap(), vec!["::1".parse().unwrap(); 2]);
        let (permit, model) = (vec![Permit::Ipv4, Permit::Router], NicModel::E1000);
        let [disk, vif] = [
            Kind::Disk { vdev: "hdc".into(), volume: "cd".into(), writable: false, cdrom: true },
            Kind::Vif { mac, bridge: "br".into(), ip: ip.clone(), permit: permit.clone(), model },
        ]
        .map(|kind| Device { kind, devid: 0, backend: 0, group: "blue".into() });
        let guest =
            read(&text(&read("name='a'; type='hvm'"), &[(&disk, "b".into()), (&vif, "n".into())]));
        let (disk, vif) = (&guest.disks[0], &guest.vifs[0]);
        assert!(disk.cdrom && !disk.writable && disk.target == "cd" && disk.vdev == "hdc");
        assert_eq!((vif.mac, &vif.ip, &vif.permit, vif.model), (Some(mac), &ip, &permit, model));
        let named = [&disk.backend, &vif.backend, &disk.constraint_group, &vif.constraint_group];
        assert_eq!(named.map(|name| name.as_deref().unwrap()), ["b", "n", "blue", "blue"]);
    }
}
