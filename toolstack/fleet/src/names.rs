//! What the fleet's things are called in the cluster and on the hosts. Every name of a guest's
//! follows from its namespace and its UID, so a tenant cannot spell one that is another's.

use kube::ResourceExt;
use ring::digest::{SHA256, digest};

use crate::resources::{File, Format, Guest};

pub const FINALIZER: &str = "fleet.xoar/controller";
/// A Node's label, and a key for `kubectl drain --selector`.
pub const HOST: &str = "fleet.xoar/host";
pub const NETBACK: &str = "fleet.xoar/netback";
pub const BLKBACK: &str = "fleet.xoar/blkback";
/// A Pod's label, whose value is its Guest's UID.
pub const GUEST: &str = "fleet.xoar/guest";
pub const GROUP: &str = "fleet.xoar/group";
/// A Pod's annotation, whose value is [`Identity::vm`].
pub const VM: &str = "fleet.xoar/vm";
/// A room has this annotation if it can go only to Nodes that its group had already.
pub const JOINS: &str = "fleet.xoar/joins";
/// A Namespace's annotation, which lists the bridges that its Guests may name.
pub const BRIDGES: &str = "fleet.xoar/bridges";
/// Keeps other Pods off the fleet's Nodes.
pub const TAINT: &str = "fleet.xoar/guests";
pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const IMAGE_PREFIX: &str = "fleet-image-";
pub const DISK_PREFIX: &str = "fleet-disk-";
/// A VM's name has 63 bytes, with two underscores and 8 digits of the UID.
pub const MAX_NAMESPACE_AND_NAME: usize = 53;

/// Returns that many hexadecimal digits of a hash.
pub fn hash(parts: &[&str], digits: usize) -> String {
    hex::encode(digest(&SHA256, parts.join("\0").as_bytes()))[..digits].into()
}

/// One Guest, also after it has gone from the cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    /// `NAMESPACE_NAME_UID`. The audit log's questions by namespace depend on this form.
    pub vm: String,
    pub uid: String,
}

impl Identity {
    pub fn of(guest: &Guest) -> Self {
        let (uid, namespace) = (guest.uid().unwrap_or_default(), guest.namespace());
        Self { vm: format!("{}_{}_{uid:.8}", namespace.unwrap_or_default(), guest.name_any()), uid }
    }

    /// Every volume of the guest starts with this.
    pub fn disks(&self) -> String {
        format!("{DISK_PREFIX}{}-", hash(&[&self.vm, &self.uid], 22))
    }

    pub fn disk(&self, index: usize) -> String {
        format!("{}{index}", self.disks())
    }

    /// A locally administered MAC, which stays through restarts so that a DHCP lease does too.
    pub fn mac(&self, index: usize) -> String {
        let digits = hash(&[&self.uid, &index.to_string()], 10);
        (0..5).fold("02".into(), |mac, at| format!("{mac}:{}", &digits[2 * at..][..2]))
    }

    pub fn room(&self, number: u64) -> String {
        format!("{}.{number}", self.vm.replace('_', "."))
    }

    pub fn claim(&self) -> String {
        let (_, rest) = self.vm.split_once('_').unwrap_or_default();
        format!("guest-{}", rest.replace('_', "-"))
    }
}

/// Returns the namespace and the name of the Guest that a VM's name stands for.
pub fn guest_of(vm: &str) -> Option<(&str, &str)> {
    let [namespace, name, uid] = Vec::from_iter(vm.split('_'))[..] else { return None };
    (uid.len() == 8 && uid.bytes().all(|it| it.is_ascii_hexdigit())).then_some((namespace, name))
}

/// The tag that Xen sees. A group of the same name in another namespace has another.
pub fn group_tag(guest: &Guest) -> Option<String> {
    Some(hash(&[&guest.namespace()?, guest.spec.group.as_ref()?], 31))
}

/// Each BlkBack has its own copy, so that no guest boots what another group's BlkBack holds.
pub fn image_volume(file: &File, format: Format, blkback: &str) -> String {
    format!("{IMAGE_PREFIX}{}", hash(&[&file.sha256, &xoar_api::word(format), blkback], 24))
}

pub fn node(host: &str, netback: &str) -> String {
    format!("{host}.{netback}")
}

/// No NetBack's name has a dot.
pub fn host_of(node: &str) -> &str {
    node.rsplit_once('.').map_or(node, |(host, _)| host)
}

pub fn bridge_label(bridge: &str) -> String {
    format!("bridge.fleet.xoar/{bridge}")
}
