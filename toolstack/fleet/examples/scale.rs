//! Times the placing of 10,000 Guests on 200 hosts against a tenth of that, and reads the
//! controller's memory. The control plane and the controller are real. THE HOSTS ARE SIMULATED, and
//! answer at once. Their tables are in the controller's process, and count toward its memory.
//!
//! Usage: scale [--no-groups] [HOSTS...]. Each run has 50 Guests for each host, and a control plane
//! of its own. With `--no-groups` all Guests share their Nodes, and so are placed one at a time.

#[path = "../tests/support/mod.rs"]
mod support;

use std::collections::HashSet;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use support::plane::{self, Plane, object};
use support::simulated::Simulated;
use xoar_fleet::resources::{Guest, Node, State};

const GUESTS_FOR_A_HOST: usize = 50;
/// Each host is like `configs/hosts/fleet`. Each namespace has one constraint group.
const PAIRS: usize = 3;
const HOST_MIB: u64 = 256 << 10;
const GUESTS_IN_A_NAMESPACE: usize = 50;
/// The scheduler binds a burst of Pods at once, and then 50 a second. Its default burst of 100 would
/// give a small fleet a larger head start, so only 10,000 Guests get that many.
const GUESTS_FOR_A_FREE_BINDING: usize = 100;
/// The cost for each Guest may be this much higher in the large fleet.
const TOLERANCE: f64 = 1.2;
const PROGRAMS: [&str; 4] = ["etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager"];
const NODES_OF_ROOMS: &str = "get pods -n xoar-system -o jsonpath={.items[*].spec.nodeName}";

/// Is the controller's process, until its standard input ends.
async fn control(folder: &Path, hosts: usize) {
    let simulated = Simulated::default();
    (0..hosts).for_each(|host| simulated.add(&format!("host-{host}"), PAIRS, HOST_MIB));
    let client = plane::client(&folder.join("controller.conf")).await;
    let options = xoar_fleet::Options::new("xoar-system", "benchmark", folder.join("images"));
    let end = tokio::task::spawn_blocking(|| std::io::stdin().lines().count());
    let stop = async { drop(end.await) };
    xoar_fleet::run(client, Arc::new(simulated.clone()), options, Arc::default(), stop)
        .await
        .unwrap();
    let world = simulated.world();
    assert_eq!(world.faults, [""; 0]);
    assert_eq!(
        world.hosts.values().map(|it| it.vms.len()).sum::<usize>(),
        hosts * GUESTS_FOR_A_HOST
    );
}

/// Linux counts in hundredths of a second.
fn cpu_seconds(pid: &str) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", pid.trim())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}

