//! Keeps everybody else away from the volumes of a transaction that is open.

use std::sync::Arc;

use xoar_transactions::require_free;

use crate::error::Result;
use crate::state::volume::StateVolume;

pub struct Holds(Arc<StateVolume>);

impl Holds {
    pub fn new(state: &Arc<StateVolume>) -> Self {
        Self(state.clone())
    }

    /// `member` is the transaction that the asking guest is part of.
    pub fn require_free(&self, backend: &str, volume: &str, member: Option<&str>) -> Result<()> {
        // While the records cannot be read, no commit happens either. A later one finds out from
        // the volume's stamp whether it has changed.
        let free = self.0.read(|state| require_free(&state.transactions, backend, volume, member));
        Ok(free.unwrap_or(Ok(()))?)
    }
}
