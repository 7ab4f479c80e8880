//! Lists bridges, and in the host's Toolstack adds and removes them. A NetBack is trusted to say
//! which bridges it has, and the disk to say which were added.
//!
//! The disk has the last word: each NetBack's [`Order`] is written from it at every start. So a
//! bridge is stored before a vif can be on it, and is closed and empty before it is forgotten.

use std::sync::Arc;
use std::time::Duration;

use vm_settings::Bridge;
use vm_settings::network::{Bridges as BridgeList, Order, RECEIPT, Receipt, Standing};
use xen_abi::sys;
use xenstore_client::{Permission, path::home};
use xoar_config::{BridgeSite, BridgeSpec};
use xoar_guests::services::ServiceVm;
use xoar_guests::store::read_foreign;
use xoar_guests::sync::Monitor;
use xoar_guests::{PATIENCE, bridges_of};

use super::error::BridgeError;
use super::netbacks;
use crate::error::{Error, Result};
use crate::state::volume::{RETRY, StateVolume};
use crate::vm::{Trouble, Vm};

/// How long autostart waits for the host's Toolstack to read its disk.
const RESTORE_PATIENCE: Duration = Duration::from_secs(60);

pub struct Bridges {
    vm: Arc<Vm>,
    state: Arc<StateVolume>,
    /// Is locked during a change.
    changing: Monitor<()>,
}

/// Waits until the bridges that were added before this boot are back, or cannot be expected.
pub fn await_restored(vm: &Vm) -> Result<()> {
    for netback in netbacks(vm).filter(|it| it.is_delegated) {
        let path = format!("{}/{RECEIPT}", home(netback.domain.id));
        vm.store().wait_for(&path, RESTORE_PATIENCE, |it| read_foreign::<Receipt>(it, &path))?;
    }
    Ok(())
}

fn names<'a>(netbacks: impl Iterator<Item = &'a ServiceVm>) -> String {
    Vec::from_iter(netbacks.map(|it| it.name.as_str())).join(", ")
}

impl Bridges {
    pub fn new(vm: &Arc<Vm>, state: &Arc<StateVolume>) -> Self {
        Self { vm: vm.clone(), state: state.clone(), changing: Monitor::default() }
    }

    /// A tenant sees only those that it may use.
    pub fn list(&self) -> Result<Vec<xoar_api::Bridge>> {
        let mut all = Vec::new();
        for netback in netbacks(&self.vm) {
            let bridges = bridges_of(self.vm.store(), netback)?;
            let is_shown =
                |it: &&Bridge| self.vm.has_host_controls() || it.is_given_to(self.vm.id());
            all.extend(bridges.iter().filter(is_shown).map(|it| self.describe(netback, it)));
        }
        Ok(all)
    }

    pub fn add(&self, spec: &str) -> Result<xoar_api::Bridge> {
        self.vm.require_host_controls("add a bridge")?;
        let mut spec: BridgeSpec = spec.parse()?;
        let (netback, _changing) = (self.pick(spec.backend.as_deref())?, self.changing.lock());
        self.require_running(netback)?;
        let (present, stored) = (bridges_of(self.vm.store(), netback)?, self.stored(netback)?);
        if present.iter().chain(&stored).any(|other| other.name == spec.name) {
            Err(BridgeError::Exists { netback: netback.name.clone(), name: spec.name.clone() })?;
        }
        spec.backend = Some(netback.name.clone());
        spec.toolstacks.get_or_insert_with(|| vec![self.vm.name().into()]);
        let declared = present.into_iter().filter(|it| it.standing == Standing::Declared);
        let others = Vec::from_iter(declared.chain(stored));
        let bridge = self.at(netback, &others, |site| {
            spec.check(site).map(|()| spec.on(site, Standing::Added))
        })?;
        spec.uplink = Some(bridge.uplink);

        self.state.change(|state| {
            state.bridges.push(spec.to_string());
            Ok(())
        })?;
        let refusal = self.request(netback, &self.stored(netback)?);
        if !refusal.as_ref().is_ok_and(String::is_empty) {
            self.forget(netback, &spec.name)?;
            Err(BridgeError::Unfit {
                netback: netback.name.clone(),
                name: spec.name,
                why: refusal?,
            })?;
        }
        Ok(self.describe(netback, &bridge))
    }

    pub fn remove(&self, name: &str, backend: Option<&str>) -> Result<()> {
        self.vm.require_host_controls("remove a bridge")?;
        let _changing = self.changing.lock();
        let netback = self.find_added(name, backend)?;
        self.require_running(netback)?;
        let (mut closing, kept): (Vec<_>, _) =
            self.stored(netback)?.into_iter().partition(|bridge| bridge.name == name);
        closing.iter_mut().for_each(|bridge| bridge.standing = Standing::Closing);
        let removed =
            self.request(netback, &[kept, closing].concat()).and_then(|why| match why.is_empty() {
                true => self.forget(netback, name),
                false => Err(BridgeError::InUse { name: name.into(), why }.into()),
            });
        // The bridge is then gone from the NetBack's list, or open again.
        let settled = self.request(netback, &self.stored(netback)?);
        removed.and(settled.map(drop))
    }

    /// Gives every NetBack the bridges that are on the disk, as soon as that can be read.
    pub fn restore(&self) {
        let mut trouble = Trouble::default();
        let order = |netback| {
            let _changing = self.changing.lock();
            self.order(netback, &self.stored(netback)?).map(drop)
        };
        while let Err(error) = netbacks(&self.vm).try_for_each(order) {
            trouble.report(format!("cannot restore the bridges that were added: {error}"));
            std::thread::sleep(RETRY);
        }
    }

