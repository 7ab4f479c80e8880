//! The boot archive, written and read back.

use host_plan::{Archive, ArchiveError, ArchiveWriter, Link, Plan};

fn plan() -> Plan {
    let links = vec![Link { client: 1, service: 2, service_grants: true }];
    Plan { links, guest_context: "guest_t".into(), ..Plan::default() }
}

#[test]
fn images_come_back_and_equal_ones_are_stored_once() {
    let mut writer = ArchiveWriter::default();
    let images: [&[u8]; 4] = [&[1; 1000], b"odd", b"", &[1; 1000]];
    let blobs = images.map(|image| writer.add(image));
    let bytes = writer.finish(&plan());
    let archive = Archive::read(&bytes).unwrap();
    assert_eq!(archive.plan, plan());
    assert_eq!(blobs.map(|blob| archive.image(blob).unwrap()), images);
    assert!(bytes.len() < 2000);
}

#[test]
fn a_cut_or_newer_archive_is_refused() {
    let mut bytes = ArchiveWriter::default().finish(&plan());
    for size in 0..bytes.len() {
        assert_eq!(Archive::read(&bytes[..size]).err(), Some(ArchiveError::Damaged));
    }
    bytes[8] += 1;
    assert_eq!(Archive::read(&bytes).err(), Some(ArchiveError::Version(3)));
}
