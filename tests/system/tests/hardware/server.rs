//! A machine that is not the lab's, so that an image shows it the menu and the options of a real one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use system_harness::{Host, Xoar, wait_for, wait_until};
use xoar_lab::{Lab, Monitor};

use crate::screen::Screen;

const MACHINE: &str =
    "-accel tcg -M q35 -m 6144 -nodefaults -no-user-config -display none -no-reboot
    -cpu max,vendor=AuthenticAMD,family=18,-smap,-smep,-pku,-la57,-rdtscp,-xsave
    -serial file:serial.log -qmp unix:monitor,server=on,wait=off
    -device intel-iommu,intremap=on -device VGA,addr=1
    -device pcie-root-port,id=a,chassis=1,addr=2.0,multifunction=on -device e1000e,bus=a,romfile=
    -device pcie-root-port,id=b,chassis=2,addr=2.1 -device nvme,bus=b,serial=1
    -device pcie-root-port,id=c,chassis=3,addr=3 -device x3130-upstream,id=switch,bus=c
    -device xio3130-downstream,id=d,chassis=4,bus=switch -device virtio-net-pci,bus=d,romfile=
    -device xio3130-downstream,id=e,chassis=5,bus=switch -device virtio-net-pci,bus=e,romfile=
    -device rtl8139,addr=4,romfile=
    -drive if=none,id=image,file=host.iso,media=cdrom,readonly=on
    -device ide-cd,drive=image,bootindex=0";

pub fn image(host: &str) -> PathBuf {
    let home = Host::fresh_home();
    let image = home.join("host.iso");
    Xoar::new(&home).xoar(&["image", host, "-o", image.to_str().unwrap()]).ok();
    image
}

pub struct Server {
    qemu: Child,
    folder: PathBuf,
    pub monitor: Monitor,
}

impl Server {
    /// Chooses from GRUB's menu with `key`. QEMU takes the last of two options, so `changes` can
    /// replace the CPU or the memory.
    pub fn boot(image: &Path, changes: &str, key: &str) -> Self {
        let home = Host::fresh_home();
        let folder = home.join("lab");
        fs::create_dir(&folder).unwrap();
        std::os::unix::fs::symlink(image, folder.join("host.iso")).unwrap();
        let program = std::env::var_os("XOAR_QEMU").unwrap_or("qemu-system-x86_64".into());
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL"]).arg(program).current_dir(&folder).stdin(Stdio::null());
        qemu.args(MACHINE.split_whitespace().chain(changes.split_whitespace()));
        let qemu = qemu.stderr(File::create(folder.join("qemu.log")).unwrap()).spawn().unwrap();
        let waiting = format!("QEMU's monitor in {}", folder.display());
        let monitor = wait_for(&waiting, || Lab::new(&home).monitor().ok());
        let mut server = Self { qemu, folder, monitor };
        // The menu waits for only three seconds, and the firmware ignores the key.
        wait_until("Xen to start", || {
            server.monitor.command_line(&format!("sendkey {key}")).unwrap();
            server.serial().contains("Xen version")
        });
        server
    }

    pub fn serial(&self) -> String {
        let log = fs::read(self.folder.join("serial.log")).unwrap_or_default();
        String::from_utf8_lossy(&log).replace('\r', "")
    }

    #[track_caller]
    pub fn wait_for_serial(&self, text: &str) {
        wait_until(&format!("'{text}' in {}", self.folder.display()), || {
            self.serial().split_once(text).is_some_and(|(_, rest)| rest.contains('\n'))
        });
    }

    /// Asserts that one line of the serial log has all of `parts`, and waits until the screen has it.
    #[track_caller]
    pub fn assert_shows(&mut self, parts: &[&str]) {
        let serial = self.serial();
        let line = serial.lines().find(|line| parts.iter().all(|part| line.contains(part)));
        let line = line.unwrap_or_else(|| panic!("no line has {parts:?}:\n{serial}"));
        let waiting = format!("'{line}' on the screen in {}", self.folder.display());
        wait_until(&waiting, || self.screen().shows(line));
    }

    pub fn screen(&mut self) -> Screen {
        assert_eq!(self.monitor.command_line("screendump screen.ppm").unwrap(), "");
        Screen::read(&fs::read(self.folder.join("screen.ppm")).unwrap())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
