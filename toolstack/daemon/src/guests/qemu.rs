//! An HVM guest's QemuVM: made before the guest, given a twin of each emulated device, and gone
//! with it. The guest may control it, so it is trusted no more than the guest.

use builder_protocol::{EMULATED_MIB, HOLE, Kind::QemuVm as QEMU_VM};
use serde::{Deserialize, Serialize};
use vm_settings::qemu::{Drive, MACHINE, Machine, Nic, NicModel, Pc};
use xen_abi::{Info, sys};
use xenstore_client::path::home;
use xoar_config::{Disk, GuestType, QEMU_PREFIX};

use super::ledger::{Domain, Record};
use crate::builder::Builder;
use crate::devices::{Device, Ends, Kind, Readiness, refused_link};
use crate::error::{Error, Result, refusal};
use crate::store::{self, Store};
use crate::sync::Claim;
use crate::{PATIENCE, Toolstack};

/// Linux needs this share of the guest's memory to map all of it.
const MAPPING_SHARE: u32 = 48;
/// As many as QEMU takes.
const MAX_NICS: usize = 8;
/// Of a failed QemuVM's console, in an error.
const QUOTED_BYTES: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QemuVm {
    pub domain: Domain,
    /// Those of the guest's devices that it has a twin of.
    pub emulates: Vec<Device>,
}

/// The name of the guest that a Toolstack's domain is, or serves.
pub fn guest_name(info: &Info) -> &str {
    info.name().strip_prefix(QEMU_PREFIX).unwrap_or(info.name())
}

/// The emulated drive that a device is. IDE has no read-only disks, so those are PV only.
fn drive(device: &Device) -> Option<Drive> {
    let Kind::Disk { writable, cdrom, .. } = device.kind else { return None };
    let place = Disk::place(device.devid).filter(|_| writable || cdrom)?;
    Some(Drive { place, cdrom })
}

fn nic(device: &Device) -> Option<Nic> {
    let Kind::Vif { mac, model, .. } = device.kind else { return None };
    (model != NicModel::None).then_some(Nic { devid: device.devid, mac: mac.0, model })
}

/// The QemuVM's own frontend for the same volume or address, on the same backend.
fn twin(device: &Device) -> Result<Device> {
    let mut twin = device.clone();
    if let (Some(drive), Kind::Disk { vdev, cdrom, .. }) = (drive(device), &mut twin.kind) {
        // blkfront leaves CD drives to the emulator.
        (*vdev, *cdrom) = (drive.vdev(), false);
        twin.devid = Disk::number_of(vdev)?;
    }
    Ok(twin)
}

impl Record {
    /// A device as the guest's frontend is told of it. In a PVH or HVM guest, blkfront leaves a CD
    /// drive to the emulator, so one that no QemuVM emulates is a read-only disk.
    pub fn presented(&self, device: &Device) -> Device {
        let emulated = self.qemu.as_ref().is_some_and(|qemu| qemu.emulates.contains(device));
        let mut device = device.clone();
        if let Kind::Disk { cdrom, .. } = &mut device.kind {
            *cdrom &= emulated || self.config.kind == GuestType::Pv;
        }
        device
    }
}

impl Toolstack {
    /// The memory of a guest's QemuVM, in MiB; 0 if it needs none.
    pub(super) fn qemu_memory(&self, config: &xoar_config::Guest) -> Result<u32> {
        match (&config.pc, self.settings.service.qemu_mib) {
            (None, _) => Ok(0),
            (_, Some(base)) => Ok(base + config.memory() / MAPPING_SHARE),
            (_, None) => Err(refusal!(
                Unsupported,
                "this host runs no HVM guests; add a file with class = \"qemu\" to its folder"
            )),
        }
    }

