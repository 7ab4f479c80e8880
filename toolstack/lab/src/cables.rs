//! The cables of the lab's NICs, which can be pulled and listened to.
//!
//! A NetBack with several devices has them as the functions of one card, and a hub joins their
//! cables to its network.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::Lab;

/// The cable of one port of a NetBack.
pub struct Cable<'a> {
    pub backend: &'a str,
    pub port: usize,
}

/// QEMU's names for a bonded port's end of the hub, and for any port's NIC.
pub(crate) fn hub_port(backend: &str, port: usize) -> String {
    format!("{backend}.{port}")
}

pub(crate) fn nic(backend: &str, port: usize) -> String {
    format!("{backend}.nic{port}")
}

impl Lab {
    /// Returns QEMU's name for the end of the cable that is not the NIC.
    pub fn far_end(&self, Cable { backend, port }: &Cable) -> Result<String> {
        let networks = self.monitor()?.command_line("info network")?;
        let has = |name: &str| networks.split_whitespace().any(|it| it == format!("{name}:"));
        ensure!(has(&nic(backend, *port)), "the lab has no NetBack {backend:?} with a port {port}");
        Ok(if has(&nic(backend, 1)) { hub_port(backend, *port) } else { backend.to_string() })
    }

    /// Plugs a cable in, or pulls it. It stays so through the NIC's resets.
    pub fn set_link(&self, cable: &Cable, up: bool) -> Result<()> {
        self.far_end(cable)?;
        let arguments = json!({ "name": nic(cable.backend, cable.port), "up": up });
        self.monitor()?.execute("set_link", arguments).map(drop)
    }

    /// Writes the cable's frames to a pcap file from now on, or with `None` stops that.
    pub fn capture(&self, cable: &Cable, file: Option<&Path>) -> Result<()> {
        let netdev = self.far_end(cable)?;
        let (id, mut monitor) = (format!("{netdev}.capture"), self.monitor()?);
        let stopped = monitor.execute("object-del", json!({ "id": id }));
        let Some(file) = file else { return stopped.map(drop).context("no capture runs there") };
        let file = std::path::absolute(file)?;
        let file = file.to_str().context("QEMU takes only a file name in UTF-8")?;
        let filter = json!({ "qom-type": "filter-dump", "id": id, "netdev": netdev, "file": file });
        monitor.execute("object-add", filter).map(drop)
    }
}
