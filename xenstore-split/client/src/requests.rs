//! A call for each of the store's requests. Trusts nobody with what a node holds.

use crate::connection::{Client, Transport};
use crate::error::Error;
use alloc::{collections::BTreeMap, string::String, string::ToString, vec::Vec};
use core::str::FromStr;
use tainted::Tainted;
use xenstore_wire::{DomId, Errno, Kind, Permission, strings, terminated};

/// How often a transaction or a listing starts again before it gives up.
const ATTEMPTS: usize = 100;

/// Turns the refusal "no such node" into `None`.
fn present<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.errno() == Some(Errno::Absent) => Ok(None),
        other => other.map(Some),
    }
}

impl<T: Transport> Client<T> {
    fn call(&mut self, kind: Kind, arguments: &[&str]) -> Result<Vec<u8>, Error> {
        self.request(kind, &terminated(arguments))
    }

    /// A node's bytes, or `None` if it is absent.
    pub fn read(&mut self, path: &str) -> Result<Option<Tainted<Vec<u8>>>, Error> {
        Ok(present(self.call(Kind::Read, &[path]))?.map(Tainted::new))
    }

    /// A node's value, which must be UTF-8 with no control character.
    pub fn read_text(&mut self, path: &str) -> Result<Option<String>, Error> {
        let text = |bytes| String::from_utf8(bytes).ok().filter(|t| !t.contains(char::is_control));
        present(self.call(Kind::Read, &[path]))?
            .map(|bytes| text(bytes).ok_or_else(|| Error::BadValue(path.into())))
            .transpose()
    }

    /// A node's value, which must parse as a `V`.
    pub fn read_as<V: FromStr>(&mut self, path: &str) -> Result<Option<V>, Error> {
        let parse = |text: String| text.parse().map_err(|_| Error::BadValue(path.into()));
        self.read_text(path)?.map(parse).transpose()
    }

    /// The names and values of a node's children in one request, or `None` if it is absent. Each
    /// must be text as for [`Self::read_text`]. Only service VMs may ask, outside a transaction.
    pub fn read_children(&mut self, path: &str) -> Result<Option<BTreeMap<String, String>>, Error> {
        let Some(reply) = present(self.call(Kind::ReadChildren, &[path]))? else { return Ok(None) };
        let is_text = |words: &Vec<&str>| !words.iter().any(|word| word.contains(char::is_control));
        let words = strings(&reply).filter(is_text).ok_or_else(|| Error::BadValue(path.into()))?;
        let pairs = words.as_chunks().0.iter();
        Ok(Some(pairs.map(|&[name, value]| (name.into(), value.into())).collect()))
    }

    pub fn exists(&mut self, path: &str) -> Result<bool, Error> {
        Ok(self.read(path)?.is_some())
    }

    /// Sets a node's value, and creates it and its parents if need be.
    pub fn write(&mut self, path: &str, value: impl AsRef<[u8]>) -> Result<(), Error> {
        self.request(Kind::Write, &[path.as_bytes(), b"\0", value.as_ref()].concat()).map(drop)
    }

    pub fn mkdir(&mut self, path: &str) -> Result<(), Error> {
        self.call(Kind::Mkdir, &[path]).map(drop)
    }

    /// Removes a node and all below it. An absent node is no error.
    pub fn rm(&mut self, path: &str) -> Result<(), Error> {
        present(self.call(Kind::Rm, &[path])).map(drop)
    }

    /// The names of a node's children, however many. An absent node has none.
    pub fn directory(&mut self, path: &str) -> Result<Vec<String>, Error> {
        let names = match present(self.call(Kind::Directory, &[path])) {
            Err(error) if error.errno() == Some(Errno::TooBig) => self.long_directory(path)?,
            other => other?.unwrap_or_default(),
        };
        Ok(strings(&names).ok_or(Error::BadReply)?.into_iter().map(String::from).collect())
    }

    fn long_directory(&mut self, path: &str) -> Result<Vec<u8>, Error> {
        let (mut names, mut first_generation, mut restarts) = (Vec::new(), Vec::new(), 0);
        while restarts < ATTEMPTS {
            let reply = self.call(Kind::DirectoryPart, &[path, &names.len().to_string()])?;
            let end = reply.iter().position(|&byte| byte == 0).ok_or(Error::BadReply)?;
            let (generation, part) = reply.split_at(end + 1);
            if names.is_empty() {
                first_generation = generation.into();
            } else if generation != first_generation {
                names.clear();
                restarts += 1;
                continue;
            }
            names.extend(part);
            if reply.ends_with(b"\0\0") {
                names.pop();
                return Ok(names);
            }
        }
        Err(Error::Refused { kind: Kind::Directory, subject: path.into(), errno: Errno::Conflict })
    }

    /// Replaces one node's list. Nodes that are created below it afterwards copy the list.
    pub fn set_permissions(&mut self, path: &str, list: &[Permission]) -> Result<(), Error> {
        let arguments = [path.to_string()].into_iter().chain(list.iter().map(ToString::to_string));
        self.request(Kind::SetPerms, &terminated(arguments)).map(drop)
    }

    /// Asks for an [`Event`] now, and whenever `path` or a node below it changes.
    pub fn watch(&mut self, path: &str, token: &str) -> Result<(), Error> {
        self.call(Kind::Watch, &[path, token]).map(drop)
    }

    pub fn unwatch(&mut self, path: &str, token: &str) -> Result<(), Error> {
        self.call(Kind::Unwatch, &[path, token]).map(drop)
    }

    /// For a Toolstack: returns once the store knows its sealed guest and has made its home.
    pub fn introduce(&mut self, guest: DomId) -> Result<(), Error> {
        // The store asks Xen for the frame and the port.
        self.call(Kind::Introduce, &[&guest.to_string(), "0", "0"]).map(drop)
    }

    /// Runs `body` as one transaction, again as long as it conflicts with another writer.
    /// An error from `body` aborts it.
    pub fn transaction<R, E: From<Error>>(
        &mut self,
        mut body: impl FnMut(&mut Self) -> Result<R, E>,
    ) -> Result<R, E> {
        let mut attempts = 0;
        loop {
            let id = self.call(Kind::TransactionStart, &[""])?;
            let id = strings(&id).and_then(|id| id.first()?.parse().ok());
            self.transaction = id.ok_or(Error::BadReply)?;
            let result = body(self);
            let ended = self.call(Kind::TransactionEnd, &[if result.is_ok() { "T" } else { "F" }]);
            self.transaction = 0;
            attempts += 1;
            let value = result?;
            match ended {
                Ok(_) => return Ok(value),
                Err(error) if error.errno() == Some(Errno::Conflict) && attempts < ATTEMPTS => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}