    fn pick(&self, backend: Option<&str>) -> Result<&ServiceVm> {
        let is_meant = |it: &&ServiceVm| backend.is_none_or(|name| it.is_called(name));
        let known = names(netbacks(&self.vm));
        match (&Vec::from_iter(netbacks(&self.vm).filter(is_meant))[..], backend) {
            ([netback], _) => Ok(netback),
            (_, Some(name)) => Err(BridgeError::NoSuchNetBack { name: name.into(), known }.into()),
            (_, None) => Err(BridgeError::WhichNetBack(known).into()),
        }
    }

    fn find_added(&self, name: &str, backend: Option<&str>) -> Result<&ServiceVm> {
        let meant = backend.map(|name| self.pick(Some(name))).transpose()?;
        let (mut found, mut is_declared) = (Vec::new(), false);
        for netback in netbacks(&self.vm).filter(|it| meant.is_none_or(|one| one.name == it.name)) {
            let has_it = |bridges: Vec<Bridge>| bridges.iter().any(|bridge| bridge.name == name);
            found.extend(has_it(self.stored(netback)?).then_some(netback));
            is_declared |= has_it(bridges_of(self.vm.store(), netback)?);
        }
        let name = name.to_owned();
        Err(match found[..] {
            [netback] => return Ok(netback),
            [] if is_declared => BridgeError::Declared(name),
            [] => BridgeError::NotAdded(name),
            _ => BridgeError::Ambiguous { name, netbacks: names(found.into_iter()) },
        })?
    }

    fn require_running(&self, netback: &ServiceVm) -> Result<()> {
        match self.vm.xen().info(netback.domain.id)?.is(sys::XOAR_STATE_held) {
            true => Err(Error::Held(netback.name.clone())),
            false => Ok(()),
        }
    }

    /// Describes a NetBack that has `bridges`, by this Toolstack's settings.
    fn at<R>(
        &self,
        netback: &ServiceVm,
        bridges: &[Bridge],
        look: impl FnOnce(&BridgeSite) -> R,
    ) -> R {
        let settings = self.vm.settings().services.iter().find(|it| it.name == netback.name);
        let is_delegate = |it: &&ServiceVm| {
            settings.is_some_and(|netback| netback.delegated_to.contains(&it.name))
                && (self.vm.has_host_controls() || it.domain.id == self.vm.id())
        };
        let delegates = self.vm.services().all().iter().filter(is_delegate);
        let toolstacks = &Vec::from_iter(delegates.map(|it| (it.name.as_str(), it.domain.id)));
        let has_nic = settings.is_some_and(|it| !it.devices.is_empty() || it.nic_vm.is_some());
        look(&BridgeSite { name: &netback.name, has_nic, bridges, toolstacks })
    }

    fn describe(&self, netback: &ServiceVm, bridge: &Bridge) -> xoar_api::Bridge {
        let Bridge { name, uplink, vlan, mtu, tenant_permits, standing, .. } = bridge.clone();
        let toolstacks = self.at(netback, &[], |site| {
            let given = site.toolstacks.iter().filter(|(_, id)| bridge.is_given_to(*id));
            given.map(|(name, _)| name.to_string()).collect()
        });
        let (backend, added) = (netback.name.clone(), standing != Standing::Declared);
        xoar_api::Bridge { name, backend, uplink, vlan, mtu, tenant_permits, toolstacks, added }
    }

    /// Returns the bridges that were added to a NetBack, oldest first.
    fn stored(&self, netback: &ServiceVm) -> Result<Vec<Bridge>> {
        let texts = self.state.read(|state| state.bridges.clone())?;
        let specs = texts.iter().filter_map(|text| text.parse::<BridgeSpec>().ok());
        let own = specs.filter(|spec| spec.backend.as_ref() == Some(&netback.name));
        Ok(self.at(netback, &[], |site| own.map(|spec| spec.on(site, Standing::Added)).collect()))
    }

    fn forget(&self, netback: &ServiceVm, name: &str) -> Result<()> {
        let is_it = |it: BridgeSpec| it.name == name && it.backend.as_ref() == Some(&netback.name);
        self.state.change(|state| {
            state.bridges.retain(|text| !text.parse().is_ok_and(is_it));
            Ok(())
        })?;
        self.order(netback, &self.stored(netback)?).map(drop)
    }

    /// Writes an order, and returns its serial number.
    fn order(&self, netback: &ServiceVm, bridges: &[Bridge]) -> Result<u64> {
        let (own, reader) = (self.vm.id(), netback.domain.id);
        let serial = self.vm.xen().host()?.uptime_ns;
        let order = Order { serial, bridges: BridgeList(bridges.into()) }.to_string();
        let path = Order::path(own, reader);
        self.vm.store().connect()?.transaction(|store| {
            store.write(&path, &order)?;
            store.set_permissions(&path, &[Permission::owner(own), Permission::read(reader)])
        })?;
        Ok(serial)
    }

    /// Writes an order, and returns what the NetBack has against its last bridge.
    fn request(&self, netback: &ServiceVm, bridges: &[Bridge]) -> Result<String> {
        let serial = self.order(netback, bridges)?;
        let path = format!("{}/{RECEIPT}", home(netback.domain.id));
        let receipt = self.vm.store().wait_for(&path, PATIENCE, |store| {
            Ok(read_foreign::<Receipt>(store, &path)?.filter(|receipt| receipt.serial == serial))
        })?;
        let silent = || xoar_guests::Error::BackendSilent(netback.name.clone());
        Ok(receipt.ok_or_else(silent)?.refusal)
    }
}
