//! Stock Xen, through shells on its dom0.

use std::path::{Path, PathBuf};
use std::process::Command;

use system_harness::Shell;
use workloads::control::Control;

pub struct Dom0 {
    /// Gives a root shell on its standard input and output.
    command: String,
    logs: PathBuf,
    shell: Shell,
}

fn open(name: &str, command: &str, logs: &Path) -> Shell {
    let mut shell =
        Shell::open(name, Command::new("sh").args(["-c", &format!("exec {command}")]), logs);
    shell.run("exec 2>&1; PATH=$PATH:/usr/sbin; mkdir -p /run/bench && cd /run/bench").ok();
    shell
}

impl Dom0 {
    pub fn open(command: &str, logs: &Path) -> Self {
        Self { command: command.into(), logs: logs.into(), shell: open("dom0", command, logs) }
    }

    pub fn run(&mut self, command: &str) -> String {
        self.shell.run(command).ok()
    }

    pub fn domid(&mut self, name: &str) -> String {
        self.shell.run(&format!("xl domid {name}")).ok()
    }

    /// In MiB: dom0's memory, and all that is not free.
    pub fn memory(&mut self) -> [f64; 2] {
        let own = "xl list 0 | awk 'NR == 2 { print $3 }'";
        let used = "xl info | awk '/^total_memory/ { t = $3 } /^free_memory/ { print t - $3 }'";
        [own, used].map(|command| self.shell.run(command).ok().parse().expect("a number"))
    }
}

impl Control for Dom0 {
    fn define(&mut self, name: &str, config: &str) {
        self.shell.run(&format!("cat >{name}.cfg <<'END'\n{config}END\n")).ok();
    }

    fn create(&mut self, name: &str) {
        self.shell.run(&format!("xl create -q -p {name}.cfg")).ok();
    }

    fn unpause(&mut self, name: &str) {
        self.shell.run(&format!("xl unpause {name}")).ok();
    }

    fn destroy(&mut self, name: &str) {
        self.shell.run(&format!("xl destroy {name}")).ok();
    }

    fn console(&mut self, name: &str) -> Shell {
        let mut shell = open(name, &self.command, &self.logs);
        // `xl console` passes input on only from a terminal.
        let client = "$(/usr/lib/xen-common/bin/xen-dir)/bin/xenconsole";
        shell.type_line(&format!("exec {client} $(xl domid {name}) --interactive"));
        shell
    }
}
