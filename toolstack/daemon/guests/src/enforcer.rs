//! The Toolstack's end of the nodes that [`manifest::node`] describes. A NetBack or a Gate may write
//! anything to them, so every wait is bounded and what is malformed is left out.

use std::time::Duration;

use manifest::node::{ANSWERED, ASKED, Answer, GATE_RULES, RULES, TRAFFIC};
use manifest::{Rules, Sighting};
use xenstore_client::Permission;

use crate::context::Context;
use crate::domain::{Domain, is_live};
use crate::error::{Error, Result};
use crate::store::{Connection, read_foreign};

/// A NetBack at one vif, or a Gate.
pub struct Enforcer {
    /// The node that has its rules.
    path: String,
    gate: Option<Domain>,
}

impl Enforcer {
    /// `backend` is the vif's backend directory.
    pub fn netback(backend: &str) -> Self {
        Self { path: format!("{backend}/{RULES}"), gate: None }
    }

    pub fn gate(backend: &str, gate: Domain) -> Self {
        Self { path: format!("{backend}/{GATE_RULES}"), gate: Some(gate) }
    }

    pub fn is_gate(&self) -> bool {
        self.gate.is_some()
    }

    fn node(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    /// Makes the nodes of a vif that is being plugged.
    pub fn install(
        &self,
        store: &mut Connection,
        rules: &Rules,
        rights: &[Permission],
    ) -> Result<()> {
        store.write(&self.path, rules.to_string())?;
        store.set_permissions(&self.path, rights)?;
        // These inherit the rights.
        [ASKED, ANSWERED, TRAFFIC]
            .iter()
            .try_for_each(|name| Ok(store.write(&self.node(name), "")?))
    }

    /// They are in force once [`Self::ask`] has returned.
    pub fn set_rules(&self, store: &mut Connection, rules: &Rules) -> Result<()> {
        self.write(store, &self.path, &rules.to_string()).map(drop)
    }

    /// False if the vif is gone, which a plain write would bring back.
    fn write(&self, store: &mut Connection, node: &str, value: &str) -> Result<bool> {
        store.transaction(|store| match store.exists(&self.path)? {
            true => Ok(store.write(node, value).map(|()| true)?),
            false => Ok(false),
        })
    }

    /// Returns once it has taken up its rules and reported, with the number of its refusals. One
    /// that is gone passes nothing, and has none.
    pub fn ask(&self, cx: &Context, patience: Duration) -> Result<u64> {
        let (first, node) = (cx.host.xen.host()?.uptime_ns, self.node(ANSWERED));
        let answer = cx.store.wait_for(&node, patience, |store| {
            let answer = read_foreign::<Answer>(store, &node)?;
            if let Some(answer) = answer.filter(|answer| answer.asked > first) {
                return Ok(Some(answer.refusals));
            }
            let has_ended = match self.gate {
                Some(gate) => !cx.host.xen.find(gate)?.as_ref().is_some_and(is_live),
                None => false,
            };
            // It is asked again at each look, because a rollback loses the question.
            let number = cx.host.xen.host()?.uptime_ns.max(first + 1).to_string();
            Ok((has_ended || !self.write(store, &self.node(ASKED), &number)?).then_some(0))
        })?;
        answer.ok_or(Error::RulesUnanswered(if self.is_gate() {
            "its Gate"
        } else {
            "its NetBack"
        }))
    }

    /// Takes what it has reported.
    pub fn take_sightings(&self, store: &mut Connection) -> Result<Vec<(Sighting, u64)>> {
        let node = self.node(TRAFFIC);
        if read_foreign::<String>(store, &node)?.is_none_or(|text| text.is_empty()) {
            return Ok(Vec::new());
        }
        store.transaction(|store| {
            let Some(text) = read_foreign::<String>(store, &node)? else { return Ok(Vec::new()) };
            store.write(&node, "")?;
            Ok(Sighting::all_in(&text).collect())
        })
    }
}
