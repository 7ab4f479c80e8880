//! Named Toolstacks, and which of them commands go to. They are kept in one file of the state folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::state::{self, Error};

/// How to reach one Toolstack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    /// `HOST:PORT`.
    pub address: String,
    /// The folder with `ca.pem`, and `client.pem` and `client.key` or else `admin.pem` and `admin.key`.
    pub credentials: PathBuf,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Contexts {
    current: Option<String>,
    contexts: BTreeMap<String, Context>,
}

impl Contexts {
    pub fn load(home: &Path) -> Result<Self, Error> {
        Ok(state::read(&home.join("contexts.json"))?.unwrap_or_default())
    }

    /// Changes the stored contexts, one writer at a time.
    pub fn edit(
        home: &Path,
        change: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let lock = fs::create_dir_all(home).and_then(|()| File::open(home));
        let _lock = lock
            .and_then(|folder| folder.lock().map(|()| folder))
            .map_err(|error| Error::Io(home.into(), error))?;
        let mut contexts = Self::load(home)?;
        change(&mut contexts)?;
        state::write(&home.join("contexts.json"), &contexts)
    }

    pub fn current(&self) -> Option<&str> {
        self.current.as_deref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Context)> {
        self.contexts.iter().map(|(name, context)| (name.as_str(), context))
    }

    /// The context `name`, or else the current one.
    pub fn get(&self, name: Option<&str>) -> Result<&Context, Error> {
        let name = name.or(self.current()).ok_or(Error::NoCurrentContext)?;
        self.contexts.get(name).ok_or_else(|| Error::NoSuchContext(name.into()))
    }

    /// Adds or replaces a context.
    pub fn insert(&mut self, name: &str, context: Context) -> Result<(), Error> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if name.is_empty() || !name.chars().all(allowed) {
            return Err(Error::BadName(name.escape_debug().to_string()));
        }
        self.contexts.insert(name.into(), context);
        Ok(())
    }

    pub fn choose(&mut self, name: &str) -> Result<(), Error> {
        self.get(Some(name))?;
        self.current = Some(name.into());
        Ok(())
    }

    /// Removes a context. Commands never fall back to another host by themselves.
    pub fn remove(&mut self, name: &str) -> Result<(), Error> {
        self.contexts.remove(name).ok_or_else(|| Error::NoSuchContext(name.into()))?;
        self.current.take_if(|current| current == name);
        Ok(())
    }
}
