//! Domains as Xen describes them. Xen is trusted.

use serde::{Deserialize, Serialize};
use xen_abi::{DomId, Info, PAGE_SIZE, sys};
use xoar_api::DomainState;

/// One domain, for all time. Xen gives a destroyed domain's id to a later one, but it never uses a
/// serial number twice in one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Domain {
    pub serial: u64,
    pub id: DomId,
}

impl From<&Info> for Domain {
    fn from(info: &Info) -> Self {
        Self { id: info.domid, serial: info.serial }
    }
}

/// The state that users are shown.
pub fn state(info: &Info) -> DomainState {
    let crashed = info.shutdown_reason == sys::SHUTDOWN_crash;
    let stopped = if crashed { DomainState::Crashed } else { DomainState::Shutdown };
    let states = [
        (sys::XOAR_STATE_dying, DomainState::Dying),
        (sys::XOAR_STATE_held, DomainState::Held),
        (sys::XOAR_STATE_upgrading, DomainState::Upgrading),
        (sys::XOAR_STATE_restarting, DomainState::Restarting),
        (sys::XOAR_STATE_shutdown, stopped),
        (sys::XOAR_STATE_paused, DomainState::Paused),
        (sys::XOAR_STATE_blocked, DomainState::Blocked),
    ];
    let found = states.into_iter().find(|(flag, _)| info.is(*flag));
    found.map_or(DomainState::Running, |(_, state)| state)
}

/// Whether the domain has neither shut down nor been destroyed.
pub fn is_live(info: &Info) -> bool {
    !info.is(sys::XOAR_STATE_shutdown | sys::XOAR_STATE_dying)
}

pub fn is_suspended(info: &Info) -> bool {
    info.is(sys::XOAR_STATE_shutdown) && info.shutdown_reason == sys::SHUTDOWN_suspend
}

pub fn is_paused(info: &Info) -> bool {
    info.is(sys::XOAR_STATE_paused)
}

pub fn is_called(info: &Info, name_or_id: &str) -> bool {
    info.name() == name_or_id || name_or_id.parse() == Ok(info.domid)
}

pub fn mib(pages: u64) -> u64 {
    (pages * PAGE_SIZE as u64) >> 20
}
