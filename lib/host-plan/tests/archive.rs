//! The boot archive, written and read back.

use host_plan::{Archive, ArchiveError, ArchiveWriter, Key, Link, Plan};

const KEY: Key = [7; 32];

fn plan() -> Plan {
    let links = vec![Link { client: 1, service: 2, service_grants: true }];
    Plan { links, guest_context: "guest_t".into(), ..Plan::default() }
}

#[test]
fn images_come_back_and_equal_ones_are_stored_once() {
    let mut writer = ArchiveWriter::default();
    let images: [&[u8]; 4] = [&[1; 1000], b"odd", b"", &[1; 1000]];
    let blobs = images.map(|image| writer.add(image));
    let bytes = writer.finish(&plan(), &KEY, [1; 12]);
    let archive = Archive::read(&bytes, &KEY).unwrap();
    assert_eq!(archive.plan, plan());
    assert_eq!(blobs.map(|blob| archive.image(blob).unwrap()), images);
    assert!(bytes.len() < 2000);
}

#[test]
fn a_cut_or_newer_archive_is_refused() {
    let mut bytes = ArchiveWriter::default().finish(&plan(), &KEY, [1; 12]);
    for size in 0..bytes.len() {
        let error = Archive::read(&bytes[..size], &KEY).err().unwrap();
        assert!(error.to_string().contains("damaged"), "{error}");
    }
    bytes[8] += 1;
    assert_eq!(Archive::read(&bytes, &KEY).err(), Some(ArchiveError::Version(4)));
}

#[test]
fn the_plan_cannot_be_read_without_its_key() {
    let bytes = ArchiveWriter::default().finish(&plan(), &KEY, [1; 12]);
    assert!(!String::from_utf8_lossy(&bytes).contains("guest_t"));
    assert_eq!(Archive::read(&bytes, &[8; 32]).err(), Some(ArchiveError::Key));
}
