//! The keys of a Toolstack's moves. They are in its authority's folder, and are made with the first
//! image that needs them. The Toolstack itself gets none of them.
//!
//! Hosts that have the same `moves.secret` are peers, and each one's own key is derived from it.
//! `analysts.txt` lists who can read captures, and starts with the public half of `analyst.key`.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use age_stream::{Identity, Recipient, derive};
use mover_protocol::Keys;

use crate::Error;
use crate::credentials::{read_pem, save_new};
use crate::keys::random;

const SECRET: &str = "moves.secret";
const ANALYSTS: &str = "analysts.txt";
const ANALYST_KEY: &str = "analyst.key";

pub struct MoveKeys(PathBuf);

impl MoveKeys {
    pub fn at(folder: &Path) -> Self {
        Self(folder.into())
    }

    /// Takes the secret from the first of `others` that has one, unless this folder has its own.
    pub fn join(&self, others: impl IntoIterator<Item = PathBuf>) -> Result<(), Error> {
        let found = others.into_iter().map(|folder| folder.join(SECRET)).find(|file| file.exists());
        found.map_or(Ok(()), |file| save_new(&self.0.join(SECRET), &read_pem(&file)?))
    }

    pub(crate) fn for_image(&self, host: &str) -> Result<Keys, Error> {
        let [secret, list] = [SECRET, ANALYSTS].map(|name| self.0.join(name));
        if !secret.exists() {
            save_new(&secret, &format!("{}\n", Identity(random()?).reveal()))?;
        }
        if !list.exists() {
            save_new(&self.analyst_key(), &format!("{}\n", Identity(random()?).reveal()))?;
            let first = Self::read_identity(&self.analyst_key())?.recipient();
            save_new(&list, &format!("# These keys of age can read captures.\n{first}\n"))?;
        }
        let analysts: Vec<Recipient> = read_keys(&list)?;
        if analysts.len() > Keys::MAX_ANALYSTS {
            let (list, most) = (list.display(), Keys::MAX_ANALYSTS);
            return Err(Error::Credentials(format!("{list} has more than {most} keys")));
        }
        let peers = derive(&Self::read_identity(&secret)?.0, &[], "xoar peers");
        Ok(Keys { host: self.of_host(host)?, peers, analysts })
    }

    /// Returns the key that opens what the host of that name has saved.
    pub fn of_host(&self, host: &str) -> Result<Identity, Error> {
        let secret = Self::read_identity(&self.0.join(SECRET))?;
        Ok(Identity(derive(&secret.0, host.as_bytes(), "xoar host key")))
    }

    /// Says where the first analyst's key is, unless its owner has taken it away.
    pub fn analyst_key(&self) -> PathBuf {
        self.0.join(ANALYST_KEY)
    }

    /// Reads the first key of a file such as `age-keygen` writes.
    pub fn read_identity(file: &Path) -> Result<Identity, Error> {
        Ok(read_keys(file)?.swap_remove(0))
    }
}

/// Reads a file with a key on each line that is no comment. There is at least one.
fn read_keys<K: FromStr<Err = age_stream::Error>>(file: &Path) -> Result<Vec<K>, Error> {
    let (text, shown) = (read_pem(file)?, file.display());
    let lines = (1..).zip(text.lines().map(str::trim));
    let keys = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(
        |(number, line)| {
            line.parse()
                .map_err(|error| Error::Credentials(format!("{shown}, line {number}: {error}")))
        },
    );
    let keys: Vec<K> = keys.collect::<Result<_, _>>()?;
    if keys.is_empty() { Err(Error::Credentials(format!("{shown} has no key"))) } else { Ok(keys) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_share_one_key_and_each_host_has_another() {
        let home = tempfile::tempdir().unwrap();
        let [a, b, stranger] = ["a", "b", "c"].map(|name| MoveKeys::at(&home.path().join(name)));
        let first = a.for_image("a").unwrap();
        b.join([stranger.0.clone(), a.0.clone()]).unwrap();
        let [second, third] = [&b, &stranger].map(|keys| keys.for_image("b").unwrap());
        assert!(first.peers == second.peers && second.peers != third.peers);
        assert!(first.host != second.host && second.host != third.host);
        assert!(a.for_image("a").unwrap().host == first.host);
    }

    #[test]
    fn the_list_of_analysts_is_read_as_people_save_it_and_needs_no_secret_key() {
        let home = tempfile::tempdir().unwrap();
        let (keys, key) = (MoveKeys::at(home.path()), Identity([3; 32]).recipient());
        let read = |text: &str| {
            std::fs::write(home.path().join(ANALYSTS), text).unwrap();
            keys.for_image("a").map(|keys| keys.analysts).map_err(|error| error.to_string())
        };
        assert_eq!(read(&format!("\u{feff}# Ann\r\n\r\n  {key} \r\n")), Ok(vec![key]));
        assert!(!keys.analyst_key().exists());
        assert!(read("#\nssh-rsa AAAA\n").unwrap_err().contains("line 2: that is no X25519 key"));
        assert!(read("# nobody\n").unwrap_err().ends_with("has no key"));
    }
}
