//! An HVM guest's screen: one local VNC connection, carried over the API.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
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
    /// Start no viewer: print a loopback address, and wait there for one. 0 picks a free port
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
    let socket = if listen.is_some() {
        say!("{address}");
        listener.accept()?.0
    } else {
        let program = std::env::var("VNCVIEWER").unwrap_or("vncviewer".into());
        let child = Command::new(&program).arg(format!("127.0.0.1::{}", address.port())).spawn();
        let advice =
            || format!("cannot run {program}; name a viewer in VNCVIEWER, or use --listen");
        accept_from(&listener, child.with_context(advice)?)?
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

fn accept_from(listener: &TcpListener, mut viewer: Child) -> Result<TcpStream> {
    listener.set_nonblocking(true)?;
    loop {
        match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            accepted => return Ok(accepted?.0),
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
    fn a_session_that_is_gone_is_over_and_any_other_refusal_is_a_failure() {
        let over = |kind: xoar_api::ErrorKind| is_over(&Error::Refused(kind.because("")).into());
        assert_eq!([NotFound, Forbidden, Timeout].map(over), [true, false, false]);
    }
}
