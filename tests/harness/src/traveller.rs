//! A Linux guest that notices whatever a move loses. It verifies a disk under many requests at once,
//! downloads over one connection, and holds a secret that no console has shown.

use std::process::Command;

use crate::{
    GuestBuilder, HostBuilder, Output, Shell, WebServer, Xoar, noise, part, repository, sha256,
};

pub struct Traveller {
    pub name: &'static str,
    pub shell: Shell,
    server: Option<WebServer>,
    meetings: u32,
}

/// Each traveller has many copies of this in its memory.
pub fn secret() -> String {
    sha256(b"a secret")
}

pub fn has_secret(bytes: &[u8]) -> bool {
    // Any 31 of its digits have one of these at a multiple of 16.
    let secret = secret();
    let pieces = Vec::from_iter(secret.as_bytes().windows(16));
    bytes
        .chunks(16)
        .any(|chunk| chunk.iter().take(2).all(u8::is_ascii_hexdigit) && pieces.contains(&chunk))
}

/// Adds the travellers' volumes to a host.
pub fn with_volumes(host: HostBuilder) -> HostBuilder {
    // The service VMs' kernel runs no script by itself, and has its own frontends.
    let script = r#"
        mkdir -p light.root/etc light.root/modules
        sed 's|sysinit:|&/bin/sh |' "$1/tests/guest/root/etc/inittab" >light.root/etc/inittab
        cp "$2"/modules/kernel/drivers/*/xen-*front.ko light.root/modules
        gzip --fast <"$2/vmlinux" >light-kernel"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, "sh"]).args([repository(""), part("linux")]);
    Output::of(shell.current_dir(host.home()), b"").ok();
    let (kernel, verifier) = (host.home().join("light-kernel"), [part("bin/block-verifier")]);
    let host = host.volume("light-kernel", kernel);
    host.initrd_volume("light", &verifier).initrd_volume("verifier", &verifier)
}

/// Boots the service VMs' kernel in the place of Debian's. That leaves half as much to move.
pub fn light(guest: GuestBuilder) -> GuestBuilder {
    guest
        .set("kernel='light-kernel'")
        .set("ramdisk='light'")
        .set("memory=64")
        .extra("manage.watch_control=1")
}

impl Traveller {
    /// Its disk is the volume of its name.
    pub fn start(
        host: &Xoar,
        name: &'static str,
        edit: impl FnOnce(GuestBuilder) -> GuestBuilder,
    ) -> Self {
        host.xoar(&["volume", "create", name, "6M"]).ok();
        edit(Self::describe(host, name)).create(&[]).ok();
        Self::settle(host, name)
    }

    pub fn describe(host: &Xoar, name: &str) -> GuestBuilder {
        let guest = host.guest(name).set("ramdisk='verifier'").set("memory=128");
        guest.disk(&format!("{name},raw,xvda,rw")).vif("")
    }

    /// Waits for one that has just been created, and gives it its secret.
    pub fn settle(host: &Xoar, name: &'static str) -> Self {
        let mut shell = console(host, name);
        shell.await_guest();
        shell
            .run("await /dev/xvda; yes $(printf 'a secret' | sha256sum) | head -n 999 >/tmp/secret")
            .ok();
        Self { name, shell, server: None, meetings: 0 }
    }

    /// Returns a copy of a traveller that runs already.
    pub fn found(host: &Xoar, name: &'static str) -> Self {
        Self { name, shell: console(host, name), server: None, meetings: 0 }
    }

    /// BusyBox's shell would take a job's end, while it waits for a line, for the end of its input.
    fn detach(&mut self, command: &str) {
        self.shell.run(&format!("( ({command}) & )")).ok();
    }

    /// Each of the verifier's threads pauses that long between two requests.
    pub fn verify(&mut self, pause_ms: u32) {
        // A FIFO that nobody has open drops what it holds, and the verifier may be slow to start.
        self.shell.run("mkfifo /tmp/orders; exec 3<>/tmp/orders").ok();
        self.detach(&format!("block-verifier /dev/xvda {pause_ms} <>/tmp/orders >/tmp/report 2>&1; echo $? >/tmp/verdict"));
        self.moves_on(1);
    }

    pub fn download(&mut self, host: &Xoar) {
        self.server =
            Some(WebServer::paced(host, noise(1 << 18, 1), std::time::Duration::from_secs(1)));
        self.detach(&format!("wget -q -O - {} | sha256sum >/tmp/sum", WebServer::URL));
    }

    /// Waits until the verifier has gone on for the `count`th time.
    fn moves_on(&mut self, count: usize) {
        let wait = format!(
            "until [ $(grep -c 'moved on' /tmp/report) -ge {count} -o -e /tmp/verdict ]; do sleep 0.2; done"
        );
        self.shell.run(&format!("echo more 1<>/tmp/orders; {wait}")).ok();
    }

    /// Opens its console on the host that it has come to, and checks its memory.
    pub fn meet(&mut self, host: &Xoar) {
        self.shell = console(host, self.name);
        // A console starts with all that it has shown before.
        self.meetings += 1;
        self.shell.type_line(&format!("echo meeting {}", self.meetings));
        self.shell.expect(&format!("meeting {}\r\n", self.meetings));
        assert_eq!(
            self.shell.run("sort -u /tmp/secret | cut -c1-64 | sha256sum").ok()[..64],
            sha256((secret() + "\n").as_bytes())
        );
    }

    /// Ends its work, and checks that nothing was lost.
    pub fn check(&mut self) {
        let wait = "until [ -s /tmp/verdict ]; do sleep 0.2; done; cat /tmp/report; [ $(cat /tmp/verdict) = 0 ]";
        println!("{}", self.shell.run(&format!("echo stop 1<>/tmp/orders; {wait}")).ok());
        if let Some(server) = self.server.take() {
            let checksum = server.finish();
            assert_eq!(
                self.shell
                    .run("until [ -s /tmp/sum ]; do sleep 0.2; done; cut -c1-64 /tmp/sum")
                    .ok(),
                checksum
            );
            println!("downloaded {} KiB over one connection", server.sent() >> 10);
        }
        self.shell.run("! dmesg | grep -E 'I/O error|BUG:|Oops|disabled for further use'").ok();
    }

    pub fn end(self, host: &Xoar) {
        host.xoar(&["destroy", self.name]).ok();
        host.xoar(&["volume", "delete", self.name]).ok();
    }
}

pub fn console(host: &Xoar, name: &str) -> Shell {
    Shell::open(&name.replace('/', "-"), &mut host.command(&["console", name]), host.home())
}
