//! Reads a config from a file, which may be anything.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Diagnostic, Refusal, Source};

const MAX_BYTES: u64 = 256 << 10;

impl Source {
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Diagnostic> {
        let name = path.as_ref().display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| {
                Refusal::new(format!("cannot read {name}: {error}"), "check the path")
            })?;
        if bytes.len() as u64 > MAX_BYTES {
            let message = format!("{name} is larger than {} KiB", MAX_BYTES >> 10);
            return Err(Refusal::new(message, "name a config file, not an image").into());
        }
        Ok(Self::from_bytes(&name, &bytes))
    }
}
