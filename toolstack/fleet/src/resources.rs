//! The fleet's resources, and the few fields of Kubernetes's own that the controller reads. It
//! holds every one of them in memory, so the other fields are dropped as they arrive.
//!
//! `configs/fleet/resources.yaml` has the schemas, which describe each field.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::{ClusterResourceScope, NamespaceResourceScope};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

pub const API_VERSION: &str = "fleet.xoar/v1";

macro_rules! resource {
    ($kind:ident, $group:literal, $plural:literal, $scope:ty, $spec:ty, $status:ty) => {
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default)]
        pub struct $kind {
            pub metadata: ObjectMeta,
            pub spec: $spec,
            pub status: $status,
        }

        impl kube::Resource for $kind {
            type DynamicType = ();
            type Scope = $scope;

            fn kind(_: &()) -> Cow<'_, str> {
                stringify!($kind).into()
            }
            fn group(_: &()) -> Cow<'_, str> {
                $group.into()
            }
            fn version(_: &()) -> Cow<'_, str> {
                "v1".into()
            }
            fn plural(_: &()) -> Cow<'_, str> {
                $plural.into()
            }
            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }
            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

/// Defines structs whose fields are in camel case, and have their default when they are missing.
macro_rules! fields {
    ($($item:item)+) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $item
    )+};
}

resource!(Host, "fleet.xoar", "hosts", ClusterResourceScope, HostSpec, HostStatus);
resource!(Image, "fleet.xoar", "images", ClusterResourceScope, ImageSpec, ImageStatus);
resource!(Guest, "fleet.xoar", "guests", NamespaceResourceScope, GuestSpec, GuestStatus);
resource!(Pod, "", "pods", NamespaceResourceScope, PodSpec, Conditions);
resource!(Node, "", "nodes", ClusterResourceScope, NodeSpec, Conditions);

fields! {
    pub struct HostSpec {
        pub address: String,
        pub secret: String,
    }

    pub struct HostStatus {
        pub state: String,
        pub message: String,
        pub machine: Option<String>,
        pub nodes: Vec<String>,
        pub strays: Vec<String>,
        /// The names of VMs by their Guests' UIDs. Only patches of single entries change it.
        #[serde(skip_serializing)]
        pub leftovers: BTreeMap<String, String>,
    }

    pub struct File {
        pub url: String,
        pub sha256: String,
    }

    pub struct ImageSpec {
        #[serde(flatten)]
        pub disk: File,
        pub format: Format,
        pub kernel: Option<File>,
        pub ramdisk: Option<File>,
        pub cmdline: String,
    }

    pub struct ImageStatus {
        pub state: String,
        pub message: String,
        /// An Image has one once all of its files have been fetched.
        pub size_bytes: Option<u64>,
    }

    pub struct GuestSpec {
        pub image: String,
        pub memory: String,
        pub vcpus: u64,
        pub disk: Option<String>,
        pub data_disks: Vec<String>,
        pub bridges: Option<Vec<String>>,
        pub group: Option<String>,
        pub node_selector: BTreeMap<String, String>,
        pub cmdline: String,
        pub user_data: Option<String>,
        pub ssh_keys: Vec<String>,
        pub disposable: bool,
    }

    pub struct GuestStatus {
        pub state: State,
        pub conditions: Vec<Condition>,
        pub address: Option<String>,
        /// Only this host may have the guest, and `target` while that is set.
        pub place: Option<Place>,
        pub target: Option<Place>,
        /// The Image as it was when the guest got its place.
        pub image: Option<Box<Source>>,
        /// Its disks hold data, and are never made anew.
        pub has_disks: bool,
        /// A host was silent at the end of its last move, so its own still keeps a note of that.
        pub has_note: bool,
        /// The number of the Pod that holds its place. Numbers only rise, so that no stale view of
        /// an earlier Pod is taken for a later one.
        pub room: u64,
        /// The Pod for its next move has the number `room + 1 + spares_dropped`.
        pub spares_dropped: u64,
        /// Its group's Nodes have not taken it, so its next room may go to any Node.
        pub looks_further: bool,
        /// This host has just failed it, and is tried again only if no other has room.
        pub avoid: Option<String>,
        pub restarts: u64,
        pub failures: u64,
        pub started_ms: Option<u64>,
        pub retry_ms: u64,
    }

    pub struct Place {
        pub host: String,
        pub node: String,
        pub netback: String,
        pub blkback: String,
    }

    pub struct Source {
        #[serde(flatten)]
        pub spec: ImageSpec,
        pub size_bytes: u64,
    }

    pub struct Condition {
        #[serde(rename = "type")]
        pub kind: String,
        pub status: String,
        pub reason: String,
        pub message: String,
        pub last_transition_time: Option<String>,
    }

    pub struct Conditions {
        pub conditions: Vec<Condition>,
    }

    pub struct PodSpec {
        pub node_name: Option<String>,
        pub node_selector: BTreeMap<String, String>,
    }

    pub struct NodeSpec {
        pub unschedulable: bool,
        pub taints: Vec<k8s_openapi::api::core::v1::Taint>,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Raw,
    Qcow2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum State {
    #[default]
    Pending,
    Invalid,
    Starting,
    Running,
    Migrating,
    /// It has a place, and does not run there.
    Stopped,
    /// Its host is silent, so it may be running or not.
    Unknown,
    Deleting,
}

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }
}

impl GuestStatus {
    pub fn spare(&self) -> u64 {
        self.room + 1 + self.spares_dropped
    }

    /// Where the guest may be.
    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.target.iter().chain(&self.place)
    }
}

impl ImageSpec {
    pub fn files(&self) -> impl Iterator<Item = (&File, Format)> {
        self.boot_files().map(|(_, file)| (file, Format::Raw)).chain([(&self.disk, self.format)])
    }

    /// Each comes with its key in a guest's config.
    pub fn boot_files(&self) -> impl Iterator<Item = (&'static str, &File)> {
        let files = [("kernel", &self.kernel), ("ramdisk", &self.ramdisk)];
        files.into_iter().filter_map(|(key, file)| Some((key, file.as_ref()?)))
    }
}
