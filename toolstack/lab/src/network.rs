//! The lab's networks: one of QEMU's user-mode networks for each NetBack's NIC, or bond of NICs.
//! Two hosts share theirs, through a [`crate::switch`].
//!
//! They are restricted, so QEMU itself passes nothing on, not even to loopback. The way in is a
//! loopback port for each Toolstack's API, and those of [`Lab::expose`]. The way out is [`PORTS`]
//! at the network's address `.2`: QEMU hands each connection to [`relay`], which joins it to the
//! loopback port that the user has chosen with [`Lab::forward`], and otherwise closes it.

use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddrV4, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use xoar_client::state;

use crate::{Lab, Monitor, cables};

pub(crate) const DATABASE_PORT: u16 = 5432;
/// The TCP ports that the host and its guests can connect to.
pub const PORTS: [u16; 10] = [80, DATABASE_PORT, 8000, 8001, 8002, 8003, 8004, 8005, 8006, 8007];
/// A link to the `xoar` program.
pub(crate) const RELAY: &str = "xoar";
pub(crate) const FORWARDS: &str = "forwards";
/// Has a folder for each network that two hosts share.
pub(crate) const NETWORKS: &str = "networks";
pub(crate) const FIRST_LEASE: u8 = 100;
/// How the MACs of QEMU's own addresses start.
pub(crate) const GATEWAY_MACS: [u8; 2] = [0x52, 0x55];

pub struct Nic {
    pub id: String,
    /// An address in its /24.
    pub network: Ipv4Addr,
    pub apis: Vec<Api>,
    /// How many functions its card has.
    pub ports: usize,
    /// Leads to a network that is shared, in place of one of its own.
    pub cable: Option<UnixStream>,
    /// Its MAC without the last byte, if that is not QEMU's default.
    pub mac: Option<String>,
}

pub struct Api {
    pub toolstack: String,
    pub address: SocketAddrV4,
    pub(crate) host_controls: bool,
}

#[derive(Serialize, Deserialize)]
struct Forward {
    local_port: u16,
}

impl Lab {
    /// Sends new connections to `port` on to `local_port` of this machine's loopback.
    pub fn forward(&self, port: u16, local_port: u16) -> Result<()> {
        ensure!(PORTS.contains(&port), "the lab cannot forward port {port}; it has {PORTS:?}");
        Ok(state::write(&self.forward_file(port), &Forward { local_port })?)
    }

    /// Opens a loopback port that leads to `target` on the network of the NetBack `backend`.
    pub fn expose(&self, backend: &str, target: SocketAddrV4) -> Result<SocketAddrV4> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        ensure!(!backend.is_empty() && backend.chars().all(plain), "{backend:?} is no NetBack");
        let mut gateway = self.gateway(backend)?;
        if let Ok(port) = find_forward(&gateway.command_line("info usernet")?, backend, target) {
            return Ok(port);
        }
        let rule = format!("tcp:{}:0-{target}", Ipv4Addr::LOCALHOST);
        let complaint = gateway.command_line(&format!("hostfwd_add {backend} {rule}"))?;
        ensure!(
            complaint.is_empty(),
            "cannot reach {target} through {backend}: {}",
            complaint.trim()
        );
        let usernet = gateway.command_line("info usernet")?;
        // The port works without this, and only drops connections that come in a burst.
        let _ = gateway.pid().map(|pid| crate::backlog::raise(pid, &usernet));
        find_forward(&usernet, backend, target)
    }

    /// The monitor of the QEMU that has the network of the NetBack `backend`.
    pub(crate) fn gateway(&self, backend: &str) -> Result<Monitor> {
        if !self.running()?.is_some_and(|running| running.paired) {
            return self.monitor();
        }
        Monitor::connect(&self.shared_network(backend))
            .with_context(|| format!("the lab has no network of a NetBack {backend:?}"))
    }

    pub(crate) fn shared_network(&self, backend: &str) -> PathBuf {
        self.shared.join(NETWORKS).join(backend)
    }

    fn forward_file(&self, port: u16) -> PathBuf {
        self.shared.join(FORWARDS).join(format!("{port}.json"))
    }
}

