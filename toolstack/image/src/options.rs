//! What an image needs beside the host's folder.

use std::path::PathBuf;

use vm_settings::AuditTarget;

#[derive(Clone, Debug)]
pub struct Options {
    /// Makes an image for the emulator alone: BIOS only, and with only the drivers that it needs.
    pub lab: bool,
    /// This host's folder of credentials. What is missing there is made.
    pub credentials: PathBuf,
    /// Takes the place of `audit` in `host.cfg`.
    pub audit: Option<AuditTarget>,
}
