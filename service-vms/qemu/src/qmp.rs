//! QEMU's monitor, on a socket that only this program has. No Toolstack reaches it, because it
//! would show the guest's memory. QEMU is trusted no more than the guest.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, channel};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

pub struct Qmp {
    socket: UnixStream,
    replies: Receiver<Value>,
    /// QEMU takes no other command before `qmp_capabilities`.
    has_greeted: bool,
    logs_writes: bool,
}

impl Qmp {
    pub fn new(socket: UnixStream) -> Result<Self> {
        let (reader, (sender, replies)) = (BufReader::new(socket.try_clone()?), channel());
        // Events are read and dropped at any time, or they would pile up in QEMU.
        std::thread::spawn(move || {
            let messages = reader.lines().map_while(Result::ok);
            messages
                .filter_map(|line| serde_json::from_str::<Value>(&line).ok())
                .filter(|message| message.get("return").or(message.get("error")).is_some())
                .try_for_each(|reply| sender.send(reply))
        });
        Ok(Self { socket, replies, has_greeted: false, logs_writes: false })
    }

    /// QEMU aborts if it is to end a log that it does not keep.
    pub fn log_writes(&mut self, enable: bool) -> Result<()> {
        if self.logs_writes != enable {
            self.execute("xen-set-global-dirty-log", json!({ "enable": enable }))?;
            self.logs_writes = enable;
        }
        Ok(())
    }

    /// Returns what the command returns.
    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        if !std::mem::replace(&mut self.has_greeted, true) {
            self.execute("qmp_capabilities", json!({}))?;
        }
        let line = format!("{}\n", json!({ "execute": command, "arguments": arguments }));
        self.socket.write_all(line.as_bytes())?;
        let reply = self.replies.recv().context("QEMU has closed its monitor")?;
        match reply.get("return") {
            Some(value) => Ok(value.clone()),
            None => bail!("{}", reply["error"]["desc"].as_str().unwrap_or_default()),
        }
    }
}
