//! The names of the snapshots that the host keeps for a guest's next backup, and which of them are
//! outdated. A name reads `backup+GUEST+SERIES+TOKEN`.

use ring::digest::{SHA256, digest};
use volumes::Volume;

/// The rest of a name takes what is left of [`volumes::MAX_NAME`].
const GUEST_CHARS: usize = 15;

pub struct BackupNames {
    prefix: String,
    series: String,
}

/// Returns what stands for a guest in the name of a volume.
pub fn tag(guest: &str) -> String {
    let is_plain = |c: &char| c.is_ascii_alphanumeric() || "._-".contains(*c);
    let mut tag = String::from_iter(guest.chars().filter(is_plain));
    if tag != guest || tag.len() > GUEST_CHARS {
        tag.truncate(GUEST_CHARS - 8);
        tag += &hex::encode(&digest(&SHA256, guest.as_bytes()).as_ref()[..4]);
    }
    tag
}

impl BackupNames {
    pub fn new(guest: &str, series: u16) -> Self {
        Self { prefix: format!("backup+{}+", tag(guest)), series: format!("{series:04x}") }
    }

    pub fn name(&self, token: [u8; 4]) -> String {
        format!("{}{}+{}", self.prefix, self.series, hex::encode(token))
    }

    pub fn is_in_series(&self, volume: &Volume) -> bool {
        self.series_of(volume) == Some(&self.series)
    }

    /// Returns this series' snapshots but those in `kept`, and the guest's other series but the
    /// newest. So two folders can take turns, and a new folder each night piles nothing up.
    pub fn outdated<'a>(&self, all: &[&'a Volume], kept: &[&str]) -> Vec<&'a Volume> {
        let own = || all.iter().copied().filter(|volume| self.series_of(volume).is_some());
        let newest = own().filter(|it| !self.is_in_series(it)).max_by_key(|it| it.created);
        let other = newest.and_then(|volume| self.series_of(volume));
        own().filter(|it| self.series_of(it) != other && !kept.contains(&&*it.name)).collect()
    }

    fn series_of<'a>(&self, volume: &'a Volume) -> Option<&'a str> {
        let (series, token) = volume.name.strip_prefix(&self.prefix)?.split_once('+')?;
        let is_hex = |text: &str, length| text.len() == length && hex::decode(text).is_ok();
        let is_kept = volume.read_only && volume.complete;
        (is_kept && is_hex(series, 4) && is_hex(token, 8)).then_some(series)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(guest: &str, series: u16, created: u8) -> Volume {
        let name = BackupNames::new(guest, series).name([created; 4]);
        volumes::check_name(&name).unwrap();
        Volume {
            name,
            read_only: true,
            complete: true,
            created: created.into(),
            ..Volume::default()
        }
    }

    #[test]
    fn a_guest_keeps_the_snapshots_of_two_series_and_takes_no_other_volume() {
        let long = "a guest with a long name+";
        let all = [
            snapshot(long, 1, 1),
            snapshot(long, 2, 2),
            snapshot(long, 3, 3),
            snapshot(long, 3, 4),
            snapshot(long, 1, 5),
            snapshot(&format!("{long}2"), 1, 6),
            Volume { read_only: false, ..snapshot(long, 1, 7) },
        ];
        let outdated = BackupNames::new(long, 1).outdated(&all.each_ref(), &[&all[4].name]);
        assert_eq!(outdated, [&all[0], &all[1]]);
    }
}
