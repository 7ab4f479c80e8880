//! A reader's terminal: an empty home, with the build's `out` and `configs` in it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use system_harness::{Host, Output, Shell, part, repository};

/// Stands in for a VNC viewer. It shows the server's greeting, and stays until its guest has ended.
const VIEWER: &str = r#"#!/bin/bash -e
exec 3<>"/dev/tcp/127.0.0.1/${1##*:}"
head --lines 1 <&3
xoar destroy demo-hvm
cat <&3
"#;

/// Dropping it cuts the power of its lab.
pub struct Desk {
    home: PathBuf,
}

impl Desk {
    pub fn new() -> Self {
        let home = Host::fresh_home();
        fs::create_dir_all(home.join("out/bin")).unwrap();
        symlink(part("bin/xoar"), home.join("out/bin/xoar")).unwrap();
        symlink(part(""), home.join("out/parts")).unwrap();
        symlink(repository("configs"), home.join("configs")).unwrap();
        let viewer = home.join("out/bin/vncviewer");
        fs::write(&viewer, VIEWER).unwrap();
        fs::set_permissions(viewer, fs::Permissions::from_mode(0o755)).unwrap();
        Self { home }
    }

    fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("/bin/bash");
        let kept = ["XOAR_LAB_CPUS", "XOAR_QEMU"].map(|name| Some((name, std::env::var_os(name)?)));
        shell.args(["-ec", script]).current_dir(&self.home);
        shell.env_clear().envs(kept.into_iter().flatten()).env("XOAR_PARTS", part(""));
        let path = format!("{}/out/bin:/usr/bin:/bin", self.home.display());
        shell.env("HOME", &self.home).env("PATH", path);
        shell
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        Output::of(&mut self.shell(script), b"")
    }

    /// Starts a line on a terminal, as a command that [`Shell::finish`] waits for.
    pub fn open(&self, line: &str) -> Shell {
        let mut terminal = self.shell(r#"exec script --quiet --flush --command "$LINE" /dev/null"#);
        terminal.env("LINE", format!("{line}\necho \"@@status $? @@\"")).env("SHELL", "/bin/bash");
        Shell::open("terminal", &mut terminal, &self.home)
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        let _ = self.shell("xoar lab down --cut-power").output();
    }
}
