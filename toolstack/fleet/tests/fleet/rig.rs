//! One control plane with three simulated hosts of two Nodes each. The tests take turns at it,
//! since a controller serves the whole cluster, and each must leave nothing behind.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use xoar_fleet::metrics::Metrics;
use xoar_fleet::names::{self, DISK_PREFIX, Identity};
use xoar_fleet::resources::{Guest, Host, Node, Pod, State};
use xoar_fleet::toolstack::Error::NoAnswer;
use xoar_fleet::{Options, Stopped};

use crate::support::plane::{self, Plane, object};
use crate::support::simulated::{Simulated, World};

pub const HOSTS: [&str; 3] = ["alpha", "beta", "gamma"];
const DEADLINE: Duration = Duration::from_secs(120);

pub struct Rig {
    pub plane: Plane,
    pub simulated: Simulated,
    pub downloads: Arc<AtomicUsize>,
    runtime: Runtime,
    admin: kube::Client,
}

static RIG: LazyLock<Mutex<Rig>> = LazyLock::new(|| {
    let (plane, simulated, runtime) = (Plane::start("fleet", &[]), Simulated::default(), runtime());
    let admin = runtime.block_on(plane::client(&plane.folder.join("admin.conf")));
    let (mut image, downloads) = plane::serve(b"a disk");
    image["kernel"] = plane::serve(b"a kernel").0;
    let hosts = HOSTS.map(|name| {
        simulated.add(name, 2, 8 << 10);
        let mut host = plane::host(name);
        host["metadata"]["labels"] = json!({"rack": name});
        host
    });
    let namespaces = ["blue", "red"].map(|name| object("Namespace", name, json!({})));
    plane.apply(
        namespaces.into_iter().chain([plane::secret(), object("Image", "os", image)]).chain(hosts),
    );
    Mutex::new(Rig { plane, simulated, downloads, runtime, admin })
});

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

/// Waits for a test's turn, and starts a controller.
pub fn take() -> (MutexGuard<'static, Rig>, Controller) {
    let rig = RIG.lock().expect("an earlier test has failed");
    let controller = rig.controller();
    rig.await_nodes();
    (rig, controller)
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(40));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()))
}

/// Something that happens once, just after a step has taken effect and before its answer arrives.
/// A step is a request that changes a host, a Guest, a Pod or a Host.
#[derive(Default)]
pub struct Trap {
    armed: Mutex<Option<Armed>>,
    is_dead: AtomicBool,
    /// While this is set, no change to a Guest is answered, and `stalled` counts them.
    pub stalls_guests: AtomicBool,
    pub stalled: AtomicUsize,
}

struct Armed {
    steps: usize,
    counts_cluster: bool,
    /// Without one, the controller dies.
    action: Option<Box<dyn FnOnce() + Send>>,
}

impl Trap {
    fn step(&self, is_cluster: bool) {
        let mut armed = self.armed.lock().unwrap();
        let is_due = |it: &mut Armed| {
            it.steps -= usize::from(it.counts_cluster || !is_cluster);
            it.steps == 0
        };
        match armed.take_if(is_due).map(|it| it.action) {
            Some(Some(action)) => action(),
            Some(None) => self.is_dead.store(true, SeqCst),
            None => {}
        }
    }

    pub fn kill_after(&self, steps: usize) {
        *self.armed.lock().unwrap() = Some(Armed { steps, counts_cluster: true, action: None });
    }

    /// Counts only the requests to hosts.
    pub fn act_after(&self, steps: usize, action: impl FnOnce() + Send + 'static) {
        let action = Some(Box::new(action) as _);
        *self.armed.lock().unwrap() = Some(Armed { steps, counts_cluster: false, action });
    }

    pub fn has_sprung(&self) -> bool {
        self.armed.lock().unwrap().is_none()
    }

    /// Says whether it had not sprung.
    pub fn disarm(&self) -> bool {
        self.armed.lock().unwrap().take().is_some()
    }

    /// Nothing that the controller sends arrives any more.
    pub fn kill(&self) {
        self.is_dead.store(true, SeqCst);
    }
}

/// Dropping it kills it, with no chance to tidy up.
pub struct Controller {
    pub trap: Arc<Trap>,
    pub metrics: Arc<Metrics>,
    pub task: tokio::task::JoinHandle<Result<(), Stopped>>,
    runtime: Option<Runtime>,
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.trap.kill();
        self.runtime.take().unwrap().shutdown_timeout(DEADLINE);
    }
}

