//! Makes disks, and runs the scripts on them in Debian's `grub-emu`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use guest_grub::Settings;
use tempfile::NamedTempFile;

const MIB: usize = 1 << 20;
/// The emulator loads no kernels, so these say what it was asked to load. A kernel is a file
/// that names itself, and one that is called `broken` does not load.
const LOADER: &str = r#"
function Linux {
    if regexp broken "$1"; then return 1; fi
    source "$1"
    shift
    set started="$content"
    for word in "$@"; do if [ -n "$word" ]; then set started="$started [$word]"; fi; done
    echo "loaded: $started"
}
function Initrd {
    for file in "$@"; do source "$file"; set started="$started + $content"; done
    echo "loaded: $started"
    halt
}
"#;

/// A copy of the emulator, with the names that its commands have in a guest.
static EMULATOR: LazyLock<PathBuf> = LazyLock::new(|| {
    let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join("grub-emu");
    let mut sed = Command::new("sh");
    sed.args(["-c", r#"sed --null-data "$@" /usr/bin/grub-emu >"$0" && chmod +x "$0""#]).arg(&copy);
    for line in include_str!("../../renamed.txt").lines().filter(|line| !line.starts_with('#')) {
        let words = Vec::from_iter(line.split_whitespace());
        sed.args((words[0] != "linux.mod").then(|| format!("-es/^{}$/{}/", words[2], words[3])));
    }
    run(&mut sed);
    copy
});

/// Paths with their content.
pub type Files<'a> = &'a [(&'a str, &'a str)];

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Each of the `images`, which have spaces between them, is known by `label` and its path.
fn tree(label: &str, images: &str, files: Files) -> tempfile::TempDir {
    let tree = tempfile::tempdir().unwrap();
    let images = images.split_whitespace().map(|path| (path, format!("content={label}:{path}\n")));
    for (path, text) in images.chain(files.iter().map(|&(path, text)| (path, text.into()))) {
        let path = tree.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    tree
}

fn image_of(tree: &Path, label: &str, size: &str) -> Vec<u8> {
    let image = NamedTempFile::new().unwrap();
    let options = ["-q", "-t", "ext4", "-O", "^has_journal", "-L", label, "-d"];
    run(Command::new("/sbin/mke2fs").args(options).args([tree, image.path()]).arg(size));
    fs::read(image).unwrap()
}

/// A file system of one mebibyte.
pub fn ext4(label: &str, images: &str, files: Files) -> Vec<u8> {
    image_of(tree(label, images, files).path(), label, "1M")
}

/// A file system with `inner` in its file `inner.img`.
pub fn nested(inner: &[u8], files: Files) -> Vec<u8> {
    let tree = tree("outer", "", files);
    fs::write(tree.path().join("inner.img"), inner).unwrap();
    image_of(tree.path(), "outer", "3M")
}

pub fn cd(images: &str, files: Files) -> Vec<u8> {
    let (tree, image) = (tree("cd", images, files), NamedTempFile::new().unwrap());
    run(Command::new("xorrisofs").args(["-R", "-o"]).args([image.path(), tree.path()]));
    fs::read(image).unwrap()
}

/// A disk whose table is `dos` or `gpt`.
pub fn partitioned(table: &str, partitions: &[Vec<u8>]) -> Vec<u8> {
    let (disk, mut script) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    disk.as_file().set_len(((partitions.len() + 2) * MIB) as u64).unwrap();
    writeln!(script, "label: {table}").unwrap();
    for (place, partition) in (1..).zip(partitions) {
        writeln!(script, "start={}, size=2048", 2048 * place).unwrap();
        disk.as_file().write_all_at(partition, (place * MIB) as u64).unwrap();
    }
    let mut sfdisk = Command::new("/sbin/sfdisk");
    sfdisk.args(["--no-reread", "--no-tell-kernel"]).arg(disk.path());
    run(sfdisk.stdin(File::open(&script).unwrap()));
    fs::read(disk).unwrap()
}

/// Returns the kernel with its `[words]` and `+ initrds`, or else the console's last line.
///
/// `disks` are in the config's order. GRUB gets them the other way round, so that the first is
/// `hd0` only when it is alone.
pub fn boot_with(settings: Settings, disks: &[Vec<u8>]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (work, source) = (folder.path(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let mut map = String::new();
    for (index, disk) in disks.iter().rev().enumerate() {
        let path = work.join(format!("disk{index}"));
        fs::write(&path, disk).unwrap();
        map += &format!("(hd{index}) {}\n", path.display());
    }
    fs::write(work.join("device.map"), map).unwrap();
    for script in fs::read_dir(source.join("scripts")).unwrap().map(Result::unwrap) {
        fs::copy(script.path(), work.join(script.file_name())).unwrap();
    }
    let devices = (0..disks.len()).rev().map(|index| format!("hd{index}"));
    fs::write(work.join("settings.cfg"), settings.script(devices)).unwrap();
    let start = "terminfo -g 1000x24 console dumb\nconfigfile $prefix/start.cfg\nhalt\n";
    fs::write(work.join("grub.cfg"), [LOADER, start].concat()).unwrap();

    let mut grub = Command::new("timeout");
    grub.arg("60").arg(&*EMULATOR).args(["--root=host", "--directory"]).arg(work);
    grub.arg("--device-map").arg(work.join("device.map")).stdin(Stdio::null());
    let output = grub.output().unwrap();
    let console = String::from_utf8_lossy(&output.stdout).replace('\r', "");
    println!("{console}");
    assert!(output.status.success(), "GRUB has not ended");
    let last = console.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
    last.rsplit("loaded: ").next().unwrap().into()
}

pub fn boot(disks: &[Vec<u8>]) -> String {
    boot_with(Settings::default(), disks)
}
