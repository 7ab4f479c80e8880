//! Creates guests from `tests/guest`, and runs commands in their shell through `xoar console`.

use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use crate::stream::Stream;
use crate::{DEADLINE, Output, Xoar};

const COMMAND_LINE: &str =
    "console=hvc0 quiet clearcpuid=4 lpj=10000000 random.trust_cpu=on xen_legacy_crash";

/// A guest that is yet to be created.
pub struct GuestBuilder {
    xoar: Xoar,
    name: String,
    disks: Vec<String>,
    vifs: Vec<String>,
    command_line: String,
    overrides: Vec<String>,
    address: Option<Ipv4Addr>,
}

impl GuestBuilder {
    pub(crate) fn new(xoar: Xoar, name: &str) -> Self {
        let (name, command_line) = (name.to_owned(), COMMAND_LINE.to_owned());
        Self {
            xoar,
            name,
            disks: vec![],
            vifs: vec![],
            command_line,
            overrides: vec![],
            address: None,
        }
    }

    /// Adds a disk, such as `data,raw,xvda,rw`.
    pub fn disk(mut self, spec: &str) -> Self {
        self.disks.push(spec.to_owned());
        self
    }

    /// Adds a vif, such as `bridge=xenbr0`. The first gets an address on the lab's network.
    pub fn vif(mut self, spec: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        self.vifs.push(spec.to_owned());
        let next =
            || Ipv4Addr::new(10, 0, 2, 20 + (COUNT.fetch_add(1, Ordering::Relaxed) % 80) as u8);
        self.address.get_or_insert_with(next);
        self
    }

    /// Chooses the address of the first vif.
    pub fn address(mut self, address: Ipv4Addr) -> Self {
        self.address = Some(address);
        self
    }

    /// Mounts a disk with ext4, such as `/dev/xvda`, on `/mnt`.
    pub fn mount(self, device: &str) -> Self {
        self.extra(&format!("mount={device}"))
    }

    /// Adds to the kernel's command line.
    pub fn extra(mut self, words: &str) -> Self {
        self.command_line = format!("{} {words}", self.command_line);
        self
    }

    /// Overrides a line of the config, such as `memory=256` or `ramdisk="tools"`.
    pub fn set(mut self, line: &str) -> Self {
        self.overrides.push(line.to_owned());
        self
    }

    /// Runs `xoar create FLAGS` and no more. The test destroys the guest, if there is one.
    #[track_caller]
    pub fn create(&self, flags: &[&str]) -> Output {
        let Self { name, disks, vifs, command_line, .. } = self;
        let address = self.address.map(|ip| format!(" address={ip}/24")).unwrap_or_default();
        let config = format!(
            "name = {name:?}\ntype = 'pvh'\nmemory = 192\nkernel = 'vmlinuz'\nramdisk = 'initrd'\n\
             extra = '{command_line}{address}'\ndisk = {disks:?}\nvif = {vifs:?}\n"
        );
        let file = self.xoar.file(&format!("{name}.cfg"), config);
        let overrides: Vec<&str> = self.overrides.iter().map(String::as_str).collect();
        self.xoar.xoar(&[&["create"], flags, &[&file], &overrides].concat())
    }

    /// Creates the guest and waits for its shell.
    #[track_caller]
    pub fn start(self) -> Guest {
        self.create(&[]).ok();
        self.attach()
    }

    /// Opens the console of the guest, which exists already, and waits for nothing.
    #[track_caller]
    pub fn connect(self) -> Guest {
        let log = self.xoar.home().join(format!("{}.console.log", self.name));
        let log = File::options().create(true).append(true).open(log).expect("creating a log");
        let mut command = self.xoar.command(&["console", &self.name]);
        command.stderr(log.try_clone().expect("sharing a log"));
        let mut console =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("xoar");
        let output = Stream::new(console.stdout.take().expect("piped"), Some(log));
        let Self { xoar, name, address, .. } = self;
        Guest { xoar, name, address, console, output, running: String::new() }
    }

    /// Waits for the shell of the guest, which exists already.
    #[track_caller]
    pub fn attach(self) -> Guest {
        let mut guest = self.connect();
        guest.expect("guest: ready");
        // Leave nothing on the console but the commands' output. The quotes tell it from the echo.
        guest.type_line("stty -echo; set +m; dmesg -n 1; PS1= PS2=; echo sil''ent");
        guest.expect("silent\r\n");
        guest
    }
}

/// A running guest with a shell. Dropping it destroys it.
pub struct Guest {
    xoar: Xoar,
    name: String,
    address: Option<Ipv4Addr>,
    console: Child,
    output: Stream,
    running: String,
}

impl Guest {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The address of its first vif.
    pub fn address(&self) -> Ipv4Addr {
        self.address.expect("a guest with a vif")
    }

    #[track_caller]
    pub fn domid(&self) -> u16 {
        self.xoar.xoar(&["domid", &self.name]).ok().parse().expect("a domain id")
    }

    /// Runs a shell command, with lines of 4,000 bytes at most, and waits for its end.
    #[track_caller]
    pub fn run(&mut self, command: &str) -> Output {
        self.begin(command);
        self.finish()
    }

    /// Starts a command. The test can do other things, and then calls [`Self::finish`].
    #[track_caller]
    pub fn begin(&mut self, command: &str) {
        self.running = format!("'{command}' in {}", self.name);
        let quoted = command.replace('\'', r"'\''");
        self.type_line(&format!(r#"command eval '{quoted}' </dev/null; echo "@@status $? @@""#));
    }

    /// Waits for the command that was begun.
    #[track_caller]
    pub fn finish(&mut self) -> Output {
        self.finish_within(DEADLINE)
    }

    /// Waits for a command that may outlast [`DEADLINE`].
    #[track_caller]
    pub fn finish_within(&mut self, limit: Duration) -> Output {
        let stdout = self.expect_within("@@status ", limit);
        let status = self.expect(" @@\r\n").parse().expect("an exit status");
        Output { command: std::mem::take(&mut self.running), status, stdout, stderr: String::new() }
    }

    /// Types a line on the console.
    #[track_caller]
    pub fn type_line(&mut self, line: &str) {
        let input = self.console.stdin.as_mut().expect("piped");
        input.write_all(format!("{line}\n").as_bytes()).expect("the console has closed");
    }

    /// Waits for `text` on the console, and returns what came before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        self.expect_within(text, DEADLINE)
    }

    #[track_caller]
    fn expect_within(&mut self, text: &str, limit: Duration) -> String {
        match self.output.until(text, Instant::now() + limit) {
            Ok(before) => before,
            Err(why) => panic!(
                "{} never printed {text:?} ({}); {why}\nThe logs are in {}",
                self.name,
                self.running,
                self.xoar.home().display()
            ),
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.console.kill();
        let _ = self.console.wait();
        // The test may have ended the guest, or its host, already.
        let _ = self.xoar.command(&["destroy", &self.name]).output();
    }
}
