//! The frontend's side of the XenBus handshake for a domain's first vif.

use alloc::format;
use alloc::string::{String, ToString};
use core::net::Ipv4Addr;
use core::str::FromStr;

use nanos_store::Store;
use xen_io::netif::{node, parse_mac};
use xenstore_client::xenbus::State;

use crate::queues::{self, Queues};

const FRONTEND: &str = "device/vif/0";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] xenstore_client::Error),
    #[error("the vif's XenStore node `{0}` is missing or invalid")]
    Node(&'static str),
    #[error("cannot share the vif's rings with its backend: {0}")]
    Xen(#[from] nanos::Errno),
}

pub struct Vif {
    pub mac: [u8; 6],
    /// The first IPv4 address of its `ip=`.
    pub address: Option<Ipv4Addr>,
    pub queues: Queues,
    /// The node that holds the backend's state, which is watched.
    backend_state: String,
}

fn required<T: FromStr>(store: &mut Store, name: &'static str) -> Result<T, Error> {
    store.read_as(&format!("{FRONTEND}/{name}"))?.ok_or(Error::Node(name))
}

fn write(store: &mut Store, name: &str, value: impl ToString) -> Result<(), Error> {
    Ok(store.write(&format!("{FRONTEND}/{name}"), value.to_string())?)
}

impl Vif {
    /// Connects the first vif, and waits for its backend. `None` if the domain has no vif, or loses
    /// it meanwhile. Call it once.
    pub fn connect(store: &mut Store) -> Result<Option<Self>, Error> {
        let Some(backend) = store.read_text(&format!("{FRONTEND}/backend"))? else {
            return Ok(None);
        };
        let mac =
            parse_mac(&required::<String>(store, node::MAC)?).ok_or(Error::Node(node::MAC))?;
        let listed = store.read_text(&format!("{backend}/{}", node::IP))?.unwrap_or_default();
        let address = listed.split_whitespace().find_map(|word| word.parse().ok());
        let queues = Queues::offer(required(store, "backend-id")?)?;
        let vif = Self { mac, address, queues, backend_state: format!("{backend}/state") };

        store.watch(&vif.backend_state, FRONTEND)?;
        let mut is_published = false;
        loop {
            store.wait_event()?;
            match vif.follow_backend(store)? {
                State::InitWait if !is_published => {
                    vif.publish(store)?;
                    is_published = true;
                }
                State::Connected => return Ok(Some(vif)),
                State::Closed => return Ok(None),
                _ => {}
            }
        }
    }

    fn publish(&self, store: &mut Store) -> Result<(), Error> {
        for (name, value) in [
            (node::TX_RING, queues::reference(queues::TX_RING)),
            (node::RX_RING, queues::reference(queues::RX_RING)),
            (node::PORT, self.queues.port.number()),
            (node::RX_COPY, 1),
            (node::RX_NOTIFY, 1),
            (node::NO_CHECKSUM_OFFLOAD, 1),
        ] {
            write(store, name, value)?;
        }
        write(store, "state", State::Connected)
    }

    /// Reads the backend's state, and closes this end if that one is closing. Call it at each
    /// XenStore event, and drop the vif once it returns [`State::Closed`].
    pub fn follow_backend(&self, store: &mut Store) -> Result<State, Error> {
        let state = match store.read_as(&self.backend_state) {
            // The directory above a removed device is not this domain's to read.
            Err(error) if error.errno() == Some(xenstore_client::Errno::Denied) => None,
            state => state?,
        };
        match state {
            Some(State::Closing) => write(store, "state", State::Closed).map(|()| State::Closed),
            state => Ok(state.unwrap_or(State::Closed)),
        }
    }
}
