//! What a client does whose folder has the authority's key.
//!
//! Before its first request it compares the host's list of revocations with the folder's, and gives
//! each what it lacks. It shows `admin` whenever that gets in, and otherwise the authority's own
//! certificate. The folder is trusted, and so is this machine's clock.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use xoar_api::ErrorKind::{Expired, Unavailable};
use xoar_api::{RevocationList, Route, is_key_id};

use crate::Error;
use crate::link::Link;

/// The name of each file in it, less any extension, is the id of a revoked key.
const REVOKED: &str = "revoked";
const ISSUED: &str = "issued";
/// An empty file among the revoked keys, which says that a host has had a list.
const HAD_LIST: &str = "host-has-had-a-list";
/// By how many seconds the list's time may be behind and ahead before it is set. The second is
/// larger, so that two machines whose clocks differ do not set it in turn.
const BEHIND_S: u64 = 5;
const AHEAD_S: u64 = 3600;

pub struct Holder {
    folder: PathBuf,
    authority: Link,
    /// Whether `admin` gets in; `None` until the host has been asked.
    admin_gets_in: Mutex<Option<bool>>,
}

fn now_s() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Holder {
    pub fn new(folder: &Path, authority: Link) -> Self {
        Self { folder: folder.into(), authority, admin_gets_in: None.into() }
    }

    pub fn look_again(&self) {
        *self.admin_gets_in.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    pub fn choose<'a>(&'a self, admin: &'a Link) -> Result<&'a Link, Error> {
        let mut known = self.admin_gets_in.lock().unwrap_or_else(PoisonError::into_inner);
        let gets_in = known.map_or_else(|| self.compare_lists(admin), Ok)?;
        *known = Some(gets_in);
        Ok(if gets_in { admin } else { &self.authority })
    }

    /// Returns whether to go on as `admin`.
    fn compare_lists(&self, admin: &Link) -> Result<bool, Error> {
        let (revoked, asked_s) = (self.revoked()?, now_s());
        let read = |link: &Link| link.call::<RevocationList>(&Route::RevocationList);
        let mut as_admin = read(admin);
        let is_expired = as_admin.as_ref().is_err_and(|error| error.kind() == Some(Expired));
        let list = match &as_admin {
            Ok(list) => Some(list.clone()),
            Err(_) if is_expired => read(&self.authority).ok(),
            Err(error) if error.kind() == Some(Unavailable) => None,
            // The request itself will get the same answer.
            Err(Error::Refused(_)) => return Ok(true),
            Err(_) => return as_admin.map(|_| true),
        };
        let times = asked_s.saturating_sub(BEHIND_S)..=now_s() + AHEAD_S;
        match list.filter(|list| list.revoked.is_superset(&revoked) && times.contains(&list.time_s))
        {
            Some(list) => self.remember(&list, &revoked, admin.warn),
            None => match self.merge(&revoked) {
                Ok(list) => {
                    self.remember(&list, &revoked, admin.warn);
                    as_admin = as_admin.or_else(|_| read(admin));
                }
                Err(error) if self.has_issued() || as_admin.is_ok() => (admin.warn)(&format!(
                    "the host does not have this folder's revocations: {error}"
                )),
                // The disk of a new host is blank, and nobody else is kept waiting.
                Err(_) => {}
            },
        }
        match as_admin {
            Err(error) if error.kind() == Some(Expired) => {
                (admin.warn)(&format!("the authority's key stands in for admin: {error}"));
                Ok(false)
            }
            outcome => Ok(!outcome.is_err_and(|error| error.kind() == Some(Unavailable))),
        }
    }

    /// A list that is lost may have held a key that another administrator had revoked, unknown to
    /// this folder. So the list that replaces it admits only what is issued or renewed later.
    fn merge(&self, revoked: &BTreeSet<String>) -> Result<RevocationList, Error> {
        let may_lack_keys = self.folder.join(REVOKED).join(HAD_LIST).exists() && self.has_issued();
        // The handshake comes first, so that it does not make the time late.
        self.authority.call::<xoar_api::Caller>(&Route::Caller)?;
        let time_s = now_s();
        let valid_from_s = if may_lack_keys { time_s } else { 0 };
        let list = RevocationList { revoked: revoked.clone(), valid_from_s, time_s };
        self.authority.send_bytes(&Route::MergeRevocations, &serde_json::to_vec(&list)?)
    }

    fn has_issued(&self) -> bool {
        fs::read_dir(self.folder.join(ISSUED)).is_ok_and(|mut files| files.next().is_some())
    }

    fn revoked(&self) -> Result<BTreeSet<String>, Error> {
        let folder = self.folder.join(REVOKED);
        let files: io::Result<Vec<_>> = match fs::read_dir(&folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()),
        };
        let files = files.map_err(|error| Error::Credentials(folder, error.to_string()))?;
        let stems = files.iter().filter_map(|file| file.file_stem()?.to_str());
        Ok(stems.filter(|stem| is_key_id(stem)).map(String::from).collect())
    }

    /// Notes the keys that only the host knew of, for later images and later disks.
    fn remember(&self, list: &RevocationList, known: &BTreeSet<String>, warn: fn(&str)) {
        let folder = self.folder.join(REVOKED);
        let new = list.revoked.difference(known).map(String::as_str).filter(|key| is_key_id(key));
        let mut files = new.chain([HAD_LIST]).map(|name| folder.join(name));
        let noted = files.try_for_each(|file| {
            if file.exists() {
                return Ok(());
            }
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            File::create(file).map(drop)
        });
        // A folder that is mounted read-only works as long as it lacks nothing.
        if let Err(error) = noted
            && !list.revoked.is_subset(known)
        {
            warn(&format!("cannot note the host's revocations in {}: {error}", folder.display()));
        }
    }
}
