//! What an image needs beside the host's folder.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use vm_settings::AuditTarget;

use crate::Error;
use crate::credentials::save;
use crate::file::read_text;

/// Is among the credentials while their latest medium is one that the lab has made.
const LAB_FILE: &str = "lab.json";

#[derive(Clone, Debug)]
pub struct Options {
    /// Makes an image for the emulator alone: BIOS only, and with only the drivers that it needs.
    pub lab: bool,
    /// This host's folder of credentials. What is missing there is made.
    pub credentials: PathBuf,
    /// Takes the place of `audit` in `host.cfg`.
    pub audit: Option<AuditTarget>,
}

impl Options {
    /// Returns those of the latest medium, so that an update suits the machine that boots it.
    pub fn of_medium(credentials: &Path) -> Result<Self, Error> {
        let file = credentials.join(LAB_FILE);
        let (lab, audit) = match file.exists() {
            true => serde_json::from_str(&read_text(&file)?)
                .map_err(|error| Error::file(&file)(error.into()))?,
            false => (false, None),
        };
        Ok(Self { lab, credentials: credentials.into(), audit })
    }

    /// Makes these the ones that [`Self::of_medium`] returns.
    pub fn remember(&self) -> Result<(), Error> {
        let file = self.credentials.join(LAB_FILE);
        if self.lab || self.audit.is_some() {
            return save(&file, &serde_json::json!([self.lab, self.audit]).to_string());
        }
        match std::fs::remove_file(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome.map_err(Error::file(&file)),
        }
    }
}
