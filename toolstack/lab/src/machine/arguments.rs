//! The machine as QEMU's command line.

use xoar_image::Multiboot;

use super::lab_file::{IommuVendor, Model};
use super::{IMAGE, MULTIBOOT, Machine, OVMF, PORT_SLOTS};
use crate::network;

/// With other settings the emulator corrupts guests at random, or is several times slower.
/// `docs/lab.md` has the reason for each.
const SETTINGS: &str = "-accel tcg -M q35,sata=off \
    -cpu max,vendor=AuthenticAMD,family=18,-smap,-smep,-pku,-la57,-rdtscp,-xsave,-erms \
    -nodefaults -no-user-config -display none";

/// The emulator is some thirty times slower than a CPU, so Xen gathers its timers more coarsely.
const QUICK_XEN_OPTIONS: &str = "timer_slop=1000000";

impl Machine {
    /// QEMU's arguments. Paths are relative to the lab's folder.
    pub fn arguments(&self) -> Vec<String> {
        let mut arguments: Vec<String> = SETTINGS.split_whitespace().map(String::from).collect();
        let mut option = |name: &str, value: String| arguments.extend([name.into(), value]);
        option("-smp", if self.boot.icount { 1 } else { self.cpus }.to_string());
        if self.boot.icount {
            crate::icount::options().for_each(|(name, value)| option(name, value));
        }
        option("-m", self.memory_mib.to_string());
        if self.iommu == Some(IommuVendor::Intel) {
            option("-device", "intel-iommu,intremap=on".into());
        }
        if let Some(rom) = &self.option_rom {
            option("-option-rom", rom.display().to_string().replace(',', ",,"));
        }
        option("-smbios", format!("type=1,product={}", xoar_image::LAB_PRODUCT));
        if self.boot.uefi {
            option("-bios", OVMF.into());
        }
        self.boot_medium().into_iter().for_each(|(name, value)| option(name, value));
        for (hub, nic) in self.nics.iter().enumerate() {
            network::netdevs(nic, hub).into_iter().for_each(|netdev| option("-netdev", netdev));
        }
        for disk in &self.disks {
            let id = &disk.id;
            if !disk.options.volatile_cache {
                option("-drive", format!("if=none,id={id},file={},format=raw", disk.file()));
            }
            if let Some(file) = disk.spare_file() {
                option("-drive", format!("if=none,id={id}.spare,file={file},format=raw"));
            }
        }
        let (bridges, places) = self.topology();
        bridges.into_iter().for_each(|bridge| option("-device", bridge));
        for ((slot, (model, id)), place) in PORT_SLOTS.zip(&self.slots).zip(places) {
            const BEHIND_IOMMU: &str = "iommu_platform=on,disable-legacy=on";
            let disk = self.disks.iter().find(|disk| disk.id == *id);
            let options = disk.map(|disk| disk.options).unwrap_or_default();
            let size = options.sector_bytes;
            let sectors = format!("logical_block_size={size},physical_block_size={size}");
            // OVMF shows GRUB, which looks for updates, only the disks that it may boot from.
            let seen = format!("bootindex={slot}");
            let mut device = match model {
                Model::VirtioNet => format!("virtio-net-pci,romfile=,{BEHIND_IOMMU}"),
                Model::E1000e => "e1000e,romfile=".into(),
                Model::Nvme if options.spare => format!("nvme,serial=lab{slot}"),
                Model::Nvme => format!("nvme,drive={id},serial=lab{slot},{sectors},{seen}"),
                Model::VirtioBlk => {
                    format!(
                        "virtio-blk-pci,drive={id},serial=lab{slot},{sectors},{seen},{BEHIND_IOMMU}"
                    )
                }
                Model::VirtioScsi => format!("virtio-scsi-pci,{BEHIND_IOMMU}"),
                Model::Ahci => "ich9-ahci".into(),
                Model::Megaraid => "megasas-gen2".into(),
                Model::Edu => "edu,dma_mask=0xffffffffffffffff".into(),
                Model::None => continue,
            };
            if let Some(nic) = self.nics.iter().find(|nic| nic.id == *id) {
                let functions = network::functions(nic, &device, &place);
                functions.into_iter().for_each(|function| option("-device", function));
                continue;
            }
            if let Some(gib) = options.bar_gib {
                option(
                    "-object",
                    format!("memory-backend-ram,id=bar_{slot},size={gib}G,reserve=off"),
                );
                device += &format!(",pmrdev=bar_{slot}");
            }
            option("-device", format!("{device},id=device_{slot},{place}"));
            let drives =
                options.spare.then(|| format!("{id}.spare")).into_iter().chain([id.clone()]);
            for (index, drive) in drives.enumerate() {
                let serial = format!("serial=lab{slot}-{index}");
                let disk = match model {
                    Model::Nvme if options.spare => format!("nvme-ns,bus=device_{slot}"),
                    Model::VirtioScsi | Model::Megaraid => {
                        format!("scsi-hd,bus=device_{slot}.0,{serial}")
                    }
                    Model::Ahci => format!("ide-hd,bus=device_{slot}.{index},{serial}"),
                    _ => continue,
                };
                option("-device", format!("{disk},drive={drive},{sectors}"));
            }
        }
        // It takes the first slot that is still free.
        if self.iommu == Some(IommuVendor::Amd) {
            option("-device", "amd-iommu,intremap=on".into());
        }
        arguments
    }

    /// The options that say what the machine boots from, with their values.
    fn boot_medium(&self) -> Vec<(&'static str, String)> {
        // The controller is always there, so that the other devices keep their addresses.
        let usb = ("-device", "qemu-xhci,addr=1".into());
        if let Some(multiboot) = &self.multiboot {
            let path = |name| format!("{MULTIBOOT}/{name}");
            // A machine that counts instructions is as fast as a CPU by its own clock.
            let tuning = if self.boot.icount { "" } else { QUICK_XEN_OPTIONS };
            let mut modules = Multiboot::MODULES.map(path);
            modules[0] += &format!(" {}", multiboot.bootstrapper_options);
            return vec![
                usb,
                ("-kernel", path(Multiboot::KERNEL)),
                ("-append", format!("{tuning} {}", multiboot.xen_options)),
                ("-initrd", modules.join(",")),
            ];
        }
        // On USB the image needs no disk controller, which a BlkBack could be given.
        let media = if self.boot.cd { "cdrom" } else { "disk" };
        let drive =
            format!("if=none,id=boot_image,file={IMAGE},format=raw,readonly=on,media={media}");
        vec![("-drive", drive), usb, ("-device", "usb-storage,drive=boot_image,bootindex=0".into())]
    }

    /// The bridges, and where each slot's device goes. The switch takes its first device's slot.
    fn topology(&self) -> (Vec<String>, Vec<String>) {
        let (mut bridges, mut places, mut has_switch) = (Vec::new(), Vec::new(), false);
        for (slot, (_, id)) in PORT_SLOTS.zip(&self.slots) {
            let port = format!("id=port_{slot},chassis={slot},addr={slot:x}");
            if self.root_bus.contains(id) {
                places.push(format!("addr={slot:x}"));
                continue;
            } else if !self.switch.contains(id) {
                bridges.push(format!("pcie-root-port,{port}"));
            } else {
                if !std::mem::replace(&mut has_switch, true) {
                    bridges.push(format!("pcie-root-port,id=uplink,chassis=1,addr={slot:x}"));
                    bridges.push("x3130-upstream,id=switch,bus=uplink".into());
                }
                bridges.push(format!("xio3130-downstream,{port},bus=switch"));
            }
            places.push(format!("bus=port_{slot}"));
        }
        (bridges, places)
    }
}
