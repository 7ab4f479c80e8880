//! A host's Nodes, of which each is a NetBack and a BlkBack. The controller is their kubelet.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::json;

use super::survey::Survey;
use crate::cluster::{Result, if_found, now, now_precisely, owned_by};
use crate::fleet::Fleet;
use crate::names::{self, OUT_OF_SERVICE};
use crate::peer::Peer;
use crate::resources::{Host, Node};

/// An annotation with a hash of a Node's labels and capacity, as the controller last set them.
const EDITION: &str = "fleet.xoar/edition";
const LEASES: Option<&str> = Some("kube-node-lease");
/// Kubernetes gives a Node 40 s or more, and a renewal comes with the first poll after this.
const RENEWAL: Duration = Duration::from_secs(15);

pub fn is_out_of_service(node: &Node) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE)
}

/// Makes the host's Nodes what the survey says, and returns their names.
pub async fn keep(
    fleet: &Fleet,
    host: &Host,
    survey: &Survey,
    guests: &[xoar_api::Guest],
) -> Result<Vec<String>> {
    let mut kept = Vec::new();
    for (netback, pool) in &survey.pairs {
        let name = names::node(&host.name_any(), netback);
        let bridges = survey.bridges.iter().filter(|it| it.backend == *netback);
        let bridges = bridges.filter(|it| it.name.ends_with(char::is_alphanumeric));
        let mut labels = host.labels().clone();
        labels.extend(bridges.map(|it| (names::bridge_label(&it.name), String::new())));
        labels.extend([
            (names::HOST.into(), host.name_any()),
            (
                names::HOSTNAME.into(),
                if name.len() < 64 { name.clone() } else { names::hash(&[&name], 32) },
            ),
            (names::NETBACK.into(), netback.clone()),
            (names::BLKBACK.into(), pool.backend.clone()),
        ]);
        let room = json!({
            "memory": format!("{}Mi", survey.memory_mib(guests)),
            "ephemeral-storage": format!("{}Mi", survey.disk_mib(pool)),
            "pods": survey.max_guests().to_string(),
        });
        let system = json!({"kubeletVersion": format!("xoar-{}", survey.info.xoar_version)});
        let status = json!({"capacity": room, "allocatable": room, "nodeInfo": system});
        let edition = names::hash(&[&json!([labels, status]).to_string()], 16);

        let node = fleet.nodes.get(None, &name);
        if node.is_none() {
            let node = json!({
                "metadata": {"name": name, "labels": {names::HOST: host.name_any()}, "ownerReferences": owned_by(host)},
                "spec": {"taints": [{"key": names::TAINT, "effect": "NoSchedule"}]},
            });
            fleet.kubelet.create::<Node>(None, node).await?;
        }
        if node.is_none_or(|node| node.annotations().get(EDITION) != Some(&edition)) {
            fleet.kubelet.patch::<Node>(None, &name, json!({"status": status})).await?;
            let metadata =
                json!({"name": name, "labels": labels, "annotations": {EDITION: edition}});
            fleet.kubelet.apply::<Node>(&name, metadata).await?;
            fleet.nodes.catch_up(None, &name, |it| it.annotations().contains_key(EDITION)).await;
        }
        kept.push(name);
    }
    for gone in host.status.nodes.iter().filter(|name| !kept.contains(name)) {
        fleet.kubelet.delete::<Node>(None, gone).await?;
    }
    Ok(kept)
}

/// The taint says that the power is off. On a host that answers it is untrue, and at that host's
/// next silence it would start second copies. A host that `has_returned` gets no stale look.
pub async fn put_in_service(fleet: &Fleet, nodes: &[String], has_returned: bool) -> Result<()> {
    for name in nodes {
        let node = match has_returned {
            true => fleet.kubelet.get::<Node>(None, name).await?.map(Into::into),
            false => fleet.nodes.get(None, name),
        };
        if let Some(node) = node.filter(|node| is_out_of_service(node)) {
            let taints =
                Vec::from_iter(node.spec.taints.iter().filter(|it| it.key != OUT_OF_SERVICE));
            fleet.kubelet.update(&*node, json!({"spec": {"taints": taints}})).await?;
            crate::log(format_args!("node {name}: its host answers, so it is in service again"));
        }
    }
    Ok(())
}

pub async fn set_ready(fleet: &Fleet, nodes: &[String], is_ready: bool) -> Result<()> {
    for node in nodes.iter().filter_map(|name| fleet.nodes.get(None, name)) {
        if node.status.get("Ready").is_some_and(|it| it.status == "True") != is_ready {
            let (status, reason) =
                if is_ready { ("True", "HostAnswers") } else { ("Unknown", "HostSilent") };
            let condition = json!({
                "type": "Ready", "status": status, "reason": reason,
                "lastHeartbeatTime": now(), "lastTransitionTime": now(),
            });
            let patch = json!({"status": {"conditions": [condition]}});
            fleet.kubelet.patch::<Node>(None, &node.name_any(), patch).await?;
        }
    }
    Ok(())
}

pub async fn renew_leases(fleet: &Fleet, peer: &Peer, nodes: &[String]) -> Result<()> {
    for (name, node) in nodes.iter().filter_map(|name| Some((name, fleet.nodes.get(None, name)?))) {
        if peer.known().renewed.get(name).is_some_and(|time| time.elapsed() < RENEWAL) {
            continue;
        }
        let lease = json!({
            "metadata": {"name": name, "ownerReferences": owned_by(&*node)},
            "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": now_precisely()},
        });
        if if_found(fleet.kubelet.patch::<Lease>(LEASES, name, lease.clone()).await)?.is_none() {
            fleet.kubelet.create::<Lease>(LEASES, lease).await?;
        }
        peer.known().renewed.insert(name.clone(), Instant::now());
    }
    Ok(())
}

pub async fn cordon(fleet: &Fleet, nodes: &[String]) -> Result<()> {
    for name in
        nodes.iter().filter(|it| fleet.nodes.get(None, it).is_some_and(|it| !it.spec.unschedulable))
    {
        fleet.kubelet.patch::<Node>(None, name, json!({"spec": {"unschedulable": true}})).await?;
    }
    Ok(())
}
