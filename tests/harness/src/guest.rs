//! Creates guests from `tests/guest`, and runs commands in their shell through `xoar console`.

use std::net::Ipv4Addr;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Output, Shell, Xoar};

/// What Debian's kernel needs in the lab.
pub const COMMAND_LINE: &str =
    "console=hvc0 quiet clearcpuid=4 lpj=10000000 random.trust_cpu=on xen_legacy_crash";
/// The kernel's self-tests and its own hardening, which only cost the emulator time.
pub const SHORTCUTS: &str = "cryptomgr.notests mitigations=off init_on_alloc=0 rodata=off";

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

impl Xoar {
    /// Describes a guest with Debian's kernel and a shell, and no devices yet.
    pub fn guest(&self, name: &str) -> GuestBuilder {
        GuestBuilder::new(self.clone(), name)
    }

    /// Describes a guest of 8 MiB that runs `bin/ending-probe`, which is the volume `tiny`.
    pub fn tiny_guest(&self, name: &str) -> GuestBuilder {
        self.guest(name).set("kernel='tiny'").set("ramdisk=''").set("memory=8")
    }
}

impl GuestBuilder {
    fn new(xoar: Xoar, name: &str) -> Self {
        let (name, command_line) = (name.to_owned(), format!("{COMMAND_LINE} {SHORTCUTS}"));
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
        let Self { xoar, name, address, .. } = self;
        let console = Shell::open(&name, &mut xoar.command(&["console", &name]), xoar.home());
        Guest { xoar, address, console }
    }

    /// Waits for the shell of the guest, which exists already.
    #[track_caller]
    pub fn attach(self) -> Guest {
        let mut guest = self.connect();
        guest.await_guest();
        guest
    }
}

/// A running guest, which dereferences to its shell. Dropping it destroys it.
pub struct Guest {
    xoar: Xoar,
    address: Option<Ipv4Addr>,
    console: Shell,
}

impl Guest {
    /// The address of its first vif.
    pub fn address(&self) -> Ipv4Addr {
        self.address.expect("a guest with a vif")
    }

    #[track_caller]
    pub fn domid(&self) -> u16 {
        self.xoar.xoar(&["domid", self.name()]).ok().parse().expect("a domain id")
    }
}

impl Deref for Guest {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.console
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Shell {
        &mut self.console
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // The test may have ended the guest, or its host, already.
        let _ = self.xoar.command(&["destroy", self.name()]).output();
    }
}
