//! The network that two hosts share: an Ethernet switch, and on one of its ports a QEMU with no
//! machine, which is the gateway. Both outlive either host, and end when the last has gone.
//!
//! QEMU's own hub will not do. Its user network ignores the destination MAC, and resets every TCP
//! connection between the hosts that it gets to see.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xoar_client::state;

use crate::network::{self, Nic, RELAY};
use crate::process::Process;
use crate::{RUNNING, qemu};

const SOCKET: &str = "switch";
const GATEWAY: usize = 0;
/// How many frames wait for a port whose NIC takes none, as during a rollback. More are dropped.
const QUEUE: usize = 4096;
/// QEMU's limit.
const MAX_FRAME: usize = 4096 + 65536;
/// More than the lab can have stations. Beyond it, the switch learns afresh.
const MAX_STATIONS: usize = 1 << 16;
/// Each frame comes after its length, as a big-endian number.
const PREFIX: usize = 4;

/// Returns a new cable to the switch in `folder`, which the program `xoar` starts if it does not run.
pub(crate) fn plug(xoar: &Path, home: &Path, folder: &Path, nic: &Nic) -> Result<UnixStream> {
    if let Ok(cable) = qemu::connect(folder, SOCKET) {
        return Ok(cable);
    }
    stop(folder)?;
    fs::create_dir_all(folder)?;
    symlink(xoar, folder.join(RELAY))?;
    let listener = qemu::at_socket(folder, SOCKET, UnixListener::bind)?;
    let cable = qemu::connect(folder, SOCKET)?;
    let mut command = Command::new(xoar);
    command.args(["lab", "switch"]).arg(qemu::program()?).arg(network::user_network(nic, &[]));
    command.current_dir(folder).env("XOAR_HOME", home).process_group(0);
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null());
    let log = folder.join(qemu::LOG);
    let switch = command.stderr(File::create(&log)?).spawn().context("cannot start the switch")?;
    let switch = Process::of(&switch)?;
    state::write(&folder.join(RUNNING), &switch)?;
    while qemu::Monitor::connect(folder).is_err() {
        let said = || fs::read_to_string(&log).unwrap_or_default();
        ensure!(switch.is_alive(), "the network of {} has ended: {}", nic.id, said().trim());
        thread::sleep(Duration::from_millis(20));
    }
    Ok(cable)
}

/// Ends the switch in `folder`, whose hosts have all gone, and removes its files.
pub(crate) fn stop(folder: &Path) -> Result<()> {
    if let Some(switch) = state::read::<Process>(&folder.join(RUNNING))?
        && !switch.ends_within(Duration::from_secs(10))
    {
        switch.kill()?;
    }
    let _ = fs::remove_dir_all(folder);
    Ok(())
}

/// Is the switch, for those who connect to the standard input. `user` is the gateway's `-netdev`.
pub fn run(qemu: &Path, user: &str) -> Result<()> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let id = user.split(',').find_map(|pair| pair.strip_prefix("id=")).context("no id")?;
    let (ours, theirs) = UnixStream::pair()?;
    let mut gateway = Command::new("setpriv")
        .args(["--pdeathsig", "KILL"])
        .arg(qemu)
        .args("-accel tcg -M none -nodefaults -no-user-config -display none".split(' '))
        .args(["-netdev", user, "-netdev", "socket,id=the.switch,fd=0"])
        .args(["-netdev", &format!("hubport,id=the.inside,hubid=0,netdev={id}")])
        .args(["-netdev", "hubport,id=the.outside,hubid=0,netdev=the.switch"])
        .args(["-qmp", &format!("unix:{},server=on,wait=off", qemu::MONITOR)])
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .context("cannot run setpriv")?;
    serve(ours, listener);
    gateway.kill()?;
    Ok(gateway.wait().map(drop)?)
}

/// Returns once the gateway or the last host has gone.
fn serve(gateway: UnixStream, listener: UnixListener) {
    let (over, ending) = mpsc::channel();
    let shared = Arc::new(Mutex::new(Switch::default()));
    thread::spawn(move || {
        let cables = [gateway].into_iter().chain(listener.incoming().map_while(Result::ok));
        for (port, cable) in cables.enumerate() {
            let (shared, over, cable) = (shared.clone(), over.clone(), Arc::new(cable));
            let (queue, frames) = mpsc::sync_channel::<Arc<[u8]>>(QUEUE);
            shared.lock().unwrap_or_else(PoisonError::into_inner).ports.insert(port, queue);
            let outgoing = cable.clone();
            thread::spawn(move || frames.iter().try_for_each(|it| (&*outgoing).write_all(&it)));
            thread::spawn(move || {
                let switch = || shared.lock().unwrap_or_else(PoisonError::into_inner);
                let mut incoming = BufReader::with_capacity(MAX_FRAME, &*cable);
                while let Ok(frame) = read_frame(&mut incoming) {
                    switch().pass(port, frame.into());
                }
                if switch().unplug(port) {
                    let _ = over.send(());
                }
            });
        }
    });
    let _ = ending.recv();
}

