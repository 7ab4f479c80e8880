//! Adds, connects and removes vifs as XenStore says. It trusts a Toolstack with the bridge and
//! addresses of its own vifs, and a frontend with nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use backend::{DeviceId, Driver, Nodes, Start};
use linux_agent::{Bell, EventChannel, Privcmd, SharedPages};
use serde::{Deserialize, Serialize};
use xen_abi::{Class, Xen};

use crate::filter::Identity;
use crate::frame::parse_mac;
use crate::netif::Fault;
use crate::offload::Abilities;
use crate::switch::{Domains, Switch};
use crate::vif::Rings;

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
    xen: Xen<Privcmd>,
    /// Rung when the ports have changed.
    pub changed: Bell,
    /// Rung when a vif has failed.
    pub failed: Bell,
}

pub struct State {
    pub switch: Switch<SharedPages>,
    pub ports: BTreeMap<DeviceId, Arc<EventChannel>>,
    pub failures: Vec<(DeviceId, Fault)>,
}

impl Shared {
    pub fn new(switch: Switch<SharedPages>) -> Result<Self> {
        let state = Mutex::new(State { switch, ports: BTreeMap::new(), failures: Vec::new() });
        Ok(Self { state, xen: Privcmd::open()?, changed: Bell::new()?, failed: Bell::new()? })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        // A panic ends the VM, so nobody sees a poisoned lock.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    bridge: Option<String>,
    mac: String,
    /// Separated by spaces.
    addresses: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Link {
    tx_ring: u32,
    rx_ring: u32,
    port: u32,
    abilities: Abilities,
}

impl Domains for Xen<Privcmd> {
    fn is_qemu(&self, domid: u16) -> bool {
        self.info(domid).is_ok_and(|info| info.class() == Class::Qemu)
    }

    fn are_one_machine(&self, a: u16, b: u16) -> bool {
        Xen::are_one_machine(self, a, b)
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
            mac: backend.required("mac")?,
            addresses: backend.optional("ip")?.unwrap_or_default(),
        })
    }

    fn link(&self, frontend: &mut Nodes) -> Result<Link> {
        ensure!(frontend.flag("request-rx-copy")?, "the frontend does not receive by copy");
        let abilities = Abilities {
            scatter_gather: frontend.flag("feature-sg")?,
            checksum: [
                !frontend.flag("feature-no-csum-offload")?,
                frontend.flag("feature-ipv6-csum-offload")?,
            ],
            segmentation: [
                frontend.flag("feature-gso-tcpv4")?,
                frontend.flag("feature-gso-tcpv6")?,
            ],
        };
        Ok(Link {
            tx_ring: frontend.required("tx-ring-ref")?,
            rx_ring: frontend.required("rx-ring-ref")?,
            port: frontend.required("event-channel")?,
            abilities,
        })
    }

    fn open(&mut self, id: DeviceId, spec: &Spec) -> Result<Vec<(&'static str, String)>> {
        let mac = parse_mac(&spec.mac).with_context(|| format!("{:?} is no MAC", spec.mac))?;
        let address = |text: &str| {
            text.parse::<IpAddr>().with_context(|| format!("{text:?} is no IP address"))
        };
        let addresses = spec.addresses.split_whitespace().map(address).collect::<Result<_>>()?;
        let identity = Identity { mac, addresses };
        self.0.lock().switch.add(id, spec.bridge.as_deref(), identity, &self.0.xen)?;
        Ok(FEATURES.map(|feature| (feature, "1".into())).into())
    }

    fn connect(&mut self, id: DeviceId, link: &Link, start: Start) -> Result<()> {
        let map = |reference| SharedPages::map(id.domid, &[reference]);
        let pages = [map(link.tx_ring)?, map(link.rx_ring)?];
        let rings = Rings::attach(id.domid, pages, link.abilities, start)?;
        let port = Arc::new(EventChannel::bind(id.domid, link.port)?);
        let mut state = self.0.lock();
        state.switch.set_rings(id, Some(rings));
        state.ports.insert(id, port);
        self.0.changed.ring();
        Ok(())
    }

    fn disconnect(&mut self, id: DeviceId) {
        let port = {
            let mut state = self.0.lock();
            state.switch.set_rings(id, None);
            state.ports.remove(&id)
        };
        self.0.changed.ring();
        // The port can be bound again only once the other thread has stopped polling it.
        while port.as_ref().is_some_and(|port| Arc::strong_count(port) > 1) {
            std::thread::yield_now();
        }
    }

    fn close(&mut self, id: DeviceId) {
        self.0.lock().switch.remove(id);
    }
}
