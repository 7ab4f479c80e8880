//! The lab's private PostgreSQL, which takes the host's audit log.

use anyhow::Result;
use vm_settings::AuditTarget;
use xoar_config::Host;

use crate::Lab;

/// Runs before the image is built, and returns where the host is to send its log.
pub fn start(_lab: &Lab, _host: &Host) -> Result<Option<AuditTarget>> {
    Ok(None)
}

/// Runs after QEMU has ended, also when nothing was started.
pub fn stop(_lab: &Lab) -> Result<()> {
    Ok(())
}
