//! Requests to Kubernetes. So few are open at once that a burst of Guests does not flood it.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams};
use kube::core::{Request, Status, request};
use kube::{Client, Resource, ResourceExt};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::names::FINALIZER;

pub const MANAGER: &str = "xoar-fleet";
const AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    #[error("cannot reach Kubernetes: {0}")]
    Unreachable(String),
    #[error(transparent)]
    Request(#[from] request::Error),
    #[error("the object has changed")]
    Stale,
}

impl Error {
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    /// Whether the object was no longer as it had been read.
    pub fn is_stale(&self) -> bool {
        matches!(self, Self::Stale) || self.code() == Some(409)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// A kind of object that has a fixed path.
pub trait Kind: Resource<DynamicType = ()> + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + DeserializeOwned> Kind for K {}

pub struct Cluster {
    pub client: Client,
    turns: Semaphore,
}

fn at<K: Kind>(namespace: Option<&str>) -> Request {
    Request::new(K::url_path(&(), namespace))
}

pub fn if_found<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.code() == Some(404) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn now() -> String {
    xoar_api::word(Time(Timestamp::now()))
}

pub fn now_precisely() -> String {
    xoar_api::word(MicroTime(Timestamp::now()))
}

pub fn now_ms() -> u64 {
    Timestamp::now().as_millisecond().try_into().unwrap_or(0)
}

/// Makes `owner` the one whose deletion deletes an object.
pub fn owned_by<K: Kind>(owner: &K) -> Value {
    json!([{
        "apiVersion": K::api_version(&()), "kind": K::kind(&()),
        "name": owner.name_any(), "uid": owner.uid(), "controller": true,
    }])
}

pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

/// Whether it has the controller's finalizer.
pub fn is_held(object: &impl Resource) -> bool {
    object.finalizers().iter().any(|it| it == FINALIZER)
}

impl Cluster {
    pub fn new(client: Client) -> Self {
        Self { client, turns: Semaphore::new(AT_ONCE) }
    }

    async fn send<T: DeserializeOwned>(&self, request: hyper::Request<Vec<u8>>) -> Result<T> {
        let _turn = self.turns.acquire().await;
        match tokio::time::timeout(PATIENCE, Box::pin(self.client.request(request))).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(kube::Error::Api(status))) => Err(Error::Refused(status)),
            Ok(Err(error)) => Err(Error::Unreachable(error.to_string())),
            Err(_) => Err(Error::Unreachable("it does not answer".into())),
        }
    }

    /// Asks the server, whose answer is never stale as a watch's may be.
    pub async fn get<K: Kind>(&self, namespace: Option<&str>, name: &str) -> Result<Option<K>> {
        if_found(self.send(at::<K>(namespace).get(name, &GetParams::default())?).await)
    }

    pub async fn create<K: Kind>(&self, namespace: Option<&str>, mut object: Value) -> Result<K> {
        object["apiVersion"] = K::api_version(&()).into();
        object["kind"] = K::kind(&()).into();
        self.send(at::<K>(namespace).create(&PostParams::default(), object.to_string().into())?)
            .await
    }

    pub async fn patch<K: Kind>(
        &self,
        namespace: Option<&str>,
        name: &str,
        patch: Value,
    ) -> Result<K> {
        let (api, how) = (at::<K>(namespace), PatchParams::default());
        let request = match patch.get("status") {
            Some(_) => api.patch_subresource("status", name, &how, &Patch::Merge(patch)),
            None => api.patch(name, &how, &Patch::Merge(patch)),
        };
        self.send(request?).await
    }

    /// Patches an object only if it is still as it was read.
    pub async fn update<K: Kind>(&self, object: &K, mut patch: Value) -> Result<K> {
        patch["metadata"]["resourceVersion"] = object.resource_version().into();
        self.patch(object.meta().namespace.as_deref(), &object.name_any(), patch).await
    }

    /// Sets the metadata that the controller owns, and drops what it set earlier.
    pub async fn apply<K: Kind>(&self, name: &str, metadata: Value) -> Result<K> {
        let object =
            json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata});
        let how = PatchParams::apply(MANAGER).force();
        self.send(at::<K>(None).patch(name, &how, &Patch::Apply(object))?).await
    }

    /// Says whether there was such an object. No kubelet would end a grace period, so it gets none.
    pub async fn delete<K: Kind>(&self, namespace: Option<&str>, name: &str) -> Result<bool> {
        let request = at::<K>(namespace).delete(name, &DeleteParams::default().grace_period(0))?;
        Ok(if_found(self.send::<IgnoredAny>(request).await)?.is_some())
    }

    /// Adds the controller's finalizer or removes it. Returns the object if that has changed it.
    pub async fn hold<K: Kind>(&self, object: &K, holds: bool) -> Result<Option<K>> {
        if is_held(object) == holds {
            return Ok(None);
        }
        let mut finalizers = object.finalizers().to_vec();
        finalizers.retain(|it| it != FINALIZER);
        finalizers.extend(holds.then(|| FINALIZER.into()));
        self.update(object, json!({"metadata": {"finalizers": finalizers}})).await.map(Some)
    }
}
