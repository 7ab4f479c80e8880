//! All that the store holds. The other files add its operations, and none of those on one client
//! looks at the idle ones: each finds its work through one of the sets here.

use crate::client::Clients;
use crate::domain::STORE;
use crate::ledger::Ledger;
use crate::notice::{Notice, Reason};
use crate::tree::Tree;
use crate::watches::Watches;
use alloc::{collections::BTreeMap, collections::BTreeSet, vec::Vec};
use xenstore_wire::DomId;

pub struct Store {
    pub(crate) clients: Clients,
    pub(crate) tree: Tree,
    pub(crate) watches: Watches,
    pub(crate) ledger: Ledger,
    /// The guests that there was no room for, with their Toolstacks.
    pub(crate) turned_away: BTreeMap<DomId, DomId>,
    /// The clients whose request waits for its turn.
    pub(crate) asking: BTreeSet<DomId>,
    /// The clients that have a transaction open.
    pub(crate) transacting: BTreeSet<DomId>,
    /// The clients whose rings need a look although they may have sent no event.
    pub(crate) due: BTreeSet<DomId>,
    pub(crate) last_served: DomId,
    pub(crate) requests: u64,
    /// The bytes of nodes that the current request has gone through.
    pub(crate) work: usize,
    notices: Vec<Notice>,
}

impl Store {
    /// An empty store that never needs more than `heap` bytes.
    pub fn new(heap: usize) -> Self {
        Self {
            clients: Clients::new(),
            tree: Tree::new(),
            watches: Watches::default(),
            ledger: Ledger::new(heap),
            turned_away: BTreeMap::new(),
            asking: BTreeSet::new(),
            transacting: BTreeSet::new(),
            due: BTreeSet::new(),
            last_served: STORE,
            requests: 0,
            work: 0,
            notices: Vec::new(),
        }
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        core::mem::take(&mut self.notices)
    }

    pub(crate) fn report(&mut self, domain: DomId, reason: Reason) {
        let Some(client) = self.clients.get_mut(&domain) else { return };
        if let Some((_, count)) = client.reported.iter_mut().find(|(known, _)| *known == reason) {
            *count += 1;
        } else {
            client.reported.push((reason, 1));
            self.notices.push(Notice { domain, name: client.domain.name.clone(), reason });
        }
    }
}
