//! What all parts of a running controller share.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Semaphore;

use crate::cluster::Cluster;
use crate::files::Files;
use crate::groups::Groups;
use crate::leader::Lead;
use crate::metrics::Metrics;
use crate::peer::Peer;
use crate::resources::{Guest, Host, Image, Node, Pod};
use crate::toolstack::Connect;
use crate::watches::Cache;

/// So many migrations and copies of images pass through the controller at once.
pub const TRANSFERS: usize = 32;

#[derive(Clone)]
pub struct Options {
    /// It has the hosts' Secrets, the controller's Lease, and the Pods that reserve room.
    pub namespace: String,
    /// No other controller may have the same.
    pub identity: String,
    /// The folder for the files of Images.
    pub cache: PathBuf,
    /// How often each host is asked for its guests. Everything else that waits is a multiple of it.
    pub poll: Duration,
    /// How long the other controllers wait for a leader that has fallen silent.
    pub lease: Duration,
}

impl Options {
    pub fn new(namespace: &str, identity: &str, cache: PathBuf) -> Self {
        let (poll, lease) = (Duration::from_secs(10), Duration::from_secs(30));
        Self { namespace: namespace.into(), identity: identity.into(), cache, poll, lease }
    }
}

pub struct Fleet {
    pub options: Options,
    pub cluster: Cluster,
    /// The requests for Hosts and Nodes have turns of their own. Behind a burst of Guests the
    /// Leases would come late, and Kubernetes would take hosts that answer for unreachable.
    pub kubelet: Cluster,
    pub connector: Arc<dyn Connect>,
    pub lead: Lead,
    pub metrics: Arc<Metrics>,
    pub files: Arc<Files>,
    pub guests: Cache<Guest>,
    pub hosts: Cache<Host>,
    pub images: Cache<Image>,
    pub nodes: Cache<Node>,
    pub pods: Cache<Pod>,
    pub groups: Groups,
    pub peers: Mutex<HashMap<String, Arc<Peer>>>,
    pub transfers: Semaphore,
    /// The owner of the Pods that reserve room. `kubectl drain` refuses a Pod that has none.
    pub owner: Value,
    pub busy: Arc<Mutex<HashSet<String>>>,
}

/// The sole use of something, until it is dropped.
pub struct Turn(Arc<Mutex<HashSet<String>>>, String);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.lock().unwrap().remove(&self.1);
    }
}

impl Fleet {
    pub fn namespace(&self) -> Option<&str> {
        Some(&self.options.namespace)
    }

    pub fn peer(&self, host: &str) -> Arc<Peer> {
        self.peers.lock().unwrap().entry(host.into()).or_default().clone()
    }

    /// Returns `None` while another task has that key.
    pub fn try_turn(&self, key: String) -> Option<Turn> {
        let is_free = self.busy.lock().unwrap().insert(key.clone());
        is_free.then(|| Turn(self.busy.clone(), key))
    }

    /// The wait for something that is under way.
    pub fn soon(&self) -> Duration {
        self.options.poll / 10
    }

    pub fn wake_guests_on(&self, host: &str) {
        self.guests.wake_all(|guest| guest.status.places().any(|place| place.host == host));
    }
}
