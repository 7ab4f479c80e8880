//! NetBack's NICs, whether it drives them itself or a NIC VM does.

use std::time::Duration;

use anyhow::{Result, bail};
use nic::Adapter;
use nic::connection::Word;
use xen_abi::{DOMID_SELF, DomId};

use crate::nic_vm::NicVm;
use crate::uplink::Line;

pub enum Nics {
    /// There may be none.
    Own(Adapter),
    InNicVm(NicVm),
}

impl Nics {
    /// Call it before the snapshot.
    pub fn find(settings: &vm_settings::NetBack, workers: usize) -> Result<Self> {
        let has_uplink = settings.bridges.iter().any(|bridge| bridge.uplink);
        let count = settings.nics.max(has_uplink.into());
        Ok(match settings.nic_vm {
            Some(domid) => Self::InNicVm(NicVm::new(domid, workers)?),
            None => Self::Own(Adapter::find(count, &settings.bridges, workers)?),
        })
    }

    /// Call it after the snapshot.
    pub fn resume(&mut self, now: Duration) -> Result<()> {
        match self {
            Self::Own(adapter) => adapter.resume(),
            Self::InNicVm(vm) => vm.recall(now),
        }
    }

    /// The VM whose rollback resets them.
    pub fn holder(&self) -> DomId {
        match self {
            Self::Own(_) => DOMID_SELF,
            Self::InNicVm(vm) => vm.domid,
        }
    }

    pub fn raise_mtu(&self, mtu: u16) -> Result<()> {
        match self {
            Self::Own(adapter) if adapter.count() == 0 => bail!("this NetBack has no NIC"),
            Self::Own(adapter) => adapter.raise_mtu(mtu),
            Self::InNicVm(vm) => vm.raise_mtu(mtu),
        }
    }

    /// Changes whenever each worker must get a new [`Self::line`].
    pub fn generation(&self) -> u32 {
        match self {
            Self::Own(adapter) => adapter.bond.path(),
            Self::InNicVm(vm) => vm.header().is_some().into(),
        }
    }

    pub fn line(&self, worker: usize) -> Result<Option<Line>> {
        Ok(match self {
            Self::Own(adapter) => adapter.socket()?.map(Line::Socket),
            Self::InNicVm(vm) => vm.take_connection(worker).map(Line::Pipes),
        })
    }

    /// How much longer guests' packets wait for a NIC VM that is away.
    pub fn patience(&self, now: Duration) -> Option<Duration> {
        match self {
            Self::Own(_) => None,
            Self::InNicVm(vm) => vm.patience(now),
        }
    }

    /// A bond's path, if the wire has yet to be told of it.
    pub fn unannounced(&self) -> Option<u32> {
        let (path, announced) = match self {
            Self::Own(adapter) => (adapter.bond.path(), adapter.bond.announced()),
            Self::InNicVm(vm) => {
                vm.header().map(|it| (it.get(Word::Path), it.get(Word::Announced)))?
            }
        };
        (path != announced && path != 0).then_some(path)
    }

    pub fn set_announced(&self, path: u32) {
        match self {
            Self::Own(adapter) => adapter.bond.set_announced(path),
            Self::InNicVm(vm) => vm.header().iter().for_each(|it| it.set(Word::Announced, path)),
        }
    }
}
