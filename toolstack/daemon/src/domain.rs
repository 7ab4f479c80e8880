//! Domains as Xen describes them to this Toolstack.

use xen_abi::{Class, Info, PAGE_SIZE, sys};
use xoar_api::DomainState;

use crate::Toolstack;
use crate::error::Result;

impl Toolstack {
    /// Every domain that Xen shows to this Toolstack.
    pub fn domains(&self) -> Result<Vec<Info>> {
        Ok(self.xen.domains().collect::<xen_abi::Result<_>>()?)
    }

    /// The same without a hypercall for each guest. [`roster::Roster`] says what is stale in it.
    pub fn roster(&self) -> Result<Vec<Info>> {
        Ok(self.roster.lock().refresh(&self.xen)?.values().copied().collect())
    }
}

pub fn state(info: &Info) -> DomainState {
    let crashed = info.shutdown_reason == sys::SHUTDOWN_crash;
    let states = [
        (sys::XOAR_STATE_dying, DomainState::Dying),
        (sys::XOAR_STATE_held, DomainState::Held),
        (sys::XOAR_STATE_upgrading, DomainState::Upgrading),
        (sys::XOAR_STATE_restarting, DomainState::Restarting),
        (
            sys::XOAR_STATE_shutdown,
            if crashed { DomainState::Crashed } else { DomainState::Shutdown },
        ),
        (sys::XOAR_STATE_paused, DomainState::Paused),
        (sys::XOAR_STATE_blocked, DomainState::Blocked),
    ];
    let found = states.into_iter().find(|(flag, _)| info.is(*flag));
    found.map_or(DomainState::Running, |(_, state)| state)
}

pub fn is_called(info: &Info, name_or_id: &str) -> bool {
    info.name() == name_or_id || name_or_id.parse() == Ok(info.domid)
}

pub fn is_driver(info: &Info) -> bool {
    matches!(info.class(), Class::NetBack | Class::BlkBack)
}

pub fn mib(pages: u64) -> u64 {
    (pages * PAGE_SIZE as u64) >> 20
}