/// Returns a frame with its prefix.
fn read_frame(cable: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut prefix = [0; PREFIX];
    cable.read_exact(&mut prefix)?;
    let length = u32::from_be_bytes(prefix) as usize;
    if length > MAX_FRAME {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = prefix.to_vec();
    frame.resize(PREFIX + length, 0);
    cable.read_exact(&mut frame[PREFIX..]).map(|()| frame)
}

#[derive(Default)]
struct Switch {
    ports: HashMap<usize, SyncSender<Arc<[u8]>>>,
    /// The port from which each MAC last sent.
    stations: HashMap<[u8; 6], usize>,
}

impl Switch {
    fn pass(&mut self, from: usize, frame: Arc<[u8]>) {
        let ([target, source, ..], _) = frame[PREFIX..].as_chunks::<6>() else { return };
        if self.stations.len() >= MAX_STATIONS {
            self.stations.retain(|_, port| *port == GATEWAY);
        }
        self.stations.insert(*source, from);
        let is_multicast = target[0] & 1 != 0;
        // A guest that has moved may remember the gateway's MAC from before that ever sent.
        let known = if target.starts_with(&network::GATEWAY_MACS) {
            Some(&GATEWAY)
        } else {
            self.stations.get(target)
        };
        let wants = |port: usize| is_multicast || known.map_or(port != GATEWAY, |at| port == *at);
        for (_, queue) in self.ports.iter().filter(|(port, _)| **port != from && wants(**port)) {
            let _ = queue.try_send(frame.clone());
        }
    }

    /// Returns whether the switch has no more use.
    fn unplug(&mut self, port: usize) -> bool {
        self.ports.remove(&port);
        self.stations.retain(|_, at| *at != port);
        port == GATEWAY || self.ports.keys().all(|port| *port == GATEWAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: [u8; 6] = [0xff; 6];
    const ROUTER: [u8; 6] = [0x52, 0x55, 10, 0, 2, 2];
    const GUEST: [u8; 6] = [0, 0x16, 0x3e, 0, 0, 1];
    const PEER: [u8; 6] = [0, 0x16, 0x3e, 0, 0, 2];

    fn frame(source: [u8; 6], target: [u8; 6]) -> Vec<u8> {
        [&14u32.to_be_bytes()[..], &target, &source, &[8, 0]].concat()
    }

    #[test]
    fn frames_follow_a_guest_that_moves_and_the_gateway_sees_only_its_own() {
        let mut switch = Switch::default();
        let queues = [0, 1, 2].map(|port| {
            let (queue, frames) = mpsc::sync_channel(1);
            switch.ports.insert(port, queue);
            frames
        });
        let mut reached = |from, source, target| {
            switch.pass(from, frame(source, target).into());
            Vec::from_iter((0..3).filter(|port| queues[*port].try_recv().is_ok()))
        };
        assert_eq!(reached(1, GUEST, PEER), [2]);
        assert_eq!(reached(2, PEER, ROUTER), [GATEWAY]);
        assert_eq!(reached(GATEWAY, ROUTER, GUEST), [1]);
        assert_eq!(reached(2, GUEST, ALL), [GATEWAY, 1]);
        assert_eq!(reached(GATEWAY, ROUTER, GUEST), [2]);
    }

    #[test]
    fn a_host_that_takes_nothing_holds_up_no_other_and_the_last_to_go_ends_the_switch() {
        let folder = tempfile::tempdir().unwrap();
        let listener = qemu::at_socket(folder.path(), SOCKET, UnixListener::bind).unwrap();
        let [stuck, mut host] = [(); 2].map(|()| qemu::connect(folder.path(), SOCKET).unwrap());
        let (ours, mut gateway) = UnixStream::pair().unwrap();
        gateway.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let switch = thread::spawn(|| serve(ours, listener));
        let mut broadcast = || {
            host.write_all(&frame(GUEST, ALL)).unwrap();
            assert_eq!(read_frame(&mut gateway).unwrap(), frame(GUEST, ALL));
        };
        (0..2 * QUEUE).for_each(|_| broadcast());
        drop(stuck);
        broadcast();
        assert!(!switch.is_finished());
        drop(host);
        switch.join().unwrap();
    }
}
