//! QEMU's command line for a machine. Trusts the Toolstack, which described it.

use std::os::fd::RawFd;

use vm_settings::qemu::{BootDevice, Machine, NicModel, Place, VIDEO_MIB, Vga};

use crate::{last_resort, screen};

/// So many NICs can boot. Each one's ROM takes 256 KiB of what the guest's memory has for ROMs.
const BOOTING_NICS: usize = 2;

/// `taps` has a file for each of the machine's NICs, and `monitor` is QEMU's end of its QMP socket.
pub fn of(machine: &Machine, taps: &[RawFd], monitor: RawFd) -> Vec<String> {
    let Machine { guest, ram_mib, hole, vcpus, pc, .. } = machine;
    // With a version, a newer QEMU gives the guest the same PC.
    let board = if pc.platform_pci { "xenfv-3.1" } else { "pc-i440fx-7.2,accel=xen" };
    let (order, from_network) = (pc.boot_letters(), pc.boot.contains(&BootDevice::Network));
    // SeaBIOS would try this ROM ahead of a NIC's, and UEFI runs no such ROM.
    let has_last_resort = !from_network && !pc.uefi;
    // QEMU gives that ROM the 256 KiB behind the RAM, and the video memory what follows. It can load
    // a saved state only if the video memory starts at a whole MiB.
    let ram_kib = u64::from(*ram_mib) * 1024 + if has_last_resort { 768 } else { 0 };
    let mut options = vec![format!(
        "-nodefaults -no-user-config -no-shutdown -display none -xen-domid {guest} \
         -machine {board},max-ram-below-4g={hole} -m {ram_kib}k -smp {vcpus} -boot order={order} \
         -chardev socket,id=qmp,fd={monitor} -mon chardev=qmp,mode=control"
    )];
    let mut add = |wanted: bool, option: String| options.extend(wanted.then_some(option));
    add(
        has_last_resort,
        format!(
            "-global PIIX4_PM.romfile={} -chardev file,id=resort,path=/dev/hvc0,append=on \
             -device isa-debugcon,iobase={},chardev=resort",
            last_resort::PATH,
            last_resort::PORT
        ),
    );
    let card = if pc.vga == Vga::Stdvga { "VGA" } else { "cirrus-vga" };
    add(pc.vga != Vga::None, format!("-device {card},vgamem_mb={VIDEO_MIB}"));
    add(pc.vnc, format!("-vnc unix:{}", screen::SOCKET));
    add(pc.serial, "-chardev serial,id=console,path=/dev/hvc0 -serial chardev:console".into());
    add(pc.tablet, "-usb -device usb-tablet".into());
    let has_scsi = machine.drives.iter().any(|drive| matches!(drive.place, Place::Scsi(_)));
    add(has_scsi, "-device lsi53c895a,id=scsi".into());
    add(pc.ahci, "-device ich9-ahci,id=ahci".into());
    for drive in &machine.drives {
        let vdev = drive.place.vdev();
        let (media, model) = if drive.cdrom { ("cdrom", "cd") } else { ("disk", "hd") };
        let place = match drive.place {
            Place::Ide(port) if pc.ahci => {
                format!("if=none -device ide-{model},bus=ahci.{port},drive={vdev}")
            }
            Place::Ide(index) => format!("if=ide,index={index}"),
            Place::Scsi(id) => {
                format!("if=none -device scsi-{model},bus=scsi.0,scsi-id={id},drive={vdev}")
            }
        };
        // Linux cannot do direct I/O on a guest's pages. Writing through leaves nothing dirty here.
        let file = format!("file=/dev/{vdev},format=raw,cache=writethrough,");
        let file = if drive.empty { "" } else { &file };
        options.push(format!("-drive id={vdev},{file}media={media},{place}"));
    }
    for (index, (nic, tap)) in machine.nics.iter().zip(taps).enumerate() {
        let model = if nic.model == NicModel::E1000 { "e1000" } else { "rtl8139" };
        let mac = nic.mac.map(|octet| format!("{octet:02x}")).join(":");
        let boots = from_network && index < BOOTING_NICS;
        let rom = if boots { format!("/usr/lib/ipxe/qemu/efi-{model}.rom") } else { String::new() };
        options.push(format!(
            "-netdev tap,id=tap{tap},fd={tap} \
             -device {model},netdev=tap{tap},mac={mac},romfile={rom}"
        ));
    }
    options.iter().flat_map(|option| option.split(' ')).map(String::from).collect()
}
