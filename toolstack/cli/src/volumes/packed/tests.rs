//! What an import makes of files that the real packers have written.

use std::fs;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::volumes::source::{Format, Source};

const PACKERS: [(&str, &str); 7] = [
    ("gzip", "gz"),
    ("xz -0", "xz"),
    ("zstd -q", "zst"),
    ("pzstd -q", "zst"),
    ("bzip2", "bz2"),
    ("lz4 -q -B4", "lz4"),
    ("xz -0 --format=lzma", "lzma"),
];

/// It has the file `disk`, and runs commands.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.run("seq 30000 >disk && truncate -s 256K disk");
        folder
    }

    fn shell(&self, line: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", line]).current_dir(self.0.path());
        shell
    }

    fn run(&self, line: &str) {
        assert!(self.shell(line).status().unwrap().success(), "{line}");
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    /// The bytes of the volume, or the error.
    fn import(&self, name: &str, format: Option<Format>) -> Result<Vec<u8>, String> {
        let source =
            Source::open(&self.0.path().join(name), format).map_err(|e| format!("{e:#}"))?;
        let (size, pieces) = source.read().unwrap();
        let mut volume = vec![0; size as usize];
        for (offset, bytes) in pieces.map(Result::unwrap) {
            volume[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(volume)
    }

    fn pipe(&self, name: &str, format: Option<Format>) -> Result<Vec<u8>, String> {
        let mut cat = self.shell(&format!("cat {name}")).stdout(Stdio::piped()).spawn().unwrap();
        let pipe = format!("/dev/fd/{}", cat.stdout.as_ref().unwrap().as_raw_fd());
        let volume = self.import(&pipe, format);
        cat.wait().unwrap();
        volume
    }
}

#[test]
fn a_packed_disk_is_unpacked_from_a_file_and_from_a_pipe() {
    let folder = Folder::new();
    let disk = Ok(folder.read("disk"));
    for (packer, ending) in PACKERS {
        let name = format!("c.img.{ending}");
        folder.run(&format!("{packer} <disk >{name}"));
        assert!(folder.import(&name, None) == disk && folder.pipe(&name, None) == disk, "{packer}");
        assert!(folder.import(&name, Some(Format::Raw)) == Ok(folder.read(&name)), "{packer}");
        // Parallel packers write many streams. The format of lzma has only one.
        if ending != "lzma" {
            folder.run(&format!("split -b 100K --filter '{packer}' disk >{name}"));
            assert!(folder.import(&name, None) == disk, "{packer}");
        }
    }
}

#[test]
fn a_packed_qcow2_image_is_unpacked_and_then_read_as_one() {
    let folder = Folder::new();
    folder.run("qemu-img convert -f raw -O qcow2 disk c.qcow2 && gzip c.qcow2");
    let disk = Ok(folder.read("disk"));
    assert!(folder.import("c.qcow2.gz", None) == disk);
    assert!(folder.pipe("c.qcow2.gz", Some(Format::Qcow2)) == disk);
    assert!(folder.pipe("c.qcow2.gz", None).unwrap_err().contains("--format qcow2"));
}

#[test]
fn a_packed_disk_that_is_damaged_or_cut_short_is_refused() {
    let folder = Folder::new();
    for (packer, ending) in PACKERS {
        let name = format!("c.raw.{ending}");
        folder.run(&format!("{packer} <disk >{name}"));
        let whole = folder.read(&name);
        let (mut flipped, length) = (whole.clone(), whole.len());
        flipped[length / 2] ^= 1;
        for broken in [&whole[..length / 2], &whole[..length - 8], &flipped] {
            fs::write(folder.0.path().join(&name), broken).unwrap();
            let refusal = folder.import(&name, None).err();
            assert!(refusal.is_some_and(|why| why.contains("cannot be unpacked")), "{packer}");
        }
    }
}

#[test]
fn a_packed_kernel_or_initrd_stays_as_it_is() {
    let folder = Folder::new();
    folder.run(r"printf '\177ELF' | cat - disk >elf && echo disk | cpio --quiet -o -H newc >cpio");
    for (packer, ending) in PACKERS.into_iter().chain([("lz4 -q -l", "lz4")]) {
        for (content, stem) in [("elf", "unikernel"), ("cpio", "root.img"), ("disk", "initrd")] {
            let name = format!("{stem}.{ending}");
            folder.run(&format!("{packer} <{content} >{name}"));
            let packed = Ok(folder.read(&name));
            assert!(folder.import(&name, None) == packed, "{name}");
            assert!(content == "disk" || folder.pipe(&name, None) == packed, "{name}");
        }
    }
}

#[test]
fn the_export_of_a_disk_that_starts_as_a_packed_file_stays_as_it_is() {
    let folder = Folder::new();
    for (packer, _) in PACKERS {
        for rest in ["/dev/zero", "disk disk"] {
            folder
                .run(&format!("{packer} <disk | cat - {rest} 2>/dev/null | head -c 300K >export"));
            let export = Ok(folder.read("export"));
            assert!(folder.import("export", None) == export, "{packer}");
            assert!(folder.pipe("export", None) == export, "{packer}");
        }
    }
}

#[test]
fn what_may_or_may_not_be_meant_as_a_packed_disk_is_refused() {
    let folder = Folder::new();
    folder.run(r"gzip <disk >c.img && tar -cJf c.tar.xz disk && printf 'PK\3\4' >c.zip");
    for (name, cause) in [("c.img", "gzip"), ("c.tar.xz", "tar archive"), ("c.zip", "zip file")] {
        let refusal = folder.import(name, None).unwrap_err();
        assert!(refusal.contains(cause) && refusal.contains("--format raw"), "{refusal}");
    }
}