fn peak_mib(pid: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let mut words = status.split_whitespace().skip_while(|word| *word != "VmHWM:");
    words.nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// Returns once `count` objects have been as wanted.
async fn await_count<K>(client: &kube::Client, count: usize, is_wanted: impl Fn(&K) -> bool)
where
    K: kube::Resource<DynamicType = ()>
        + Clone
        + std::fmt::Debug
        + serde::de::DeserializeOwned
        + Send
        + 'static,
{
    let objects = watcher(Api::<K>::all(client.clone()), Default::default()).default_backoff();
    let (mut objects, mut seen) = (std::pin::pin!(objects.applied_objects()), HashSet::new());
    while seen.len() < count {
        let next = tokio::time::timeout(Duration::from_secs(600), objects.next()).await;
        if let Ok(object) = next.expect("nothing has happened for ten minutes").unwrap()
            && is_wanted(&object)
            && seen.insert(object.uid())
            && seen.len() % 1000 == 0
        {
            eprintln!("{} of {count}", seen.len());
        }
    }
}

async fn measure(hosts: usize, group: Option<&str>) -> Value {
    let guests = hosts * GUESTS_FOR_A_HOST;
    let burst = format!("--kube-api-burst={}", guests.div_ceil(GUESTS_FOR_A_FREE_BINDING));
    let plane = Plane::start("fleet-scale", &[&burst]);
    let client = plane::client(&plane.folder.join("admin.conf")).await;
    let namespaces = guests.div_ceil(GUESTS_IN_A_NAMESPACE);
    plane.apply((0..namespaces).map(|it| object("Namespace", &format!("tenant-{it}"), json!({}))));
    plane.apply([plane::secret(), object("Image", "os", plane::serve(b"a disk").0)]);
    plane.apply((0..hosts).map(|it| plane::host(&format!("host-{it}"))));
    let mut controller = Command::new(std::env::current_exe().unwrap());
    controller.arg("control").arg(&plane.folder).arg(hosts.to_string()).stdin(Stdio::piped());
    let log = std::fs::File::create(plane.folder.join("controller.log")).unwrap();
    let mut controller = controller.stderr(log).spawn().unwrap();
    await_count(&client, hosts * PAIRS, |node: &Node| node.spec.taints.len() == 1).await;

    let pid = |name| std::fs::read_to_string(plane.folder.join(format!("{name}.pid"))).unwrap();
    let own = ("controller", controller.id().to_string());
    let pids =
        Vec::from_iter(PROGRAMS.map(|name| (name, pid(name))).into_iter().chain([own.clone()]));
    let (start, before) =
        (Instant::now(), Vec::from_iter(pids.iter().map(|it| cpu_seconds(&it.1))));
    let create = |number: usize| {
        let namespace = format!("tenant-{}", number / GUESTS_IN_A_NAMESPACE);
        let spec = json!({"image": "os", "memory": "1Gi", "disk": "10Gi", "group": group});
        let guest = object("Guest", &format!("{namespace}/guest-{number}"), spec).to_string();
        let api =
            kube::core::Request::new(format!("/apis/fleet.xoar/v1/namespaces/{namespace}/guests"));
        client.request::<serde::de::IgnoredAny>(
            api.create(&Default::default(), guest.into()).unwrap(),
        )
    };
    let created =
        stream::iter(0..guests).map(create).buffer_unordered(8).try_for_each(async |_| Ok(()));
    let running =
        await_count(&client, guests, |guest: &Guest| guest.status.state == State::Running);
    tokio::join!(async { created.await.unwrap() }, running);

    let mut result =
        json!({"hosts": hosts, "guests": guests, "seconds": start.elapsed().as_secs_f64()});
    result["controller_peak_mib"] = peak_mib(&own.1).into();
    let spent = Vec::from_iter(
        pids.iter().zip(before).map(|((name, pid), before)| (name, cpu_seconds(pid) - before)),
    );
    result["cpu_seconds"] = spent.iter().map(|it| it.1).sum::<f64>().into();
    spent.iter().for_each(|(name, seconds)| result["cpu_seconds_of"][name] = json!(seconds));
    let nodes = plane.kubectl(NODES_OF_ROOMS, &Value::Null).unwrap();
    result["nodes_used"] = HashSet::<&str>::from_iter(nodes.split(' ')).len().into();
    assert!(controller.wait().unwrap().success(), "see {}/controller.log", plane.folder.display());
    plane.stop();
    eprintln!("{result}");
    result
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if let [word, folder, hosts] = &arguments[..]
        && word == "control"
    {
        control(Path::new(folder), hosts.parse().unwrap()).await;
        return ExitCode::SUCCESS;
    }
    let (group, arguments) = match &arguments[..] {
        [option, rest @ ..] if option == "--no-groups" => (None, rest),
        all => (Some("all"), all),
    };
    let sizes = arguments.iter().map(|it| it.parse().expect("each argument is a number of hosts"));
    let mut runs = Vec::new();
    for hosts in if arguments.is_empty() { vec![20, 200] } else { sizes.collect() } {
        runs.push(measure(hosts, group).await);
    }
    let growth = |key| runs[runs.len() - 1][key].as_f64().unwrap() / runs[0][key].as_f64().unwrap();
    let keys = ["guests", "seconds", "cpu_seconds", "controller_peak_mib"];
    let ratios = Value::from_iter(keys.map(|key| (key, growth(key))));
    println!(
        "{:#}",
        json!({"hosts_are": "simulated", "control_plane_is": "real", "runs": runs, "growth": ratios})
    );
    if ["seconds", "controller_peak_mib"]
        .iter()
        .all(|key| growth(key) <= growth("guests") * TOLERANCE)
    {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: the time or the memory has grown faster than the fleet");
    ExitCode::FAILURE
}
