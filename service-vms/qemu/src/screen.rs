//! Passes bytes between the Toolstack's rings and QEMU's VNC socket, without looking at them.

use std::convert::Infallible;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use linux_agent::{EventChannel, SharedPages};
use qemu_vm::{ACCEPTED, Corrupt, ENDED, PAGES, SESSION, TO_QEMU_SIZE};
use xenstore_client::{Client, Xenbus};

pub const SOCKET: &str = "/screen";
/// How soon bytes that QEMU did not take are offered again.
const RETRY: Duration = Duration::from_millis(20);

pub struct Screen {
    pages: SharedPages,
    port: EventChannel,
}

impl Screen {
    pub fn offer(toolstack: u16, store: &mut Client<Xenbus>) -> Result<Self> {
        let (pages, references) = SharedPages::give(toolstack, PAGES)?;
        let port = EventChannel::offer(toolstack)?;
        let numbers = [port.port()].into_iter().chain(references).map(|n| n.to_string());
        store.write(qemu_vm::NODE, Vec::from_iter(numbers).join(" "))?;
        Ok(Self { pages, port })
    }

    pub fn serve(self) -> Result<Infallible> {
        let (pages, mut session, mut socket) = (&self.pages, 0, None);
        let rings = qemu_vm::rings(pages);
        loop {
            self.port.clear()?;
            let wanted = pages.load_u32(SESSION).token();
            if std::mem::replace(&mut session, wanted) != wanted {
                qemu_vm::empty_rings(pages);
                socket.insert(UnixStream::connect(SOCKET)?).set_nonblocking(true)?;
                pages.store_u32(ACCEPTED, session);
            }
            let moved = socket.as_ref().map_or(Ok(false), |socket| self.pass(socket));
            if moved.is_err() {
                socket = None;
                pages.store_u32(ENDED, session);
            }
            if moved.unwrap_or(true) {
                self.port.notify()?;
                continue;
            }
            let readable = socket.as_ref().filter(|_| rings.to_client.room() != Ok(0));
            let files = [self.port.as_fd()].into_iter().chain(readable.map(AsFd::as_fd));
            let blocked = socket.is_some() && rings.to_service.used() != Ok(0);
            linux_agent::wait(&Vec::from_iter(files), blocked.then_some(RETRY))?;
        }
    }

    /// Whether any bytes moved. An error means that QEMU has hung up, or that a ring is corrupt.
    fn pass(&self, mut socket: &UnixStream) -> io::Result<bool> {
        let unless_blocked = |result: io::Result<usize>| match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            other => other,
        };
        let broken = |_: Corrupt| ErrorKind::InvalidData;
        let (rings, mut buffer) = (qemu_vm::rings(&self.pages), [0; TO_QEMU_SIZE]);
        let (index, input) = rings.to_service.peek(&mut buffer).map_err(broken)?;
        let input = input.opaque();
        let written = if input.is_empty() { 0 } else { unless_blocked(socket.write(input))? };
        rings.to_service.consume_until(index.wrapping_add(written as u32));

        let mut output = vec![0; rings.to_client.room().map_err(broken)?];
        let read = if output.is_empty() { 0 } else { unless_blocked(socket.read(&mut output))? };
        rings.to_client.write(&output[..read]).map_err(broken)?;
        Ok(written + read > 0)
    }
}
