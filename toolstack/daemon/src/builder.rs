//! Feeds images to the Builder, which is trusted to check them and to make the domain.

use builder_protocol::{ClientError, Content, Guest, Part, Request, WINDOW_SIZE};
use xen_abi::DomId;
use xoar_api::ErrorKind;

use crate::channel::Channel;
use crate::error::{Error, Result, refusal};

/// Bytes that the Builder may ask for in any order.
pub trait Source {
    fn size(&self) -> u64;

    /// Fills `buffer` from a range that lies within [`Source::size`].
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// A last check, when the Builder has all that it needs.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

pub struct Image<'a> {
    pub kernel_name: &'a str,
    /// For a PV guest, the kernel as it is.
    pub elf: &'a mut dyn Source,
    pub ramdisk: Option<&'a mut dyn Source>,
    pub cmdline: &'a str,
}

pub struct Builder {
    pub domid: DomId,
    client: builder_protocol::Client<Channel>,
    /// The Toolstack's last life may have left a build open.
    stale: bool,
}

impl Builder {
    pub fn open(domid: DomId, slot: u8, stale: bool) -> Result<Self> {
        let references = Vec::from_iter(builder_protocol::grant_references(slot.into()));
        let channel = Channel::open(domid, &references, builder_protocol::OPEN)?;
        Ok(Self { domid, client: builder_protocol::Client(channel), stale })
    }

    /// Has the Builder destroy what the Toolstack's last life left half built.
    pub fn end_stale_build(&mut self) -> Result<()> {
        if self.stale {
            self.client.abort().map_err(|error| explain(error, ""))?;
            self.stale = false;
        }
        Ok(())
    }

    /// Makes a paused guest. After an error, one may be left for the caller to destroy.
    pub fn create(&mut self, guest: Guest, image: Image) -> Result<DomId> {
        self.build(Request::Create(guest, content(&image)), image)
    }

    /// The same for a domain that starts in what the host's boot image holds.
    pub fn create_from_firmware(&mut self, guest: Guest, cmdline: &str) -> Result<DomId> {
        self.create(guest, Image { kernel_name: "", elf: &mut Vec::new(), ramdisk: None, cmdline })
    }

    /// Loads and starts a service VM that Xen has stopped for an upgrade.
    pub fn refill(&mut self, service: DomId, image: Image) -> Result<()> {
        self.build(Request::Refill(service, content(&image)), image).map(drop)
    }

    fn build(&mut self, request: Request, image: Image) -> Result<DomId> {
        self.end_stale_build()?;
        let Image { kernel_name, elf, mut ramdisk, .. } = image;
        let mut window = vec![0; WINDOW_SIZE];
        let built = self.client.build(request, |part, offset, size, write| {
            let source: Option<&mut dyn Source> = match part {
                Part::Kernel => Some(elf),
                Part::Module => ramdisk.as_mut().map(|ramdisk| &mut **ramdisk as _),
                Part::SecondModule => None,
            };
            let source =
                source.filter(|source| offset.saturating_add(size as u64) <= source.size());
            let source =
                source.ok_or_else(|| refusal!(Internal, "the Builder asks for too much"))?;
            source.read_at(offset, &mut window[..size])?;
            write(&window[..size]);
            Ok(())
        });
        let domid = built.map_err(|error| explain(error, kernel_name))?;
        elf.finish()?;
        ramdisk.map_or(Ok(()), Source::finish).map(|()| domid)
    }
}

fn content<'a>(image: &Image<'a>) -> Content<'a> {
    let module_size = image.ramdisk.as_ref().map_or(0, |ramdisk| ramdisk.size());
    Content { kernel_size: image.elf.size(), module_size, command_line: image.cmdline }
}

fn explain(error: ClientError<Error>, kernel: &str) -> Error {
    use builder_protocol::Error::*;
    let kind = match error {
        ClientError::Transport(error) => return error,
        ClientError::Refused(
            NotElf | NotX86 | Truncated | BadSegment(_) | TooManySegments | NotPvh | BadEntry,
        ) => return refusal!(Invalid, "`{kernel}`: {error}"),
        ClientError::Refused(
            TooLittleMemory(_) | TooMuchMemory | ModuleTooLarge | Vcpus | CommandLine | Name,
        ) => ErrorKind::Invalid,
        ClientError::Refused(HostMemory(_) | OverLimit | AuditFull) => ErrorKind::Exhausted,
        ClientError::Refused(NameTaken) => ErrorKind::Conflict,
        ClientError::Refused(Stalled) | ClientError::Silent => ErrorKind::Timeout,
        _ => ErrorKind::Internal,
    };
    Error(kind.because(error))
}
