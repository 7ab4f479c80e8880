//! Lets one of several controllers act, by a Lease. No two machines' clocks are compared: the
//! others take the Lease once they have seen it unchanged for its whole duration, and its holder
//! stops after two thirds of that.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::cluster::{Cluster, MANAGER, Result, now_precisely};
use crate::log;

/// Until when this controller may act.
#[derive(Clone, Default)]
pub struct Lead(Arc<Mutex<Option<Instant>>>);

impl Lead {
    fn left(&self) -> Duration {
        let until = *self.0.lock().unwrap();
        until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    pub fn is_held(&self) -> bool {
        !self.left().is_zero()
    }
}

pub struct Election {
    /// It has turns of its own, so that no burst of work delays a renewal.
    cluster: Cluster,
    namespace: String,
    identity: String,
    duration: Duration,
    /// The Lease's version, and when that was first seen.
    seen: Option<(Option<String>, Instant)>,
    pub lead: Lead,
}

impl Election {
    pub fn new(client: Client, namespace: &str, identity: &str, duration: Duration) -> Self {
        let (cluster, namespace, identity) =
            (Cluster::new(client), namespace.into(), identity.into());
        Self { cluster, namespace, identity, duration, seen: None, lead: Lead::default() }
    }

    /// Takes or renews the Lease, unless another holds it.
    async fn attempt(&mut self) -> Result<()> {
        let (start, namespace) = (Instant::now(), Some(self.namespace.as_str()));
        let spec = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": self.duration.as_secs(),
            "renewTime": now_precisely(),
        });
        match self.cluster.get::<Lease>(namespace, MANAGER).await? {
            None => {
                let lease = json!({"metadata": {"name": MANAGER}, "spec": spec});
                self.cluster.create::<Lease>(namespace, lease).await?
            }
            Some(lease) => {
                let version = lease.resource_version();
                self.seen.take_if(|(seen, _)| *seen != version);
                let (_, since) = self.seen.get_or_insert((version, Instant::now()));
                let held = lease.spec.clone().unwrap_or_default();
                let seconds = held.lease_duration_seconds.unwrap_or(0).unsigned_abs();
                if held.holder_identity.is_some_and(|holder| holder != self.identity)
                    && since.elapsed() < Duration::from_secs(seconds.into())
                {
                    *self.lead.0.lock().unwrap() = None;
                    return Ok(());
                }
                self.cluster.update(&lease, json!({"spec": spec})).await?
            }
        };
        *self.lead.0.lock().unwrap() = Some(start + self.duration * 2 / 3);
        Ok(())
    }

    async fn attempt_and_tell(&mut self) {
        if let Err(error) = self.attempt().await {
            log(format_args!("cannot take the Lease {}/{MANAGER}: {error}", self.namespace));
        }
    }

    pub async fn win(&mut self) {
        self.attempt_and_tell().await;
        while !self.lead.is_held() {
            tokio::time::sleep(self.duration / 10).await;
            self.attempt_and_tell().await;
        }
    }

    /// Returns when the lead is lost.
    pub async fn keep(&mut self) {
        while self.lead.is_held() {
            let _ = tokio::time::timeout(self.lead.left(), async {
                tokio::time::sleep(self.duration / 10).await;
                self.attempt_and_tell().await;
            })
            .await;
        }
    }

    /// Spares the next controller its wait.
    pub async fn resign(&mut self) -> Result<()> {
        *self.lead.0.lock().unwrap() = None;
        let lease = self.cluster.get::<Lease>(Some(&self.namespace), MANAGER).await?;
        let holder = lease.as_ref().and_then(|it| it.spec.as_ref()?.holder_identity.clone());
        if let Some(lease) = lease.filter(|_| holder.as_ref() == Some(&self.identity)) {
            self.cluster.update(&lease, json!({"spec": {"holderIdentity": null}})).await?;
        }
        Ok(())
    }
}
