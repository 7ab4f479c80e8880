//! The format of the volume that holds a Toolstack's stored guests and revocations.
//!
//! The volume is two halves with the same content: `xoarkept`, the version and the JSON's length as
//! little-endian 32-bit numbers, the JSON's SHA-256, and the JSON. They are written one after the
//! other, so a power cut leaves one whole. The volume has a whole half from its start, so one with
//! none is damaged and never empty. BlkBack is trusted to store them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use xoar_api::MAX_STORED_BYTES;

use crate::error::{Error, Result};
use crate::stored::definition::Definition;

pub const VOLUME: &str = "toolstack-state";
pub const BYTES: u64 = 2 * HALF;
const HALF: u64 = 2 << 20;
const MAGIC: &[u8; 8] = b"xoarkept";
const VERSION: u32 = vm_settings::STATE_FORMAT;
const VERSION_AT: usize = 8;
const LENGTH_AT: usize = 12;
const HASH_AT: usize = 16;
const HEADER: usize = 48;
const MAX_JSON: usize = HALF as usize - HEADER;

/// All that the volume holds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub guests: BTreeMap<String, Definition>,
    /// The ids of the keys that are revoked.
    pub revoked: BTreeSet<String>,
    /// Without this, `revoked` is not a complete list, and lets nobody in.
    pub list: Option<ListHeader>,
    /// The bridges that were added through the API, each as `host.cfg` would declare it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bridges: Vec<String>,
    /// The migrations that are not over, with the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub migrations: Vec<xoar_guests::handover::Entry>,
    /// The transactions that are open and the latest that are over, with the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub transactions: Vec<xoar_transactions::Record>,
}

impl State {
    /// The bytes of JSON that count toward [`MAX_STORED_BYTES`]. The revocations have the rest of a
    /// half to themselves, so that nobody can crowd them out.
    fn stored_bytes(&self) -> Result<usize> {
        let Self { guests, bridges, migrations, transactions, revoked: _, list: _ } = self;
        let json = serde_json::to_vec(&(guests, bridges, migrations, transactions));
        Ok(json.map_err(io::Error::from)?.len())
    }
}

/// What the disk holds of a list of revocations beside its keys. [`xoar_api::RevocationList`]
/// explains the times.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ListHeader {
    /// The id of the authority's key. Format 1 does not name it.
    pub authority: Option<String>,
    pub valid_from_s: u64,
    pub time_s: u64,
}

/// A half's header, and as much JSON as the header states.
struct Half(Vec<u8>);

impl Half {
    fn of(state: &State) -> Result<Self> {
        let json = serde_json::to_vec(state).map_err(io::Error::from)?;
        if json.len() > MAX_JSON {
            return Err(Error::StateFull);
        }
        let (length, hash) = ((json.len() as u32).to_le_bytes(), digest(&SHA256, &json));
        Ok(Self([MAGIC, &VERSION.to_le_bytes()[..], &length, hash.as_ref(), &json].concat()))
    }

    fn read(file: &File, start: u64) -> io::Result<Self> {
        let mut half = Self(vec![0; HEADER]);
        file.read_exact_at(&mut half.0, start)?;
        let length = (half.number(LENGTH_AT) as usize).min(MAX_JSON);
        half.0.resize(HEADER + length, 0);
        file.read_exact_at(&mut half.0[HEADER..], start + HEADER as u64).map(|()| half)
    }

    fn number(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0[at + index]))
    }

    fn version(&self) -> Option<u32> {
        self.0.starts_with(MAGIC).then(|| self.number(VERSION_AT))
    }

    /// Returns `None` unless the half is whole.
    fn content(&self) -> Option<State> {
        let json = &self.0[HEADER..];
        let is_whole = matches!(self.version(), Some(1..=VERSION))
            && digest(&SHA256, json).as_ref() == &self.0[HASH_AT..HEADER];
        let mut state: State = is_whole.then(|| serde_json::from_slice(json).ok())??;
        // Format 1 has no header for its list of revocations, which is whole.
        if self.version() == Some(1) {
            state.list = Some(Default::default());
        }
        Some(state)
    }
}

