//! Sets up network interfaces over rtnetlink. It talks only to this VM's kernel.

use std::fs;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, bind, recv, send, socket};

const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
const INET: u8 = libc::AF_INET as u8;

/// The kernel's number for an interface.
pub fn index(interface: &str) -> Result<u32> {
    let index = fs::read_to_string(format!("/sys/class/net/{interface}/ifindex"))
        .with_context(|| format!("there is no network interface {interface}"))?;
    Ok(index.trim_end().parse()?)
}

/// Waits until a driver has registered `interface`.
pub fn wait_for_interface(interface: &str, timeout: Duration) -> Result<()> {
    ensure!(
        poll(timeout, || index(interface).is_ok()),
        "the network interface {interface} did not appear in {timeout:?}"
    );
    Ok(())
}

pub fn set_up(interface: &str) -> Result<()> {
    request(libc::RTM_NEWLINK, 0, &link(index(interface)?, libc::IFF_UP))
        .with_context(|| format!("cannot bring {interface} up"))
}

/// Makes `interface` receive frames for any address.
pub fn set_promiscuous(interface: &str) -> Result<()> {
    request(libc::RTM_NEWLINK, 0, &link(index(interface)?, libc::IFF_PROMISC))
        .with_context(|| format!("cannot make {interface} promiscuous"))
}

pub fn set_mtu(interface: &str, mtu: u32) -> Result<()> {
    set_number(interface, libc::IFLA_MTU, mtu)
        .with_context(|| format!("cannot give {interface} an MTU of {mtu}"))
}

/// Sets how many frames may wait for `interface` to send them.
pub fn set_queue_length(interface: &str, frames: u32) -> Result<()> {
    set_number(interface, libc::IFLA_TXQLEN, frames)
        .with_context(|| format!("cannot set the length of {interface}'s queue"))
}

fn set_number(interface: &str, kind: u16, value: u32) -> Result<()> {
    let body = [link(index(interface)?, 0), attribute(kind, &value.to_ne_bytes())];
    Ok(request(libc::RTM_NEWLINK, 0, &body.concat())?)
}

/// Is readable from when any interface changes, as by losing its link, until it is cleared.
pub struct LinkChanges(OwnedFd);

impl LinkChanges {
    pub fn open() -> Result<Self> {
        let kernel = socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
        bind(&kernel, &SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32))?;
        Ok(Self(kernel))
    }

    pub fn clear(&self) {
        // An overflow is reported once, and only says that something has changed.
        while let Ok(_) | Err(Errno::NOBUFS) = recv(&self.0, &mut [0; 1], RecvFlags::DONTWAIT) {}
    }
}

impl AsFd for LinkChanges {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Opens a tap that sends and receives all of the frames of `interface`, and brings both up.
pub fn open_tap(interface: &str) -> Result<fs::File> {
    const IFLA_MACVLAN_MODE: u16 = 1;
    const PASSTHRU: u32 = 8;
    let name = format!("tap-{interface}");
    let mode = attribute(IFLA_MACVLAN_MODE, &PASSTHRU.to_ne_bytes());
    let kind =
        [attribute(libc::IFLA_INFO_KIND, b"macvtap"), attribute(libc::IFLA_INFO_DATA, &mode)];
    let body = [
        link(0, 0),
        attribute(libc::IFLA_LINK, &index(interface)?.to_ne_bytes()),
        attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes()),
        attribute(libc::IFLA_LINKINFO, &kind.concat()),
    ];
    request(libc::RTM_NEWLINK, libc::NLM_F_CREATE, &body.concat())
        .with_context(|| format!("cannot put a tap on {interface}"))?;
    set_up(interface)?;
    set_up(&name)?;
    crate::device::open(&format!("/dev/tap{}", index(&name)?))
}

pub fn add_address(interface: &str, address: Ipv4Addr, prefix: u8) -> Result<()> {
    request(libc::RTM_NEWADDR, CREATE, &addressed(index(interface)?, address, prefix))
        .with_context(|| format!("cannot give {interface} the address {address}/{prefix}"))
}

/// The routes through an interface go with its last address.
pub fn remove_address(interface: &str, address: Ipv4Addr, prefix: u8) -> Result<()> {
    request(libc::RTM_DELADDR, 0, &addressed(index(interface)?, address, prefix))
        .with_context(|| format!("cannot take the address {address}/{prefix} from {interface}"))
}

/// The interface that reaches `gateway` must be up and have its address.
pub fn add_default_route(gateway: Ipv4Addr) -> Result<()> {
    // struct rtmsg
    let table = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST];
    let header = [[INET, 0, 0, 0], table, [0; 4]].concat();
    let body = [header, attribute(libc::RTA_GATEWAY, &gateway.octets())];
    request(libc::RTM_NEWROUTE, CREATE, &body.concat())
        .with_context(|| format!("cannot route through {gateway}; is it on this network?"))
}

/// Waits until `condition` holds, and says whether it does.
pub fn poll(timeout: Duration, condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(Duration::from_millis(5));
    }
    true
}

/// A `struct ifinfomsg` that sets `flags`.
fn link(index: u32, flags: i32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), flags.to_ne_bytes(), flags.to_ne_bytes()].concat()
}

/// A `struct ifaddrmsg` with its address.
fn addressed(index: u32, address: Ipv4Addr, prefix: u8) -> Vec<u8> {
    let header = [[INET, prefix, 0, 0], index.to_ne_bytes()].concat();
    [header, attribute(libc::IFA_LOCAL, &address.octets())].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn request(kind: u16, flags: i32, body: &[u8]) -> std::io::Result<()> {
    const HEADER: usize = size_of::<libc::nlmsghdr>();
    let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let length = (HEADER + body.len()) as u32;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body];
    let kernel = socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    send(&kernel, &message.concat(), SendFlags::empty())?;

    // The answer is a header and a negative errno, or 0.
    let mut answer = [0; HEADER + 4];
    recv(&kernel, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        errno => Err(std::io::Error::from_raw_os_error(-errno)),
    }
}
