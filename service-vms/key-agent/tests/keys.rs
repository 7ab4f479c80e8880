//! The keys that `ssh-keygen` writes, and what the agent answers with one.

use std::process::Command;

use ed25519_dalek::{Signature, VerifyingKey};
use key_agent::{BadKey, Frame, Key, Outcome, answer, frame};
use tainted::Tainted;

/// Returns the key's file and its fingerprint.
fn generate(kind: &str, passphrase: &str) -> (String, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("key");
    let made =
        Command::new("ssh-keygen").args(["-t", kind, "-N", passphrase, "-f"]).arg(&file).output();
    let printed = String::from_utf8(made.unwrap().stdout).unwrap();
    let fingerprint = printed.split_whitespace().find(|word| word.starts_with("SHA256:"));
    (std::fs::read_to_string(file).unwrap(), fingerprint.unwrap().into())
}

fn read(text: &str) -> Result<Key, BadKey> {
    Key::read(Tainted::new(text.as_bytes()))
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

#[test]
fn a_key_reads_alike_however_its_file_was_saved() {
    let (text, fingerprint) = generate("ed25519", "");
    for saved in [
        text.clone(),
        text.trim().into(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
        format!("\n{}\n\0\0\0", text.replace('\n', " \n  ")),
    ] {
        assert_eq!(read(&saved).unwrap().fingerprint, fingerprint);
    }
}

#[test]
fn a_key_that_cannot_be_used_is_refused_with_the_cause() {
    let whole = generate("ed25519", "").0;
    assert_eq!(read(&whole[..200]).err(), Some(BadKey::Format));
    assert_eq!(read("").err(), Some(BadKey::Format));
    assert_eq!(read(&generate("ed25519", "a passphrase").0).err(), Some(BadKey::Encrypted));
    for kind in ["ecdsa", "rsa"] {
        assert_eq!(read(&generate(kind, "").0).err(), Some(BadKey::Algorithm), "{kind}");
    }
}

#[test]
fn it_signs_with_its_own_key_and_does_nothing_else() {
    let key = read(&generate("ed25519", "").0).unwrap();
    let ask = |body: &[u8]| answer(&key, Tainted::new(&string(body)));
    let sign = |blob: &[u8]| ask(&[&[13], &string(blob)[..], &string(b"data"), &[0; 4]].concat());
    let (reply, outcome) = sign(&key.blob);
    let public = VerifyingKey::from_bytes(key.blob.last_chunk().unwrap()).unwrap();
    public.verify_strict(b"data", &Signature::from_bytes(reply.last_chunk().unwrap())).unwrap();
    assert_eq!(outcome, Outcome::Signed);

    let refusal = (string(&[5]), Outcome::Refused);
    assert_eq!(sign(b"another key"), refusal);
    (0..=255).filter(|kind| *kind != 11).for_each(|kind| assert_eq!(ask(&[kind]), refusal));
    let frames = [&[0, 0][..], &[0, 0, 0, 2, 11], &[0, 0, 0, 1, 11, 0], &[0, 0, 16, 0]];
    let expected = [Frame::Partial, Frame::Partial, Frame::Whole(5), Frame::TooLong];
    assert_eq!(frames.map(|bytes| frame(Tainted::new(bytes))), expected);
}
