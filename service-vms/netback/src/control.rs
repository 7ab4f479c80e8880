//! Adds, connects and removes vifs as XenStore says. It trusts a Toolstack with the bridge and
//! addresses of its own vifs, and a frontend with nothing.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use backend::{DeviceId, Driver, Nodes, Start};
use linux_agent::{EventChannel, SharedPages};
use serde::{Deserialize, Serialize};
use vm_settings::Rate;

use crate::copier::Worker;
use crate::filter::Identity;
use crate::frame::parse_mac;
use crate::netif::node;
use crate::offload::Abilities;
use crate::shared::Shared;
use crate::switch::wiring::Wanted;
use crate::vif::Rings;

/// The node in which NetBack keeps the addresses that a vif has taken or leased.
pub const NOTE: &str = "addresses";

/// A queue has one event channel, since one worker serves both of its rings.
const FEATURES: [&str; 5] = [
    "feature-sg",
    "feature-gso-tcpv4",
    "feature-gso-tcpv6",
    "feature-ipv6-csum-offload",
    "feature-rx-copy",
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    bridge: Option<String>,
    mac: String,
    /// Each is separated by spaces.
    addresses: String,
    permits: String,
    mtu: Option<u16>,
    rate: Option<Rate>,
    pub note: String,
    pub rules: Option<String>,
    gate_for: Option<u16>,
    recorder: Option<String>,
}

impl Spec {
    fn wanted(&self) -> Result<Wanted<'_>> {
        let read_mac = |text: &str| parse_mac(text).with_context(|| format!("{text:?} is no MAC"));
        let mac = read_mac(&self.mac)?;
        let address = |text: &str| {
            text.parse::<IpAddr>().with_context(|| format!("{text:?} is no IP address"))
        };
        let addresses = self.addresses.split_whitespace().map(address).collect::<Result<_>>()?;
        let (confining, permits): (Vec<_>, Vec<_>) =
            self.permits.split_whitespace().partition(|word| *word == manifest::node::PERMIT);
        let permits = permits.into_iter().map(str::parse).collect::<Result<_, _>>()?;
        let rules = self.rules.as_deref().or(confining.first().map(|_| ""));
        let identity = Identity { mac, addresses, permits };
        Ok(Wanted {
            bridge: self.bridge.as_deref(),
            identity,
            mtu: self.mtu,
            rate: self.rate,
            rules: rules.map(str::parse).transpose().context("its manifest is invalid")?,
            gate_for: self.gate_for,
            recorder: self.recorder.as_deref().map(read_mac).transpose()?,
            note: &self.note,
        })
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    queues: Vec<QueueLink>,
    abilities: Abilities,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct QueueLink {
    tx_ring: u32,
    rx_ring: u32,
    port: u32,
}

pub struct Control(pub Arc<Shared>);

impl Control {
    fn require_queues(&self, count: usize) -> Result<()> {
        let most = self.0.pollers.len();
        ensure!((1..=most).contains(&count), "the frontend asks for {count} queues, of {most}");
        Ok(())
    }
}

impl Driver for Control {
    const KIND: &str = "vif";
    type Spec = Spec;
    type Link = Link;

    fn spec(&self, _: DeviceId, backend: &mut Nodes) -> Result<Spec> {
        Ok(Spec {
            bridge: backend.optional("bridge")?.filter(|name: &String| !name.is_empty()),
            mac: backend.required(node::MAC)?,
            addresses: backend.optional(node::IP)?.unwrap_or_default(),
            permits: backend.optional("permit")?.unwrap_or_default(),
            mtu: backend.optional("mtu")?,
            rate: backend.optional("rate")?,
            note: backend.optional(NOTE)?.unwrap_or_default(),
            rules: backend.optional(manifest::node::RULES)?,
            gate_for: backend.optional(manifest::node::GATE_FOR)?,
            recorder: backend.optional("recorder")?,
        })
    }

    fn link(&self, frontend: &mut Nodes) -> Result<Link> {
        ensure!(frontend.flag(node::RX_COPY)?, "the frontend does not receive by copy");
        let abilities = Abilities {
            scatter_gather: frontend.flag("feature-sg")?,
            checksum: [
                !frontend.flag(node::NO_CHECKSUM_OFFLOAD)?,
                frontend.flag("feature-ipv6-csum-offload")?,
            ],
            segmentation: [
                frontend.flag("feature-gso-tcpv4")?,
                frontend.flag("feature-gso-tcpv6")?,
            ],
        };
        let count = frontend.optional("multi-queue-num-queues")?.unwrap_or(1);
        self.require_queues(count)?;
        let queue = |number| {
            let folder = if count > 1 { format!("queue-{number}/") } else { String::new() };
            let mut read = |node| frontend.required(&format!("{folder}{node}"));
            let (tx_ring, rx_ring) = (read(node::TX_RING)?, read(node::RX_RING)?);
            Ok(QueueLink { tx_ring, rx_ring, port: read(node::PORT)? })
        };
        Ok(Link { queues: (0..count).map(queue).collect::<Result<_>>()?, abilities })
    }

    fn admit(&self, id: DeviceId, spec: &Spec) -> Result<()> {
        self.0.lock().switch.admit(id, &spec.wanted()?, &self.0.host)
    }

    fn open(&mut self, id: DeviceId, spec: &Spec) -> Result<Vec<(&'static str, String)>> {
        self.0.lock().switch.add(id, spec.wanted()?, &self.0.host)?;
        let workers = self.0.pollers.len();
        let queues = (workers > 1).then(|| ("multi-queue-max-queues", workers.to_string()));
        Ok(FEATURES.into_iter().map(|feature| (feature, "1".into())).chain(queues).collect())
    }

    fn connect(&mut self, id: DeviceId, link: &Link, start: Start) -> Result<()> {
        let map = |reference| SharedPages::map(id.domid, &[reference]);
        self.require_queues(link.queues.len())?;
        let pages = link.queues.iter().map(|it| Ok([map(it.tx_ring)?, map(it.rx_ring)?]));
        let rings = Rings::attach(id.domid, pages.collect::<Result<_>>()?, link.abilities, start)?;
        let workers = self.0.pollers.len();
        let worker = |queue| Worker::number_for(id.domid, queue, workers);
        let ports = link.queues.iter().enumerate().map(|(queue, link)| {
            nic::steer_new_ports(worker(queue), workers)?;
            EventChannel::bind(id.domid, link.port).map(Arc::new)
        });
        let (ports, mut state) = (ports.collect::<Result<Vec<_>>>()?, self.0.lock());
        for (queue, port) in ports.iter().enumerate() {
            self.0.pollers[worker(queue)].add(port, id.key())?;
        }
        state.switch.set_rings(id, Some(rings));
        state.ports.insert(id, ports);
        self.0.changed.ring();
        Ok(())
    }

    fn disconnect(&mut self, id: DeviceId) {
        let mut state = self.0.lock();
        state.switch.set_rings(id, None);
        state.ports.remove(&id);
    }

    fn close(&mut self, id: DeviceId) {
        self.0.lock().switch.remove(id);
    }

    fn forget(&mut self, id: DeviceId) {
        self.0.lock().switch.counters.forget(id);
    }
}
