//! The ledger's copy in XenStore, which outlives a rollback.
//!
//! It is in the Toolstack's own home, where no guest can write. A record is saved before the step
//! that it announces, so the Toolstack's next life can finish or undo that step.

use xenstore_client::{Client, Transport};

use super::{Ledger, Record};
use crate::error::{Result, refusal};

const FORMAT: u32 = 1;
const FORMAT_NODE: &str = "toolstack/format";
const GUESTS: &str = "toolstack/guests";
const EXITS: &str = "toolstack/exits";
/// What one node holds. A longer record goes on in child nodes `1`, `2` and so on.
pub(super) const NODE_BYTES: usize = 3900;

impl Ledger {
    pub fn load(store: &mut Client<impl Transport>) -> Result<Self> {
        match store.read_as(FORMAT_NODE)? {
            Some(FORMAT) => {}
            Some(other) => {
                return Err(refusal!(
                    Internal,
                    "the guests' records have format {other}, not {FORMAT}"
                ));
            }
            None => {
                store.mkdir(GUESTS)?;
                store.write(EXITS, "[]")?;
                store.write(FORMAT_NODE, FORMAT.to_string())?;
            }
        }
        let mut ledger = Self { exits: read_json(store, EXITS)?, ..Self::default() };
        for serial in store.directory(GUESTS)? {
            let record: Record = read_json(store, &format!("{GUESTS}/{serial}"))?;
            ledger.records.insert(record.serial, record);
        }
        Ok(ledger)
    }
}

pub fn save(store: &mut Client<impl Transport>, record: &Record) -> Result<()> {
    let (path, json) = (format!("{GUESTS}/{}", record.serial), crate::json::json(record));
    // A node that is not full is the last, so parts of an earlier, longer record do no harm.
    if json.len() < NODE_BYTES {
        return Ok(store.write(&path, json)?);
    }
    store.transaction(|store| {
        store.rm(&path)?;
        for (index, part) in json.chunks(NODE_BYTES).enumerate() {
            store.write(&part_path(&path, index), part)?;
        }
        Ok(())
    })
}

pub fn save_exits(store: &mut Client<impl Transport>, json: &[u8]) -> Result<()> {
    Ok(store.write(EXITS, json)?)
}

pub fn erase(store: &mut Client<impl Transport>, serial: u64) -> Result<()> {
    Ok(store.rm(&format!("{GUESTS}/{serial}"))?)
}

fn part_path(path: &str, index: usize) -> String {
    if index == 0 { path.into() } else { format!("{path}/{index}") }
}

fn read_json<T: serde::de::DeserializeOwned>(
    store: &mut Client<impl Transport>,
    path: &str,
) -> Result<T> {
    let mut json = Vec::new();
    for index in 0.. {
        let part =
            store.read(&part_path(path, index))?.map(|part| part.opaque()).unwrap_or_default();
        json.extend(&part);
        if part.len() < NODE_BYTES {
            break;
        }
    }
    serde_json::from_slice(&json).map_err(|error| refusal!(Internal, "{path} is damaged: {error}"))
}
