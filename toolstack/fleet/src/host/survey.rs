//! Asks a host what it has, and works out how much of it Guests can have.

use xoar_api::{Bridge, Caller, HostInfo, Pool, Role, Route, Service, Volume, VolumeQuery};

use crate::line::Line;
use crate::names::{self, DISK_PREFIX};
use crate::toolstack::{Error::Unfit, Result};

/// Xen's own tables take less than this part of the memory, and the Movers less than the rest.
const XENS_PART: u64 = 32;
const KEPT_MIB: u64 = 256;
/// Capacities are rounded down to this, so that small changes leave the Nodes alone.
const STEP_MIB: u64 = 64;

pub struct Survey {
    pub caller: Caller,
    pub info: HostInfo,
    /// Each is a NetBack, and the pool of a BlkBack.
    pub pairs: Vec<(String, Pool)>,
    pub bridges: Vec<Bridge>,
    pub volumes: Vec<Volume>,
}

impl Survey {
    pub fn of(line: &Line) -> Result<Self> {
        let caller: Caller = line.call(Route::Caller)?;
        if caller.role != Role::Operator {
            let (role, fix) = (caller.role.clients(), "xoar credential issue --operator");
            return Err(Unfit(format!("its certificate is for {role}; make one with `{fix}`")));
        }
        let info: HostInfo = line.call(Route::Host)?;
        let services: Vec<Service> = line.call(Route::Services)?;
        let is_own =
            |it: &Service| it.class == "netback" && it.delegated_to.contains(&info.toolstack);
        let mut netbacks = Vec::from_iter(services.into_iter().filter(is_own).map(|it| it.name));
        let mut pools: Vec<Pool> = line.call(Route::Pools(VolumeQuery::default()))?;
        netbacks.sort();
        pools.sort_by(|a, b| a.backend.cmp(&b.backend));
        let pairs = Vec::from_iter(netbacks.into_iter().zip(pools));
        if pairs.is_empty() {
            return Err(Unfit("its Toolstack needs a NetBack, and a BlkBack with a pool".into()));
        }
        Ok(Self {
            caller,
            info,
            pairs,
            bridges: line.call(Route::Bridges)?,
            volumes: line.volumes()?,
        })
    }

    /// Each pair gets an even share of what the host and its administrator's guests leave.
    pub fn memory_mib(&self, guests: &[xoar_api::Guest]) -> u64 {
        let memory = self.info.memory;
        let hosts = memory.service_kib + memory.snapshot_kib + memory.boot_kib + memory.image_kib;
        let left = (memory.total_kib - memory.total_kib / XENS_PART).saturating_sub(hosts) >> 10;
        let left =
            left.saturating_sub(KEPT_MIB).min(self.info.max_guest_memory_mib.unwrap_or(u64::MAX));
        let others = guests.iter().filter(|it| names::guest_of(&it.name).is_none());
        let share =
            left.saturating_sub(others.map(|it| it.memory_mib).sum()) / self.pairs.len() as u64;
        share / STEP_MIB * STEP_MIB
    }

    /// Guests count with the full size of their disks, so none has to wait for room. A hundredth
    /// stays for the volumes' maps and the seeds.
    pub fn disk_mib(&self, pool: &Pool) -> u64 {
        let others = self
            .volumes
            .iter()
            .filter(|it| it.backend == pool.backend && !it.name.starts_with(DISK_PREFIX));
        let left =
            (pool.quota_bytes / 100 * 99).saturating_sub(others.map(|it| it.used_bytes).sum());
        (left >> 20) / STEP_MIB * STEP_MIB
    }

    pub fn max_guests(&self) -> usize {
        self.info.max_guests.map_or(250, |limit| limit as usize) / self.pairs.len()
    }
}
