//! The CD that Bochs boots: a host's usual image for the lab, with another Xen put in afterwards.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use xoar_config::Host;
use xoar_image::{Options, Parts};

pub(crate) const FILE: &str = "host.iso";
/// `docs/lab.md` has the reason for each.
const XEN_OPTIONS: &str = "dom0-iommu=none spec-ctrl=msr-sc cpuid=no-pku,no-fsrm no-real-mode \
                           noreboot serial_tx_buffer=256k";

pub struct Disc {
    /// Holds the CD, and later Bochs's logs.
    pub(crate) folder: PathBuf,
}

impl Disc {
    /// Writes the CD of the host that `host_folder` describes into `folder`.
    pub fn of_host(host_folder: &Path, parts: &Path, folder: &Path) -> Result<Self> {
        let xen = parts.join("intel-lab/xen.gz");
        ensure!(xen.exists(), "{} is missing; run `make test-parts`", xen.display());
        let mut host = Host::read(host_folder)?.value;
        if let Some(vm) = host.services.iter().find(|vm| !vm.devices.is_empty()) {
            bail!("{} has a PCI device, and the Intel lab has no IOMMU for one", *vm.name);
        }
        host.xen_extra = format!("{XEN_OPTIONS} {}", host.xen_extra);

        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let options = Options { lab: true, credentials: folder.join("credentials"), audit: None };
        xoar_image::build(&host, &Parts::at(parts), &options, &folder.join(FILE))?;
        Self { folder: folder.into() }.with("/boot/xen.gz", &xen)
    }

    /// Puts the content of `file` at `path` on the CD.
    pub fn with(self, path: &str, file: &Path) -> Result<Self> {
        let mut xorriso = Command::new("xorriso");
        xorriso.arg("-dev").arg(self.folder.join(FILE)).args(["-boot_image", "any", "keep"]);
        let output =
            xorriso.arg("-map").arg(file).arg(path).output().context("cannot run xorriso")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(self)
    }
}
