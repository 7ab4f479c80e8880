//! Makes a host's bootable ISO, or an update, from its folder of configs and Xoar's prebuilt parts.
//!
//! It runs on the administrator's machine and trusts both. An image holds the Toolstacks' private
//! keys, encrypted. The ISO also has the key to them, so only its owner may read it.

mod audit;
mod content;
mod credentials;
mod devices;
mod edition;
mod error;
mod file;
mod hypervisor;
mod initrd;
mod iso;
mod keys;
mod menu;
mod move_keys;
mod movers;
mod multiboot;
mod options;
mod parts;
mod plan;
mod policy;
mod program;
mod settings;
mod start;

use std::path::Path;

pub use audit::try_audit;
pub use credentials::{Authority, Certificate};
use edition::Edition;
pub use error::Error;
use host_update::{Manifest, medium};
use keys::Keys;
pub use keys::random;
pub use move_keys::MoveKeys;
pub use multiboot::Multiboot;
pub use options::Options;
pub use parts::Parts;
pub use policy::compile_policy;
pub use program::{Image, driver_image};
pub use start::LAB_PRODUCT;
use tempfile::TempDir;
use xoar_config::{Class, Host};

/// Does what [`build`] does, short of the ISO and the audit database's credentials, and keeps
/// nothing.
pub fn rehearse(host: &Host, parts: &Parts) -> Result<(), Error> {
    let work = workplace()?;
    let options = Options { lab: false, credentials: work.path().join("credentials"), audit: None };
    compile_policy(host, parts, work.path())?;
    let host = Host { audit: None, ..host.clone() };
    plan::archive(&host, parts, &options, &Edition::without_medium()).map(drop)
}

/// Writes the ISO. After a failure, an earlier file at that path is as it was.
pub fn build(host: &Host, parts: &Parts, options: &Options, iso: &Path) -> Result<(), Error> {
    let (work, toolstack) = (workplace()?, hosts_toolstack(host));
    Authority::create(&options.credentials, &host.name, toolstack)?;
    let keys = Keys::create(&options.credentials.join(toolstack), options.lab)?;
    let edition = Edition::new(&keys, 0);
    let own = content::files(host, parts, options, &edition, work.path())?;
    let menu = menu::Menu { host, image: &edition.image, key: &edition.key };
    let menu = if options.lab { menu.for_the_lab() } else { menu.for_any_machine() };
    let own = own.into_iter().chain([("grub/grub.cfg", menu.into())]);
    let mut files = Vec::from_iter(own.map(|(name, content)| (format!("/boot/{name}"), content)));
    let for_updates = medium::files(&keys.signing, &keys.label())?;
    files.extend(for_updates.map(|(path, content)| (path.into(), content)));
    iso::write(&files, options.lab, work.path(), iso)?;
    options.remember()
}

/// Returns an update for a host whose medium was made with the same credentials. Its first boot
/// waits `trial_s` seconds to be confirmed.
pub fn update(
    host: &Host,
    parts: &Parts,
    options: &Options,
    trial_s: u32,
) -> Result<(Manifest, Vec<u8>), Error> {
    let keys = Keys::open(&options.credentials.join(hosts_toolstack(host)))?;
    // On a machine that lacks a tenant's authority, a new one would shut that tenant out.
    for toolstack in host.of_class(Class::Toolstack) {
        Authority::open(&options.credentials.join(&*toolstack.name))?;
    }
    let edition = Edition::new(&keys, trial_s);
    let files = content::files(host, parts, options, &edition, workplace()?.path())?;
    let files = Vec::from_iter(files.iter().map(|(name, content)| (*name, &content[..])));
    let manifest = Manifest { host: host.name.clone(), image: edition.image, trial_s };
    let update = host_update::pack(&manifest, &files, &keys.signing)?;
    Ok((manifest, update))
}

/// Names the Toolstack whose authority is the host's. Every host that has been read has one.
fn hosts_toolstack(host: &Host) -> &str {
    host.services.iter().find(|vm| vm.host).map_or("", |vm| &vm.name)
}

fn workplace() -> Result<TempDir, Error> {
    let temporary = std::env::temp_dir();
    credentials::private_draft(&temporary).map_err(Error::file(&temporary))
}
