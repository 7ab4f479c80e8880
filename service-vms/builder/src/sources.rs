//! Where each part of a domain comes from: a Toolstack's window, or the images that Xen keeps.
//! A Toolstack has no say in what a QemuVM runs.

use core::ops::Range;

use builder_protocol::{Content, Kind, WINDOW_SIZE};
use domain_builder::{Error, Images, Part, Platform};
use nanos::{DomId, PAGE_SIZE, XEN, memory};
use tainted::Tainted;
use xen_abi::KeptImage;

use crate::channel::Channel;

#[derive(Clone, Copy)]
enum Source {
    /// By the name that the Toolstack knows it by.
    Sent(Part),
    Kept(KeptImage),
    Absent,
}

pub struct Sources<'a> {
    pub platform: Platform,
    channel: &'a Channel,
    /// By [`Part`], with its size.
    parts: [(Source, u64); 3],
    /// GRUB reads no command line, so a guest's is written into its copy of GRUB.
    grub_settings: &'a [u8],
}

/// Fills `to`, and returns the size of the whole image.
pub fn read_kept(image: KeptImage, offset: u64, to: &mut [u8]) -> Result<usize, Error> {
    XEN.read_image(image, offset as u32, to).map_err(|_| Error::NoFirmware)
}

impl<'a> Sources<'a> {
    pub fn new(channel: &'a Channel, kind: Kind, content: Content<'a>) -> Result<Self, Error> {
        use {KeptImage::*, Source::*};
        let (kernel, ramdisk) = (Sent(Part::Kernel), Sent(Part::Module));
        let (platform, sources) = match kind {
            Kind::Pvh | Kind::Private => (Platform::Pvh, [kernel, ramdisk, Absent]),
            Kind::Pv => (Platform::Shim, [Kept(Shim), kernel, ramdisk]),
            Kind::PvhGrub => (Platform::Pvh, [Kept(GrubPvh), Absent, Absent]),
            Kind::PvGrub => (Platform::Shim, [Kept(Shim), Kept(GrubPv), Absent]),
            Kind::Hvm => (Platform::Hvm, [Kept(Hvmloader), Kept(SeaBios), Absent]),
            Kind::HvmUefi => (Platform::Hvm, [Kept(Hvmloader), Kept(Ovmf), Absent]),
            Kind::QemuVm => (Platform::Pvh, [Kept(QemuKernel), Kept(QemuRamdisk), Absent]),
        };
        let mut parts = sources.map(|source| (source, 0));
        for (source, size) in &mut parts {
            *size = match *source {
                Sent(Part::Kernel) => content.kernel_size,
                Sent(_) => content.module_size,
                Kept(image) => read_kept(image, 0, &mut [])? as u64,
                Absent => 0,
            };
        }
        Ok(Self { platform, channel, parts, grub_settings: content.command_line.as_bytes() })
    }
}

impl Images for Sources<'_> {
    fn size(&self, part: Part) -> u64 {
        self.parts[part as usize].1
    }

    fn read_kernel<'a>(
        &mut self,
        offset: u64,
        to: &'a mut [u8],
    ) -> Result<Tainted<&'a [u8]>, Error> {
        match self.parts[Part::Kernel as usize].0 {
            Source::Kept(image) => read_kept(image, offset, to).map(|_| Tainted::new(&*to)),
            _ => Ok(self.channel.fetch(Part::Kernel, offset, to.len())?.read(0, to)),
        }
    }

    fn copy_in(
        &mut self,
        part: Part,
        range: Range<u64>,
        domid: DomId,
        address: u64,
    ) -> Result<(), Error> {
        let mut pieces = range.clone().step_by(WINDOW_SIZE).map(|offset| {
            let size = (range.end - offset).min(WINDOW_SIZE as u64) as usize;
            (offset, size, address + (offset - range.start))
        });
        match self.parts[part as usize].0 {
            Source::Sent(part) => pieces.try_for_each(|(offset, size, to)| {
                self.channel
                    .fetch(part, offset, size)?
                    .copy_in(size, domid, to)
                    .map_err(Error::Load)
            }),
            Source::Kept(image) => {
                // The rollback frees it.
                let buffer = memory::allocate(WINDOW_SIZE / PAGE_SIZE).map_err(Error::Load)?;
                pieces.try_for_each(|(offset, size, to)| {
                    read_kept(image, offset, &mut buffer[..size])?;
                    XEN.copy_in(domid, to, &buffer[..size]).map_err(Error::Load)
                })?;
                if matches!(image, KeptImage::GrubPv | KeptImage::GrubPvh) {
                    // The image ends with the offset of a place for the longest command line.
                    let mut place = [0; 4];
                    read_kept(image, self.size(part) - 4, &mut place)?;
                    let place = u64::from(u32::from_le_bytes(place));
                    if range.contains(&place) && !self.grub_settings.is_empty() {
                        let to = address + (place - range.start);
                        XEN.copy_in(domid, to, self.grub_settings).map_err(Error::Load)?;
                    }
                }
                Ok(())
            }
            Source::Absent => Ok(()),
        }
    }
}
