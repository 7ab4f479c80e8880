//! Boots a host in the lab. The lab is attached to this program by a pipe, so QEMU ends with the
//! test program however that ends.

use std::fs::{self, File};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::stream::Stream;
use crate::{Output, SerialLog, Xoar, part, repository};

const NO_AUDIT: &str = "--no-audit";
const QUICK: &str = "--quick";

/// It only bounds a failing test, so it is generous.
const BOOT_TIME: Duration = Duration::from_secs(1800);

/// A host that the tests of one program share. The first test to use it boots it.
pub struct Shared<H = Host> {
    boot: fn() -> H,
    host: OnceLock<Option<H>>,
}

impl<H> Shared<H> {
    pub const fn new(boot: fn() -> H) -> Self {
        Self { boot, host: OnceLock::new() }
    }
}

impl<H> Deref for Shared<H> {
    type Target = H;

    fn deref(&self) -> &H {
        let host = self.host.get_or_init(|| std::panic::catch_unwind(self.boot).ok());
        host.as_ref().expect("the host did not boot; the first failure says why")
    }
}

/// A host that is yet to boot, with fresh disks.
pub struct HostBuilder {
    xoar: Xoar,
    folder: PathBuf,
    options: Vec<String>,
}

impl HostBuilder {
    fn new(xoar: Xoar, folder: PathBuf) -> Self {
        Self { xoar, folder, options: vec![NO_AUDIT.into(), QUICK.into()] }
    }

    /// Makes two hosts of it, on one network and with one audit database. Both have the options so
    /// far, and each can be given more. [`Host::boot_both`] boots them.
    pub fn pair(self) -> [Self; 2] {
        let Self { xoar, folder, options } = self.with_audit();
        [1, 2].map(|number| Self {
            xoar: xoar.member(number),
            folder: folder.clone(),
            options: options.clone(),
        })
    }

    /// Puts a file on the host's disks as a volume, which is quicker than an import.
    pub fn volume(mut self, name: &str, file: impl AsRef<Path>) -> Self {
        self.options.push(format!("--volume={name}={}", file.as_ref().display()));
        self
    }

    /// Adds a volume with an empty ext4 file system.
    pub fn ext4_volume(self, name: &str, mib: u32) -> Self {
        let file = self.xoar.file(&format!("{name}.ext4"), "");
        let eager = "lazy_itable_init=0,lazy_journal_init=0";
        let arguments = ["-q", "-t", "ext4", "-E", eager, &file, &format!("{mib}M")];
        Output::of(Command::new("/sbin/mke2fs").args(arguments), b"").ok();
        self.volume(name, file)
    }

    /// Adds a volume with the guests' initrd plus `programs` in `/bin`, with their libraries.
    pub fn initrd_volume(self, name: &str, programs: &[impl AsRef<Path>]) -> Self {
        self.initrd_volume_from(name, "guest/initrd", programs)
    }

    /// Does the same with another of the built initrds.
    pub fn initrd_volume_from(self, name: &str, base: &str, programs: &[impl AsRef<Path>]) -> Self {
        let mut pack = Command::new(repository("tests/guest/pack.sh"));
        pack.arg(self.xoar.home().join(format!("{name}.root")));
        let packed = pack.args(programs.iter().map(AsRef::as_ref)).output().expect("pack.sh");
        assert!(packed.status.success(), "{}", String::from_utf8_lossy(&packed.stderr));
        let base = fs::read(part(base)).expect("run `make guest`");
        let file = self.xoar.file(&format!("{name}.cpio"), [base, packed.stdout].concat());
        self.volume(name, file)
    }

    /// Makes the image with `file` in the place of one of the built programs.
    pub fn with_program(mut self, name: &str, file: &Path) -> Self {
        let parts = self.xoar.home().join("parts");
        let mut link = Command::new("cp");
        Output::of(
            link.arg("-rs").arg(part("").canonicalize().expect("run `make`")).arg(&parts),
            b"",
        )
        .ok();
        fs::remove_file(parts.join("bin").join(name)).expect("a built program");
        fs::copy(file, parts.join("bin").join(name)).expect("copying a program");
        self.xoar.parts = parts;
        self
    }

    /// Gives the host an audit database. Without this it has none, which boots sooner.
    pub fn with_audit(mut self) -> Self {
        self.options.retain(|option| option != NO_AUDIT);
        self
    }

    /// Boots the host from its image, as `xoar lab up` does without `--quick`.
    pub fn through_grub(mut self) -> Self {
        self.options.retain(|option| option != QUICK);
        self
    }

    /// Boots the host from an image that exists, as a real machine does.
    pub fn with_image(mut self, iso: &Path, credentials: &Path) -> Self {
        self.options.push(format!("--image={}", iso.display()));
        self.options.push(format!("--credentials={}", credentials.display()));
        self.through_grub()
    }

    /// Lets [`Xoar::instructions`] measure the host, which then has one CPU.
    pub fn counting_instructions(mut self) -> Self {
        self.options.push("--icount".into());
        self
    }