/// Serves one connection to `port`, which is the standard input.
pub fn relay(lab: &Lab, port: u16) -> Result<()> {
    let inside = TcpStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let forward: Forward = state::read(&lab.forward_file(port))?.context("not forwarded")?;
    let outside = TcpStream::connect((Ipv4Addr::LOCALHOST, forward.local_port))?;
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = to.set_nodelay(true);
        let ended = io::copy(&mut from, &mut to);
        let _ = to.shutdown(if ended.is_ok() { Shutdown::Write } else { Shutdown::Both });
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pass(&inside, &outside));
        pass(&outside, &inside);
    });
    Ok(())
}

/// Where a Toolstack is. One that uses DHCP asks before any guest, and gets the first lease.
pub(crate) fn address_of(management: &vm_settings::Management) -> Ipv4Addr {
    management.address.map_or(Ipv4Addr::new(10, 0, 2, FIRST_LEASE), |address| address.ip)
}

/// Where [`PORTS`] are, for the network that has the address `member`.
pub(crate) fn way_out(member: Ipv4Addr) -> Ipv4Addr {
    let [a, b, c, _] = member.octets();
    Ipv4Addr::new(a, b, c, 2)
}

/// The values of `-netdev` for a NIC's network, and for the hub of a card with several ports.
pub(crate) fn netdevs(nic: &Nic, hub: usize) -> Vec<String> {
    let mut netdevs = vec![match &nic.cable {
        Some(cable) => format!("socket,id={},fd={}", nic.id, cable.as_raw_fd()),
        None => user_network(nic, &nic.apis),
    }];
    if nic.ports > 1 {
        netdevs.push(format!("hubport,id={0}.hub,hubid={hub},netdev={0}", nic.id));
        let ends = (0..nic.ports).map(|port| cables::hub_port(&nic.id, port));
        netdevs.extend(ends.map(|end| format!("hubport,id={end},hubid={hub}")));
    }
    netdevs
}

/// The values of `-device` for a card's functions. `model` has their other options.
pub(crate) fn functions(nic: &Nic, model: &str, place: &str) -> Vec<String> {
    let function = |port| {
        let (id, device) = (&nic.id, cables::nic(&nic.id, port));
        let mac = nic.mac.as_ref().map(|start| format!(",mac={start}:{port:02x}"));
        let model = format!("{model}{}", mac.unwrap_or_default());
        if nic.ports == 1 {
            return format!("{model},id={device},netdev={id},{place}");
        }
        let slot =
            if place.starts_with("addr=") { place.into() } else { format!("{place},addr=0") };
        let end = cables::hub_port(id, port);
        format!("{model},id={device},netdev={end},{slot}.{port},multifunction=on")
    };
    (0..nic.ports).map(function).collect()
}

/// The value of `-netdev` for a NIC's network, with a way in to each of `apis`.
pub(crate) fn user_network(nic: &Nic, apis: &[Api]) -> String {
    let [a, b, c, _] = nic.network.octets();
    let at = |last| Ipv4Addr::new(a, b, c, last);
    let mut netdev = format!(
        "user,id={},restrict=on,ipv6=off,net={}/24,host={},dns={},dhcpstart={}",
        nic.id,
        at(0),
        at(1),
        at(3),
        at(FIRST_LEASE)
    );
    for api in apis {
        // Port 0 leaves the choice to the kernel, so two labs cannot race for one.
        netdev += &format!(",hostfwd=tcp:{}:0-{}", Ipv4Addr::LOCALHOST, api.address);
    }
    for port in PORTS {
        netdev += &format!(
            ",guestfwd=tcp:{}:{port}-cmd:./{RELAY} lab relay {port}",
            way_out(nic.network)
        );
    }
    netdev
}

/// Finds the loopback port that leads to `target` in the monitor's `info usernet`.
pub(crate) fn find_forward(usernet: &str, nic: &str, target: SocketAddrV4) -> Result<SocketAddrV4> {
    let heading = format!("({nic}):");
    let section = usernet.lines().skip_while(|line| !line.contains(&heading)).skip(1);
    let port = section.take_while(|line| line.starts_with(' ')).find_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["TCP[HOST_FORWARD]", _, _, local, ip, port, ..]
                if format!("{ip}:{port}") == target.to_string() =>
            {
                local.parse().ok()
            }
            _ => None,
        }
    });
    let port = port.with_context(|| format!("QEMU forwards no port to {target}"))?;
    Ok(SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))
}
