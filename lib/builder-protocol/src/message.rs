//! The messages, as little-endian fields. Text and byte strings start with their length.
//! Trusts no byte of a request.

use domain_builder::{Headroom, MAX_COMMAND_LINE, Reader, Writer};
use tainted::Tainted;
use xen_abi::{DomId, sys};

use crate::{ANSWER_SIZE, Error, Part, REQUEST_SIZE, WINDOW_SIZE};

/// What to build. Only `Pvh`, `Pv` and `Private` take images; the rest come from the boot image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pvh,
    Pv,
    PvhGrub,
    PvGrub,
    Hvm,
    QemuVm,
    HvmUefi,
    Private,
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::Pvh,
        Self::Pv,
        Self::PvhGrub,
        Self::PvGrub,
        Self::Hvm,
        Self::QemuVm,
        Self::HvmUefi,
        Self::Private,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guest<'a> {
    pub name: &'a str,
    pub memory_mib: u32,
    pub vcpus: u32,
    pub kind: Kind,
    pub headroom: Headroom,
    pub traits: Traits,
}

/// What a guest is told about its machine. Any value harms that guest alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traits {
    pub uuid: [u8; 16],
    /// Xen's `HVMPV_*` flags, or 0 for none of Hyper-V's interfaces.
    pub viridian: u32,
    /// How many seconds its clock is ahead of UTC.
    pub time_offset: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Content<'a> {
    /// Of the uncompressed ELF file, or of a PV kernel as it is: the shim unpacks that.
    pub kernel_size: u64,
    /// 0 for none.
    pub module_size: u64,
    /// For GRUB, the script of its settings.
    pub command_line: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// Build a guest, a QemuVM or a private application that the Toolstack owns. It is left paused.
    Create(Guest<'a>, Content<'a>),
    /// Load a service VM that `XOAR_upgrade` has handed to the Builder. It starts at once.
    Refill(DomId, Content<'a>),
    /// Build a Mover that the Toolstack owns. Xen loads it, and it is left paused.
    Mover { name: &'a str, memory_mib: u32, is_incoming: bool },
    /// Make a guest with no memory, and hand it over to that incoming Mover. Its kind is `Hvm` for
    /// any PC, and else `Pvh`.
    HandOver(Guest<'a>, DomId),
    /// The window holds what the Builder asked for.
    Data,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Need { part: Part, offset: u64, size: usize },
    Built(DomId),
    Refused(Error),
}

fn text<'a>(fields: &mut Reader<'a>) -> Option<&'a str> {
    let size = fields.u32()?;
    str::from_utf8(fields.bytes(size as usize)?).ok()
}

impl<'a> Guest<'a> {
    fn write(self, fields: &mut Writer) {
        let Self { name, memory_mib, vcpus, kind, headroom, traits } = self;
        fields.u32(name.len() as u32).bytes(name.as_bytes());
        fields.u32(memory_mib).u32(vcpus).u32(kind as u32);
        fields.u32(headroom.memory_mib).u32(headroom.vcpus);
        fields.bytes(&traits.uuid).u32(traits.viridian).u32(traits.time_offset as u32);
    }

    fn read(fields: &mut Reader<'a>) -> Option<Self> {
        let (name, memory_mib, vcpus) = (text(fields)?, fields.u32()?, fields.u32()?);
        let kind = *Kind::ALL.get(fields.u32()? as usize)?;
        let headroom = Headroom { memory_mib: fields.u32()?, vcpus: fields.u32()? };
        let (uuid, viridian) = (fields.bytes(16)?.try_into().ok()?, fields.u32()?);
        let traits = Traits { uuid, viridian, time_offset: fields.u32()? as i32 };
        Some(Self { name, memory_mib, vcpus, kind, headroom, traits })
    }
}

