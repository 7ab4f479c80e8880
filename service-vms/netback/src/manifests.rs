//! Takes up a vif's new rules, and reports what they have allowed and refused, through the nodes
//! that [`manifest::node`] describes. It trusts a Toolstack with its own vifs.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use backend::{Bus, DeviceId};
use linux_agent::log;
use manifest::node::{ANSWERED, ASKED, Answer, REPORT_INTERVAL, RULES, TRAFFIC};
use xenstore_client::{Client, Error, Event, Transport, persistently};

use crate::control::Control;
use crate::shared::Shared;

/// The most vifs that report in one interval, so that no crowd of guests keeps XenStore busy.
const REPORTS: usize = 8;

#[derive(Default)]
pub struct Manifests {
    /// The vifs whose Toolstacks wait for an answer. One that gets none asks again.
    asked: BTreeSet<DeviceId>,
    last_reported: Option<DeviceId>,
    resting_until: Option<Instant>,
}

fn path(id: DeviceId) -> String {
    format!("backend/vif/{id}/{RULES}")
}

/// One vif's trouble is not this VM's.
fn survive(id: DeviceId, result: Result<(), Error>) -> Result<(), Error> {
    match result {
        Err(error @ (Error::Refused { .. } | Error::BadValue(_))) => {
            log!("vif {id}: cannot answer for its manifest: {error}");
            Ok(())
        }
        other => other,
    }
}

impl Manifests {
    pub fn notice(&mut self, event: &Event) {
        if let ["backend", "vif", domid, number, RULES, ASKED] =
            Vec::from_iter(event.path.split('/'))[..]
            && let (Ok(domid), Ok(number)) = (domid.parse(), number.parse())
        {
            self.asked.insert(DeviceId { domid, number });
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.asked.is_empty()
    }

    /// Answers one Toolstack. By then the switch and the recovery box have the rules.
    pub fn answer(
        &mut self,
        store: &mut Client<impl Transport>,
        bus: &mut Bus<Control>,
        shared: &Shared,
    ) -> Result<(), Error> {
        let Some(id) = self.asked.pop_first() else { return Ok(()) };
        let answered = persistently(|| {
            // The node is empty when the vif is new.
            let asked = store.read_text(&format!("{}/{ASKED}", path(id)))?;
            let Some(Ok(asked)) = asked.map(|text| text.parse()) else { return Ok(()) };
            let text = store.read_text(&path(id))?.unwrap_or_default();
            // Rules that cannot be read allow nothing.
            shared.lock().switch.set_rules(id, text.parse().unwrap_or_default());
            bus.revise(id, |spec| spec.rules = Some(text));
            report(store, shared, id, Some(asked))
        });
        survive(id, answered)
    }

    /// Reports the sightings that are due. If some must wait, it says for how long.
    pub fn report(
        &mut self,
        store: &mut Client<impl Transport>,
        shared: &Shared,
    ) -> Result<Option<Duration>, Error> {
        if let Some(rest) =
            self.resting_until.and_then(|it| it.checked_duration_since(Instant::now()))
        {
            return Ok(Some(rest));
        }
        let due =
            Vec::from_iter(shared.lock().switch.unreported.after(self.last_reported).take(REPORTS));
        for &id in &due {
            self.last_reported = Some(id);
            survive(id, persistently(|| report(store, shared, id, None)))?;
        }
        self.resting_until = due.first().map(|_| Instant::now() + REPORT_INTERVAL);
        Ok(self.resting_until.map(|_| REPORT_INTERVAL))
    }
}

fn report(
    store: &mut Client<impl Transport>,
    shared: &Shared,
    id: DeviceId,
    asked: Option<u64>,
) -> Result<(), Error> {
    let (tally, refusals) = shared.lock().switch.take_sightings(id);
    let node = |name| format!("{}/{name}", path(id));
    let written = store.transaction(|store| {
        // A plain write would bring back a device that has been removed.
        let Some(mut text) = store.read_text(&node(TRAFFIC))? else {
            return Ok(Default::default());
        };
        let (mut rest, before) = (tally.clone(), text.len());
        rest.append_to(&mut text);
        if text.len() > before {
            store.write(&node(TRAFFIC), text)?;
        }
        if let Some(asked) = asked {
            store.write(&node(ANSWERED), Answer { asked, refusals }.to_string())?;
        }
        Ok::<_, Error>(rest)
    });
    let rest = written.as_ref().map_or(tally, Clone::clone);
    shared.lock().switch.keep_sightings(id, rest);
    written.map(drop)
}
