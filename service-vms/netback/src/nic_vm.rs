//! NetBack's end of its NIC VM. It finds the VM's pipes through XenStore, or at once through a copy
//! of the offer in the recovery box. Neither that copy nor the NIC VM is trusted.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use linux_agent::{EventChannel, Loaded, Privcmd, Record, log, network, recovery_box};
use nic::LINK_TIMEOUT;
use nic::connection::{Connection, DIRECTORY, Header, OFFER, Offer, UPLINK, Word};
use vm_settings::network::{DEFAULT_MTU, Uplink};
use xen_abi::{Xen, sys};
use xenstore_client::{Client, Errno, Error, Transport, path, persistently};

/// How long the NIC VM has to change an MTU.
const MTU_TIMEOUT: Duration = Duration::from_secs(3);
/// In the recovery box this is followed by the time since which the NIC VM has been away.
const AWAY: &str = "away ";

struct Connected {
    offer: Offer,
    header: Header,
    port: Arc<EventChannel>,
    /// Each worker takes its own.
    connections: Mutex<Vec<Option<Connection>>>,
}

pub struct NicVm {
    pub domid: u16,
    xen: Xen<Privcmd>,
    workers: usize,
    copy: Record,
    /// Xen rolls NetBack back before it takes the NIC VM's pages away, so this never ends.
    connected: OnceLock<Connected>,
    /// The MTU that was asked for while the NIC VM was away.
    owed_mtu: Mutex<u16>,
    /// Guests' packets wait in their rings until then, since the NIC may only be resetting.
    awaited_until: Duration,
}

impl NicVm {
    /// Call it before the snapshot.
    pub fn new(domid: u16, workers: usize) -> Result<Self> {
        let (xen, copy) = (Privcmd::open()?, Record::new(Arc::new(recovery_box(1)?), 0, 256));
        let (connected, owed_mtu, awaited_until) = Default::default();
        Ok(Self { domid, xen, workers, copy, connected, owed_mtu, awaited_until })
    }

    /// Connects by the recovery box, if it can.
    pub fn recall(&mut self, now: Duration) -> Result<()> {
        let text = match self.copy.load() {
            Loaded::Valid(bytes) => bytes.validate(String::from_utf8).unwrap_or_default(),
            _ => String::new(),
        };
        if text.parse().and_then(|offer| self.connect(offer)).unwrap_or(false) {
            return Ok(());
        }
        let since = text.strip_prefix(AWAY).and_then(|it| it.parse().ok());
        let since = since.map_or(now, Duration::from_millis).min(now);
        self.awaited_until = since + LINK_TIMEOUT;
        self.copy.store(format!("{AWAY}{}", since.as_millis()).as_bytes())
    }

    /// False if the offer is from an earlier life.
    fn connect(&self, offer: Offer) -> Result<bool> {
        let vm = self.xen.info(self.domid)?;
        if vm.restarts.count != offer.restarts || vm.is(sys::XOAR_STATE_restarting) {
            return Ok(false);
        }
        ensure!(offer.headers.len() == self.workers, "the NIC VM has other vCPUs than NetBack");
        let accept = |(worker, grant): (usize, &u32)| {
            nic::steer_new_ports(worker, self.workers)?;
            Connection::accept(self.domid, *grant)
        };
        let connections =
            offer.headers.iter().enumerate().map(accept).collect::<Result<Vec<_>>>()?;
        let (header, mtu) = (connections[0].header.clone(), *self.owed_mtu());
        if header.get(Word::Mtu) < mtu.into() {
            header.set(Word::WantedMtu, mtu.into());
        }
        let port = connections[0].port.clone();
        let connections = Mutex::new(connections.into_iter().map(Some).collect());
        Ok(self.connected.set(Connected { offer, header, port, connections }).is_ok())
    }

    fn owed_mtu(&self) -> std::sync::MutexGuard<'_, u16> {
        self.owed_mtu.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What NetBack watches in XenStore.
    pub fn directory(&self) -> String {
        format!("{}/{DIRECTORY}", path::home(self.domid))
    }

    /// Connects if it has yet to, and returns the state of the links if the NIC VM has shown it.
    pub fn follow(&self, store: &mut Client<impl Transport>) -> Result<Option<Uplink>> {
        let nodes = match persistently(|| store.read_children(&self.directory())) {
            // A node that is absent from another's home reads as one that is not ours.
            Err(Error::BadValue(_) | Error::Refused { errno: Errno::Denied, .. }) => None,
            nodes => nodes?,
        };
        let nodes = nodes.unwrap_or_default();
        let Some(text) = nodes.get(OFFER) else { return Ok(None) };
        if let Some(connected) = self.connected.get() {
            if connected.offer.to_string() != *text {
                self.copy.clear();
                anyhow::bail!("the recovery box named other pages than the NIC VM offers");
            }
        } else {
            match text.parse().and_then(|offer| self.connect(offer)) {
                Ok(true) => self.copy.store(text.as_bytes())?,
                Ok(false) => return Ok(None),
                Err(error) => log!("cannot reach the NIC VM: {error:#}"),
            }
        }
        Ok(nodes.get(UPLINK).and_then(|text| text.parse().ok()))
    }

    pub fn header(&self) -> Option<&Header> {
        self.connected.get().map(|connected| &connected.header)
    }

    pub fn take_connection(&self, worker: usize) -> Option<Connection> {
        let connections = self.connected.get()?.connections.lock();
        connections.unwrap_or_else(PoisonError::into_inner)[worker].take()
    }

    /// How much longer guests' packets wait for it.
    pub fn patience(&self, now: Duration) -> Option<Duration> {
        self.awaited_until.checked_sub(now).filter(|_| self.connected.get().is_none())
    }

    /// While the NIC VM is away, any MTU is taken on trust, since a refusal
    /// would cut off the guests that are on the bridge already.
    pub fn raise_mtu(&self, mtu: u16) -> Result<()> {
        let Some(Connected { header, port, .. }) = self.connected.get() else {
            let mut owed = self.owed_mtu();
            *owed = mtu.max(*owed);
            return Ok(());
        };
        if mtu > DEFAULT_MTU && header.get(Word::Mtu) < mtu.into() {
            header.set(Word::WantedMtu, mtu.into());
            port.notify()?;
            network::poll(MTU_TIMEOUT, || header.get(Word::WantedMtu) == 0);
            ensure!(header.get(Word::Mtu) >= mtu.into(), "the NIC takes no MTU of {mtu}");
        }
        Ok(())
    }
}