/// Returns what a new volume starts with.
pub fn empty() -> Result<Vec<u8>> {
    let Half(half) = Half::of(&State::default())?;
    Ok([&half[..], &vec![0; HALF as usize - half.len()], &half].concat())
}

pub struct StateFile {
    file: File,
    /// Where the half starts that is known to be whole. It is written last.
    whole: u64,
    /// The half that opening found damaged or different, and has written anew.
    repaired: Option<&'static str>,
    /// Of the state on the disk. Format 1 had a higher limit, and what is above it may shrink.
    stored_bytes: usize,
}

impl StateFile {
    /// Leaves both halves the same, so that later damage to one cannot bring an older state back.
    pub fn open(file: File) -> Result<(Self, State)> {
        let halves = [0, HALF].map(|start| Half::read(&file, start));
        let readable =
            || (0..).zip(&halves).filter_map(|(at, half)| Some((at, half.as_ref().ok()?)));
        let found = readable().find_map(|(index, half)| Some((index, half, half.content()?)));
        for (_, half) in readable() {
            // No checksum covers the version. If nothing else differs, it is damaged.
            let is_copy =
                found.as_ref().is_some_and(|it| it.1.0[LENGTH_AT..] == half.0[LENGTH_AT..]);
            if let Some(found) = half.version().filter(|version| *version > VERSION && !is_copy) {
                return Err(Error::StateNewer { found, known: VERSION });
            }
        }
        let Some((index, half, state)) = found else {
            halves.into_iter().try_for_each(|half| half.map(drop))?;
            return Err(Error::StateDamaged(VOLUME));
        };
        let (other, mut repaired) = (1 - index, None);
        if !halves[other].as_ref().is_ok_and(|other| other.0 == half.0) {
            file.write_all_at(&half.0, other as u64 * HALF)?;
            file.sync_data()?;
            repaired = Some(["its first half", "its second half"][other]);
        }
        let stored_bytes = state.stored_bytes()?;
        Ok((Self { file, whole: index as u64 * HALF, repaired, stored_bytes }, state))
    }

