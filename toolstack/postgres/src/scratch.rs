//! A server for one command. Its data is removed however that command ends.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use crate::Cluster;

pub struct Scratch {
    pub cluster: Cluster,
    /// Removes the folder when its input closes, which also happens if this process is killed.
    /// PostgreSQL ends within a minute of finding its files gone.
    sweeper: Child,
}

impl Scratch {
    pub fn start() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("xoar-audit-").tempdir();
        let folder = folder.context("cannot make a temporary folder")?;
        let mut sweeper = Command::new("sh");
        sweeper.args(["-c", r#"read -r _; rm -rf -- "$0""#]).arg(folder.path()).process_group(0);
        sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let sweeper = sweeper.spawn().context("cannot run sh")?;
        let scratch = Self { cluster: Cluster::new(&folder.keep().join("audit")), sweeper };
        scratch.cluster.start_with("-c fsync=off -c full_page_writes=off")?;
        Ok(scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = self.cluster.stop() {
            eprintln!("cannot stop PostgreSQL: {error:#}");
        }
        // Waiting closes its input first.
        let _ = self.sweeper.wait();
    }
}
