//! Finds the stored guests that have spares, and has those kept ready.

use std::sync::Arc;
use std::time::Duration;

use xoar_api::{Created, SparePool, Take};
use xoar_guests::guest::Config;
use xoar_guests::{Guests, Keeper};

use super::configs::StoredConfigs;
use super::definition::Definition;
use crate::error::Result;
use crate::state::volume::RETRY;

const PERIOD: Duration = Duration::from_secs(1);

pub struct Spares {
    configs: Arc<StoredConfigs>,
    guests: Arc<Guests>,
    keeper: Keeper,
}

/// This saves parsing the configs of all other stored guests.
fn may_have_spares(Definition { config, overrides, .. }: &Definition) -> bool {
    overrides.iter().chain([config]).any(|text| text.contains("spares"))
}

fn patterns(definitions: &[Definition]) -> Vec<Config> {
    definitions.iter().flat_map(Definition::parse).filter(|it| it.spares.count > 0).collect()
}

impl Spares {
    pub fn new(configs: &Arc<StoredConfigs>, guests: &Arc<Guests>) -> Self {
        Self { configs: configs.clone(), guests: guests.clone(), keeper: Keeper::default() }
    }

    pub fn tend(&self) {
        let (mut definitions, mut parsed) = (Vec::new(), Vec::new());
        loop {
            // Autostart reports a disk that cannot be read.
            let Ok(now) = self.configs.matching(may_have_spares) else {
                std::thread::sleep(RETRY);
                continue;
            };
            if now != definitions {
                (parsed, definitions) = (patterns(&now), now);
            }
            self.keeper.tend(&self.guests, &parsed);
            std::thread::sleep(PERIOD);
            if definitions.is_empty() {
                self.configs.await_any(may_have_spares);
            }
        }
    }

    pub fn list(&self) -> Result<Vec<SparePool>> {
        let patterns = patterns(&self.configs.matching(may_have_spares)?);
        Ok(patterns.iter().map(|pattern| self.keeper.describe(&self.guests, pattern)).collect())
    }

    pub fn take(&self, name: &str, request: &Take) -> Result<Created> {
        Ok(self.guests.take(&self.configs.get(name)?.parse()?, request)?)
    }
}
