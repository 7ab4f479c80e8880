//! The folder that holds the state of `xoar`, and the versioned JSON files in it.
//! The folder is the user's own, and is trusted.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no folder for xoar's state; set XOAR_HOME or HOME")]
    NoHome,
    #[error("{0}: {1}")]
    Io(PathBuf, io::Error),
    #[error("{0} is damaged: {1}; repair or remove it")]
    Damaged(PathBuf, serde_json::Error),
    #[error("{0} has format {1} and this xoar reads {VERSION}; use a newer xoar")]
    Newer(PathBuf, u32),
    #[error("'{0}' cannot name a context; use letters, digits, '-', '_' and '.'")]
    BadName(String),
    #[error("there is no context '{0}'; `xoar context list` shows those that exist")]
    NoSuchContext(String),
    #[error("no host is chosen; start one with `xoar lab up`, or see `xoar context --help`")]
    NoCurrentContext,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

/// `$XOAR_HOME`, or else `xoar` in the user's XDG state folder.
pub fn home() -> Result<PathBuf, Error> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = variable("XOAR_HOME")
        .or_else(|| Some(variable("XDG_STATE_HOME")?.join("xoar")))
        .or_else(|| Some(variable("HOME")?.join(".local/state/xoar")))
        .ok_or(Error::NoHome)?;
    std::path::absolute(&home).map_err(|error| Error::Io(home, error))
}

/// Reads a file that [`write`] made, if there is one.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.map_err(|error| Error::Io(path.into(), error))?,
    };
    let text = text.trim_start_matches('\u{feff}');
    let damaged = |error| Error::Damaged(path.into(), error);
    match serde_json::from_str::<Header>(text).map_err(damaged)?.version {
        ..=VERSION => {
            Ok(Some(serde_json::from_str::<Versioned<T>>(text).map_err(damaged)?.content))
        }
        newer => Err(Error::Newer(path.into(), newer)),
    }
}

/// Replaces a file in one step.
pub fn write<T: Serialize>(path: &Path, content: &T) -> Result<(), Error> {
    let replace = || -> io::Result<()> {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        serde_json::to_writer_pretty(&mut file, &Versioned { version: VERSION, content })?;
        writeln!(file)?;
        file.persist(path)?;
        Ok(())
    };
    replace().map_err(|error| Error::Io(path.into(), error))
}
