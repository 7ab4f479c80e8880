//! Checks the real [`Ring`] exhaustively on a small ring: before every load and store of the
//! backend, the frontend may take any of its steps, and the backend may be rolled back, any number
//! of times. No request may be lost or answered twice, and neither end may sleep through its work.
//!
//! The search runs each stage of the backend again and again, each time with another sequence of
//! choices, and leaves a run as soon as it reaches a state that an earlier one has been in.

use std::cell::RefCell;
use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use backend::{Broken, Memory, Ring, Start};
use linux_agent::SharedPages;

const REQ_PROD: usize = 0;
const REQ_EVENT: usize = 1;
const RSP_PROD: usize = 2;
const RSP_EVENT: usize = 3;
const SLOTS: u32 = 4;
/// The header, the slots, and a journal of two replies.
const WORDS: usize = 16 + 3 * SLOTS as usize + 2 + 2 * 2;
/// Enough to go twice round the ring, and past the wrap of the indices.
const REQUESTS: u32 = 9;
const FIRST: u32 = u32::MAX - 2;

type SmallRing<'a> = Ring<[u32; 3], [u32; 2], &'a Run<'a>>;

fn request(number: u32) -> [u32; 3] {
    [100 + number, 200 + number, 300 + number]
}

fn reply_to(request: [u32; 3]) -> [u32; 2] {
    [request[1] + 1000, request[0] + request[2]]
}

/// All that outlasts a rollback: the shared page and the frontend.
#[derive(Clone, Hash, PartialEq, Eq)]
struct World {
    page: [u32; WORDS],
    sent: u32,
    received: u32,
    frontend_notified: bool,
    backend_notified: bool,
}

impl World {
    fn new() -> Self {
        let mut page = [0; WORDS];
        page[..4].copy_from_slice(&[FIRST, FIRST + 1, FIRST, FIRST + 1]);
        Self { page, sent: 0, received: 0, frontend_notified: false, backend_notified: false }
    }

    fn slot(&mut self, number: u32) -> &mut [u32] {
        &mut self.page[16 + 3 * (FIRST.wrapping_add(number) % SLOTS) as usize..][..3]
    }

    fn can_send(&self) -> bool {
        self.sent < REQUESTS && self.sent - self.received < SLOTS
    }

    fn send(&mut self) {
        let number = self.sent;
        self.slot(number).copy_from_slice(&request(number));
        self.sent += 1;
        self.page[REQ_PROD] = FIRST.wrapping_add(self.sent);
        self.backend_notified |= self.page[REQ_EVENT] == self.page[REQ_PROD];
    }

    /// One step of the frontend's interrupt handler.
    fn receive(&mut self) -> Result<(), &'static str> {
        let number = self.received;
        if self.page[RSP_PROD] == FIRST.wrapping_add(number) {
            self.page[RSP_EVENT] = self.page[RSP_PROD].wrapping_add(1);
            self.frontend_notified = false;
            return Ok(());
        }
        self.received += 1;
        let expected = number < self.sent && self.slot(number)[..2] == reply_to(request(number));
        expected.then_some(()).ok_or("a reply is wrong, repeated or out of order")
    }
}

#[derive(Clone, Copy, Hash, PartialEq, Eq)]
enum Stage {
    Attach(Start),
    Serve,
    Wait,
}

struct Search {
    after_rollback: Start,
    seen: HashSet<(World, u64)>,
    starts: HashSet<(World, Stage)>,
    /// Runs to make: where each starts, and the choices to repeat.
    pending: Vec<((World, Stage), Vec<u8>)>,
    finished: usize,
    fault: Option<&'static str>,
}

impl Search {
    fn start(&mut self, world: World, stage: Stage) {
        if self.starts.insert((world.clone(), stage)) {
            self.pending.push(((world, stage), Vec::new()));
        }
    }
}

struct Life<'a> {
    search: &'a mut Search,
    origin: (World, Stage),
    world: World,
    choices: Vec<u8>,
    made: usize,
    /// Stands for the backend's private state: all that it has done in this stage.
    history: DefaultHasher,
    undisturbed: bool,
    over: bool,
}

impl Life<'_> {
    /// Repeats a choice, or takes the first of `options` and leaves the others for later runs.
    fn choose(&mut self, options: &[u8]) -> u8 {
        if self.made == self.choices.len() {
            for &option in &options[1..] {
                let choices = [&self.choices[..], &[option]].concat();
                self.search.pending.push((self.origin.clone(), choices));
            }
            self.choices.push(options[0]);
        }
        self.made += 1;
        self.choices[self.made - 1]
    }

    fn choose_batch(&mut self, waiting: u8) -> usize {
        let count =
            if self.over { 0 } else { self.choose(&Vec::from_iter(waiting.min(1)..=waiting)) };
        count.hash(&mut self.history);
        count.into()
    }

    fn fail(&mut self, fault: &'static str) {
        if !std::mem::replace(&mut self.over, true) {
            self.search.fault = Some(fault);
        }
    }

    /// The moment before a step of the backend, which must wait for an event if it is `asleep`.
    fn interleave(&mut self, asleep: bool) {
        const BACKEND: u8 = 0;
        const SEND: u8 = 1;
        const RECEIVE: u8 = 2;
        asleep.hash(&mut self.history);
        while !self.over && !self.undisturbed {
            if self.made == self.choices.len() {
                if !self.search.seen.insert((self.world.clone(), self.history.finish())) {
                    self.over = true;
                    return;
                }
                let rolled_back = World { backend_notified: false, ..self.world.clone() };
                self.search.start(rolled_back, Stage::Attach(self.search.after_rollback));
            }
            let world = &self.world;
            let possible =
                [!asleep || world.backend_notified, world.can_send(), world.frontend_notified];
            let options: Vec<_> = (BACKEND..=RECEIVE).filter(|&o| possible[o as usize]).collect();
            if options.is_empty() {
                self.over = world.received == REQUESTS;
                self.search.finished += usize::from(self.over);
                return self.fail("both ends sleep while a request is open");
            }
            match self.choose(&options) {
                BACKEND => return,
                SEND => self.world.send(),
                _ => self.world.receive().unwrap_or_else(|fault| self.fail(fault)),
            }
        }
    }
}

