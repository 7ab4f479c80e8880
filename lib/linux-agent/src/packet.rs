//! A socket that sends and receives whole Ethernet frames on one interface, each behind a
//! `struct virtio_net_hdr`. It does not look into them.
#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::network;

/// The most that the kernel queues in each direction is twice this.
const QUEUE_BYTES: i32 = 1 << 20;
const PACKET_VNET_HDR: i32 = 15;
const PACKET_IGNORE_OUTGOING: i32 = 23;

/// It never blocks.
pub struct PacketSocket(OwnedFd);

/// The one control message that the socket asks for.
#[repr(C)]
struct Auxiliary {
    header: libc::cmsghdr,
    data: libc::tpacket_auxdata,
}

impl PacketSocket {
    pub fn open(interface: &str) -> Result<Self> {
        Self::bind(network::index(interface)?)
            .with_context(|| format!("cannot open a packet socket on {interface}"))
    }

    fn bind(interface: u32) -> io::Result<Self> {
        // SAFETY: the call takes no memory, and the file that it opens is nobody else's.
        let socket = Self(unsafe {
            let file = libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_NONBLOCK, 0);
            check(file as isize)?;
            OwnedFd::from_raw_fd(file)
        });
        for option in [PACKET_VNET_HDR, libc::PACKET_AUXDATA, PACKET_IGNORE_OUTGOING] {
            socket.set(libc::SOL_PACKET, option, 1)?;
        }
        for option in [libc::SO_RCVBUFFORCE, libc::SO_SNDBUFFORCE] {
            socket.set(libc::SOL_SOCKET, option, QUEUE_BYTES)?;
        }
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: interface as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let (file, size) = (socket.0.as_raw_fd(), size_of_val(&address) as u32);
        // SAFETY: the address has the size that is passed.
        check(unsafe { libc::bind(file, (&raw const address).cast(), size) } as isize)?;
        Ok(socket)
    }

    /// Joins the sockets on `interface` that divide its frames among them, each flow to one.
    pub fn share_by_flow(&self, interface: &str) -> Result<()> {
        let group = libc::PACKET_FANOUT_HASH << 16 | network::index(interface)? & 0xffff;
        self.set(libc::SOL_PACKET, libc::PACKET_FANOUT, group as i32)
            .with_context(|| format!("cannot divide the frames of {interface}"))?;
        Ok(())
    }

    /// Returns the size of header and frame, even if that is more than `parts` hold, and the VLAN
    /// whose tag the kernel took off the frame.
    pub fn receive(&self, parts: &mut [IoSliceMut]) -> io::Result<(usize, Option<u16>)> {
        // SAFETY: both are integers and pointers, for which zero is valid.
        let (mut message, mut auxiliary): (libc::msghdr, Auxiliary) = unsafe { std::mem::zeroed() };
        message.msg_iov = parts.as_mut_ptr().cast();
        message.msg_iovlen = parts.len();
        message.msg_control = (&raw mut auxiliary).cast();
        message.msg_controllen = size_of::<Auxiliary>();
        // SAFETY: `IoSliceMut` is an iovec, and all that the message points to outlives the call.
        let size =
            check(unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut message, libc::MSG_TRUNC) })?;
        // A frame with no tag, or with one that only gives a priority, has 0 here.
        Ok((size, Some(auxiliary.data.tp_vlan_tci & 0xfff).filter(|&vlan| vlan != 0)))
    }

    pub fn send(&self, parts: &[IoSlice]) -> io::Result<usize> {
        Ok(rustix::io::writev(&self.0, parts)?)
    }

    /// Whether the frames that wait for the NIC fill less than half of the socket's queue.
    pub fn is_writable(&self) -> bool {
        let mut files = [PollFd::new(&self.0, PollFlags::OUT)];
        poll(&mut files, Some(&Timespec::default())) != Ok(0)
    }

    fn set(&self, level: i32, option: i32, value: i32) -> io::Result<usize> {
        let (file, size) = (self.0.as_raw_fd(), size_of_val(&value) as u32);
        // SAFETY: the value has the size that is passed.
        check(unsafe { libc::setsockopt(file, level, option, (&raw const value).cast(), size) }
            as isize)
    }
}

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
