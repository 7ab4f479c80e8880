//! The start of an update, and the sector that says which update boots.

use std::os::unix::fs::FileExt;

use host_update::{HEAD_BYTES, Head, Label, PublicKey, Volume};

use crate::input::file_in_memory;

const SECTOR: usize = 512;

/// No input passes for the work of a key that has signed nothing.
pub fn head(input: &[u8]) {
    let key = PublicKey { modulus: vec![0xc5; 256], exponent: vec![1, 0, 1] };
    let padded = [input, &[0; HEAD_BYTES]].concat();
    assert!([input, &padded].iter().all(|update| Head::read(&mut &update[..], &key).is_err()));
}

/// This is a signature's packet, with that key's id.
pub fn head_seeds() -> Vec<Vec<u8>> {
    let (fields, id) =
        ([0x89, 1, 0x16, 4, 0, 1, 8, 0, 0, 0, 10, 9, 16], 0xae67_5011_b1b7_8512_u64.to_be_bytes());
    vec![[&fields[..], &id, &[0, 0, 8, 0], &[0x80; 256]].concat()]
}

/// The input is the state of the slots. What is read of it is read again after a change.
pub fn slots(input: &[u8]) {
    let (file, label) = (file_in_memory(), Label::new(&[7; 32]));
    file.set_len(host_update::VOLUME_BYTES).unwrap();
    let open = || Volume::open(file.try_clone().unwrap(), label.clone());
    open().unwrap();
    file.write_all_at(&input[..input.len().min(SECTOR)], SECTOR as u64).unwrap();
    let Ok(mut volume) = open() else { return };
    let next = volume.slots().next().map(|image| image.name.clone());
    if next.is_some_and(|name| volume.change(|slots| slots.withdraw(&name)).is_ok()) {
        assert_eq!(open().unwrap().slots(), volume.slots());
    }
}

pub fn slot_seeds() -> Vec<Vec<u8>> {
    let update = |slot, status| {
        format!(
            "xoar_{slot}={status}\nxoar_{slot}_image=2030-{slot}\nxoar_{slot}_formats=table:1\n"
        )
    };
    let head = "# GRUB Environment Block\nxoar_first=b\nxoar_boot=1f\n";
    vec![[head, &update('a', "good"), &update('b', "new")].concat().into()]
}
