//! The two Pods that stand for a Guest. Neither ever runs.
//!
//! Its *claim* is in its own namespace, where it counts toward the quota, and is never scheduled.
//! Its *room* is in the controller's, and holds its place on a Node. A move has two rooms for a
//! while and still one claim, so a full quota stops no drain, and a drain frees no quota.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::{Value, json};

use super::look::Look;
use super::plan::Plan;
use crate::cluster::{Result, if_found, owned_by};
use crate::fleet::Fleet;
use crate::names::{self, FINALIZER, GROUP, HOST, HOSTNAME, JOINS};
use crate::resources::Pod;

/// All Guests with no group are in this one.
const UNTAGGED: &str = "none";
/// A room names up to so many of its group's Nodes, however large the group is.
const NAMED_NODES: usize = 8;
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// It passes the strictest of the Pod Security Standards.
fn placeholder(memory_mib: u64, disk_mib: u64) -> Value {
    let size = json!({"cpu": "0", "memory": format!("{memory_mib}Mi"), "ephemeral-storage": format!("{disk_mib}Mi")});
    json!({
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": false,
        "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "guest",
            "image": "placeholder.invalid/guest",
            "resources": {"requests": size, "limits": size},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    })
}

/// Whether a room names Nodes of its group. That those are full says nothing about the others.
pub fn joins(room: &Pod) -> bool {
    room.annotations().contains_key(JOINS)
}

/// Lets a room go. Its finalizer has kept its place taken, also after its eviction.
pub async fn release(fleet: &Fleet, room: &str) -> Result<()> {
    if fleet.cluster.delete::<Pod>(fleet.namespace(), room).await? {
        let patch = json!({"metadata": {"finalizers": null}});
        if_found(fleet.cluster.patch::<Pod>(fleet.namespace(), room, patch).await)?;
    }
    Ok(())
}

impl Look<'_> {
    pub fn room(&self, number: u64) -> Option<Arc<Pod>> {
        self.fleet.pods.get(self.fleet.namespace(), &self.id.room(number))
    }

    fn pod_metadata(&self, name: &str) -> Value {
        json!({"name": name, "labels": {names::GUEST: self.id.uid}, "annotations": {names::VM: self.id.vm}})
    }

    async fn create_pod(
        &self,
        namespace: Option<&str>,
        metadata: Value,
        spec: Value,
    ) -> Result<()> {
        let name = metadata["name"].as_str().unwrap_or_default().to_owned();
        match self
            .fleet
            .cluster
            .create::<Pod>(namespace, json!({"metadata": metadata, "spec": spec}))
            .await
        {
            Err(error) if !error.is_stale() => return Err(error),
            _ => self.fleet.pods.catch_up(namespace, &name, |_| true).await,
        }
        Ok(())
    }

    pub async fn claim(&self, plan: &Plan<'_>) -> Result<()> {
        if self.fleet.pods.get(self.namespace(), &self.id.claim()).is_some() {
            return Ok(());
        }
        let (mut metadata, mut spec) =
            (self.pod_metadata(&self.id.claim()), placeholder(plan.memory_mib, plan.disk_mib()));
        metadata["ownerReferences"] = owned_by(&self.guest);
        spec["schedulerName"] = "xoar-quota-only".into();
        self.create_pod(self.namespace(), metadata, spec).await
    }

    pub fn group(&self) -> String {
        names::group_tag(&self.guest).unwrap_or(UNTAGGED.into())
    }

    /// A host cannot migrate a guest to itself.
    fn shunned_hosts(&self) -> impl Iterator<Item = &String> {
        self.status.place.iter().map(|it| &it.host).chain(&self.status.avoid)
    }

    /// The affinity for some of the Nodes that its group has, unless none of those would do.
    fn own_nodes(&self, plan: &Plan<'_>) -> Option<Value> {
        if self.status.looks_further {
            return None;
        }
        let selector = plan.node_selector();
        let suits = |name: &str| {
            self.shunned_hosts().all(|host| host != names::host_of(name))
                && self.fleet.nodes.get(None, name).is_some_and(|node| {
                    !node.spec.unschedulable
                        && selector.iter().all(|(key, value)| node.labels().get(key) == Some(value))
                })
        };
        let nodes = self.fleet.groups.nodes_of(&self.group(), NAMED_NODES, suits);
        let term = |name| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        let terms = Vec::from_iter(nodes.iter().map(term));
        (!terms.is_empty())
            .then(|| json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}))
    }

    /// The affinity for any of the fleet's Nodes that has no other group.
    fn any_node(&self) -> Value {
        let group = self.group();
        let others = json!({"matchExpressions": [
            {"key": GROUP, "operator": "Exists"},
            {"key": GROUP, "operator": "NotIn", "values": [group]},
        ]});
        let own =
            json!({"labelSelector": {"matchLabels": {GROUP: group}}, "topologyKey": HOSTNAME});
        let not_on = |host| json!({"key": HOST, "operator": "NotIn", "values": [host]});
        let mut rules = vec![json!({"key": HOST, "operator": "Exists"})];
        rules.extend(self.shunned_hosts().map(not_on));
        json!({
            "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": rules}]}},
            "podAntiAffinity": {REQUIRED: [{"labelSelector": others, "topologyKey": HOSTNAME}]},
            // A group that spread over all Nodes would leave none for the next.
            "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [
                {"weight": 100, "podAffinityTerm": own},
            ]},
        })
    }

    /// Asks for a room. With a `node` it takes that one, where the guest is already.
    pub async fn create_room(
        &self,
        number: u64,
        plan: &Plan<'_>,
        node: Option<&str>,
    ) -> Result<()> {
        let mut metadata = self.pod_metadata(&self.id.room(number));
        metadata["labels"][GROUP] = json!(self.group());
        metadata["finalizers"] = json!([FINALIZER]);
        metadata["ownerReferences"] = self.fleet.owner.clone();

        let mut spec = placeholder(plan.memory_mib + plan.overhead_mib(), plan.disk_mib());
        spec["nodeSelector"] = json!(plan.node_selector());
        if node.is_some() {
            spec["nodeName"] = json!(node);
        } else if let Some(affinity) = self.own_nodes(plan) {
            (spec["affinity"], metadata["annotations"][JOINS]) = (affinity, json!(""));
        } else {
            spec["affinity"] = self.any_node();
        }
        // Kubernetes evicts no room from a silent host, where the guest may still be running.
        let outlasts = |key| json!({"key": key, "operator": "Exists", "effect": "NoExecute"});
        spec["tolerations"] = json!([
            {"key": names::TAINT, "operator": "Exists"},
            outlasts("node.kubernetes.io/not-ready"),
            outlasts("node.kubernetes.io/unreachable"),
            outlasts(names::OUT_OF_SERVICE),
        ]);
        self.create_pod(self.fleet.namespace(), metadata, spec).await
    }

    pub async fn release_old_rooms(&self) -> Result<()> {
        for number in (0..self.status.spare()).filter(|number| *number != self.status.room) {
            if self.room(number).is_some() {
                release(self.fleet, &self.id.room(number)).await?;
            }
        }
        Ok(())
    }
}
