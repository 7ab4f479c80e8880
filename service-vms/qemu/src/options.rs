//! QEMU's command line for a machine. Trusts the Toolstack, which described it.

use std::os::fd::RawFd;

use vm_settings::qemu::{BootDevice, Machine, NicModel, Place, VIDEO_MIB, Vga};

use crate::{last_resort, screen};

/// `taps` has a file for each of the machine's NICs.
pub fn of(machine: &Machine, taps: &[RawFd]) -> Vec<String> {
    let Machine { guest, ram_mib, hole, vcpus, pc, .. } = machine;
    let board = if pc.platform_pci { "xenfv" } else { "pc,accel=xen" };
    let letter = |device: &BootDevice| if *device == BootDevice::Disk { 'c' } else { 'd' };
    let order: String = pc.boot.iter().map(letter).collect();
    let mut options = vec![format!(
        "-nodefaults -no-user-config -no-shutdown -display none -xen-domid {guest} \
         -machine {board},max-ram-below-4g={hole} -m {ram_mib} -smp {vcpus} -boot order={order}"
    )];
    options.push(format!(
        "-global PIIX4_PM.romfile={} -chardev file,id=resort,path=/dev/hvc0,append=on \
         -device isa-debugcon,iobase={},chardev=resort",
        last_resort::PATH,
        last_resort::PORT
    ));
    let mut add = |wanted: bool, option: String| options.extend(wanted.then_some(option));
    let card = if pc.vga == Vga::Stdvga { "VGA" } else { "cirrus-vga" };
    add(pc.vga != Vga::None, format!("-device {card},vgamem_mb={VIDEO_MIB}"));
    add(pc.vnc, format!("-vnc unix:{}", screen::SOCKET));
    add(pc.serial, "-chardev serial,id=console,path=/dev/hvc0 -serial chardev:console".into());
    add(pc.tablet, "-usb -device usb-tablet".into());
    let has_scsi = machine.drives.iter().any(|drive| matches!(drive.place, Place::Scsi(_)));
    add(has_scsi, "-device lsi53c895a,id=scsi".into());
    for drive in &machine.drives {
        let vdev = drive.vdev();
        let (media, model) = if drive.cdrom { ("cdrom", "scsi-cd") } else { ("disk", "scsi-hd") };
        let place = match drive.place {
            Place::Ide(index) => format!("if=ide,index={index}"),
            Place::Scsi(id) => {
                format!("if=none -device {model},bus=scsi.0,scsi-id={id},drive={vdev}")
            }
        };
        // Linux cannot do direct I/O on a guest's pages. Writing through leaves nothing dirty here.
        options.push(format!(
            "-drive id={vdev},file=/dev/{vdev},format=raw,cache=writethrough,media={media},{place}"
        ));
    }
    for (nic, tap) in machine.nics.iter().zip(taps) {
        let model = if nic.model == NicModel::E1000 { "e1000" } else { "rtl8139" };
        let mac = nic.mac.map(|octet| format!("{octet:02x}")).join(":");
        options.push(format!(
            "-netdev tap,id=tap{tap},fd={tap} -device {model},netdev=tap{tap},mac={mac},romfile="
        ));
    }
    options.iter().flat_map(|option| option.split(' ')).map(String::from).collect()
}
