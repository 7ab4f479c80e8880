//! What a kind of device gives the [`Bus`](crate::Bus).

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::ring::Start;

/// `backend/<kind>/<domid>/<number>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DeviceId {
    pub domid: u16,
    pub number: u32,
}

impl DeviceId {
    /// All ids of one domain's devices.
    pub fn all_of(domid: u16) -> RangeInclusive<Self> {
        Self { domid, number: 0 }..=Self { domid, number: u32::MAX }
    }

    /// The key of its port in a [`linux_agent::Poller`]. Keys from 2^48 on are no device's.
    pub fn key(self) -> u64 {
        u64::from(self.domid) << 32 | u64::from(self.number)
    }

    pub fn from_key(key: u64) -> Option<Self> {
        Some(Self { domid: (key >> 32).try_into().ok()?, number: key as u32 })
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.domid, self.number)
    }
}

/// The calls for one device come in the order `open`, `connect`, `disconnect`, `close`.
/// An error refuses the device, and the Toolstack finds its text in the `error` node.
///
/// A `Spec` or a `Link` may come from the recovery box in place of `spec` or `link`, so the
/// checks on them belong in `open` and `connect`.
pub trait Driver {
    /// `vif` or `vbd`.
    const KIND: &str;
    /// What the Toolstack asks for.
    type Spec: Clone + PartialEq + Serialize + DeserializeOwned;
    /// What the frontend offers: rings, ports and features.
    type Link: Clone + PartialEq + Serialize + DeserializeOwned;

    fn spec(&self, id: DeviceId, backend: &mut Nodes) -> Result<Self::Spec>;
    fn link(&self, frontend: &mut Nodes) -> Result<Self::Link>;

    /// Refuses a device that is new, and never one that is opened again after a restart.
    fn admit(&self, _: DeviceId, _: &Self::Spec) -> Result<()> {
        Ok(())
    }

    /// Claims what the device needs, and returns the nodes that announce its features.
    fn open(&mut self, id: DeviceId, spec: &Self::Spec) -> Result<Vec<(&'static str, String)>>;
    /// Maps the rings and binds the ports. Requests may be waiting already.
    fn connect(&mut self, id: DeviceId, link: &Self::Link, start: Start) -> Result<()>;
    /// Lets go of every page and port of the frontend.
    fn disconnect(&mut self, id: DeviceId);
    fn close(&mut self, id: DeviceId);
    /// The Toolstack has removed the device, which is closed. A frontend can have its device
    /// closed and opened again, but cannot cause this.
    fn forget(&mut self, _: DeviceId) {}
}

type Read<'a> = dyn FnMut(&str) -> Result<Option<String>, xenstore_client::Error> + 'a;

/// The XenStore directory of one end of a device.
pub struct Nodes<'a>(pub(crate) &'a mut Read<'a>);

impl Nodes<'_> {
    /// A node's value, if there is one. It has no control characters.
    pub fn optional<T: FromStr>(&mut self, name: &str) -> Result<Option<T>> {
        let value = (self.0)(name)?.map(|text| text.parse()).transpose();
        value.ok().with_context(|| format!("the XenStore node `{name}` has an invalid value"))
    }

    pub fn required<T: FromStr>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("the XenStore node `{name}` is missing"))
    }

    /// Whether a node is there and not 0.
    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.optional::<u32>(name)?.is_some_and(|value| value != 0))
    }
}