impl<'a> Request<'a> {
    fn checked(self) -> Result<Self, Error> {
        let bad_name = |name: &str| {
            !(1..sys::XOAR_NAME_SIZE as usize).contains(&name.len())
                || name.contains(char::is_control)
        };
        match self {
            Self::Create(Guest { name, .. }, _)
            | Self::HandOver(Guest { name, .. }, _)
            | Self::Mover { name, .. }
                if bad_name(name) =>
            {
                Err(Error::Name)
            }
            Self::Create(_, content) | Self::Refill(_, content)
                if content.command_line.len() > MAX_COMMAND_LINE =>
            {
                Err(Error::CommandLine)
            }
            _ => Ok(self),
        }
    }

    /// Returns the part of `to` that it used.
    pub fn encode(self, to: &mut [u8; REQUEST_SIZE]) -> Result<&[u8], Error> {
        let mut fields = Writer(to);
        let content = match self.checked()? {
            Self::Create(guest, content) => {
                guest.write(fields.u32(1));
                Some(content)
            }
            Self::Mover { name, memory_mib, is_incoming } => {
                fields.u32(4).u32(name.len() as u32).bytes(name.as_bytes());
                fields.u32(memory_mib).u32(is_incoming.into());
                None
            }
            Self::HandOver(guest, mover) => {
                guest.write(fields.u32(5));
                fields.u32(mover.into());
                None
            }
            Self::Refill(domid, content) => {
                fields.u32(2).u32(domid.into());
                Some(content)
            }
            Self::Data => {
                fields.u32(3);
                None
            }
        };
        if let Some(Content { kernel_size, module_size, command_line }) = content {
            fields.u64(kernel_size).u64(module_size);
            fields.u32(command_line.len() as u32).bytes(command_line.as_bytes());
        }
        let used = REQUEST_SIZE - fields.0.len();
        Ok(&to[..used])
    }

    pub fn decode(bytes: Tainted<&'a [u8]>) -> Result<Self, Error> {
        bytes.validate(|bytes| Self::parse(&mut Reader(bytes)).ok_or(Error::BadRequest)?.checked())
    }

    fn parse(fields: &mut Reader<'a>) -> Option<Self> {
        let content = |fields: &mut Reader<'a>| {
            let (kernel_size, module_size) = (fields.number(8)?, fields.number(8)?);
            Some(Content { kernel_size, module_size, command_line: text(fields)? })
        };
        match fields.u32()? {
            1 => Some(Self::Create(Guest::read(fields)?, content(fields)?)),
            2 => Some(Self::Refill(fields.u32()?.try_into().ok()?, content(fields)?)),
            3 => Some(Self::Data),
            4 => Some(Self::Mover {
                name: text(fields)?,
                memory_mib: fields.u32()?,
                is_incoming: fields.u32()? != 0,
            }),
            5 => Some(Self::HandOver(Guest::read(fields)?, fields.u32()?.try_into().ok()?)),
            _ => None,
        }
    }
}

impl Answer {
    pub fn encode(self) -> [u8; ANSWER_SIZE] {
        let (kind, (first, second), offset) = match self {
            Self::Need { part, offset, size } => (1, (part as u32, size as u32), offset),
            Self::Built(domid) => (2, (domid.into(), 0), 0),
            Self::Refused(error) => (3, error.encode(), 0),
        };
        let mut bytes = [0; ANSWER_SIZE];
        Writer(&mut bytes).u32(kind).u32(first).u32(second).u64(offset);
        bytes
    }

    pub fn decode(bytes: &[u8; ANSWER_SIZE]) -> Option<Self> {
        let mut fields = Reader(bytes);
        match (fields.u32()?, fields.u32()?, fields.u32()?, fields.number(8)?) {
            (1, part, size, offset) if size as usize <= WINDOW_SIZE => {
                let part = *[Part::Kernel, Part::Module].get(part as usize)?;
                Some(Self::Need { part, offset, size: size as usize })
            }
            (2, domid, ..) => domid.try_into().ok().map(Self::Built),
            (3, code, detail, _) => Error::decode(code, detail).map(Self::Refused),
            _ => None,
        }
    }
}
