//! A bare QEMU, whose boot medium has the real GRUB and script, and no Xen.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use host_update::{Disk, Report, VOLUME_BYTES, Volume, medium};
use tempfile::NamedTempFile;

use crate::{HOST, KEY, image, label, script};

const MIB: u64 = 1 << 20;

/// With `debug=fs`, GRUB says "Detecting" whenever it gives a device to a file system's parser.
static MEDIUM: LazyLock<PathBuf> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    let menu = format!(
        "serial\nterminfo -g 1000x24 serial dumb\nterminal_output serial\nterminal_input serial\n\
         set debug=fs\n{}source {}\n{}",
        medium::variables(HOST, &image("3")),
        medium::SCRIPT,
        script("3"),
    );
    let files = medium::files(&KEY, &label()).unwrap();
    for (path, content) in files.into_iter().chain([("/boot/grub/grub.cfg", menu.into())]) {
        let path = root.path().join(&path[1..]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let iso = Path::new(env!("CARGO_TARGET_TMPDIR")).join("updates.iso");
    let own = "normal configfile part_gpt serial terminfo halt cat read sleep";
    let mut grub = Command::new("grub-mkrescue");
    grub.args(["--fonts=", "--locales=", "--themes=", "--directory=/usr/lib/grub/i386-pc"]);
    grub.arg(format!("--install-modules={own} {}", medium::GRUB_MODULES));
    run(grub.arg("-o").arg(&iso).arg(root.path()));
    iso
});

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// A disk with the volume as its last partition. As a [`Disk`] it is that partition.
pub struct Drive {
    file: NamedTempFile,
    pub is_read_only: bool,
}

impl Drive {
    pub fn new() -> Self {
        let (file, table) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        file.as_file().set_len(VOLUME_BYTES + 2 * MIB).unwrap();
        let sectors = VOLUME_BYTES / 512;
        fs::write(&table, format!("label: gpt\npart128 : start=2048, size={sectors}\n")).unwrap();
        let mut sfdisk = Command::new("/sbin/sfdisk");
        sfdisk.args(["--no-reread", "--no-tell-kernel"]).arg(file.path());
        run(sfdisk.stdin(File::open(&table).unwrap()));
        Self { file, is_read_only: false }
    }

    pub fn volume(&self) -> Volume<&Self> {
        Volume::open(self, label()).unwrap()
    }
}

impl Disk for &Drive {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Disk::read(self.file.as_file(), MIB + offset, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        Disk::write(self.file.as_file(), MIB + offset, bytes)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Boot {
    pub image: String,
    pub report: Report,
    pub console: String,
}

pub fn boot(drives: &[&Drive]) -> Boot {
    boot_and(drives, || ())
}

/// Calls `meanwhile` when a script prints `paused`, and then types a line.
pub fn boot_and(drives: &[&Drive], meanwhile: impl Fn()) -> Boot {
    let mut qemu = Command::new("timeout");
    qemu.arg("300").arg(std::env::var_os("XOAR_QEMU").unwrap_or("qemu-system-x86_64".into()));
    qemu.args("-accel tcg -nodefaults -display none -serial stdio -boot d -cdrom".split(' '));
    qemu.arg(&*MEDIUM);
    for Drive { file, is_read_only } in drives {
        let options = format!("if=virtio,format=raw,cache=unsafe,readonly={is_read_only}");
        qemu.arg("-drive").arg(format!("{options},file={}", file.path().display()));
    }
    let mut qemu = qemu.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut console = String::new();
    for line in BufReader::new(qemu.stdout.take().unwrap()).split(b'\n') {
        let line = String::from_utf8_lossy(&line.unwrap()).replace('\r', "");
        if line.ends_with("paused") {
            meanwhile();
            qemu.stdin.as_mut().unwrap().write_all(b"\r").unwrap();
        }
        console += &(line + "\n");
    }
    println!("{console}");
    assert!(qemu.wait().unwrap().success(), "GRUB has not ended");
    let (image, words) = console.split_once("booted ").unwrap().1.split_once(' ').unwrap();
    Boot { image: image.into(), report: Report::parse(words).unwrap(), console: console.clone() }
}
