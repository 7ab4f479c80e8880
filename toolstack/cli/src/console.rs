//! A guest's console. Its bytes pass through unchanged, as they do with `xl console`.
//!
//! Output is read by its offset, so none is lost or repeated when a service VM restarts.

use std::io::{self, Read};
use std::sync::mpsc;

use anyhow::{Context, Result, bail};
use xoar_api::{
    ConsoleChunk, ConsoleQuery, ConsoleType, Exit, ExitReason, InputQuery, MAX_CONSOLE_WRITE_BYTES,
    Route,
};
use xoar_client::Client;

use crate::guests::exit::await_exit;
use crate::session::Session;
use crate::terminal::{ESCAPE, RawTerminal};
use crate::time::{Deadline, POLL_MS};

#[derive(clap::Args)]
pub struct Options {
    guest: String,
    /// Which console of an HVM guest; the default is its serial port
    #[arg(short = 't', long = "type", value_parser = ["pv", "serial"])]
    kind: Option<String>,
}

pub fn run(session: &Session, Options { guest, kind }: &Options) -> Result<()> {
    let named = |kind| if kind == "pv" { ConsoleType::Pv } else { ConsoleType::Serial };
    attach(session, guest, None, kind.as_deref().map(named))
}

/// Shows the console from its first byte until the guest ends, and passes on what is typed.
/// The end of the input does not end it, so it also captures a console with no terminal.
pub fn attach(
    session: &Session,
    guest: &str,
    serial: Option<u64>,
    kind: Option<ConsoleType>,
) -> Result<()> {
    let (reader, writer) = (session.client()?, session.client()?);
    let mut output = Output::new(guest, serial, kind);
    let first = output.next(&reader, 0)?;
    let input = InputQuery { serial: Some(first.serial), kind };
    let terminal = RawTerminal::enter()?;
    let interactive = terminal.is_some();

    let (finished, outcome) = mpsc::channel();
    let (left, guest) = (finished.clone(), guest.to_owned());
    let (keys, typed) = mpsc::sync_channel(64);
    std::thread::spawn(move || finished.send(copy_output(&reader, output, first)));
    // Reading and sending are apart, so that Ctrl-] works while the host is silent.
    std::thread::spawn(move || {
        if read_keys(interactive, &keys) {
            let _ = left.send(Ok(()));
        }
    });
    std::thread::spawn(move || send_keys(&writer, &guest, input, &typed));
    outcome.recv()?
}

/// Prints the console's output so far, or until the guest ends, with nothing that steers a terminal.
pub fn logs(session: &Session, guest: &str, follow: bool, previous: bool) -> Result<()> {
    const LONGEST_LINE: usize = 64 << 10;
    let (client, mut output) = (session.client()?, Output::new(guest, None, None));
    output.query.previous = previous;
    let (mut text, wait_ms) = (Vec::new(), if follow { POLL_MS } else { 0 });
    loop {
        let chunk = output.next(&client, wait_ms)?;
        let is_last = chunk.ended || !follow && chunk.data.is_empty();
        text.extend(chunk.data);
        // An escape sequence or a character may lie across two chunks.
        let whole = match text.iter().rposition(|byte| *byte == b'\n') {
            _ if is_last || text.len() > LONGEST_LINE => text.len(),
            end => end.map_or(0, |end| end + 1),
        };
        for line in String::from_utf8_lossy(&Vec::from_iter(text.drain(..whole))).lines() {
            if session.json { crate::output::json_line(&line)? } else { say!("{line}") }
        }
        if is_last {
            return Ok(());
        }
    }
}

/// Waits until the console has shown `text` since the guest started, or since it was last told
/// to restart. It follows the guest across reboots.
pub fn await_text(client: &Client, guest: &str, text: &str, deadline: Deadline) -> Result<()> {
    let mut output = Output::new(guest, None, None);
    let mut chunk = output.next(client, 0)?;
    let (mut restarting_from, mut window) = (chunk.restarting_from, Vec::<u8>::new());
    loop {
        let stale = restarting_from.unwrap_or(0).saturating_sub(chunk.offset);
        window.extend(chunk.data.iter().skip(stale as usize));
        if window.windows(text.len()).any(|part| part == text.as_bytes()) {
            return Ok(());
        }
        window.drain(..window.len().saturating_sub(text.len()));
        if chunk.ended {
            let exit = await_exit(client, guest, Some(chunk.serial), deadline);
            let goes_on =
                |exit: &Exit| restarting_from.is_some() || exit.reason == ExitReason::Reboot;
            let Some(next) = exit.ok().filter(goes_on).and_then(|exit| exit.restarted_as) else {
                deadline.check().with_context(|| format!("{guest} has not printed {text:?}"))?;
                bail!("{guest} ended before it printed {text:?}; see `xoar console {guest}`");
            };
            (output, restarting_from, window) =
                (Output::new(guest, Some(next), None), None, vec![]);
        }
        deadline.check().with_context(|| format!("{guest} has not printed {text:?}"))?;
        chunk = output.next(client, deadline.next_wait_ms())?;
    }
}

/// A position in the output of one run of a guest.
struct Output {
    guest: String,
    query: ConsoleQuery,
    has_read: bool,
}

impl Output {
    fn new(guest: &str, serial: Option<u64>, kind: Option<ConsoleType>) -> Self {
        let query = ConsoleQuery { serial, kind, ..Default::default() };
        Self { guest: guest.into(), query, has_read: false }
    }

    fn next(&mut self, client: &Client, wait_ms: u64) -> Result<ConsoleChunk> {
        let route = Route::ReadConsole(self.guest.clone(), ConsoleQuery { wait_ms, ..self.query });
        let chunk: ConsoleChunk = match (client.call(&route), self.query.serial) {
            // The Console keeps only so many dead guests, and a burst of them can overtake a reader.
            (Err(error), Some(serial)) if error.is_not_found() && self.has_read => {
                note!("warning: the guest has ended, and its last output is no longer kept");
                let offset = self.query.offset;
                ConsoleChunk { serial, offset, data: vec![], ended: true, restarting_from: None }
            }
            (outcome, _) => outcome?,
        };
        self.has_read = true;
        if let lost @ 1.. = chunk.offset.saturating_sub(self.query.offset) {
            note!("warning: {lost} bytes of the console are no longer kept");
        }
        self.query.serial = Some(chunk.serial);
        self.query.offset = chunk.next_offset();
        Ok(chunk)
    }
}

fn copy_output(client: &Client, mut output: Output, mut chunk: ConsoleChunk) -> Result<()> {
    loop {
        crate::output::write(&chunk.data);
        if chunk.ended {
            return Ok(());
        }
        chunk = output.next(client, POLL_MS)?;
    }
}

/// Returns whether the user left, which on a terminal a hang-up also means.
fn read_keys(interactive: bool, keys: &mpsc::SyncSender<Vec<u8>>) -> bool {
    let mut buffer = [0; MAX_CONSOLE_WRITE_BYTES as usize];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
        if interactive && buffer[..length].contains(&ESCAPE) {
            break;
        }
        if keys.send(buffer[..length].to_vec()).is_err() {
            break;
        }
    }
    interactive
}

fn send_keys(client: &Client, guest: &str, query: InputQuery, typed: &mpsc::Receiver<Vec<u8>>) {
    for bytes in typed {
        let route = Route::WriteConsole(guest.into(), query);
        match client.send_bytes(&route, &bytes) {
            Ok(()) => {}
            // The guest has ended, and the output is about to.
            Err(error) if error.is_not_found() => {}
            Err(error) => note!("warning: some input may not have reached {guest}: {error}"),
        }
    }
}
