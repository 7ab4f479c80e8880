//! Starts the controller's parts once it leads, and says which change wakes which of them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::controller::{Action, Config, applier};
use kube::{Client, ResourceExt};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::cluster::{self, Cluster, is_deleted, owned_by};
use crate::files::Files;
use crate::fleet::{Fleet, Options, TRANSFERS};
use crate::leader::{Election, Lead};
use crate::metrics::Metrics;
use crate::peer::Reach;
use crate::resources::{Guest, Image, Node, Pod};
use crate::toolstack::Connect;
use crate::watches::{Cache, Change, Queue, Watched, watch};
use crate::{guest, host, images, log, names};

/// So many Guests are looked at side by side. Long work takes only [`TRANSFERS`] of these turns.
const GUESTS_AT_ONCE: u16 = 256;
const IMAGES_AT_ONCE: u16 = 8;

#[derive(Debug, thiserror::Error)]
pub enum Stopped {
    #[error("this controller has lost the lead")]
    Deposed,
    #[error("cannot use the folder {0}: {1}; name another with --cache")]
    Cache(std::path::PathBuf, std::io::Error),
    #[error("there is no namespace {0}; apply the fleet's manifests")]
    NoNamespace(String),
    #[error("{0}; are the fleet's manifests applied?")]
    Cluster(#[from] cluster::Error),
    #[error("a part of the controller has ended")]
    Broken,
}

/// Waits for the lead, and runs the fleet until `stop` is ready or the lead is lost.
pub async fn run(
    client: Client,
    connector: Arc<dyn Connect>,
    options: Options,
    metrics: Arc<Metrics>,
    stop: impl Future<Output = ()>,
) -> Result<(), Stopped> {
    let Options { namespace, identity, lease, .. } = &options;
    let (mut stop, cluster) = (std::pin::pin!(stop), Cluster::new(client.clone()));
    let home = cluster.get::<Namespace>(None, namespace).await?;
    let home = home.ok_or_else(|| Stopped::NoNamespace(namespace.clone()))?;
    let mut election = Election::new(client, namespace, identity, *lease);
    tokio::select! {
        () = election.win() => log(format_args!("{identity} leads the fleet")),
        () = &mut stop => return Ok(()),
    }
    metrics.leader.set(1);
    let work = lead(cluster, &home, connector, options, metrics.clone(), election.lead.clone());
    let outcome = tokio::select! {
        () = election.keep() => Err(Stopped::Deposed),
        stopped = work => Err(stopped),
        () = stop => Ok(()),
    };
    metrics.leader.set(0);
    let _ = tokio::time::timeout(std::time::Duration::from_secs(5), election.resign()).await;
    outcome
}

async fn lead(
    cluster: Cluster,
    home: &Namespace,
    connector: Arc<dyn Connect>,
    options: Options,
    metrics: Arc<Metrics>,
    lead: Lead,
) -> Stopped {
    let files = match Files::open(options.cache.clone()) {
        Ok(files) => Arc::new(files),
        Err(error) => return Stopped::Cache(options.cache, error),
    };
    let (guests, guest_writer, guest_queue) = Cache::new();
    let (hosts, host_writer, host_queue) = Cache::new();
    let (images, image_writer, image_queue) = Cache::new();
    let ((nodes, node_writer, _), (pods, pod_writer, _)) = (Cache::new(), Cache::new());
    let fleet = Arc::new(Fleet {
        options,
        kubelet: Cluster::new(cluster.client.clone()),
        cluster,
        connector,
        lead,
        metrics,
        files,
        guests,
        hosts,
        images,
        nodes,
        pods,
        groups: Default::default(),
        peers: Default::default(),
        transfers: Semaphore::new(TRANSFERS),
        owner: owned_by(home),
        busy: Default::default(),
    });

    // Dropping this ends them all.
    let mut parts = JoinSet::new();
    macro_rules! watch {
        ($label:expr, $writer:expr, $tell:expr) => {{
            let (client, fleet) = (fleet.cluster.client.clone(), fleet.clone());
            parts.spawn(watch(client, $label, $writer, move |change| $tell(&fleet, change)));
        }};
    }
    watch!("", guest_writer, |fleet: &Fleet, change| wake_on_edit(&fleet.guests, &change));
    watch!("", host_writer, |fleet: &Fleet, change| wake_on_edit(&fleet.hosts, &change));
    watch!("", image_writer, image_changed);
    watch!(names::HOST, node_writer, node_changed);
    watch!(names::GUEST, pod_writer, pod_changed);
    // An object that a cache lacks must be one that the cluster lacks.
    let _ = tokio::join!(
        fleet.guests.store.wait_until_ready(),
        fleet.hosts.store.wait_until_ready(),
        fleet.images.store.wait_until_ready(),
        fleet.nodes.store.wait_until_ready(),
        fleet.pods.store.wait_until_ready(),
    );
    // A cache is ready a moment before its watch tells of that.
    fleet.groups.note_all(&fleet.pods);

    parts.spawn(serve(&fleet, &fleet.guests, guest_queue, GUESTS_AT_ONCE, guest::reconcile));
    // A silent host takes long to be given up, so each has a turn of its own.
    parts.spawn(serve(&fleet, &fleet.hosts, host_queue, 0, host::reconcile));
    parts.spawn(serve(&fleet, &fleet.images, image_queue, IMAGES_AT_ONCE, images::reconcile));
    parts.spawn(async move {
        loop {
            guest::clear_orphans(&fleet);
            fleet.groups.end_long_turns(&fleet.guests);
            images::tidy_cache(&fleet).await;
            count(&fleet);
            tokio::time::sleep(fleet.options.poll).await;
        }
    });
    parts.join_next().await;
    Stopped::Broken
}

/// Calls `reconcile` for each object in the queue, and never twice at once for the same.
fn serve<K: Watched, F: Future<Output = cluster::Result<Action>> + Send + 'static>(
    fleet: &Arc<Fleet>,
    cache: &Cache<K>,
    mut queue: Queue<K>,
    at_once: u16,
    reconcile: fn(Arc<K>, Arc<Fleet>) -> F,
) -> impl Future<Output = ()> + use<K, F> {
    let retry = |object: Arc<K>, error: &cluster::Error, fleet: Arc<Fleet>| {
        if error.is_stale() {
            return Action::requeue(fleet.soon());
        }
        log(format_args!("{} {}: {error}", K::kind(&()), object.name_any()));
        fleet.metrics.errors.with_label_values(&[K::kind(&())]).inc();
        Action::requeue(fleet.options.poll)
    };
    let queue = stream::poll_fn(move |context| queue.poll_recv(context)).map(Ok::<_, Infallible>);
    let (start, config) = (move |it, fleet| reconcile(it, fleet).boxed(), Config::default());
    applier(start, retry, fleet.clone(), cache.store.clone(), queue, config.concurrency(at_once))
        .for_each(|_| std::future::ready(()))
}

