//! Makes small updates, stores them as a Toolstack does, and has the real GRUB choose among them.

mod choosing;
mod emulator;
mod storing;

use std::process::Command;
use std::sync::LazyLock;

use host_update::{Disk, Error, Formats, Head, Image, Label, Manifest, Report, START_SCRIPT};
use host_update::{SigningKey, Slot, Volume, pack};

const HOST: &str = "rack4";
/// Where the slots start in the volume.
const SLOTS: [u64; 2] = [1 << 20, 256 << 20];

static KEY: LazyLock<SigningKey> = LazyLock::new(new_key);
static OTHER_KEY: LazyLock<SigningKey> = LazyLock::new(new_key);

fn new_key() -> SigningKey {
    let script = "openssl genpkey -algorithm RSA | openssl pkcs8 -topk8 -nocrypt -outform DER";
    SigningKey::from_pkcs8(&Command::new("sh").args(["-c", script]).output().unwrap().stdout)
        .unwrap()
}

fn label() -> Label {
    Label::new(&[1; 32])
}

/// The medium's image is called 3.
fn image(name: &str) -> Image {
    Image { name: name.into(), formats: Formats("table:1".into()) }
}

/// An update that runs `script` in place of Xen. Its file `note` lies well behind its head.
fn update_with(host: &str, name: &str, key: &SigningKey, script: &str) -> Vec<u8> {
    let files = [
        (START_SCRIPT, script.as_bytes()),
        ("gap", &[0; 100_000]),
        ("note", b"as it was signed\n"),
    ];
    pack(&Manifest { host: host.into(), image: image(name), trial_s: 60 }, &files, key).unwrap()
}

fn script(name: &str) -> String {
    format!("echo booted {name} {}\nhalt\n", Report::WORDS)
}

fn update(name: &str) -> Vec<u8> {
    update_with(HOST, name, &KEY, &script(name))
}

fn store(
    volume: &mut Volume<impl Disk>,
    mut update: &[u8],
    running: Option<Slot>,
) -> Result<(), Error> {
    let head = Head::read(&mut update, &KEY.public())?;
    volume.store(&head, update, running)
}

fn position(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap()
}
