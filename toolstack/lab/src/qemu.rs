//! Starts QEMU and talks to its monitor.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::io::{FdFlags, fcntl_setfd};
use serde_json::{Value, json};

use crate::drive;
use crate::machine::Machine;

pub const MONITOR: &str = "monitor";
pub const SERIAL: &str = "serial";
pub const LOG: &str = "qemu.log";

pub fn program() -> Result<OsString> {
    match std::env::var_os("XOAR_QEMU") {
        Some(path) if Path::new(&path).components().count() > 1 => {
            Ok(std::path::absolute(path)?.into())
        }
        name => Ok(name.unwrap_or("qemu-system-x86_64".into())),
    }
}

pub fn check_version(progress: &dyn Fn(&str)) -> Result<()> {
    const FIX: &str = "install QEMU 7.2 (Debian 12's qemu-system-x86), or name one in XOAR_QEMU";
    let program = program()?;
    let output = Command::new(&program).arg("--version").output();
    let output = output
        .map_err(|error| anyhow::anyhow!("cannot run {}: {error}; {FIX}", program.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text.split_whitespace().skip_while(|word| *word != "version").nth(1);
    match version.unwrap_or("of unknown version") {
        version if version.starts_with("7.2.") => {}
        version if version.starts_with("10.0.") => bail!(
            "QEMU {version} cannot run the lab: it reports reads of CR2 as reads of CR0, \
             which halts Linux in a PVH domain; {FIX}"
        ),
        version => progress(&format!("QEMU {version} is untried; if the host misbehaves, {FIX}")),
    }
    Ok(())
}

/// Starts QEMU in the lab's folder, so that no path needs quoting on its command line.
pub fn start(home: &Path, folder: &Path, machine: &Machine, attached: bool) -> Result<Child> {
    let mut command;
    if attached {
        command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program()?);
    } else {
        command = Command::new(program()?);
        command.process_group(0);
    }
    let log = File::create(folder.join(LOG))?;
    command.args(machine.arguments());
    let mut drives = Vec::new();
    for (disk, place) in machine.volatile_disks() {
        File::create(folder.join(drive::TRACE))?;
        drives.push((disk, drive::start(home, folder, &disk.file(), place, log.try_clone()?)?));
    }
    for (disk, connection) in &drives {
        // Only QEMU inherits it, since the drives have all been started.
        fcntl_setfd(connection, FdFlags::empty())?;
        let server = format!("file.server.type=fd,file.server.str={}", connection.as_raw_fd());
        command
            .arg("-drive")
            .arg(format!("if=none,id={},format=raw,file.driver=nbd,{server}", disk.id));
    }
    machine.cables().try_for_each(|cable| fcntl_setfd(cable, FdFlags::empty()))?;
    if !drives.is_empty() {
        command.arg("-trace").arg(format!("enable={},file={}", drive::TRACED_EVENT, drive::TRACE));
    }
    command.args([
        "-chardev",
        &format!("socket,id=serial,path={SERIAL},server=on,wait=off,logfile=serial.log"),
        "-serial",
        "chardev:serial",
        "-qmp",
        &format!("unix:{MONITOR},server=on,wait=off"),
    ]);
    // A reset during the boot is a failure, and must not become a loop.
    command.args(["-action", "reboot=shutdown"]);
    command.current_dir(folder).env("XOAR_HOME", home);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// Connects to one of QEMU's sockets.
pub fn connect(folder: &Path, socket: &str) -> Result<UnixStream> {
    at_socket(folder, socket, UnixStream::connect)
        .with_context(|| format!("cannot reach QEMU's {socket} socket"))
}

/// A socket's path is limited to about 100 bytes, and the folder's is not.
pub fn at_socket<T>(
    folder: &Path,
    socket: &str,
    open: impl FnOnce(String) -> io::Result<T>,
) -> io::Result<T> {
    let folder = File::open(folder)?;
    open(format!("/proc/self/fd/{}/{socket}", folder.as_raw_fd()))
}

/// A QMP connection.
pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    pub fn connect(folder: &Path) -> Result<Self> {
        let stream = connect(folder, MONITOR)?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        let mut monitor = Self(BufReader::new(stream));
        monitor.execute("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    /// The process at the other end.
    pub(crate) fn pid(&self) -> Result<u32> {
        let peer = rustix::net::sockopt::socket_peercred(self.0.get_ref())?;
        Ok(peer.pid.as_raw_nonzero().get().unsigned_abs())
    }

    /// Chooses whether a reset boots the machine again, or ends QEMU.
    pub fn allow_reboots(&mut self, allow: bool) -> Result<()> {
        let action = if allow { "reset" } else { "shutdown" };
        self.execute("set-action", json!({ "reboot": action })).map(drop)
    }

    /// Runs a command of the human monitor.
    pub fn command_line(&mut self, line: &str) -> Result<String> {
        let answer = self.execute("human-monitor-command", json!({ "command-line": line }))?;
        Ok(answer.as_str().unwrap_or_default().to_owned())
    }

    pub(crate) fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments }).to_string();
        self.0.get_mut().write_all(request.as_bytes())?;
        for line in (&mut self.0).lines() {
            let mut message: Value = serde_json::from_str(&line?)?;
            if let Some(error) = message.get("error") {
                bail!("QEMU refused {command}: {}", error["desc"]);
            }
            if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
        bail!("QEMU closed its monitor")
    }
}
