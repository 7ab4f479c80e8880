//! The files of one image of a host, which are the same on a boot medium and in an update.

use std::path::Path;

use host_update::START_SCRIPT;
use xoar_config::Host;

use crate::edition::Edition;
use crate::start::Start;
use crate::{Error, Options, Parts, compile_policy, hypervisor, plan};

pub type Files = Vec<(&'static str, Vec<u8>)>;

/// Leaves the policy's files in `work`.
pub fn files(
    host: &Host,
    parts: &Parts,
    options: &Options,
    edition: &Edition,
    work: &Path,
) -> Result<Files, Error> {
    hypervisor::check(parts)?;
    let parts = &if options.lab { parts.lean() } else { parts.clone() };
    let policy = compile_policy(host, parts, work)?;
    let archive = plan::archive(host, parts, options, edition)?;
    let microcode = if options.lab { None } else { parts.microcode()? };
    let start =
        Start { host, edition, archive_bytes: archive.len(), microcode: microcode.is_some() };
    let start = if options.lab { start.for_the_lab() } else { start.for_any_machine() };
    let mut files = vec![
        (START_SCRIPT, start.into()),
        ("xen.gz", parts.read("xen/xen.gz")?),
        ("bootstrapper", parts.read("bin/bootstrapper")?),
        ("archive", archive),
        ("policy", crate::file::read(&policy)?),
    ];
    files.extend(microcode.map(|content| ("microcode", content)));
    Ok(files)
}