struct Run<'a>(RefCell<Life<'a>>);

impl Memory for &Run<'_> {
    fn words(&self) -> usize {
        WORDS
    }

    fn load(&self, word: usize) -> u32 {
        let life = &mut *self.0.borrow_mut();
        life.interleave(false);
        if !life.undisturbed {
            life.world.page[word].hash(&mut life.history);
        }
        life.world.page[word]
    }

    fn store(&self, word: usize, value: u32) {
        let life = &mut *self.0.borrow_mut();
        life.interleave(false);
        life.world.page[word] = value;
    }
}

/// Runs one stage of a backend's main loop, and returns the next.
fn run_stage<'a>(run: &'a Run<'a>, stage: Stage) -> Result<Stage, Broken> {
    let life = || run.0.borrow_mut();
    let start = if let Stage::Attach(start) = stage { start } else { Start::Live };
    life().undisturbed = !matches!(stage, Stage::Attach(_));
    let mut ring = SmallRing::attach(run, start)?;
    if life().undisturbed {
        // Between stages, all of the ring's own fields equal the shared `rsp_prod`.
        ring.needs_notification();
        life().undisturbed = false;
    }
    match stage {
        Stage::Attach(_) => {}
        Stage::Serve => {
            let waiting = ring.waiting()? as u8;
            let count = life().choose_batch(waiting);
            let replies: Vec<_> =
                (0..count).map(|n| reply_to(ring.peek(n).check(|_| true).unwrap())).collect();
            ring.consume(count);
            ring.publish(&replies);
        }
        Stage::Wait => {
            if !ring.arm(1)? {
                life().interleave(true);
                life().world.backend_notified = false;
            }
            return Ok(Stage::Serve);
        }
    }
    if ring.needs_notification() {
        life().interleave(false);
        life().world.frontend_notified = true;
    }
    Ok(Stage::Wait)
}

fn search(after_rollback: Start) -> Search {
    let (seen, starts, pending) = Default::default();
    let mut search = Search { after_rollback, seen, starts, pending, finished: 0, fault: None };
    search.start(World::new(), Stage::Attach(Start::Fresh));
    while let (None, Some((origin, choices))) = (search.fault, search.pending.pop()) {
        let (world, stage) = origin.clone();
        let mut history = DefaultHasher::new();
        stage.hash(&mut history);
        let (search, made, undisturbed, over) = (&mut search, 0, false, false);
        let life = Life { search, origin, world, choices, made, history, undisturbed, over };
        let run = Run(RefCell::new(life));
        let next = run_stage(&run, stage);
        let life = &mut *run.0.borrow_mut();
        match next {
            _ if life.over => {}
            Ok(next) => life.search.start(life.world.clone(), next),
            Err(Broken) => life.fail("a sound ring is taken for a broken one"),
        }
    }
    search
}
#[test]
fn a_rollback_at_any_step_loses_and_repeats_no_reply() {
    let search = search(Start::Live);
    println!("{} states", search.seen.len());
    assert_eq!(search.fault, None);
    assert!(search.finished > 0);
}

#[test]
fn the_search_finds_the_fault_when_the_journal_is_ignored() {
    assert_eq!(search(Start::Fresh).fault, Some("a reply is wrong, repeated or out of order"));
}

fn page() -> SharedPages {
    SharedPages::private(1).unwrap()
}

#[test]
fn the_journal_fits_behind_the_slots_of_the_real_rings() {
    let block = Ring::<[u32; 28], [u32; 4]>::attach(page(), Start::Fresh).unwrap();
    let transmit = Ring::<[u32; 3], u32>::attach(page(), Start::Fresh).unwrap();
    let receive = Ring::<[u32; 2], [u32; 2]>::attach(page(), Start::Fresh).unwrap();
    assert_eq!((block.slots(), block.max_batch()), (32, 27));
    assert_eq!((transmit.slots(), transmit.max_batch()), (256, 238));
    assert_eq!((receive.slots(), receive.max_batch()), (256, 247));
}

#[test]
fn forged_indices_and_a_forged_journal_are_refused() {
    const JOURNAL: usize = 64 + 32 * 112;
    let attach = |requests, journalled| {
        let page = page();
        page.store_u32(4 * REQ_PROD, requests);
        page.store_u32(JOURNAL + 4, journalled);
        Ring::<[u32; 28], [u32; 4]>::attach(page, Start::Live)?.waiting()
    };
    assert_eq!(attach(32, 27), Ok(5));
    for (requests, journalled) in [(33, 0), (u32::MAX, 0), (3, 4), (32, 28), (32, u32::MAX)] {
        assert_eq!(attach(requests, journalled), Err(Broken), "{requests}, {journalled}");
    }
}
