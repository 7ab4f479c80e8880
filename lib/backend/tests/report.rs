//! Toolstacks read a backend's counters through the real XenStore-State and XenStore-Logic.

use backend::{Counters, DeviceId, Question, Reporter};
use xenstore_harness::{HEAP, Host, Peer};
use xenstore_state::Role;

const BACKEND: u16 = 1;
const TOOLSTACKS: [u16; 2] = [2, 3];

fn settle(reporter: &mut Reporter, store: &mut Peer, counters: &Counters<6>) {
    loop {
        while let Some(event) = store.poll_event().unwrap() {
            reporter.notice(&event);
        }
        if !reporter.is_busy() {
            return;
        }
        reporter.step(store, |toolstack| counters.of(toolstack).collect()).unwrap();
    }
}

#[test]
fn a_toolstack_reads_a_thousand_devices_in_fifty_requests_and_none_of_anothers() {
    let host = Host::new(HEAP);
    let mut store = host.admit(BACKEND, Role::Service, &TOOLSTACKS);
    let [mut first, mut second] =
        TOOLSTACKS.map(|id| host.admit(id, Role::Toolstack { host: id == 2 }, &[]));
    let mut counters = Counters::default();
    for domid in 100..=1100 {
        let toolstack = TOOLSTACKS[usize::from(domid == 1100)];
        let meter = counters.open(DeviceId { domid, number: 0 }, Some(toolstack)).unwrap();
        (0..4).for_each(|index| meter.add(index, u64::from(domid) << 30));
    }

    // This one asks while the backend restarts.
    let early = Question::ask(&mut second, BACKEND, 3).unwrap();
    assert_eq!(early.answer(&mut second).unwrap(), None);
    let mut reporter = Reporter::start(&mut store).unwrap();
    settle(&mut reporter, &mut store, &counters);
    let report = early.answer(&mut second).unwrap().unwrap();
    assert_eq!(Vec::from_iter(report.keys().map(|id| id.domid)), [1100]);
    early.withdraw(&mut second).unwrap();
    assert!(Question::ask(&mut second, BACKEND, 2).is_err());

    let total = |store: &mut Peer, name| -> u64 {
        store.read_as(&format!("/tool/xenstored/{name}")).unwrap().unwrap()
    };
    let (nodes, requests) = (total(&mut first, "nodes"), total(&mut first, "requests"));
    let question = Question::ask(&mut first, BACKEND, 2).unwrap();
    settle(&mut reporter, &mut store, &counters);
    let report = question.answer(&mut first).unwrap().unwrap();
    question.withdraw(&mut first).unwrap();
    settle(&mut reporter, &mut store, &counters);
    assert_eq!(report, counters.of(2).map(|(id, counts)| (id, counts.to_vec())).collect());
    assert_eq!(report.len(), 1000);
    let spent = total(&mut first, "requests") - requests;
    assert!(spent <= 50, "{spent} requests");

    // A question that is withdrawn before its answer leaves nothing either.
    Question::ask(&mut first, BACKEND, 2).unwrap().withdraw(&mut first).unwrap();
    settle(&mut reporter, &mut store, &counters);
    assert_eq!(total(&mut first, "nodes"), nodes);
}
