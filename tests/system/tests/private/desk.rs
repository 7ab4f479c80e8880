//! The two hosts, the keys, and the guests that the tests start.

use std::fs;
use std::process::Command;

use system_harness::traveller::console;
use system_harness::{GuestBuilder, Host, Output, Shell, Xoar, part};

/// The content of the probe's private file.
pub const SECRET: &str = "the-probes-own-secret";
pub const PRIVATE_KEYS: &str = "'disk:/keys/*=private', 'ui:*=private'";

pub struct Desk {
    pub hosts: [Host; 2],
    /// Has the host key, the user's key, and `known_hosts`.
    folder: Xoar,
}

impl Desk {
    pub fn new() -> Self {
        let folder = Xoar::new(&Host::fresh_home());
        let key = |name: &str| {
            let mut keygen = Command::new("ssh-keygen");
            keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(folder.home().join(name));
            Output::of(&mut keygen, b"").ok();
            fs::read_to_string(folder.home().join(format!("{name}.pub"))).unwrap()
        };
        key("user");
        folder.file("known_hosts", format!("guest {}", key("host")));

        let [first, second] = Host::lab("tests/hosts/moves").pair();
        let first = first
            .initrd_volume_from("ssh-initrd", "guest/ssh-initrd", &[part("bin/lying-host")])
            .volume("key-agent", part("bin/key-agent"))
            .volume("web-host-key", folder.home().join("host"))
            .volume("probe", part("bin/private-probe"))
            .volume("tiny", part("bin/ending-probe"))
            .volume("secret", folder.file("secret", SECRET))
            .ext4_volume("web-disk", 8);
        // Its volume of that name holds another key, so the guest's must get a new name there.
        let second = second.volume("web-host-key", folder.home().join("user"));
        Self { hosts: Host::boot_both([first, second]), folder }
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.folder.home().join(name)).unwrap()
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path(name)
    }

    /// Describes a guest that has `xoar-host`, and the probe as its application `probe`.
    pub fn with_probe(&self, name: &str, routes: &str) -> GuestBuilder {
        let config = format!(
            "class = 'private'\nimage = 'probe'\nfiles = ['/keys/host=secret']\nroutes = [{routes}]"
        );
        let file = self.folder.file("probe.cfg", config);
        self.hosts[0].guest(name).set("ramdisk='ssh-initrd'").set(&format!("private={file}"))
    }

    /// Writes the config of a tiny guest that is named after the volume of its private file.
    pub fn config_with_key(&self, volume: &str) -> String {
        let routes = "routes = ['disk:*=private']";
        let keys =
            format!("class = 'private'\nimage = 'probe'\nfiles = ['/key={volume}']\n{routes}");
        self.folder.file("keys.cfg", keys);
        let guest = "type = 'pvh'\nkernel = 'tiny'\nmemory = 8\nprivate = ['keys.cfg']";
        self.folder.file("keeper.cfg", format!("name = '{volume}'\n{guest}"))
    }

    /// Runs a command in a guest with this machine's `ssh`, which knows only the agent's host key.
    pub fn ssh(&self, host: &Xoar, address: &str, options: &[&str], command: &str) -> Output {
        let exposed = host.xoar(&["lab", "expose", &format!("{address}:22")]).ok();
        let port = exposed.strip_prefix("127.0.0.1:").expect("a port of the loopback");
        let known = format!("UserKnownHostsFile={}", self.path("known_hosts"));
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-i", &self.path("user"), "-p", port, "-o", &known]);
        for option in [
            "HostKeyAlias=guest",
            "StrictHostKeyChecking=yes",
            "BatchMode=yes",
            "IdentityAgent=none",
        ] {
            ssh.args(["-o", option]);
        }
        Output::of(ssh.args(options).args(["root@127.0.0.1", command]), b"")
    }
}

/// The console of a guest's application `probe`.
pub struct Probe(pub Shell);

impl Probe {
    pub fn of(host: &Xoar, guest: &str) -> Self {
        let mut shell = console(host, &format!("private/{guest}/probe"));
        shell.expect("probe ready");
        Self(shell)
    }

    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        self.0.type_line(command);
        self.answer()
    }

    #[track_caller]
    pub fn answer(&mut self) -> String {
        self.0.expect("=> ");
        self.0.expect("\r\n")
    }
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}
