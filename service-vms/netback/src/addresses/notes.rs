//! What a bridge has learnt, as text that is kept in XenStore through a restart.
//!
//! A note is its format's number and then words. A vif's has `ADDRESS` for one that it took,
//! `ADDRESS?` for one that it is taking, and `ADDRESS@END` for a lease. A bridge's has
//! `KIND,MAC,WORD`, for each `gateway`, for what a `toolstack` keeps while it has no vif, and for
//! what a `departed` guest had. An earlier run may have written anything, so a note passes the
//! checks that a lease does.

use std::net::IpAddr;
use std::time::Duration;

use backend::DeviceId;

use super::claim::Origin;
use super::station::Station;
use super::stations::Key;
use super::{Addresses, MAX_TAKEN};
use crate::frame::{Mac, mac_text, parse_mac};

const FORMAT: &str = "1";
/// The addresses that a station can take, and its leases.
const MAX_WORDS: usize = 2 * (MAX_TAKEN + 1);

fn write(words: impl Iterator<Item = String>) -> String {
    let words = Vec::from_iter(words).join(" ");
    if words.is_empty() { words } else { format!("{FORMAT} {words}") }
}

/// A note of another format has no words.
fn read(note: &str) -> impl Iterator<Item = &str> {
    let words = note.split_once(' ').filter(|(format, _)| *format == FORMAT);
    words.into_iter().flat_map(|(_, words)| words.split(' '))
}

fn word(address: IpAddr, end: Option<Duration>) -> String {
    end.map_or(address.to_string(), |end| format!("{address}@{}", end.as_secs()))
}

fn parse_word(word: &str) -> Option<(IpAddr, Option<Duration>)> {
    let Some((address, end)) = word.split_once('@') else {
        return Some((word.parse().ok()?, None));
    };
    Some((address.parse().ok()?, Some(Duration::from_secs(end.parse().ok()?))))
}

impl Station {
    fn words(&self) -> impl Iterator<Item = String> {
        let settled = self.claims.iter().filter(|claim| claim.is_settled());
        settled.filter_map(|claim| match claim.origin {
            Origin::Listed => None,
            Origin::Leased(end) => Some(word(claim.address, Some(end))),
            Origin::Taken => Some(word(claim.address, None)),
        })
    }

    pub fn note(&self) -> String {
        let waiting = self.claims.iter().filter(|claim| claim.waits_until().is_some());
        write(self.words().chain(waiting.map(|claim| format!("{}?", claim.address))))
    }
}

impl Addresses {
    pub fn has_news(&self) -> bool {
        self.changed || self.stations.with(Key::Changed).next().is_some()
    }

    /// The notes that have changed: the bridge's own, and its vifs'.
    pub fn take_notes(&mut self) -> (Option<String>, Vec<(DeviceId, String)>) {
        let mut notes = Vec::new();
        self.stations.edit_all(Key::Changed, |station| {
            station.changed = false;
            self.changed |= station.toolstack.is_some();
            notes.extend(station.vifs.iter().map(|vif| (*vif, station.note())));
        });
        (std::mem::take(&mut self.changed).then(|| self.own_note()), notes)
    }

    fn own_note(&self) -> String {
        let toolstacks = self.stations.with(Key::Toolstack).flat_map(|station| {
            let mac = mac_text(station.identity.mac);
            station.words().take(1).map(move |word| format!("toolstack,{mac},{word}"))
        });
        let gateways = self.gateways.0.iter().map(|gateway| {
            let mac = gateway.mac.map(mac_text).unwrap_or_default();
            format!("gateway,{mac},{}", word(gateway.address, gateway.until))
        });
        let departed = self.departed.0.iter().map(|(mac, address, until)| {
            format!("departed,{},{}", mac_text(*mac), word(*address, Some(*until)))
        });
        write(toolstacks.chain(gateways).chain(departed))
    }

    pub(super) fn restore_note(&mut self, mac: Mac, note: &str, now: Duration) {
        let waiting =
            read(note).take(MAX_WORDS).filter_map(|it| it.strip_suffix('?')?.parse().ok());
        self.interrupted.extend(waiting.map(|address| (mac, address)));
        for (address, end) in read(note).take(MAX_WORDS).filter_map(parse_word) {
            if !self.restore(mac, address, end.map_or(Origin::Taken, Origin::Leased), now) {
                self.stations.edit(mac, |station| station.changed = true);
            }
        }
    }

    /// Takes up the bridge's own note. What it has learnt since the restart is newer, and stays.
    pub fn recall(&mut self, note: &str, now: Duration) {
        for entry in read(note) {
            let [kind, mac, word] = Vec::from_iter(entry.split(','))[..] else { continue };
            let (mac, Some((address, end))) = (parse_mac(mac), parse_word(word)) else { continue };
            let is_empty = |it: &Station| it.toolstack.is_some() && it.claims.is_empty();
            if kind == "gateway" {
                end.into_iter().for_each(|end| _ = self.gateways.learn(address, end));
                let known = self.gateways.0.iter_mut().find(|it| it.address == address);
                known.into_iter().for_each(|gateway| gateway.mac = gateway.mac.or(mac));
            } else if let ("departed", Some(mac), Some(until)) = (kind, mac, end) {
                self.departed.insert(mac, address, until);
            } else if let Some(mac) = mac.filter(|it| self.stations.get(*it).is_some_and(is_empty))
            {
                self.restore(mac, address, end.map_or(Origin::Taken, Origin::Leased), now);
            }
        }
        self.changed |= self.own_note() != note;
    }
}
