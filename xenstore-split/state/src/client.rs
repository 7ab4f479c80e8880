//! The store's record of one client.

use crate::connection::Connection;
use crate::domain::Domain;
use crate::draft::Draft;
use crate::notice::Reason;
use crate::quota::Limits;
use alloc::{boxed::Box, collections::BTreeMap, vec::Vec};
use core::time::Duration;
use xenstore_wire::DomId;

pub(crate) struct Client {
    pub domain: Domain,
    pub limits: Limits,
    pub connection: Connection,
    pub transactions: BTreeMap<u32, Draft>,
    pub last_transaction: u32,
    /// It gets no turn before this time.
    pub rests_until: Duration,
    /// Each with how often it has happened.
    pub reported: Vec<(Reason, u64)>,
}

pub(crate) type Clients = BTreeMap<DomId, Box<Client>>;
