//! The copy of the guests' records in XenStore, which outlives a restart of the Toolstack.
//!
//! It is in the Toolstack's own home, where no guest can write. Each record has a node of its own,
//! so saving one costs the same however many there are.

use serde::Serialize;
use serde::de::DeserializeOwned;
use xenstore_client::{Client, Errno, Transport};
use xoar_api::Exit;

use crate::error::{Error, Result};
use crate::lifecycle::Record;

/// Records end with the host's boot, so no Toolstack ever reads an older format.
const FORMAT: u32 = 2;
const FORMAT_NODE: &str = "toolstack/format";
const GUESTS: &str = "toolstack/guests";
const EXITS: &str = "toolstack/exits";
/// One node holds this much. A longer record goes on in the child nodes `1`, `2` and so on.
const NODE_BYTES: usize = 3900;
const MAX_SAVED_EXITS: usize = 24;

/// Returns the records, and the latest exits with the oldest first.
pub fn load(store: &mut Client<impl Transport>) -> Result<(Vec<Record>, Vec<Exit>)> {
    match store.read_as(FORMAT_NODE)? {
        Some(FORMAT) => {}
        Some(found) => return Err(Error::RecordFormat { found, known: FORMAT }),
        None => {
            store.mkdir(GUESTS)?;
            store.write(EXITS, "[]")?;
            store.write(FORMAT_NODE, FORMAT.to_string())?;
        }
    }
    let serials = store.directory(GUESTS)?;
    let records = serials.iter().map(|serial| read(store, &format!("{GUESTS}/{serial}")));
    Ok((records.collect::<Result<_>>()?, read(store, EXITS)?))
}

pub fn save(store: &mut Client<impl Transport>, record: &Record) -> Result<()> {
    let (path, json) = (format!("{GUESTS}/{}", record.run.domain.serial), json(record));
    // A node that is not full is the last, so the parts of an earlier, longer record do no harm.
    if json.len() < NODE_BYTES {
        return store.write(&path, json).map_err(explain);
    }
    let saved = store.transaction(|store| {
        store.rm(&path)?;
        let mut parts = json.chunks(NODE_BYTES).enumerate();
        parts.try_for_each(|(index, part)| store.write(&part_path(&path, index), part))
    });
    saved.map_err(explain)
}

pub fn erase(store: &mut Client<impl Transport>, serial: u64) -> Result<()> {
    Ok(store.rm(&format!("{GUESTS}/{serial}"))?)
}

/// Encodes as many of the `latest` exits as are saved. They come with the newest first.
pub fn encode_exits<'a>(latest: impl Iterator<Item = &'a Exit>) -> Vec<u8> {
    let (mut encoded, mut size) = (Vec::new(), "[]".len());
    for exit in latest.take(MAX_SAVED_EXITS).map(json) {
        size += exit.len() + ",".len();
        if size >= NODE_BYTES {
            break;
        }
        encoded.push(exit);
    }
    encoded.reverse();
    [b"[", &encoded.join(&b',')[..], b"]"].concat()
}

pub fn save_exits(store: &mut Client<impl Transport>, encoded: &[u8]) -> Result<()> {
    store.write(EXITS, encoded).map_err(explain)
}

pub fn json(value: &impl Serialize) -> Vec<u8> {
    // No type that is saved has a map with keys other than text, so this cannot fail.
    serde_json::to_vec(value).unwrap_or_default()
}

fn explain(error: xenstore_client::Error) -> Error {
    match error.errno() {
        Some(Errno::Quota | Errno::NoMemory) => Error::RecordsFull,
        _ => error.into(),
    }
}

fn part_path(path: &str, index: usize) -> String {
    if index == 0 { path.into() } else { format!("{path}/{index}") }
}

fn read<T: DeserializeOwned>(store: &mut Client<impl Transport>, path: &str) -> Result<T> {
    let mut json = Vec::new();
    for index in 0.. {
        let part = store.read(&part_path(path, index))?.map(|it| it.opaque()).unwrap_or_default();
        json.extend(&part);
        if part.len() < NODE_BYTES {
            break;
        }
    }
    serde_json::from_slice(&json).map_err(|cause| Error::RecordDamaged { path: path.into(), cause })
}

#[cfg(test)]
mod tests {
    use xenstore_harness::{HEAP, Host, Peer};
    use xenstore_state::Role;

    use super::*;
    use crate::lifecycle::tests::record;

    fn store() -> Peer {
        Host::new(HEAP).admit(1, Role::Toolstack { host: true }, &[])
    }

    #[test]
    fn a_record_of_any_length_is_read_back() {
        let mut store = store();
        load(&mut store).unwrap();
        let fixed = json(&record("n", 40)).len() - 1;
        for length in [3 * NODE_BYTES + 1, 2 * NODE_BYTES, NODE_BYTES, NODE_BYTES - 1] {
            let record = record(&"n".repeat(length - fixed), 40);
            save(&mut store, &record).unwrap();
            assert_eq!(load(&mut store).unwrap().0, [record]);
        }
    }

    #[test]
    fn records_of_a_newer_format_are_refused() {
        let mut store = store();
        store.write(FORMAT_NODE, "3").unwrap();
        let error = load(&mut store).unwrap_err();
        assert_eq!(error.to_string(), "the guests' records have format 3, not 2");
    }

    #[test]
    fn the_newest_exits_are_saved_within_one_node() {
        let mut store = store();
        load(&mut store).unwrap();
        for (name, count) in [("n".into(), MAX_SAVED_EXITS), ("n".repeat(200), 13)] {
            let exit = |serial| record(&name, serial).exit(xoar_api::ExitReason::Crash);
            let exits = Vec::from_iter((0..100).map(exit));
            save_exits(&mut store, &encode_exits(exits.iter().rev())).unwrap();
            assert_eq!(load(&mut store).unwrap().1, exits[100 - count..]);
        }
    }
}