    pub(super) fn build_qemu(
        &self,
        builder: &mut Builder,
        config: &xoar_config::Guest,
    ) -> Result<Domain> {
        let (name, memory_mib) =
            (&format!("{QEMU_PREFIX}{}", config.name), self.qemu_memory(config)?);
        let qemu = builder_protocol::Guest { name, memory_mib, vcpus: 1, kind: QEMU_VM };
        let domid = builder.create_from_firmware(qemu, "").map_err(|error| error.about(name))?;
        Ok(Domain::from(&self.xen.info(domid)?))
    }

    /// Links the guest to its QemuVM, and that to the backends of the devices that it emulates.
    pub(super) fn link_qemu(&self, record: &Record, domain: Domain) -> Result<QemuVm> {
        self.xen.link(record.domid, domain.domid, 0, "").map_err(refused_link)?;
        let drives = record.devices.iter().filter(|device| drive(device).is_some());
        let nics = record.devices.iter().filter(|device| nic(device).is_some()).take(MAX_NICS);
        let emulates = Vec::from_iter(drives.chain(nics).cloned());
        for device in &emulates {
            self.link(domain.domid, &device.clone().into())?;
        }
        Ok(QemuVm { domain, emulates })
    }

    /// Returns once QEMU answers for the guest's devices.
    pub(super) fn start_qemu(&self, record: &Record, qemu: &QemuVm, pc: &Pc) -> Result<()> {
        let (mut store, Domain { domid, serial }) = (Store::open()?, qemu.domain);
        crate::store::introduce(&mut store, domid)?;
        self.attach_console(serial)?;
        for (node, value) in [
            ("hvmloader/bios", "seabios"),
            ("hvmloader/allow-memory-relocate", "0"),
            ("platform/device-model", "qemu_xen"),
            ("platform/acpi_s3", "0"),
            ("platform/acpi_s4", "0"),
        ] {
            store.write(&format!("{}/{node}", home(record.domid)), value)?;
        }
        let machine = Machine {
            guest: record.domid,
            toolstack: self.domid,
            ram_mib: record.config.memory() - EMULATED_MIB,
            hole: HOLE.start,
            vcpus: record.config.vcpu_count(),
            pc: pc.clone(),
            drives: qemu.emulates.iter().filter_map(drive).collect(),
            nics: qemu.emulates.iter().filter_map(nic).collect(),
        };
        store.write(&format!("{}/{MACHINE}", home(domid)), crate::json::json(&machine))?;
        for device in &qemu.emulates {
            let twin = twin(device)?;
            let ends = Ends::of(domid, &twin);
            let plugged = ends.plug(&mut store, &twin);
            plugged
                .and_then(|()| ends.wait_until(Readiness::Accepted))
                .map_err(|e| e.about(device))?;
        }
        self.xen.unpause(domid)?;

        let state = format!("{}/device-model/{}/state", home(domid), record.domid);
        let running = store::wait_for(&state, PATIENCE, |store| {
            if self.xen.info(domid)?.is(sys::XOAR_STATE_shutdown) {
                return Err(self.qemu_failure(serial, "has failed"));
            }
            Ok(store::read_foreign::<String>(store, &state)?.filter(|state| state == "running"))
        })?;
        running.map(drop).ok_or_else(|| self.qemu_failure(serial, "has not come up"))
    }

    fn qemu_failure(&self, serial: u64, what: &str) -> Error {
        let log = self.console.as_ref().and_then(|console| console.history(serial).ok());
        let log = log.unwrap_or_default();
        let start = String::from_utf8_lossy(&log[..log.len().min(QUOTED_BYTES)]);
        let words = Vec::from_iter(start.split_whitespace()).join(" ");
        refusal!(Internal, "the guest's QemuVM {what}, and said: {words}")
    }

    /// The QemuVM of a guest that runs. While the claim is held, neither is destroyed.
    pub fn claim_qemu(&self, guest: &str) -> Result<(Claim<'_>, Domain)> {
        let (claim, record) = self.claim_guest(guest)?;
        self.live_domain_of(&record)?;
        let none = || refusal!(Unsupported, "only an HVM guest has a screen; use `xoar console`");
        Ok((claim, record.qemu.ok_or_else(none)?.domain))
    }
}
