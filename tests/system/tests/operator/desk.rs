//! A new operator's machine: an empty home, and the package unpacked outside the checkout.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use system_harness::{Host, Output, wait_until};
use tempfile::TempDir;

pub struct Desk {
    /// Stands for `/`.
    pub root: TempDir,
    /// It stays in `out/test-logs`.
    pub home: PathBuf,
}

impl Desk {
    pub fn new() -> Self {
        Self { root: tempfile::tempdir().unwrap(), home: Host::fresh_home() }
    }

    fn shell(&self, script: &str) -> Command {
        let root = self.root.path().display();
        let mut shell = Command::new("/bin/bash");
        shell.args(["-ec", &script.replace("/usr/share/xoar", &format!("{root}/usr/share/xoar"))]);
        let kept = ["XOAR_LAB_CPUS", "XOAR_QEMU"].map(|name| Some((name, std::env::var_os(name)?)));
        shell.env_clear().envs(kept.into_iter().flatten()).current_dir(&self.home);
        shell.env("HOME", &self.home).env("PATH", format!("{root}/usr/bin:/usr/bin:/bin"));
        shell
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        Output::of(&mut self.shell(script), b"")
    }

    /// Boots a machine from the operator's image. Dropping it cuts its power.
    pub fn power_on(&self, options: &str) -> Machine {
        let mut lab =
            self.shell(&format!("exec xoar lab up rack4 --image rack4.iso --attached {options}"));
        let log = self.home.join("lab-up.log");
        lab.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log).unwrap());
        let mut machine = Machine(lab.spawn().unwrap());
        let mut said = String::new();
        BufReader::new(machine.0.stdout.as_mut().unwrap()).read_line(&mut said).unwrap();
        assert!(said.contains("is ready"), "{}", fs::read_to_string(log).unwrap());
        machine
    }

    /// The loopback port at which the lab has put the host's address.
    pub fn address(&self) -> String {
        self.run("xoar context list | grep ^lab- | grep -o '127.0.0.1:[0-9]*'").ok()
    }

    pub fn serial(&self) -> String {
        let log = fs::read(self.home.join(".local/state/xoar/lab/serial.log")).unwrap();
        String::from_utf8_lossy(&log).into()
    }

    /// Runs `command`, which shows a console, and types each line once its prompt has appeared.
    /// Returns when `last` has.
    pub fn converse(&self, command: &str, dialogue: &[(&str, &str)], last: &str) {
        let log = self.home.join("console.log");
        let mut console = self.shell(&format!("exec {command}"));
        console.stdin(Stdio::piped()).stdout(File::create(&log).unwrap());
        let mut console = Console(console.spawn().unwrap());
        let expect = |text: &str| {
            wait_until(&format!("{text:?} in {}", log.display()), || {
                String::from_utf8_lossy(&fs::read(&log).unwrap()).contains(text)
            });
        };
        for (prompt, line) in dialogue {
            expect(prompt);
            writeln!(console.0.stdin.as_mut().unwrap(), "{line}").unwrap();
        }
        expect(last);
    }
}

pub struct Machine(Child);

impl Drop for Machine {
    fn drop(&mut self) {
        // Waiting closes the lab's input first, which is its signal to cut the power.
        let _ = self.0.wait();
    }
}

struct Console(Child);

impl Drop for Console {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
