//! Lists every device of every guest with the frontends that use it, which is how backends name
//! what they count. It changes nothing.

use xen_abi::DomId;

use crate::device::{Device, Slot};
use crate::domain::Domain;
use crate::lifecycle::Record;
use crate::qemu::qemus_frontend;

pub struct Frontends {
    pub guest: String,
    pub domain: Domain,
    pub device: Device,
    pub backend: DomId,
    /// The domain id and the device number of the QemuVM's frontend, if that emulates the device.
    pub emulated: Option<(DomId, u32)>,
}

pub fn of(record: &Record) -> impl Iterator<Item = Frontends> {
    let emulator = |slot: Slot| record.run.qemu.as_ref().filter(|_| record.is_emulated(slot));
    record.devices().map(move |(device, backend)| Frontends {
        guest: record.name().into(),
        domain: record.run.domain,
        device: device.clone(),
        backend,
        emulated: emulator(device.slot())
            .and_then(|qemu| Some((qemu.domain.id, qemus_frontend(device).ok()?.devid))),
    })
}
