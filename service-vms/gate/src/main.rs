//! The Gate as a unikernel: joins the library to a vif, and to the nodes that [`manifest::node`]
//! describes. It trusts its command line and its rules, which its Toolstack wrote.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

use alloc::string::ToString;
use alloc::{format, vec};

use gate::{Gate, MAX_FRAME, Settings, Wire};
use manifest::node::{ANSWERED, ASKED, Answer, GATE_RULES, REPORT_INTERVAL, TRAFFIC};
use nanos::{Boot, event, log, time};
use nanos_heap as _;
use nanos_net::{BulkQueues, Frontend, Vif};
use nanos_store::Store;
use xenstore_client::xenbus::State;

const MTU: u16 = 1500;
/// It looks at its other work after that many frames.
const BATCH: usize = 128;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Store(#[from] xenstore_client::Error),
    #[error(transparent)]
    Network(#[from] nanos_net::Error),
}

struct Rings(Vif<BulkQueues>);

impl Wire for Rings {
    fn has_room(&mut self) -> bool {
        self.0.queues.has_room()
    }

    fn send(&mut self, frame: &[u8], is_blank: bool, segment_size: Option<u16>) {
        self.0.queues.send(frame, is_blank, segment_size);
    }
}

nanos::entry!(run);

fn run(boot: Boot) -> Result<(), Error> {
    log::use_console_ring();
    let mut store = nanos_store::open()?;
    let Some(vif) = Vif::<BulkQueues>::connect(&mut store)? else { return Ok(()) };
    let (mac, path) = (vif.mac, format!("{}/{GATE_RULES}", vif.backend));
    let mut gate = Gate::new(Rings(vif), mac, settings(&boot), random);
    store.watch(&format!("{path}/{ASKED}"), ASKED)?;

    let (mut frame, mut next_report) = (vec![0; MAX_FRAME], time::now());
    loop {
        while let Some(event) = store.poll_event()? {
            if event.token == ASKED {
                let asked = store.read_as(&format!("{path}/{ASKED}")).unwrap_or_default();
                // Rules that cannot be read allow nothing.
                gate.set_rules(store.read_as(&path).unwrap_or_default().unwrap_or_default());
                gate.poll(time::now());
                gate.wire().0.queues.flush();
                report(&mut store, &path, &mut gate.log, asked)?;
            } else if gate.wire().0.follow_backend(&mut store)? == State::Closed {
                return Ok(());
            }
        }
        gate.wire().0.queues.port().take();
        let (now, mut taken) = (time::now(), 0);
        // A frame may have to be sent on at once.
        while taken < BATCH
            && gate.wire().has_room()
            && let Some((frame, is_checked)) = gate.wire().0.queues.receive(&mut frame)
        {
            gate.receive(frame, is_checked, now);
            taken += 1;
        }
        let due = gate.poll(now);
        gate.wire().0.queues.flush();

        if !gate.log.tally.is_empty() && now >= next_report {
            report(&mut store, &path, &mut gate.log, None)?;
            next_report = now + REPORT_INTERVAL;
        } else if taken < BATCH {
            event::wait(
                due.into_iter().chain((!gate.log.tally.is_empty()).then_some(next_report)).min(),
            );
        }
    }
}

fn settings(boot: &Boot) -> Settings {
    let dns = boot.option("dns").unwrap_or_default().split(',');
    Settings {
        prefix: boot.option("netmask").and_then(|it| it.parse().ok()),
        gateway: boot.option("gateway").and_then(|it| it.parse().ok()),
        dns: dns.filter_map(|it| it.parse().ok()).collect(),
        mtu: boot.option("mtu").and_then(|it| it.parse().ok()).unwrap_or(MTU).min(MTU),
    }
}

/// A CPU that has no random numbers leaves only the clock.
fn random() -> u64 {
    nanos::random::numbers().next().unwrap_or_else(|| time::now().as_nanos() as u64)
}

fn report(
    store: &mut Store,
    path: &str,
    log: &mut gate::Log,
    asked: Option<u64>,
) -> Result<(), Error> {
    log.tally = store.transaction(|store| {
        let (node, mut rest) = (format!("{path}/{TRAFFIC}"), log.tally.clone());
        if let Some(mut text) = store.read_text(&node)?.filter(|_| !rest.is_empty()) {
            rest.append_to(&mut text);
            store.write(&node, text)?;
        }
        if let Some(asked) = asked {
            let answer = Answer { asked, refusals: log.refusals };
            store.write(&format!("{path}/{ANSWERED}"), answer.to_string())?;
        }
        Ok::<_, Error>(rest)
    })?;
    Ok(())
}