impl Rig {
    /// Each has the same identity, and so need not wait for the last one's Lease.
    pub fn controller(&self) -> Controller {
        self.controller_with("only", Duration::from_secs(600))
    }

    pub fn controller_with(&self, identity: &str, lease: Duration) -> Controller {
        let (runtime, trap, metrics) =
            (runtime(), Arc::<Trap>::default(), Arc::<Metrics>::default());
        let client = runtime.block_on(plane::client(&self.plane.folder.join("controller.conf")));
        let own = trap.clone();
        let watched = tower::service_fn(move |request: hyper::Request<kube::client::Body>| {
            let (client, trap, path) = (client.clone(), own.clone(), request.uri().path());
            let is_step =
                request.method() != "GET" && !path.contains("/leases") && !path.contains("/nodes");
            let stalls = is_step && path.contains("/guests/") && trap.stalls_guests.load(SeqCst);
            async move {
                if stalls {
                    trap.stalled.fetch_add(1, SeqCst);
                    std::future::pending::<()>().await;
                }
                let check = async || {
                    if trap.is_dead.load(SeqCst) {
                        std::future::pending().await
                    }
                };
                check().await;
                let response = client.send(request).await;
                if is_step {
                    trap.step(true);
                }
                check().await;
                response
            }
        });
        let (own, mut simulated) = (trap.clone(), self.simulated.clone());
        simulated.hook = Some(Arc::new(move |route, is_after| {
            if is_after && route.request_line().0 != "GET" {
                own.step(false);
            }
            if own.is_dead.load(SeqCst) { Err(NoAnswer("killed".into())) } else { Ok(()) }
        }));
        let options = Options::new("xoar-system", identity, self.plane.folder.join("images"));
        let (options, served) =
            (Options { poll: Duration::from_millis(200), lease, ..options }, metrics.clone());
        let task = runtime.spawn(async move {
            let client = kube::Client::new(watched, "default");
            xoar_fleet::run(client, Arc::new(simulated), options, served, std::future::pending())
                .await
        });
        Controller { trap, metrics, task, runtime: Some(runtime) }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.simulated.world()
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.plane.kubectl(arguments, &Value::Null).unwrap()
    }

    pub fn list<K>(&self) -> Vec<K>
    where
        K: kube::Resource<DynamicType = ()> + Clone + std::fmt::Debug + serde::de::DeserializeOwned,
    {
        let api = Api::<K>::all(self.admin.clone());
        self.runtime.block_on(api.list(&ListParams::default())).unwrap().items
    }

    pub fn await_nodes(&self) {
        let is_open = |it: &Node| {
            it.spec.taints.iter().all(|it| it.key == names::TAINT || it.effect != "NoSchedule")
        };
        wait_until("the Nodes", || {
            self.list::<Node>().iter().filter(|it| is_open(it)).count() == 2 * HOSTS.len()
        });
    }

