//! `xoar service upgrade`: packs a new image, sends it as two volumes, and removes them again.

use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use flate2::{Compression, write::GzEncoder};
use xoar_api::{DeleteQuery, Route, Service, Upgrade};
use xoar_config::Class;
use xoar_image::Parts;

use crate::session::Session;
use crate::time::seconds;

#[derive(clap::Args)]
pub struct Options {
    name: String,
    /// The new static program, which runs on the Linux of this xoar's parts
    image: PathBuf,
    /// What the audit log calls it; the default is the start of its hash
    #[arg(long)]
    version: Option<String>,
    /// Another kernel for it
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// How long the new image has to come up
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "120")]
    timeout: Duration,
}

pub fn run(session: &Session, options: Options) -> Result<Service> {
    // The Toolstack is silent for as long as its NetBack is away.
    let client = &session.client_with(session.patience + options.timeout)?;
    let Service { name, class, vcpus, .. } = client.call(&Route::Service(options.name))?;
    let Some(driver) = Class::from_name(&class).filter(|class| class.is_driver()) else {
        bail!(
            "{name} is no NetBack, NIC VM or BlkBack; to replace it, build an image and reboot the host"
        );
    };
    let mut image =
        xoar_image::driver_image(&Parts::find()?, driver, vcpus.into(), &options.image)?;
    if !image.linux {
        bail!(
            "{} is a kernel; name the program, and pass this as --kernel",
            options.image.display()
        );
    }
    if let Some(kernel) = &options.kernel {
        image.kernel =
            std::fs::read(kernel).with_context(|| format!("cannot read {}", kernel.display()))?;
    }
    let hash = || hex::encode(&image.hash()[..6]);
    let stamp = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let upgrade = Upgrade {
        kernel: format!("upgrade-{stamp}.kernel"),
        ramdisk: format!("upgrade-{stamp}.initrd"),
        cmdline: None,
        version: options.version.unwrap_or_else(hash),
        timeout_ms: Some(options.timeout.as_millis().try_into().unwrap_or(u32::MAX)),
    };

    let mut kernel = GzEncoder::new(Vec::new(), Compression::default());
    kernel.write_all(&image.kernel)?;
    let kernel = kernel.finish()?;

    let mut imported = Vec::new();
    let mut attempt = || -> Result<Service> {
        for (volume, content) in [(&upgrade.kernel, &kernel), (&upgrade.ramdisk, &image.initrd)] {
            let mut file = tempfile::tempfile()?;
            file.write_all(content)?;
            let source = crate::volumes::Source::raw(file);
            imported.push(crate::volumes::import(client, volume.clone(), None, &source)?.name);
        }
        Ok(client.send(&Route::UpgradeService(name.clone()), &upgrade)?)
    };
    let outcome = attempt();
    for volume in imported {
        if let Err(error) = client.call::<()>(&Route::DeleteVolume(
            volume.clone(),
            DeleteQuery { backend: None, force: true },
        )) {
            note!("warning: volume {volume} is left over: {error}");
        }
    }
    if outcome.is_ok() {
        note!(
            "note: the host's next boot returns {name} to the version in its image; to keep this \
             one, set `image` in {name}'s file to {} and boot what `xoar image` makes of it",
            options.image.display()
        );
    }
    outcome
}
