//! The workloads of the control plane, and the guests' configs, which are the same on every host.

use std::time::Instant;

use system_harness::{COMMAND_LINE, Shell, Xoar};

use crate::{Figure, Network, Recorder, Sizes};

/// The guest that runs the workloads, and its disk.
pub const GUEST: &str = "bench";
pub const DISK: &str = "bench-disk";
/// Where a dom0 keeps the guests' files. Xoar takes the last component as a volume's name.
const FILES: &str = "/var/lib/bench";

/// What is asked of a host's toolstack. Each call panics if it fails.
pub trait Control {
    /// Puts a guest's config where [`Self::create`] finds it.
    fn define(&mut self, name: &str, config: &str);
    /// Makes the domain, ready to run and paused.
    fn create(&mut self, name: &str);
    fn unpause(&mut self, name: &str);
    fn destroy(&mut self, name: &str);
    fn console(&mut self, name: &str) -> Shell;
}

impl Control for Xoar {
    fn define(&mut self, name: &str, config: &str) {
        self.file(&format!("{name}.cfg"), config);
    }

    fn create(&mut self, name: &str) {
        let file = self.home().join(format!("{name}.cfg"));
        self.xoar(&["create", "-p", &file.to_string_lossy()]).ok();
    }

    fn unpause(&mut self, name: &str) {
        self.xoar(&["unpause", name]).ok();
    }

    fn destroy(&mut self, name: &str) {
        self.xoar(&["destroy", name]).ok();
    }

    fn console(&mut self, name: &str) -> Shell {
        Shell::open(name, &mut self.command(&["console", name]), self.home())
    }
}

fn linux(name: &str, mib: u32, arguments: &str) -> String {
    format!(
        "name = '{name}'\ntype = 'pvh'\nmemory = {mib}\nkernel = '{FILES}/vmlinuz'\n\
         ramdisk = '{FILES}/initrd'\nextra = '{COMMAND_LINE} {arguments}'\n"
    )
}

fn unikernel(name: &str) -> String {
    // `xl` gives so small a guest too little for its page tables.
    format!(
        "name = '{name}'\ntype = 'pvh'\nmemory = 16\nshadow_memory = 4\nkernel = '{FILES}/hello'\n"
    )
}

/// Boots [`GUEST`] with a vif on `xenbr0`, and returns its shell.
pub fn start_guest(host: &mut dyn Control, network: &Network, sizes: &Sizes) -> Shell {
    let (address, prefix) = network.guest();
    let arguments = format!("rdinit=/etc/switch-root.sh root=/dev/xvda address={address}/{prefix}");
    let config = format!(
        "{}vcpus = {}\ndisk = ['{FILES}/{DISK},raw,xvda,rw']\nvif = ['bridge=xenbr0']\n",
        linux(GUEST, sizes.guest_mib, &arguments),
        sizes.guest_vcpus,
    );
    host.define(GUEST, &config);
    host.create(GUEST);
    let mut shell = host.console(GUEST);
    host.unpause(GUEST);
    shell.await_guest();
    shell.run("mount -t tmpfs tmpfs /tmp").ok();
    shell
}

/// In ms, by this machine's clock.
fn timed_create(host: &mut dyn Control, name: &str) -> f64 {
    let start = Instant::now();
    host.create(name);
    start.elapsed().as_secs_f64() * 1000.0
}

/// The median of several creates of a guest that is destroyed in between. The last is left.
fn create_often(
    host: &mut dyn Control,
    name: &str,
    count: usize,
    recorder: &mut dyn Recorder,
) -> f64 {
    let mut times = Vec::new();
    for round in 0..count {
        if round > 0 {
            host.destroy(name);
        }
        recorder.measuring(true);
        times.push(timed_create(host, name));
        recorder.measuring(false);
    }
    crate::median(&times)
}

/// Shows that what was created runs, and destroys it.
fn run_until(host: &mut dyn Control, name: &str, greeting: &str) {
    let mut console = host.console(name);
    host.unpause(name);
    console.expect(greeting);
    host.destroy(name);
}

/// The first create after a boot, which has to read the kernel from the disk.
pub fn first_create(host: &mut dyn Control, recorder: &mut dyn Recorder) {
    host.define("first", &linux("first", 192, "loglevel=7"));
    let time = create_often(host, "first", 1, recorder);
    recorder.record(Figure::cost("create-linux-first", time, "ms").doing(1.0, "create"));
    run_until(host, "first", "Linux version");
}

/// Creates guests with no devices, several times over, as a host does from a kernel that it has.
pub fn create(host: &mut dyn Control, sizes: &Sizes, recorder: &mut dyn Recorder) {
    let guests = [
        ("linux", linux("linux", 192, "loglevel=7"), "Linux version"),
        ("unikernel", unikernel("unikernel"), "Hello from unikernel"),
    ];
    for (name, config, greeting) in guests {
        host.define(name, &config);
        let time = create_often(host, name, sizes.creates, recorder);
        run_until(host, name, greeting);
        let figure = Figure::cost(format!("create-{name}"), time, "ms");
        recorder.record(figure.doing(sizes.creates as f64, "create"));
    }
}

/// A small guest's create on an empty host, and then as the last of a crowd that runs.
pub fn first_and_last(host: &mut dyn Control, sizes: &Sizes, recorder: &mut dyn Recorder) {
    let mut probe = |host: &mut dyn Control, row: &str| {
        let time = create_often(host, "probe", sizes.small_creates, recorder);
        run_until(host, "probe", "Hello from probe");
        recorder.record(Figure::cost(row, time, "ms").doing(sizes.small_creates as f64, "create"));
    };
    host.define("probe", &unikernel("probe"));
    probe(host, "create-1st");
    let crowd = Vec::from_iter((1..sizes.crowd).map(|number| format!("small-{number}")));
    for name in &crowd {
        host.define(name, &unikernel(name));
        host.create(name);
        host.unpause(name);
    }
    probe(host, "create-100th");
    crowd.iter().for_each(|name| host.destroy(name));
}
