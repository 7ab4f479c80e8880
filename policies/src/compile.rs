//! Compiles a policy with `checkpolicy`, and traces a broken promise back to the line that asked.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Vm, generate};

/// The newest format that Xen 4.20 loads.
const POLICY_VERSION: &str = "30";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `vm` and `permit` are indices into what [`compile`] was given.
    #[error("a permit_hypercall line breaks a promise: {promise}")]
    Promise { vm: usize, permit: usize, promise: &'static str },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot run checkpolicy: {0}; install Debian's checkpolicy package")]
    Missing(io::Error),
    #[error("checkpolicy refuses the policy; Xen and `xoar` must be of one release:\n{0}")]
    Refused(String),
}

/// Writes `policy.conf` and `policy` in the folder `work`, and returns the latter's path.
///
/// `definitions` is the folder with the classes of the Xen that will load the policy. With
/// `trace`, that Xen logs each use of a privilege.
pub fn compile(vms: &[Vm], trace: bool, definitions: &Path, work: &Path) -> Result<PathBuf, Error> {
    let mut source = String::new();
    for name in ["security_classes", "initial_sids", "access_vectors"] {
        let path = definitions.join(name);
        source += &std::fs::read_to_string(&path).map_err(|cause| Error::File { path, cause })?;
    }
    source += &generate::source(vms, trace).expect("a String takes any text");
    let (path, policy) = (work.join("policy.conf"), work.join("policy"));
    std::fs::write(&path, source).map_err(|cause| Error::File { path: path.clone(), cause })?;

    let output = Command::new("checkpolicy")
        .args(["-t", "xen", "-c", POLICY_VERSION, "-o"])
        .args([&policy, &path])
        .output()
        .map_err(Error::Missing)?;
    if output.status.success() {
        return Ok(policy);
    }
    let report = String::from_utf8_lossy(&output.stderr);
    let broken = report.lines().find_map(|line| broken_promise(vms, line));
    Err(broken.unwrap_or_else(|| Error::Refused(report.trim().into())))
}

/// Reads `... violated by allow SOURCE TARGET:CLASS { PERMISSION... };`.
fn broken_promise(vms: &[Vm], line: &str) -> Option<Error> {
    let (source, rest) = line.split_once("violated by allow ")?.1.split_once(' ')?;
    let (class, permissions) = rest.split_once(':')?.1.split_once(' ')?;
    let vm = vms.iter().position(|vm| vm.label() == source)?;
    let (permit, gate) = vms[vm].permitted().find(|(_, gate)| {
        permissions.split(' ').any(|name| gate.permission == format!("{class}.{name}"))
    })?;
    let promise = gate.promise.map_or(crate::promise::LOGIC, |promise| promise.text);
    Some(Error::Promise { vm, permit, promise })
}
