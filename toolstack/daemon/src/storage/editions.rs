//! Tells when a volume's content has changed while its id and its length have not.

use std::collections::BTreeMap;
use std::time::SystemTime;

use xen_abi::DomId;
use xoar_guests::host::Edition;
use xoar_guests::sync::Monitor;

use super::catalog::Located;

/// Beyond this all volumes count as changed.
const MAX_VOLUMES: usize = 4096;

/// Since when each volume that was asked about is unchanged. The wall clock goes on through a
/// rollback, so after one every volume counts as changed.
#[derive(Default)]
pub struct Editions(Monitor<BTreeMap<(DomId, String), SystemTime>>);

impl Editions {
    pub fn of(&self, Located { backend, volume }: &Located) -> Edition {
        let (backend, mut known) = (backend.domain.id, self.0.lock());
        if known.len() > MAX_VOLUMES {
            known.clear();
        }
        let since = *known.entry((backend, volume.name.clone())).or_insert_with(SystemTime::now);
        Edition { backend, volume: volume.name.clone(), id: volume.id, bytes: volume.bytes, since }
    }

    pub fn changed(&self, backend: DomId, volume: &str) {
        self.0.lock().remove(&(backend, volume.into()));
    }
}
