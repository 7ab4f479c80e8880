//! A folder under backups that a stand-in for the host sends, and under damage.

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
use xoar_api::stream::{BLOCK, Encoder, Header};
use xoar_api::{BackupVolume, GuestBackup, SnapshotId};

use super::folder::Folder;
use super::index::INDEX;

/// The disk on a night. Each night changes one more block.
fn disk(night: usize) -> Vec<u8> {
    [vec![2; night * BLOCK], vec![1; (8 - night) * BLOCK]].concat()
}

/// Adds that night's backup, of whose stream only `most` bytes arrive.
fn back_up_partly(folder: &mut Folder, night: usize, most: u64) -> Result<()> {
    let base = folder.bases().0.pop();
    let old = base.as_ref().map(|base| disk(base.snapshot.0.parse().unwrap())).unwrap_or_default();
    let (new, content) = (disk(night), base.as_ref().map(|base| base.content));
    let mut encoder = Encoder::new(Header { size: new.len() as u64, base: content });
    encoder.change(0, &old, &new);
    let volume = BackupVolume {
        name: "root".into(),
        backend: "blkback".into(),
        uses: vec!["xvda".into()],
        writable: true,
        size_bytes: new.len() as u64,
        origin: 0,
        snapshot: SnapshotId(night.to_string()),
        is_difference: base.is_some(),
        since: None,
        content: None,
    };
    let guest = GuestBackup {
        guest: "web".into(),
        time_s: night as u64,
        was_running: true,
        config: "name = 'web'".into(),
        overrides: Vec::new(),
        autostart: false,
        order: 100,
        volumes: vec![volume],
        warnings: Vec::new(),
    };
    folder.add(guest, encoder.finish().0.as_slice().take(most)).map(drop)
}

fn back_up(path: &Path, nights: std::ops::RangeInclusive<usize>) {
    for night in nights {
        back_up_partly(&mut Folder::write(path).unwrap(), night, u64::MAX).unwrap();
    }
}

fn recover(path: &Path, number: u64) -> Result<Vec<u8>> {
    let folder = Folder::read(path)?;
    let pieces = folder.content(&folder.backup(Some(number))?.files[0])?;
    pieces.map(|piece| Ok(piece?.1)).collect::<Result<Vec<_>>>().map(|pieces| pieces.concat())
}

fn names(path: &Path) -> Vec<String> {
    let names = path.read_dir().unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with("backup.")));
    names.sort();
    names
}

#[test]
fn each_backup_comes_back_also_after_older_ones_are_removed() {
    let path = tempfile::tempdir().unwrap();
    let path = path.path();
    fs::write(path.join("notes.xoar"), "the operator's").unwrap();
    back_up(path, 1..=4);
    assert!(path.join("000002-0-root.diff.xoar").metadata().unwrap().len() < 2 * BLOCK as u64);
    assert!((1..=4).all(|night| recover(path, night as u64).unwrap() == disk(night)));
    Folder::write(path).unwrap().keep(2).unwrap();
    assert_eq!(names(path), ["000003-0-root.xoar", "000004-0-root.diff.xoar", "notes.xoar"]);
    back_up(path, 5..=5);
    assert!((3..=5).all(|night| recover(path, night as u64).unwrap() == disk(night)));
    assert!(recover(path, 2).unwrap_err().to_string().contains("has no backup 2"));
}

#[test]
fn an_interrupted_backup_spoils_nothing_and_leaves_nothing() {
    let path = tempfile::tempdir().unwrap();
    let path = path.path();
    assert!(back_up_partly(&mut Folder::write(path).unwrap(), 1, 100).is_err());
    back_up(path, 1..=1);
    assert!(back_up_partly(&mut Folder::write(path).unwrap(), 2, 100).is_err());
    assert_eq!(names(path), ["000001-0-root.xoar"]);
    // This is what a command leaves that is killed before it has replaced the index.
    fs::write(path.join("000002-1-swap.xoar"), "").unwrap();
    assert!(recover(path, 1).unwrap() == disk(1));
    back_up(path, 2..=2);
    assert_eq!(names(path), ["000001-0-root.xoar", "000002-0-root.diff.xoar"]);
}

#[test]
fn a_damaged_or_missing_file_is_refused_by_name_and_never_built_on() {
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let damages: [Damage; 3] = [
        |_| None,
        |bytes| Some(bytes[..bytes.len() / 2].into()),
        |mut bytes| {
            let middle = bytes.len() / 2;
            let digit = bytes[middle..].iter().position(|byte| b"\x01\x02123".contains(byte));
            bytes[middle + digit.unwrap()] ^= 4;
            Some(bytes)
        },
    ];
    for name in ["000001-0-root.xoar", "000002-0-root.diff.xoar", INDEX] {
        for damage in damages {
            let path = tempfile::tempdir().unwrap();
            let (path, file) = (path.path(), path.path().join(name));
            back_up(path, 1..=3);
            let index = fs::File::open(path.join(INDEX)).unwrap();
            let day = std::time::Duration::from_secs(86_400);
            index.set_modified(index.metadata().unwrap().modified().unwrap() - day).unwrap();
            let damaged = damage(fs::read(&file).unwrap());
            damaged.map_or_else(|| fs::remove_file(&file), |it| fs::write(&file, it)).unwrap();
            let refusal = format!("{:#}", recover(path, 3).unwrap_err());
            assert!(refusal.contains(name), "{name}: {refusal}");
            if name == INDEX {
                assert!(Folder::write(path).is_err() && names(path).len() == 3);
            } else {
                back_up(path, 4..=4);
                assert!(recover(path, 4).unwrap() == disk(4), "{name}");
            }
        }
    }
}

#[test]
fn an_index_reads_however_it_is_saved_unless_its_format_is_newer() {
    let path = tempfile::tempdir().unwrap();
    let (path, index) = (path.path(), path.path().join(INDEX));
    back_up(path, 1..=1);
    let text = fs::read_to_string(&index).unwrap();
    fs::write(&index, format!("\u{feff}{}", text.replace('\n', "\r\n\t"))).unwrap();
    assert!(recover(path, 1).unwrap() == disk(1));
    fs::write(&index, r#"{"format": 2}"#).unwrap();
    assert!(recover(path, 1).unwrap_err().to_string().contains("use a newer release"));
}

#[test]
fn a_folder_has_one_writer_or_any_number_of_readers() {
    let path = tempfile::tempdir().unwrap();
    let path = path.path();
    back_up(path, 1..=1);
    let readers = [Folder::read(path).unwrap(), Folder::read(path).unwrap()];
    assert!(Folder::write(path).is_err());
    drop(readers);
    let _writer = Folder::write(path).unwrap();
    assert!(Folder::write(path).is_err() && Folder::read(path).is_err());
}
