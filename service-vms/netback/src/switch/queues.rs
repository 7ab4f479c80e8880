//! Several workers and several queues, with the workers' steps in any order.

use backend::Start;
use proptest::prelude::*;

use super::frontend::{Cable, Copies, EVENTS, Frontend};
use super::tests::{Host, LINUX, Numbered, OUTSIDE, frame, frames, id, statuses, wanted};
use super::*;
use crate::frame::samples::mac;
use crate::netif::OKAY;
use crate::vif::Rings;

const WORKERS: usize = 3;

/// A worker, and how far its round has come.
struct Thread {
    copies: Copies,
    cable: Cable,
    round: Option<(Round, bool)>,
    /// It has had an event, or its last round was busy. Otherwise it sleeps.
    is_due: bool,
}

impl Thread {
    fn step(&mut self, switch: &mut Switch<frontend::RingPage>) {
        let Self { copies, cable, .. } = self;
        match self.round.take() {
            None if std::mem::take(&mut self.is_due) => {
                self.round = Some((switch.begin_round(copies, cable), false));
            }
            None => {}
            Some((mut round, false)) => {
                switch.forward_round(&mut round, &copies.run().unwrap(), copies, cable, &Numbered);
                self.round = Some((round, true));
            }
            Some((round, true)) => {
                self.is_due |= switch.publish_round(round, &copies.run().unwrap()).busy;
            }
        }
    }
}

/// Guest 1 has a queue for each worker, and guest 2 has one.
struct Machine {
    switch: Switch<frontend::RingPage>,
    threads: Vec<Thread>,
    wide: Vec<Frontend>,
    narrow: Frontend,
    /// The events that have yet to reach each worker.
    events: [Vec<DeviceId>; WORKERS],
}

impl Machine {
    fn new() -> Self {
        let mut host = Host::new();
        let narrow = host.guest(2, "lan", LINUX, 0);
        let grants = host.copies.grants;
        let wide = Vec::from_iter((0..WORKERS).map(|_| Frontend::new(1, grants.clone())));
        let pages = wide.iter().map(|queue| [queue.tx.clone(), queue.rx.clone()]).collect();
        host.switch.add(id(1), wanted(1, Some("lan")), &Numbered).unwrap();
        host.switch.set_rings(id(1), Some(Rings::attach(1, pages, LINUX, Start::Fresh).unwrap()));
        let thread = |number| {
            let mut copies = Copies::default();
            (copies.worker, copies.grants) = (Worker { number, of: WORKERS }, grants.clone());
            Thread { copies, cable: Cable::default(), round: None, is_due: true }
        };
        let threads = (0..WORKERS).map(thread).collect();
        Self { switch: host.switch, threads, wide, narrow, events: Default::default() }
    }

    /// Sends the events that a frontend has just made to the one worker that has that queue.
    fn signal(&mut self, queue: usize) {
        for domid in EVENTS.take() {
            self.events[Worker::number_for(domid, queue, WORKERS)].push(id(domid as u8));
        }
    }

    fn step(&mut self, worker: usize) {
        let thread = &mut self.threads[worker];
        if thread.round.is_none() {
            thread.is_due |= !thread.cable.arriving.is_empty();
            for id in self.events[worker].drain(..) {
                self.switch.wake(thread.copies.worker, id);
                thread.is_due = true;
            }
        }
        thread.step(&mut self.switch);
    }
}

/// A frame that says which flow it is of, and its place in that.
fn numbered(from: u8, to: u8, flow: usize, place: usize) -> Vec<u8> {
    let mut frame = frame(from, mac(to), 100 + place * 90);
    frame[14..16].copy_from_slice(&[flow as u8, place as u8]);
    frame
}

fn flow(frames: &[Vec<u8>], flow: usize) -> Vec<Vec<u8>> {
    frames.iter().filter(|frame| usize::from(frame[14]) == flow).cloned().collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn every_flow_arrives_whole_and_in_order_however_the_workers_interleave(
        actions in prop::collection::vec((0..8u8, 0..WORKERS), 0..200),
    ) {
        let (mut machine, mut sent) = (Machine::new(), vec![Vec::<Vec<u8>>::new(); 3 * WORKERS]);
        for (action, number) in actions {
            let kind = usize::from(action.min(2)) * WORKERS + number;
            let (from, to) = [(1, 2), (OUTSIDE, 2), (OUTSIDE, 1)][kind / WORKERS];
            let next = numbered(from, to, kind, sent[kind].len());
            match action {
                0 => machine.wide[number].send(&next, None),
                1 | 2 => machine.threads[number].cable.arriving.push_back((next.clone(), None)),
                3 if machine.narrow.offered() < 100 => machine.narrow.offer(1),
                _ => machine.step(number),
            }
            sent[kind].extend((action < 3).then_some(next));
            machine.signal(if action == 0 { number } else { 0 });
        }
        machine.narrow.offer(150);
        machine.signal(0);
        for queue in 0..WORKERS {
            machine.wide[queue].offer(100);
            machine.signal(queue);
        }
        (0..90).for_each(|step| machine.step(step % WORKERS));

        let narrow = frames(&mut machine.narrow);
        for (queue, frontend) in machine.wide.iter_mut().enumerate() {
            let worker = Worker::number_for(1, queue, WORKERS);
            prop_assert_eq!(&frames(frontend), &sent[2 * WORKERS + worker]);
            prop_assert_eq!(statuses(frontend), vec![OKAY; sent[queue].len()]);
        }
        for (kind, sent) in sent.iter().enumerate().take(2 * WORKERS) {
            prop_assert_eq!(&flow(&narrow, kind), sent);
        }
    }
}
