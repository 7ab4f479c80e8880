//! Adds, connects and removes vifs as XenStore says. It trusts a Toolstack with the bridge and
//! addresses of its own vifs, and a frontend with nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use backend::{DeviceId, Driver, Nodes, Start};
use linux_agent::{Bell, EventChannel, Poller, Privcmd, SharedPages};
use serde::{Deserialize, Serialize};
use vm_settings::Rate;
use xen_abi::{Class, DOMID_SELF, Xen, sys};

use crate::addresses::Client;
use crate::filter::Identity;
use crate::frame::parse_mac;
use crate::netif::{Fault, node};
use crate::offload::Abilities;
use crate::switch::wiring::Wanted;
use crate::switch::{Domains, Switch};
use crate::vif::Rings;

/// The node in which NetBack keeps the addresses that a vif has taken or leased.
pub const NOTE: &str = "addresses";

/// One queue and one event channel: with one vCPU, more would only cost notifications.
const FEATURES: [&str; 5] = [
    "feature-sg",
    "feature-gso-tcpv4",
    "feature-gso-tcpv6",
    "feature-ipv6-csum-offload",
    "feature-rx-copy",
];

/// What the thread that talks to XenStore shares with the one that moves frames.
pub struct Shared {
    state: Mutex<State>,
    pub host: Host,
    /// A moment of this run, and the time since the host's boot at that moment.
    epoch: (Instant, Duration),
    /// Has every vif's port, by its key.
    pub poller: Poller,
    /// Rung when the switch has work for which no port has an event.
    pub changed: Bell,
    /// Rung when a vif has failed, a link has changed, or a note or a sighting is to be written.
    pub news: Bell,
}

pub struct State {
    pub switch: Switch<SharedPages>,
    pub ports: BTreeMap<DeviceId, EventChannel>,
    pub failures: Vec<(DeviceId, Fault)>,
    pub have_links_changed: bool,
}

impl Shared {
    /// Call it after the snapshot, which would keep its clock.
    pub fn new(switch: Switch<SharedPages>, host_toolstack: u16) -> Result<Self> {
        let (ports, failures, have_links_changed) = Default::default();
        let state = Mutex::new(State { switch, ports, failures, have_links_changed });
        let xen = Privcmd::open()?;
        let epoch = (Instant::now(), Duration::from_nanos(xen.host()?.uptime_ns));
        let is_shared = xen.info(DOMID_SELF)?.delegates().len() > 1;
        let host = Host { xen, host_toolstack, is_shared };
        let (poller, changed, news) = (Poller::new()?, Bell::new()?, Bell::new()?);
        Ok(Self { state, host, epoch, poller, changed, news })
    }

    /// The time since the host's boot, which no restart and no setting of the clock changes.
    pub fn now(&self) -> Duration {
        self.epoch.1 + self.epoch.0.elapsed()
    }

    /// The state, with the switch's time set.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        // A panic ends the VM, so nobody sees a poisoned lock.
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.switch.now = self.now();
        state
    }
}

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
    tx_ring: u32,
    rx_ring: u32,
    port: u32,
    abilities: Abilities,
}

pub struct Host {
    xen: Xen<Privcmd>,
    host_toolstack: u16,
    /// This NetBack is delegated to several Toolstacks.
    is_shared: bool,
}

impl Host {
    /// Names a vif for the log.
    pub fn name(&self, id: DeviceId) -> String {
        match self.xen.info(id.domid) {
            Ok(info) => format!("{} (vif {id})", info.name().escape_debug()),
            Err(_) => format!("vif {id}"),
        }
    }
}

impl Domains for Host {
    fn describe(&self, domid: u16) -> Client {
        let Ok(info) = self.xen.info(domid) else { return Client::default() };
        Client {
            is_qemu: info.class() == Class::Qemu,
            is_paused: info.is(sys::XOAR_STATE_paused),
            toolstack: (info.class() == Class::Toolstack).then(|| info.name().into()),
            owner: info.owner(),
            is_trusted: !self.is_shared || info.owner() == Some(self.host_toolstack),
        }
    }

    fn are_one_machine(&self, a: u16, b: u16) -> bool {
        self.xen.are_one_machine(a, b)
    }
}

pub struct Control(pub Arc<Shared>);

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
        Ok(Link {
            tx_ring: frontend.required(node::TX_RING)?,
            rx_ring: frontend.required(node::RX_RING)?,
            port: frontend.required(node::PORT)?,
            abilities,
        })
    }

    fn admit(&self, id: DeviceId, spec: &Spec) -> Result<()> {
        self.0.lock().switch.admit(id, &spec.wanted()?, &self.0.host)
    }

    fn open(&mut self, id: DeviceId, spec: &Spec) -> Result<Vec<(&'static str, String)>> {
        self.0.lock().switch.add(id, spec.wanted()?, &self.0.host)?;
        Ok(FEATURES.map(|feature| (feature, "1".into())).into())
    }

    fn connect(&mut self, id: DeviceId, link: &Link, start: Start) -> Result<()> {
        let map = |reference| SharedPages::map(id.domid, &[reference]);
        let pages = [map(link.tx_ring)?, map(link.rx_ring)?];
        let rings = Rings::attach(id.domid, pages, link.abilities, start)?;
        let port = EventChannel::bind(id.domid, link.port)?;
        let mut state = self.0.lock();
        self.0.poller.add(&port, id.key())?;
        state.switch.set_rings(id, Some(rings));
        state.ports.insert(id, port);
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
