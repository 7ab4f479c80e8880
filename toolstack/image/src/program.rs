//! Turns a service VM's `image` into a kernel and an initrd.

use std::path::Path;

use elf::ElfBytes;
use elf::abi::{EM_X86_64, PT_INTERP, PT_NOTE};
use elf::endian::LittleEndian;
use elf::note::Note;
use ring::digest::{Context, SHA256};
use xen_abi::Class;
use xoar_config::{Located, Service};

use crate::file::read;
use crate::{Error, Parts, initrd};

const COMMAND_LINE: &str = "console=hvc0 xen_privcmd.unrestricted=1 xen.fifo_events=0 \
                            random.trust_cpu=on panic=-1 quiet";

/// What a service VM runs, less its host's settings.
pub struct Image {
    pub kernel: Vec<u8>,
    /// Empty for a kernel that has none.
    pub initrd: Vec<u8>,
    /// It is a program on Xoar's Linux.
    pub linux: bool,
    /// The modules in its initrd, if it is such a program.
    pub(crate) drivers: Vec<String>,
}

impl Image {
    /// What the audit log knows it by.
    pub fn hash(&self) -> [u8; 32] {
        let mut hash = Context::new(&SHA256);
        hash.update(&self.kernel);
        hash.update(&self.initrd);
        hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    pub(crate) fn of(vm: &Service, parts: &Parts) -> Result<Self, Error> {
        let parts = &parts.for_vcpus(vm.vcpus);
        let beside = |name: &Located<String>| name.span.folder().join(&name.value);
        let blame = |name: &Located<String>, error: Error, help: &str| {
            Error::Config(name.span.error(error.to_string(), help))
        };
        let (path, help) = match vm.image.contains('/') {
            true => (beside(&vm.image), "the path starts from this file's folder"),
            false => (
                parts.folder().join("bin").join(&*vm.image),
                "run `make parts`; a file of your own needs a / in its name, as in \"./FILE\"",
            ),
        };
        let drivers: Vec<&str> = vm.drivers.iter().map(|name| name.as_str()).collect();
        let mut image = load(parts, vm.class, &path, &drivers).map_err(|error| match &error {
            Error::NoDriver(missing) => {
                let name = vm.drivers.iter().find(|name| name.value == *missing);
                blame(
                    name.unwrap_or(&vm.image),
                    error,
                    "`make drivers` builds those that docs/linux.md lists",
                )
            }
            Error::File { path: failed, .. } if *failed == path => blame(&vm.image, error, help),
            Error::NotAProgram { .. } => {
                blame(&vm.image, error, "unpack a compressed kernel first")
            }
            _ => error,
        })?;
        match (image.linux, &vm.ramdisk, vm.drivers.first()) {
            (true, Some(stray), _) | (false, _, Some(stray)) => {
                let help = "`ramdisk` goes with a kernel, and `drivers` with a Linux program";
                return Err(stray.span.error("this does not suit the VM's image", help).into());
            }
            (false, Some(name), _) => {
                let help = "the path starts from this file's folder";
                image.initrd = read(&beside(name)).map_err(|error| blame(name, error, help))?;
            }
            _ => {}
        }
        Ok(image)
    }

    pub(crate) fn command_line(&self, vm: &Service) -> String {
        if !self.linux {
            return vm.extra.clone();
        }
        let pci = if vm.devices.is_empty() { "off" } else { "conf1,noacpi,lastbus=0" };
        // A QemuVM's console is its guest's serial port, where only a panic belongs.
        let silence = if vm.class == Class::Qemu { " loglevel=1" } else { "" };
        format!("{COMMAND_LINE}{silence} pci={pci} {}", vm.extra).trim_end().into()
    }
}

/// A new image for a running NetBack, NIC VM or BlkBack. The Toolstack adds the VM's settings.
pub fn driver_image(
    parts: &Parts,
    class: Class,
    vcpus: u32,
    program: &Path,
) -> Result<Image, Error> {
    load(&parts.for_vcpus(vcpus), class, program, &[])
}

pub fn load(parts: &Parts, class: Class, path: &Path, drivers: &[&str]) -> Result<Image, Error> {
    let file = read(path)?;
    match is_kernel(&file).map_err(|fault| Error::NotAProgram { path: path.into(), fault })? {
        true => Ok(Image { kernel: file, initrd: Vec::new(), linux: false, drivers: Vec::new() }),
        false => {
            let kernel = parts.kernel()?;
            let (initrd, drivers) = initrd::program(parts, class, &file, drivers)?;
            Ok(Image { kernel, initrd, linux: true, drivers })
        }
    }
}

/// A kernel has Xen's ELF notes, and a Linux program has none.
fn is_kernel(file: &[u8]) -> Result<bool, &'static str> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(file).map_err(|_| "is not an ELF file")?;
    let segments = || elf.segments().into_iter().flatten();
    let mut notes = segments()
        .filter(|segment| segment.p_type == PT_NOTE)
        .filter_map(|segment| elf.segment_data_as_notes(&segment).ok())
        .flatten();
    if notes.any(|note| matches!(note, Note::Unknown(note) if note.name.starts_with(b"Xen"))) {
        Ok(true)
    } else if elf.ehdr.e_machine != EM_X86_64 {
        Err("is for another processor")
    } else if segments().any(|segment| segment.p_type == PT_INTERP) {
        Err("needs shared libraries")
    } else {
        Ok(false)
    }
}
