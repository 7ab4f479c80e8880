//! Opens stream sockets that do not block.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::time::Duration;
use std::{fs, io};

use private_protocol::call::Address;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// This is well below an application's patience.
const CONNECT_TIME: Duration = Duration::from_secs(10);

pub fn listen(address: Address) -> io::Result<OwnedFd> {
    let socket: OwnedFd = match address {
        Address::Unix(path) => {
            if is_abandoned(path) {
                fs::remove_file(path)?;
            }
            UnixListener::bind(path)?.into()
        }
        Address::Tcp(address) => TcpListener::bind(address)?.into(),
    };
    Ok(ioctl_fionbio(&socket, true).map(|()| socket)?)
}

pub fn connect(address: Address) -> io::Result<OwnedFd> {
    match address {
        Address::Unix(path) => Ok(connect_unix(path)?),
        Address::Tcp(address) => {
            let socket = TcpStream::connect_timeout(&address, CONNECT_TIME);
            let is_late = |error: &io::Error| error.kind() == io::ErrorKind::TimedOut;
            let socket =
                socket.map_err(|it| if is_late(&it) { Errno::TIMEDOUT.into() } else { it })?;
            socket.set_nonblocking(true).map(|()| socket.into())
        }
    }
}

fn connect_unix(path: &str) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    net::connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket)
}

/// Whether it is a socket that an earlier session has left.
fn is_abandoned(path: &str) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket())
        && connect_unix(path).is_err_and(|errno| errno == Errno::CONNREFUSED)
}
