//! Makes a host's bootable ISO from its folder of configs and Xoar's prebuilt parts.
//!
//! It runs on the administrator's machine and trusts both. The ISO holds the Toolstacks' private
//! keys, so only its owner may read it.

mod audit;
mod credentials;
mod devices;
mod error;
mod file;
mod hypervisor;
mod initrd;
mod iso;
mod menu;
mod multiboot;
mod options;
mod parts;
mod plan;
mod policy;
mod program;
mod settings;

use std::path::Path;

pub use audit::try_audit;
pub use credentials::{Authority, Certificate};
pub use error::Error;
pub use menu::LAB_PRODUCT;
pub use multiboot::Multiboot;
pub use options::Options;
pub use parts::Parts;
pub use policy::compile_policy;
pub use program::{Image, driver_image};
use xoar_config::Host;

/// Does what [`build`] does, short of the ISO and the audit database's credentials, and keeps
/// nothing.
pub fn rehearse(host: &Host, parts: &Parts) -> Result<(), Error> {
    let work = tempfile::tempdir().map_err(Error::file(&std::env::temp_dir()))?;
    let options = Options { lab: false, credentials: work.path().join("credentials"), audit: None };
    compile_policy(host, parts, work.path())?;
    plan::archive(&Host { audit: None, ..host.clone() }, parts, &options).map(drop)
}

/// Writes the ISO. After a failure, an earlier file at that path is as it was.
pub fn build(host: &Host, parts: &Parts, options: &Options, iso: &Path) -> Result<(), Error> {
    hypervisor::check(parts)?;
    let parts = &if options.lab { parts.lean() } else { parts.clone() };
    let temporary = std::env::temp_dir();
    let work = credentials::private_draft(&temporary).map_err(Error::file(&temporary))?;
    let policy = compile_policy(host, parts, work.path())?;
    let archive = plan::archive(host, parts, options)?;
    let boot = iso::Boot { host, parts, policy: &policy, archive: &archive, lab: options.lab };
    boot.write(work.path(), iso)
}
