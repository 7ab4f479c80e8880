//! The controller's copy of each kind of object, and the queue of those that need a look.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::runtime::WatchStreamExt;
use kube::runtime::reflector::{ObjectRef, Store, store::Writer};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::cluster::Kind;
use crate::log;

pub trait Watched: Kind + Clone + Debug + Send + Sync + 'static {}
impl<K: Kind + Clone + Debug + Send + Sync + 'static> Watched for K {}

pub struct Cache<K: Watched> {
    pub store: Store<K>,
    queue: UnboundedSender<ObjectRef<K>>,
}

pub type Queue<K> = UnboundedReceiver<ObjectRef<K>>;

fn key<K: Watched>(namespace: Option<&str>, name: &str) -> ObjectRef<K> {
    let key = ObjectRef::new(name);
    match namespace {
        Some(namespace) => key.within(namespace),
        None => key,
    }
}

impl<K: Watched> Cache<K> {
    pub fn new() -> (Self, Writer<K>, Queue<K>) {
        let ((store, writer), (queue, waiting)) =
            (kube::runtime::reflector::store(), unbounded_channel());
        (Self { store, queue }, writer, waiting)
    }

    pub fn get(&self, namespace: Option<&str>, name: &str) -> Option<Arc<K>> {
        self.store.get(&key(namespace, name))
    }

    pub fn wake(&self, namespace: Option<&str>, name: &str) {
        let _ = self.queue.send(key(namespace, name));
    }

    pub fn wake_all(&self, is_meant: impl Fn(&K) -> bool) {
        for object in self.store.state_filter(is_meant) {
            let _ = self.queue.send(ObjectRef::from_obj(&*object));
        }
    }

    /// Waits a little for a write to show here, which spares the next look from repeating it.
    pub async fn catch_up(&self, namespace: Option<&str>, name: &str, shows: impl Fn(&K) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(2);
        while !self.get(namespace, name).is_some_and(|it| shows(&it)) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

pub enum Change<'a, K> {
    /// The earlier object is missing if this one is new.
    Written(Option<&'a K>, &'a K),
    Removed(&'a K),
    /// Anything may have changed.
    Listed,
}

/// Keeps a cache up to date, and tells of each change once it shows there.
pub async fn watch<K: Watched>(
    client: Client,
    label: &str,
    mut writer: Writer<K>,
    tell: impl Fn(Change<K>),
) {
    let (store, config) = (writer.as_reader(), watcher::Config::default());
    let config = if label.is_empty() { config } else { config.labels(label) };
    let events = watcher::watcher(Api::<K>::all(client), config).default_backoff().modify(|it| {
        let metadata = it.meta_mut();
        (metadata.managed_fields, metadata.owner_references) = (None, None);
        metadata
            .annotations
            .iter_mut()
            .for_each(|all| all.retain(|key, _| key.starts_with("fleet.xoar/")));
    });
    let mut events = std::pin::pin!(events);
    while let Some(event) = events.next().await {
        let event = match event {
            Ok(event) => event,
            Err(error) => {
                log(format_args!("cannot watch the {}: {error}", K::plural(&())));
                continue;
            }
        };
        let before = match &event {
            Event::Apply(object) => store.get(&ObjectRef::from_obj(object)),
            _ => None,
        };
        writer.apply_watcher_event(&event);
        match &event {
            Event::Apply(object) => tell(Change::Written(before.as_deref(), object)),
            Event::Delete(object) => tell(Change::Removed(object)),
            Event::InitDone => tell(Change::Listed),
            Event::Init | Event::InitApply(_) => {}
        }
    }
}
