//! Compares the format with the `age` program's, and damages files in every part.

use std::process::Command;

use age_stream::{Decryptor, Encryptor, Error, Identity, Recipient};

const OWN: Identity = Identity([7; 32]);
const OTHER: Identity = Identity([9; 32]);
const CHUNK: usize = 64 << 10;

fn content(size: usize) -> Vec<u8> {
    (0..size).map(|index| (index % 251) as u8).collect()
}

fn encrypt(plain: &[u8], to: &[Recipient]) -> Vec<u8> {
    let (mut encryptor, mut file) = (Encryptor::new(to, &[1; 32]).unwrap(), Vec::new());
    let size = encryptor.file_size(plain.len() as u64);
    for piece in plain.chunks(50_000) {
        encryptor.write(piece);
        file.extend(encryptor.take(30_000));
    }
    encryptor.finish();
    file.extend(encryptor.take(usize::MAX));
    assert_eq!(file.len() as u64, size);
    file
}

fn decrypt(file: &[u8], piece: usize) -> Result<Vec<u8>, Error> {
    let (mut decryptor, mut plain) = (Decryptor::new(OWN), Vec::new());
    file.chunks(piece).try_for_each(|piece| decryptor.write(piece, &mut plain))?;
    decryptor.finish(&mut plain).map(|()| plain)
}

fn age(arguments: &[&str], input: &[u8]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("key"), OWN.reveal()).unwrap();
    std::fs::write(folder.path().join("input"), input).unwrap();
    let output = Command::new("age").current_dir(&folder).args(arguments).arg("input").output();
    let output = output.expect("Debian's package `age` is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

#[test]
fn each_reads_what_the_other_writes() {
    let to = [OTHER.recipient(), OWN.recipient()];
    let [other, own] = to.map(|recipient| recipient.to_string());
    for size in [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK] {
        let plain = content(size);
        assert!(age(&["--decrypt", "-i", "key"], &encrypt(&plain, &to)) == plain, "{size}");
        let file = age(&["-r", &other, "-r", &own], &plain);
        assert!([61, 1 << 20].iter().all(|piece| decrypt(&file, *piece).unwrap() == plain));
    }
    assert!(own.parse() == Ok(to[1]) && OWN.reveal().parse() == Ok(OWN));
    assert_eq!(OWN.reveal().parse::<Recipient>(), Err(Error::BadKey));
    assert_eq!(Recipient([0; 32]).to_string().parse::<Recipient>(), Err(Error::BadKey));
}

#[test]
fn no_changed_or_shortened_file_is_read() {
    let file = encrypt(&content(CHUNK + 100), &[OWN.recipient()]);
    let second = file.len() - 116;
    for at in (0..200).step_by(3).chain([second - 1, second, file.len() - 1]) {
        let mut changed = file.clone();
        changed[at] ^= 4;
        assert!(
            decrypt(&changed, 1 << 20).is_err() && decrypt(&file[..at], 1 << 20).is_err(),
            "{at}"
        );
    }
    let cause = |file: &[u8]| decrypt(file, 1 << 20).unwrap_err();
    assert_eq!(cause(&file[..second]), Error::CutShort);
    assert_eq!(cause(&file[..second + 50]), Error::BadEnd);
    assert_eq!(cause(&[&file[..300], &file[301..]].concat()), Error::Changed);
    assert_eq!(cause(&encrypt(b"", &[OTHER.recipient()])), Error::OtherKey);
    assert_eq!(cause(b"Xen saved domain"), Error::NotAge);
}