    /// Makes its commands outwait a Toolstack that hangs.
    pub fn patient(mut self) -> Self {
        self.xoar.patient = true;
        self
    }

    /// Boots the host and waits until it is ready.
    #[track_caller]
    pub fn boot(self) -> Host {
        self.try_boot().unwrap_or_else(|message| panic!("the host did not boot:\n{message}"))
    }

    /// Boots the host, or returns what `xoar lab up` said when it failed.
    pub fn try_boot(self) -> Result<Host, String> {
        self.start().await_ready()
    }

    fn start(self) -> Booting {
        let number = self.xoar.number.map(|number| format!("-{number}")).unwrap_or_default();
        let progress = self.xoar.home().join(format!("lab-up{number}.log"));
        let mut command = self.xoar.command(&["lab", "up", "--attached", "--timeout"]);
        command.arg(BOOT_TIME.as_secs().to_string());
        command.arg(&self.folder).args(&self.options);
        if let Some(number) = self.xoar.number {
            command.args(["--hosts=2", &format!("--host={number}")]);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(File::create(&progress).expect("creating a log"));
        let mut lab = command.spawn().expect("starting xoar; run `make`");
        let output = Stream::new(lab.stdout.take().expect("piped"), None);
        Booting { host: Host { xoar: self.xoar, folder: self.folder, lab }, output, progress }
    }
}

struct Booting {
    host: Host,
    output: Stream,
    progress: PathBuf,
}

impl Booting {
    fn await_ready(self) -> Result<Host, String> {
        let Self { host, mut output, progress } = self;
        match output.until("is ready", Instant::now() + BOOT_TIME) {
            Ok(_) => Ok(host),
            Err(_) => {
                drop(host);
                Err(fs::read_to_string(progress).expect("reading a log"))
            }
        }
    }
}

/// A running host. It dereferences to the `xoar` command for the host's Toolstack.
pub struct Host {
    xoar: Xoar,
    folder: PathBuf,
    lab: Child,
}

impl Host {
    /// Prepares to boot the host that `folder` describes, which is relative to the repository.
    pub fn lab(folder: impl AsRef<Path>) -> HostBuilder {
        HostBuilder::new(Xoar::new(&Self::fresh_home()), repository(folder))
    }

    /// Boots the hosts of a [pair](HostBuilder::pair) side by side, and waits until both are ready.
    pub fn boot_both(pair: [HostBuilder; 2]) -> [Self; 2] {
        let ready = pair.map(HostBuilder::start).map(Booting::await_ready);
        ready.map(|host| host.unwrap_or_else(|message| panic!("a host did not boot:\n{message}")))
    }

    /// An empty folder in `out/test-logs`, named after this test program or this part of the soak.
    pub fn fresh_home() -> PathBuf {
        static COUNT: AtomicUsize = AtomicUsize::new(1);
        let program = std::env::current_exe().expect("the test program's path");
        let program = program.file_name().expect("a file name").to_string_lossy();
        let topic = program.rsplit_once('-').map_or(&*program, |(topic, _hash)| topic);
        let topic = std::env::var("XOAR_SOAK_PART").unwrap_or(topic.into());
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let home = repository(format!("out/test-logs/{topic}-{number}"));
        if home.exists() {
            fs::remove_dir_all(&home).expect("removing an earlier run's files");
        }
        fs::create_dir_all(&home).expect("creating a folder in out/test-logs");
        home
    }

    pub fn serial_log(&self) -> SerialLog {
        SerialLog(self.xoar.lab().serial_log())
    }

    /// Everything that the host has written to its serial line in this boot.
    pub fn serial(&self) -> String {
        self.serial_log().read()
    }

    /// Waits for a line with `text` on the serial line, and returns the first.
    #[track_caller]
    pub fn wait_for_serial(&self, text: &str) -> String {
        self.serial_log().wait_for(text)
    }

    /// Fails if Xen has complained of itself in this boot.
    #[track_caller]
    pub fn assert_xen_is_well(&self) {
        self.serial_log().assert_xen_is_well();
    }

    /// Powers the host off in order. The result boots it again from the same disks.
    #[track_caller]
    pub fn power_off(self) -> HostBuilder {
        self.end(&["lab", "down"])
    }

    /// Cuts the host's power. The result boots it again from the same disks.
    #[track_caller]
    pub fn cut_power(self) -> HostBuilder {
        self.end(&["lab", "down", "--cut-power"])
    }

    #[track_caller]
    fn end(self, arguments: &[&str]) -> HostBuilder {
        let only = format!("--host={}", self.xoar.lab().number());
        self.xoar(&[arguments, &[&only]].concat()).ok();
        let again = HostBuilder::new(self.xoar.clone(), self.folder.clone());
        if self.xoar.number.is_some() { again.with_audit() } else { again }
    }
}

impl Deref for Host {
    type Target = Xoar;

    fn deref(&self) -> &Xoar {
        &self.xoar
    }
}

impl Deref for HostBuilder {
    type Target = Xoar;

    fn deref(&self) -> &Xoar {
        &self.xoar
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes the lab's input first, which is its signal to cut the power.
        let _ = self.lab.wait();
    }
}