    pub fn repaired(&self) -> Option<&'static str> {
        self.repaired
    }

    pub fn save(&mut self, state: &State) -> Result<()> {
        let stored_bytes = state.stored_bytes()?;
        if stored_bytes > self.stored_bytes.max(MAX_STORED_BYTES) {
            return Err(Error::StateFull);
        }
        let Half(half) = Half::of(state)?;
        for start in [HALF - self.whole, self.whole] {
            self.file.write_all_at(&half, start)?;
            self.file.sync_data()?;
            self.whole = start;
        }
        self.stored_bytes = stored_bytes;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first half of a volume in format 1.
    const SAMPLE: &[u8] = include_bytes!("../../samples/kept-1.bin");
    const SAMPLE_2: &[u8] = include_bytes!("../../samples/kept-2.bin");

    fn volume(halves: [&[u8]; 2]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(BYTES).unwrap();
        file.write_all_at(halves[0], 0).unwrap();
        file.write_all_at(halves[1], HALF).unwrap();
        file
    }

    fn guests(halves: [&[u8]; 2]) -> std::result::Result<usize, String> {
        StateFile::open(volume(halves))
            .map(|(_, state)| state.guests.len())
            .map_err(|e| e.to_string())
    }

    #[test]
    fn the_samples_open_whole_and_the_newest_is_what_is_written() {
        let [old, new] = [SAMPLE, SAMPLE_2].map(|it| StateFile::open(volume([it, b""])).unwrap().1);
        for state in [&old, &new] {
            let web = &state.guests["web"];
            assert!(web.autostart && web.order == 7 && web.overrides == ["memory=64"]);
            assert!(web.config.contains("kernel = 'vmlinuz'") && state.revoked.len() == 1);
            assert!(state.list.is_some());
        }

        let (mut fresh, blank) = StateFile::open(volume([&empty().unwrap(), b""])).unwrap();
        assert!(blank.list.is_none());
        fresh.save(&new).unwrap();
        for start in [0, HALF] {
            let mut written = vec![0; SAMPLE_2.len()];
            fresh.file.read_exact_at(&mut written, start).unwrap();
            assert_eq!(written, SAMPLE_2);
        }
    }

    /// Opens a volume whose one stored guest takes `bytes` of the limit.
    fn filled_to(bytes: usize) -> (StateFile, State) {
        let mut state = StateFile::open(volume([SAMPLE_2, b""])).unwrap().1;
        let padding = "#".repeat(bytes - state.stored_bytes().unwrap());
        state.guests.get_mut("web").unwrap().config += &padding;
        StateFile::open(volume([&Half::of(&state).unwrap().0, b""])).unwrap()
    }

    #[test]
    fn stored_guests_cannot_crowd_out_revocations() {
        let (mut opened, mut state) = filled_to(MAX_STORED_BYTES);
        state.revoked = (0..xoar_api::MAX_REVOCATIONS).map(|key| format!("{key:064x}")).collect();
        opened.save(&state).unwrap();
        state.guests.get_mut("web").unwrap().config += "#";
        assert!(matches!(opened.save(&state), Err(Error::StateFull)));
        assert_eq!(StateFile::open(opened.file).unwrap().1.revoked, state.revoked);
    }

    #[test]
    fn stored_guests_above_the_limit_open_whole_and_may_only_shrink() {
        let (mut opened, mut state) = filled_to(2000 << 10);
        state.revoked.insert("0".repeat(64));
        state.guests.get_mut("web").unwrap().config.pop();
        opened.save(&state).unwrap();
        state.guests.get_mut("web").unwrap().config += "#";
        assert!(matches!(opened.save(&state), Err(Error::StateFull)));
    }

    #[test]
    fn a_torn_half_gives_way_to_the_other_and_is_written_first() {
        let torn = &SAMPLE[..SAMPLE.len() - 1];
        assert_eq!(guests([torn, SAMPLE]), Ok(1));
        assert_eq!(guests([SAMPLE, torn]), Ok(1));
        assert_eq!(StateFile::open(volume([torn, SAMPLE])).unwrap().0.whole, HALF);
    }

    #[test]
    fn any_damage_to_one_half_is_repaired() {
        for (at, side) in (0..SAMPLE.len()).flat_map(|at| [(at, 0), (at, 1)]) {
            let mut halves = [SAMPLE.to_vec(), SAMPLE.to_vec()];
            halves[side][at] ^= 2;
            let (opened, state) = StateFile::open(volume([&halves[0], &halves[1]])).unwrap();
            assert!(state.revoked.len() == 1 && opened.repaired.is_some(), "{at} {side}");
            let after = [0, HALF].map(|start| Half::read(&opened.file, start).unwrap().0);
            assert!(after == [SAMPLE, SAMPLE], "{at} {side}");
        }
    }

    #[test]
    fn damage_to_both_halves_never_reads_as_empty() {
        let torn = &SAMPLE[..SAMPLE.len() - 1];
        for halves in [[b"", torn], [torn, b""], [torn, torn], [b"", b""]] {
            assert!(guests(halves).unwrap_err().contains("damaged"));
        }
    }

    #[test]
    fn a_state_that_was_read_is_not_followed_by_an_older_one() {
        let Half(older) = Half::of(&State::default()).unwrap();
        let (opened, state) = StateFile::open(volume([SAMPLE, &older])).unwrap();
        opened.file.write_all_at(b"damage", 0).unwrap();
        assert_eq!(StateFile::open(opened.file).unwrap().1.revoked, state.revoked);
    }

    #[test]
    fn a_newer_format_and_other_data_are_refused() {
        let newer = [&SAMPLE[..8], &[3], &SAMPLE[9..HEADER], b"another layout"].concat();
        assert!(guests([SAMPLE, &newer]).unwrap_err().contains("has format 3"));
        assert!(guests([b"", b"a tenant's disk"]).unwrap_err().contains("other data"));
    }
}
