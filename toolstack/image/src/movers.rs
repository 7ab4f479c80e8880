//! What the boot archive holds for the Movers: their image, and each Toolstack's keys for them.

use elf::ElfBytes;
use elf::abi::PT_LOAD;
use elf::endian::LittleEndian;
use host_plan::{ArchiveWriter, Movers};
use xen_abi::{Class, DomId, sys};
use xoar_config::Service;

use crate::{Authority, Error, Image, MoveKeys, Options, Parts, program};

pub fn plan<'a>(
    host: &str,
    toolstacks: impl Iterator<Item = (DomId, &'a Service)>,
    parts: &Parts,
    options: &Options,
    to: &mut ArchiveWriter,
) -> Result<Movers, Error> {
    let mut keys = Vec::new();
    for (domid, toolstack) in toolstacks {
        Authority::create(&options.credentials, host, &toolstack.name)?;
        let own = MoveKeys::at(&options.credentials.join(&*toolstack.name)).for_image(host)?;
        keys.push((domid, mover_protocol::encode(&own)));
    }
    let path = parts.path("bin/mover")?;
    let image = flatten(&program::load(parts, Class::MoverOut, &path, &[])?);
    let image = image.ok_or(Error::NotAProgram { path, fault: "is no Mover" })?;
    let contexts =
        [Class::MoverOut, Class::MoverIn].map(|class| flask_policy::context(class.name()));
    Ok(Movers { contexts, image: to.add(&image), keys })
}

/// Xen reads no ELF file for a Mover. It gets a header, and then the program's memory as it starts.
fn flatten(image: &Image) -> Option<Vec<u8>> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(&image.kernel).ok()?;
    let mut memory = Vec::new();
    for segment in elf.segments()?.iter().filter(|segment| segment.p_type == PT_LOAD) {
        let start = segment.p_paddr.checked_sub(sys::XOAR_MOVER_ADDRESS.into())? as usize;
        memory.resize(start, 0);
        memory.extend(elf.segment_data(&segment).ok()?);
        memory.resize(start + segment.p_memsz as usize, 0);
    }
    let mut version = Vec::from(env!("CARGO_PKG_VERSION"));
    version.resize(sys::XOAR_TAG_SIZE as usize, 0);
    let entry = u32::try_from(elf.ehdr.e_entry).ok()?.to_le_bytes();
    Some([&version[..], &image.hash(), &entry, &memory].concat())
}