/// The controller's own writes to a status wake nothing.
fn wake_on_edit<K: Watched>(cache: &Cache<K>, change: &Change<K>) {
    let edition = |it: &K| (it.uid(), it.meta().generation, is_deleted(it), it.labels().clone());
    match *change {
        Change::Written(before, now) if before.map(edition) != Some(edition(now)) => {
            cache.wake(now.meta().namespace.as_deref(), &now.name_any());
        }
        Change::Listed => cache.wake_all(|_| true),
        _ => {}
    }
}

fn image_changed(fleet: &Fleet, change: Change<Image>) {
    wake_on_edit(&fleet.images, &change);
    let waits = |guest: &Guest| guest.status.place.is_none();
    match change {
        Change::Written(_, image) | Change::Removed(image) => {
            let name = image.name_any();
            fleet.guests.wake_all(|guest| waits(guest) && guest.spec.image == name);
        }
        Change::Listed => fleet.guests.wake_all(waits),
    }
}

fn node_changed(fleet: &Fleet, change: Change<Node>) {
    if let Change::Written(_, node) = change
        && host::is_out_of_service(node)
    {
        fleet.wake_guests_on(names::host_of(&node.name_any()));
    }
}

fn pod_changed(fleet: &Fleet, change: Change<Pod>) {
    match change {
        Change::Written(_, pod) => fleet.groups.note(pod, true, &fleet.guests),
        Change::Removed(pod) => fleet.groups.note(pod, false, &fleet.guests),
        Change::Listed => fleet.groups.note_all(&fleet.pods),
    }
    let pod = match change {
        // The controller has just made it, and nothing has become of it yet.
        Change::Written(None, _) => return,
        Change::Written(_, pod) | Change::Removed(pod) => pod,
        Change::Listed => return fleet.guests.wake_all(|_| true),
    };
    if let Some((namespace, name)) =
        pod.annotations().get(names::VM).and_then(|vm| names::guest_of(vm))
    {
        fleet.guests.wake(Some(namespace), name);
    }
}

fn count(Fleet { metrics, guests, hosts, peers, .. }: &Fleet) {
    let mut states = BTreeMap::new();
    guests.store.state().iter().for_each(|it| *states.entry(it.status.state).or_default() += 1);
    for gauge in [&metrics.guests, &metrics.host_up, &metrics.certificate_expiry] {
        gauge.reset();
    }
    for (state, count) in states {
        metrics.guests.with_label_values(&[xoar_api::word(state)]).set(count);
    }
    let mut peers = peers.lock().unwrap();
    peers.retain(|host, _| hosts.get(None, host).is_some());
    for (host, peer) in &*peers {
        let known = peer.known();
        metrics.host_up.with_label_values(&[host]).set(matches!(known.reach, Reach::Up(_)).into());
        if let Some(end) = known.certificate_expires_s {
            metrics.certificate_expiry.with_label_values(&[host]).set(end.cast_signed());
        }
    }
}
