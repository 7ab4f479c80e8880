//! The kernels and the disks that guests boot from. `guest-grub` tests many more kinds of menu.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use system_harness::{HostBuilder, Output, Xoar, part, repository};

/// Each menu puts `who=` and its own name on the command line.
pub const MENUS: [&str; 5] = ["plain", "bls", "loop", "legacy", "extlinux"];

const PLAIN: &str = "set timeout=0\nmenuentry a {\n linux /vmlinuz who=plain\n initrd /initrd\n}\n";
/// As Fedora's, whose first entry by name is not the newest.
const BLS: [(&str, &str); 3] = [
    (
        "grub2/grub.cfg",
        "set timeout=0\nserial --speed=115200\nterminal_output serial\nset root='hd0,msdos1'\n\
         set kernelopts=who=bls\ninsmod increment\ninsmod blscfg\nblscfg\n",
    ),
    ("loader/entries/3f-6.9.conf", "title old\nlinux /gone\n"),
    (
        "loader/entries/3f-6.10.conf",
        "title new\nlinux /vmlinuz\ninitrd /initrd\noptions $kernelopts",
    ),
];
const LOOP: &str = "set timeout=0\nmenuentry a {\n loopback l /inner.img\n \
                    linux (l)/vmlinuz who=loop\n initrd (l)/initrd\n}\n";
/// As xen-tools writes it, for a disk that has no partitions.
const LEGACY: &str = "default 0\ntimeout 0\n\ntitle Debian\nroot (hd0,0)\n\
                      kernel /vmlinuz who=legacy\ninitrd /initrd\n";
const EXTLINUX: &str = "DEFAULT menu.c32\nLABEL a\n KERNEL gone\nLABEL b\n MENU DEFAULT\n \
                        KERNEL vmlinuz\n APPEND initrd=initrd who=extlinux\n";

fn unikernel(lab: &Xoar) -> PathBuf {
    let kernel = lab.home().join("unikernel");
    let mut cc = Command::new("cc");
    cc.args(["-nostdlib", "-static", "-Wl,-Ttext-segment=0x10000,--build-id=none", "-o"]);
    Output::of(cc.arg(&kernel).arg(repository("tests/system/tests/guests/unikernel.s")), b"").ok();
    kernel
}

fn tree(lab: &Xoar, name: &str, images: &[(&str, &Path)], files: &[(&str, &str)]) -> PathBuf {
    let tree = lab.home().join(format!("{name}.tree"));
    let images = images.iter().map(|(path, image)| (path, fs::read(image).unwrap()));
    for (path, bytes) in images.chain(files.iter().map(|(path, text)| (path, (*text).into()))) {
        fs::create_dir_all(tree.join(path).parent().unwrap()).unwrap();
        fs::write(tree.join(path), bytes).unwrap();
    }
    tree
}

fn ext4(tree: &Path, mib: u32) -> PathBuf {
    let image = tree.with_extension("img");
    let mut mke2fs = Command::new("/sbin/mke2fs");
    mke2fs.args(["-q", "-t", "ext4", "-O", "^has_journal", "-d"]).args([tree, &image]);
    Output::of(mke2fs.arg(format!("{mib}M")), b"").ok();
    image
}

/// Adds `pv-MENU` with the unikernel and `pvh-MENU` with Linux for each of [`MENUS`], and the
/// volumes `unikernel`, `installer` and `broken`.
pub fn add(mut lab: HostBuilder) -> HostBuilder {
    let (small, linux, initrd) = (unikernel(&lab), part("guest/vmlinuz"), part("guest/initrd"));
    for (kind, kernel, initrd, mib) in [("pv", &small, &small, 1), ("pvh", &linux, &initrd, 24)] {
        let images = [("vmlinuz", &**kernel), ("initrd", &**initrd)];
        let inner = ext4(&tree(&lab, &format!("{kind}-inner"), &images, &[]), mib);
        // The list of a GRUB that is installed in the guest must not bring its modules in.
        let commands = ["boot/grub/x86_64-xen/command.lst", "boot/grub/i386-xen_pvh/command.lst"];
        let [pv, pvh] = commands.map(|path| (path, "linux: absent\n"));
        let contents: [(&[_], &[_]); 5] = [
            (&images, &[("grub/grub.cfg", PLAIN)]),
            (&images, &BLS),
            (&[("inner.img", &*inner)], &[("boot/grub/grub.cfg", LOOP), pv, pvh]),
            (&images, &[("boot/grub/menu.lst", LEGACY)]),
            (&images, &[("extlinux.conf", EXTLINUX)]),
        ];
        for (menu, (images, files)) in MENUS.into_iter().zip(contents) {
            let name = format!("{kind}-{menu}");
            let disk = ext4(&tree(&lab, &name, images, files), mib + 2);
            lab = lab.volume(&name, disk);
        }
    }
    let menu = PLAIN.replace("plain", "installer");
    let images = [("vmlinuz", &*small), ("initrd", &small)];
    let files = tree(&lab, "installer", &images, &[("boot/grub/grub.cfg", &menu)]);
    let cd = files.with_extension("iso");
    Output::of(Command::new("xorrisofs").args(["-R", "-o"]).args([&cd, &files]), b"").ok();
    let broken = ext4(&tree(&lab, "broken", &[], &[("grub/grub.cfg", PLAIN)]), 1);
    lab.volume("unikernel", small).volume("installer", cd).volume("broken", broken)
}
