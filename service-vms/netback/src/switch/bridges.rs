//! Adds and removes bridges while the switch runs. The list that it is given may come from a
//! recovery box, so it is checked as one from the host's Toolstack is.

use anyhow::{Result, bail, ensure};
use backend::{DeviceId, Memory};
use vm_settings::Bridge;
use vm_settings::network::{MAX_BRIDGES, Standing};

use super::Switch;
use crate::addresses::Addresses;

/// What a new list of bridges has caused.
#[derive(Default)]
pub struct Rebuilt {
    pub removed: Vec<String>,
    /// The vifs of those bridges, which are off the switch.
    pub evicted: Vec<DeviceId>,
    pub refused: Vec<(String, anyhow::Error)>,
}

impl<M: Memory> Switch<M> {
    /// Each comes with its index in `addresses`.
    pub fn bridges(&self) -> impl Iterator<Item = (usize, &Bridge)> {
        self.bridges.iter().map(|(index, bridge)| (*index, bridge))
    }

    pub fn vifs_on(&self, name: &str) -> usize {
        let named = self.bridges().filter(|(_, bridge)| bridge.name == name);
        named.map(|(index, _)| self.vifs.on_bridge(index).count()).sum()
    }

    /// Leaves it with the bridges of `host.cfg`, and those of `wanted` that do not clash.
    pub fn rebuild(&mut self, wanted: &[Bridge]) -> Rebuilt {
        let mut rebuilt = Rebuilt::default();
        let is_same = |new: &Bridge, old: &Bridge| {
            old.standing != Standing::Declared
                && new.standing != Standing::Declared
                && *old == Bridge { standing: old.standing, ..new.clone() }
        };
        let unwanted = self.bridges().filter(|(_, old)| {
            old.standing != Standing::Declared && !wanted.iter().any(|new| is_same(new, old))
        });
        for index in Vec::from_iter(unwanted.map(|(index, _)| index)) {
            let vifs = Vec::from_iter(self.vifs.on_bridge(index));
            vifs.iter().for_each(|id| self.remove(*id));
            rebuilt.evicted.extend(vifs);
            rebuilt.removed.extend(self.bridges.remove(&index).map(|bridge| bridge.name));
            self.addresses[index] = Addresses::default();
        }
        for new in wanted {
            if let Some(old) = self.bridges.values_mut().find(|old| is_same(new, old)) {
                old.standing = new.standing;
            } else if let Err(error) = self.add_bridge(new) {
                rebuilt.refused.push((new.name.clone(), error));
            }
        }
        rebuilt
    }

    fn add_bridge(&mut self, new: &Bridge) -> Result<()> {
        ensure!(new.standing != Standing::Declared, "only host.cfg declares bridges");
        for old in self.bridges.values() {
            ensure!(old.name != new.name, "there is a bridge of that name");
            ensure!(!old.shares_segment_with(new), "{} has this uplink already", old.name);
        }
        let Some(index) = (0..MAX_BRIDGES).find(|index| !self.bridges.contains_key(index)) else {
            bail!("a NetBack has at most {MAX_BRIDGES} bridges");
        };
        self.addresses.resize_with(self.addresses.len().max(index + 1), Addresses::default);
        self.bridges.insert(index, new.clone());
        Ok(())
    }
}