    fn guests<'a>(&self, name: &'a str) -> (Api<Guest>, &'a str) {
        let (namespace, name) = name.split_once('/').unwrap();
        (Api::namespaced(self.admin.clone(), namespace), name)
    }

    /// `name` is `NAMESPACE/NAME`, and `spec` has what differs from a small Guest's.
    pub fn try_create(&self, name: &str, spec: Value) -> kube::Result<Guest> {
        let mut guest = object("Guest", name, json!({"image": "os", "memory": "256Mi"}));
        spec.as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| guest["spec"][key] = value.clone());
        let url =
            format!("/apis/fleet.xoar/v1/namespaces/{}/guests", name.split('/').next().unwrap());
        let request =
            kube::core::Request::new(url).create(&Default::default(), guest.to_string().into());
        self.runtime.block_on(self.admin.request(request.unwrap()))
    }

    pub fn create(&self, name: &str, spec: Value) {
        self.try_create(name, spec).unwrap();
    }

    pub fn guest(&self, name: &str) -> Option<Guest> {
        let (api, name) = self.guests(name);
        self.runtime.block_on(api.get_opt(name)).unwrap()
    }

    pub fn patch(&self, name: &str, patch: Value) -> kube::Result<Guest> {
        let (api, name) = self.guests(name);
        self.runtime.block_on(api.patch(name, &PatchParams::default(), &Patch::Merge(patch)))
    }

    pub fn delete(&self, name: &str) {
        let (api, name) = self.guests(name);
        self.runtime.block_on(api.delete(name, &DeleteParams::default())).unwrap();
    }

    /// Does to a Guest's room what a drain does.
    pub fn evict(&self, guest: &Guest) {
        let api =
            Api::<k8s_openapi::api::core::v1::Pod>::namespaced(self.admin.clone(), "xoar-system");
        let room = Identity::of(guest).room(guest.status.room);
        self.runtime.block_on(api.evict(&room, &Default::default())).unwrap();
    }

    /// Returns the Guest once it gives that reason, and the message that goes with it.
    #[track_caller]
    pub fn await_reason(&self, name: &str, reason: &str) -> (Guest, String) {
        wait_for(&format!("{name} to say {reason}"), || {
            let guest = self.guest(name)?;
            let message =
                guest.status.conditions.first().filter(|it| it.reason == reason)?.message.clone();
            Some((guest, message))
        })
    }

    /// Returns the Guest if it runs, with one room that is not evicted, and its claim.
    pub fn settled(&self, name: &str) -> Option<Guest> {
        let guest = self.guest(name).filter(|it| {
            it.status.state == State::Running && it.status.address.is_some() && !it.status.has_note
        })?;
        let mut pods = self.list::<Pod>();
        pods.retain(|pod| pod.labels().get(names::GUEST) == guest.metadata.uid.as_ref());
        let node = guest.status.place.as_ref().map(|it| &it.node);
        let is_settled = pods.len() == 2
            && pods.iter().all(|it| it.metadata.deletion_timestamp.is_none())
            && pods.iter().any(|it| it.spec.node_name.as_ref() == node);
        is_settled.then_some(guest)
    }

    #[track_caller]
    pub fn await_running(&self, name: &str) -> Guest {
        wait_for(&format!("{name} to run"), || self.settled(name))
    }

    /// Checks that the hosts have exactly this of the Guest: one running VM and its disks, where its
    /// status says. Returns the numbers that stand for the VM's boot and for the disks' data.
    #[track_caller]
    pub fn only_copy(&self, guest: &Guest) -> (u64, Vec<u64>) {
        let (world, id, place) =
            (self.world(), Identity::of(guest), guest.status.place.as_ref().unwrap());
        assert_eq!(world.faults, [""; 0]);
        for (name, host) in &world.hosts {
            let (is_home, disks) = (*name == place.host, id.disks());
            let disks = host.volumes.keys().filter(|(_, name)| name.starts_with(&disks)).count();
            assert_eq!(
                disks,
                if is_home { 1 + guest.spec.data_disks.len() } else { 0 },
                "on {name}"
            );
            assert_eq!(host.vms.contains_key(&id.vm), is_home, "on {name}");
            assert!(host.moves.values().all(|it| it.0 != id.vm), "on {name}: {:?}", host.moves);
        }
        let (host, vm) = (&world.hosts[&place.host], &world.hosts[&place.host].vms[&id.vm]);
        assert!(vm.runs && vm.netback == place.netback && vm.disks[0].0 == place.blkback);
        (vm.boot, vm.disks.iter().map(|disk| host.volumes[disk].1).collect())
    }

    pub fn await_silence(&self, host: &str) {
        let is_silent = |it: &Host| it.name_any() == host && it.status.state == "Silent";
        wait_until("the silence to show", || self.list::<Host>().iter().any(is_silent));
    }

    pub fn await_no_leftovers(&self) {
        wait_until("the leftovers to go", || {
            self.list::<Host>().iter().all(|it| it.status.leftovers.is_empty())
        });
    }

    /// Deletes every Guest, and checks that nothing is left of any.
    #[track_caller]
    pub fn clear(&self) {
        for guest in
            self.list::<Guest>().iter().filter(|it| it.metadata.deletion_timestamp.is_none())
        {
            self.delete(&format!("{}/{}", guest.namespace().unwrap(), guest.name_any()));
        }
        wait_until("the Guests to go", || self.list::<Guest>().is_empty());
        wait_until("the Pods to go", || self.list::<Pod>().is_empty());
        self.await_no_leftovers();
        let world = self.world();
        assert_eq!(world.faults, [""; 0]);
        for (name, host) in &world.hosts {
            let has_disk = host.volumes.keys().any(|(_, name)| name.starts_with(DISK_PREFIX));
            assert!(host.vms.is_empty() && host.moves.is_empty() && !has_disk, "on {name}");
        }
    }
}

pub fn host_of(guest: &Guest) -> String {
    guest.status.place.clone().unwrap().host
}
