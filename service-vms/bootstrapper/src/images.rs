//! Leaves in Xen what the Builder and the Movers need of the boot archive once this domain has retired.

use host_plan::{Archive, Plan};
use nanos::XEN;
use xen_abi::{KeptImage, sys, text};

use crate::error::{Error, cannot};

pub fn keep(archive: &Archive) -> Result<(), Error> {
    let keep = |image, bytes| XEN.keep_image(image, bytes).map_err(cannot("keep", "the firmware"));
    let firmware = &archive.plan.firmware;
    keep(KeptImage::Shim, archive.image(firmware.shim)?)?;
    keep(KeptImage::GrubPv, archive.image(firmware.grub_pv)?)?;
    keep(KeptImage::GrubPvh, archive.image(firmware.grub_pvh)?)?;
    keep(KeptImage::Hvmloader, archive.image(firmware.hvmloader)?)?;
    keep(KeptImage::SeaBios, archive.image(firmware.seabios)?)?;
    keep(KeptImage::Mover, archive.image(archive.plan.movers.image)?)?;
    let Some(qemu) = &archive.plan.qemu else { return Ok(()) };
    keep(KeptImage::Ovmf, archive.image(firmware.ovmf)?)?;
    keep(KeptImage::QemuKernel, archive.image(qemu.kernel)?)?;
    keep(KeptImage::QemuRamdisk, archive.image(qemu.ramdisk)?)?;
    let version: [i8; sys::XOAR_TAG_SIZE as usize] =
        text::field(&qemu.version).map_err(cannot("record the version of", "the QemuVM"))?;
    let description =
        [&qemu.image_hash[..], &version.map(i8::cast_unsigned), qemu.command_line.as_bytes()];
    XEN.keep_image(KeptImage::QemuDescription, &description.concat())
        .map_err(cannot("describe", "the QemuVM"))
}

/// The Toolstacks exist by now.
pub fn keep_keys(plan: &Plan) -> Result<(), Error> {
    let kept = plan.movers.keys.iter().try_for_each(|(owner, keys)| XEN.keep_keys(*owner, keys));
    kept.map_err(cannot("keep", "the Movers' keys"))
}
