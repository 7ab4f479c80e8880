//! An HVM guest's screen: one local VNC connection, carried over the API.
//!
//! Every user of this machine can connect to a loopback port, so only the caller's is taken.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use xoar_api::{MAX_CONSOLE_WRITE_BYTES, Route, ScreenChunk, ScreenQuery, Viewer};
use xoar_client::{Client, Error};

use crate::session::Session;
use crate::time::POLL_MS;

#[derive(clap::Args)]
pub struct Options {
    guest: String,
    /// Start no viewer: print a loopback address, and wait there for one of yours. 0 picks a free port
    #[arg(long, value_name = "PORT")]
    listen: Option<u16>,
}

pub fn view(session: &Session, Options { guest, listen }: &Options) -> Result<()> {
    let (reader, writer) = (session.client()?, session.client()?);
    let viewer: Viewer = writer.call(&Route::OpenScreen(guest.clone()))?;
    let port = listen.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .with_context(|| format!("cannot listen on port {port}"))?;
    let address = listener.local_addr()?;
    let user = rustix::process::geteuid().as_raw();
    let socket = if listen.is_some() {
        say!("{address}");
        accept_of(user, &listener)?
    } else {
        let program = std::env::var("VNCVIEWER").unwrap_or("vncviewer".into());
        let child = Command::new(&program).arg(format!("127.0.0.1::{}", address.port())).spawn();
        let advice =
            || format!("cannot run {program}; name a viewer in VNCVIEWER, or use --listen");
        accept_from(user, &listener, child.with_context(advice)?)?
    };
    drop(listener);
    socket.set_nodelay(true)?;

    let (finished, outcome) = mpsc::channel();
    let (left, input, name) = (finished.clone(), socket.try_clone()?, guest.clone());
    std::thread::spawn(move || left.send(send_input(&writer, &name, viewer, &input)));
    let (output, name) = (socket.try_clone()?, guest.clone());
    std::thread::spawn(move || finished.send(copy_screen(&reader, &name, viewer, &output)));
    let outcome = outcome.recv()?;
    // The viewer may have hung up first.
    let _ = socket.shutdown(Shutdown::Both);
    match outcome {
        Err(error) if is_over(&error) => note!("{error}"),
        outcome => outcome?,
    }
    Ok(())
}

/// The Toolstack forgets a session when its guest ends or another viewer comes, which is no failure.
fn is_over(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(Error::is_not_found)
}

/// The next connection that comes from a process of the user `own`.
fn accept_of(own: u32, listener: &TcpListener) -> io::Result<TcpStream> {
    loop {
        let (socket, peer) = listener.accept()?;
        match owner(peer, socket.local_addr()?)? {
            Some(user) if user == own => return Ok(socket),
            Some(user) => note!("warning: refused a connection from user {user}"),
            None => {}
        }
    }
}

/// The user whose open socket on this machine leads `from` one address `to` another.
fn owner(from: SocketAddr, to: SocketAddr) -> io::Result<Option<u32>> {
    // Linux writes a table in pieces, and may skip a row when other sockets close meanwhile.
    for table in ["/proc/net/tcp", "/proc/net/tcp6"].repeat(3) {
        let rows = match std::fs::read_to_string(table) {
            Err(error) if error.kind() == ErrorKind::NotFound && table.ends_with('6') => continue,
            rows => rows.map_err(|error| io::Error::other(format!("{table}: {error}")))?,
        };
        let [from, to] = [from, to].map(|address| as_in_table(address, table.ends_with('6')));
        let user = rows.lines().find_map(|row| match Vec::from_iter(row.split_whitespace())[..] {
            // A socket that its process has closed has no inode, and may be listed as root's.
            [_, local, remote, _, _, _, _, user, _, inode, ..] if inode != "0" => {
                user.parse().ok().filter(|_| local == from && remote == to)
            }
            _ => None,
        });
        if user.is_some() {
            return Ok(user);
        }
    }
    Ok(None)
}

/// An address as those tables have it: 32-bit words in this machine's byte order, and the port.
fn as_in_table(address: SocketAddr, as_ipv6: bool) -> String {
    let bytes = match address.ip() {
        std::net::IpAddr::V4(ip) if as_ipv6 => ip.to_ipv6_mapped().octets().to_vec(),
        std::net::IpAddr::V4(ip) => ip.octets().to_vec(),
        std::net::IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words = bytes.as_chunks().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
    format!("{}:{:04X}", String::from_iter(words), address.port())
}

fn accept_from(user: u32, listener: &TcpListener, mut viewer: Child) -> Result<TcpStream> {
    listener.set_nonblocking(true)?;
    loop {
        match accept_of(user, listener) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            accepted => return Ok(accepted?),
        }
        if let Some(status) = viewer.try_wait()?.filter(|status| !status.success()) {
            bail!("the viewer ended with {status} before it connected");
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn copy_screen(client: &Client, guest: &str, viewer: Viewer, mut to: &TcpStream) -> Result<()> {
    let mut query = ScreenQuery { session: viewer.session, offset: 0, wait_ms: POLL_MS };
    loop {
        let ScreenChunk { data, ended } = client.call(&Route::ReadScreen(guest.into(), query))?;
        query.offset += data.len() as u64;
        if to.write_all(&data).is_err() || ended {
            return Ok(());
        }
    }
}

fn send_input(client: &Client, guest: &str, viewer: Viewer, mut from: &TcpStream) -> Result<()> {
    let (route, mut buffer) =
        (Route::WriteScreen(guest.into(), viewer), [0; MAX_CONSOLE_WRITE_BYTES as usize]);
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        client.send_bytes::<()>(&route, &buffer[..length])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use xoar_api::ErrorKind::{Forbidden, NotFound, Timeout};

    use super::*;

    #[test]
    fn only_the_callers_own_connection_gets_the_screen() {
        let user = rustix::process::geteuid().as_raw();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let connect = || TcpStream::connect(listener.local_addr().unwrap()).unwrap();

        // To a caller who is somebody else, this process is another user.
        let mut stranger = connect();
        let failing_viewer = Command::new("false").spawn().unwrap();
        assert!(accept_from(user + 1, &listener, failing_viewer).is_err());
        assert_eq!(stranger.read(&mut [0]).unwrap(), 0);

        // Nobody can tell whose a connection was that has typed something and left.
        listener.set_nonblocking(false).unwrap();
        connect().write_all(b"keys").unwrap();
        let own = connect();
        let taken = accept_of(user, &listener).unwrap();
        assert_eq!(taken.peer_addr().unwrap(), own.local_addr().unwrap());
    }

    #[test]
    fn a_session_that_is_gone_is_over_and_any_other_refusal_is_a_failure() {
        let over = |kind: xoar_api::ErrorKind| is_over(&Error::Refused(kind.because("")).into());
        assert_eq!([NotFound, Forbidden, Timeout].map(over), [true, false, false]);
    }
}
