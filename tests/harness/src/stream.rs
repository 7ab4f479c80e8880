//! Collects a child's output in the background, so that a test can wait on it with a deadline.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Instant;

pub struct Stream {
    chunks: Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl Stream {
    /// Starts to read `source`, and copies it to `log` as it comes.
    pub fn new(mut source: impl Read + Send + 'static, mut log: Option<File>) -> Self {
        let (sender, chunks) = channel();
        std::thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = source.read(&mut buffer) {
                if let Some(log) = &mut log {
                    log.write_all(&buffer[..length]).expect("writing a log");
                }
                if sender.send(buffer[..length].to_vec()).is_err() {
                    break;
                }
            }
        });
        Self { chunks, unread: Vec::new() }
    }

    /// Consumes the output up to and including `marker`, and returns what came before it.
    pub fn until(&mut self, marker: &str, deadline: Instant) -> Result<String, String> {
        loop {
            let mut windows = self.unread.windows(marker.len());
            if let Some(at) = windows.position(|window| window == marker.as_bytes()) {
                let before = text(&self.unread[..at]);
                self.unread.drain(..at + marker.len());
                return Ok(before);
            }
            if !self.more(deadline)? {
                return Err(format!("the output ended after:\n{}", text(&self.unread)));
            }
        }
    }

    /// Consumes the output to its end.
    pub fn rest(&mut self, deadline: Instant) -> Result<String, String> {
        while self.more(deadline)? {}
        Ok(String::from_utf8_lossy(&std::mem::take(&mut self.unread)).into_owned())
    }

    fn more(&mut self, deadline: Instant) -> Result<bool, String> {
        match self.chunks.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(chunk) => {
                self.unread.extend(chunk);
                Ok(true)
            }
            Err(RecvTimeoutError::Disconnected) => Ok(false),
            Err(RecvTimeoutError::Timeout) => {
                Err(format!("the deadline passed after:\n{}", text(&self.unread)))
            }
        }
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace('\r', "")
}
