//! P11: migrates a guest between two simulated hosts. At each call of either Toolstack, that call
//! fails, the Toolstack restarts, or its host loses power. At each request, the link is cut.

use std::cell::Cell;

use xen_abi::sys;
use xoar_api::handover::{self, Outcome};
use xoar_api::{CreateGuest, ExitReason, GuestAction, MoveState, MoveStep, StoredMigrant};
use xoar_config::Source;
use xoar_guests::domain::{is_live, is_paused};
use xoar_guests::guest::Config;
use xoar_guests::handover::{Entry, NotedVolume};
use xoar_guests::{Arrival, Error, Result};

use crate::sim::port::Fault;
use crate::sim::world::{DEAF, NETBACK};
use crate::sim::{Sim, spec};

const ID: &str = "1d";
const DEVICES: &str = "disk=['root,raw,xvda,rw']; vif=['bridge=xenbr0,mac=00:16:3e:00:00:01']";
const WHOLE: &[u8] = b"all that the guest has written";

fn root() -> Vec<NotedVolume> {
    vec![NotedVolume { backend: "blkback".into(), name: "root".into(), id: 1 }]
}

fn runs(host: &Sim) -> bool {
    let world = host.world();
    world
        .named("web")
        .is_some_and(|id| is_live(&world.domains[&id]) && !is_paused(&world.domains[&id]))
}

fn has_disk(host: &Sim) -> bool {
    host.world().provided.get("root").is_some_and(|content| content == WHOLE)
}

#[derive(Clone, Copy, Debug)]
enum Cut {
    /// This request of the client and all later ones are lost, or only from its answer on.
    Request(usize),
    Answer(usize),
}

struct Pair {
    hosts: [Sim; 2],
    cut: Option<Cut>,
    requests: Cell<usize>,
}

impl Pair {
    fn new() -> Self {
        let hosts = [Sim::new(), Sim::new()];
        hosts[0].launch("web", DEVICES).unwrap();
        hosts[0].world().stored.insert("web".into(), Default::default());
        hosts[0].world().provided.insert("root".into(), WHOLE.into());
        hosts[0].run_for(1);
        Self { hosts, cut: None, requests: Cell::new(0) }
    }

    fn assert_safe(&self) {
        assert!(!self.hosts.iter().all(runs), "two copies run");
        assert!(self.hosts.iter().any(has_disk), "the disk is lost");
        assert!(self.hosts.iter().all(|host| !runs(host) || has_disk(host)), "a copy has no disk");
    }

    fn request<R>(&self, host: usize, work: impl FnOnce(&Sim) -> Result<R>) -> Result<R> {
        let number = self.requests.replace(self.requests.get() + 1);
        let (lost, unanswered) = match self.cut {
            Some(Cut::Request(first)) => (number >= first, false),
            Some(Cut::Answer(first)) => (number > first, number == first),
            None => (false, false),
        };
        let outcome = if lost { Err(Error::MoveOver) } else { work(&self.hosts[host]) };
        self.assert_safe();
        if unanswered { Err(Error::MoveOver) } else { outcome }
    }

    fn ask_both(
        &self,
        steps: fn(handover::Host<Error>, handover::Host<Error>) -> Result<Outcome>,
    ) -> Result<Outcome> {
        let ask = |host, step| self.request(host, |host| host.step(ID, step, &root()));
        steps(&|step| ask(0, step), &|step| ask(1, step))
    }

    /// Makes the calls that the two daemons make for the requests before the hand-over.
    fn copy(&self) -> Result<()> {
        let guest = self.request(0, |source| source.describe_for_move("web"))?;
        self.request(1, |target| {
            let config = Config::parse(&Source::new("config", &guest.config), &[])?.value;
            let mover = target.build_mover(16, true)?;
            let (mover, layout) = (mover.domain.id, &guest.layout);
            target.begin_arrival(
                config,
                &Arrival { id: ID, mover, layout, awaits_disks: true, is_outdated: false },
            )?;
            let (config, overrides, autostart, order, is_newer) = Default::default();
            let stored = Some(StoredMigrant { config, overrides, autostart, order, is_newer });
            let (id, guest, state) = (ID.into(), "web".into(), MoveState::Receiving);
            target.expect(&Entry { id, guest, state, volumes: root(), stored })
        })?;
        self.request(0, |source| source.begin_leaving("web", ID, MoveState::Sending))?;
        self.request(0, |source| source.suspend(ID))?;
        self.request(1, |target| {
            target.write_disk(|world| _ = world.provided.insert("root".into(), WHOLE.into()))?;
            target.make_ready(ID)
        })
    }

    fn migrate(&self) -> Result<Outcome> {
        match self.copy() {
            Ok(()) => self.ask_both(handover::hand_over),
            Err(error) => self.ask_both(handover::call_off).and(Err(error)),
        }
    }

    /// Lets each host tidy up, and try to start the guest if it is stored, as autostart does.
    fn let_time_pass(&self) {
        for host in &self.hosts {
            host.cancel_abandoned(|_| false).unwrap();
            host.run_for(8);
            if host.world().stored.contains_key("web") {
                let _ = host.launch("web", DEVICES);
            }
            self.assert_safe();
        }
    }

    /// Returns the host that has the guest, once the client has been run again if need be.
    fn recover(mut self) -> usize {
        self.cut = None;
        self.let_time_pass();
        if self.hosts[0].moves().unwrap().iter().any(|it| it.state == MoveState::Given) {
            assert_ne!(self.ask_both(handover::settle).unwrap(), Outcome::Unknown);
        }
        self.let_time_pass();
        let owner = self.hosts.iter().position(runs).expect("no copy runs");
        for (index, host) in self.hosts.iter().enumerate() {
            let world = host.world();
            let counts = [world.guests().count(), world.stored.len(), world.provided.len()];
            assert_eq!(counts, [usize::from(index == owner); 3], "host {index}");
        }
        self.hosts[owner].attach_disk("web", &spec("data,raw,xvdb,rw")).unwrap();
        assert_eq!(self.hosts[owner].vifs("web").unwrap()[0].mac, "00:16:3e:00:00:01");
        owner
    }
}

#[test]
fn a_failure_a_restart_or_a_power_cut_at_any_step_leaves_one_running_copy_and_its_disk() {
    let pair = Pair::new();
    pair.hosts.iter().for_each(|host| _ = host.take_cost());
    assert_eq!(pair.migrate().unwrap(), Outcome::Moved);
    let calls = pair.hosts.each_ref().map(|host| host.take_cost().calls);
    assert!(pair.hosts.iter().all(|host| host.moves().unwrap().is_empty()));
    assert_eq!(pair.recover(), 1);

    type Mishap = (fn(usize) -> Fault, fn(Sim) -> Sim);
    let mishaps: [Mishap; 3] = [
        (Fault::FailAt, |host| host),
        (Fault::StopAt, Sim::restart),
        (Fault::StopAt, Sim::cut_power),
    ];
    for (victim, (kind, (fault, afterwards))) in [0, 1]
        .into_iter()
        .flat_map(|it| mishaps.into_iter().enumerate().map(move |mishap| (it, mishap)))
    {
        let mut owners = [0; 2];
        for call in 0..calls[victim] {
            println!("host {victim}, mishap {kind}, call {call}");
            let pair = Pair::new();
            pair.hosts[victim].inject(Some(fault(call)));
            let outcome = pair.migrate();
            pair.hosts[victim].inject(None);
            let [source, target] = pair.hosts;
            let hosts = if victim == 0 {
                [afterwards(source), target]
            } else {
                [source, afterwards(target)]
            };
            let owner = Pair { hosts, ..pair }.recover();
            assert!(outcome.is_err() || (outcome.unwrap() == Outcome::Moved) == (owner == 1));
            owners[owner] += 1;
        }
        assert!(owners.iter().all(|count| *count > 0), "{owners:?}");
    }
}

#[test]
fn a_link_that_is_cut_at_any_request_leaves_one_running_copy_and_its_disk() {
    let whole = Pair::new();
    whole.migrate().unwrap();
    let cuts = (0..whole.requests.get()).flat_map(|at| [Cut::Request(at), Cut::Answer(at)]);
    let owners = Vec::from_iter(cuts.map(|cut| {
        let pair = Pair { cut: Some(cut), ..Pair::new() };
        assert!(pair.migrate().is_err(), "{cut:?}");
        pair.recover()
    }));
    // The guest stays unless the target has heard that it is to take it.
    assert_eq!(owners, [&[0; 13][..], &[1; 5]].concat());
}

#[test]
fn a_guest_that_is_given_away_starts_neither_by_its_name_nor_on_its_disk() {
    let pair = Pair::new();
    pair.copy().unwrap();
    let [source, target] = pair.hosts;
    assert!(target.world().store.peer(NETBACK).directory("backend/vif").unwrap().is_empty());
    assert!(matches!(source.act("web", GuestAction::Reboot), Err(Error::Moving(_))));
    source.step(ID, MoveStep::Give, &root()).unwrap();
    let source = source.cut_power();
    for (name, devices) in [("web", ""), ("other", DEVICES)] {
        assert!(matches!(source.launch(name, devices), Err(Error::GivenAway(_))));
    }
    source.world().is_ledger_damaged = true;
    let refusal = source.launch("web", DEVICES).unwrap_err().to_string();
    assert!(refusal.contains("cannot tell which guests have migrated away"), "{refusal}");
    source.world().is_ledger_damaged = false;
    source.launch("other", "").unwrap();
    assert!(matches!(
        source.attach_disk("other", &spec("root,raw,xvda,rw")),
        Err(Error::GivenAway(_))
    ));
    source.step(ID, MoveStep::Resume, &[]).unwrap();
    source.launch("web", DEVICES).unwrap();
}

#[test]
fn a_guest_that_does_not_suspend_runs_on_and_one_that_suspends_unasked_has_crashed() {
    let host = Sim::new();
    let serial = host.launch(DEAF, "").unwrap().serial;
    host.begin_leaving(DEAF, ID, MoveState::Saving).unwrap();
    assert!(matches!(host.suspend(ID), Err(Error::NoSuspend(_))));
    host.step(ID, MoveStep::Cancel, &[]).unwrap();
    assert!(host.world().nodes().values().all(|value| value != "suspend"));
    host.act(DEAF, GuestAction::Shutdown).unwrap();
    host.run_for(3);
    assert_eq!(host.exit(serial).unwrap().reason, ExitReason::Poweroff);

    let serial = host.launch("web", "").unwrap().serial;
    host.stop("web", sys::SHUTDOWN_suspend);
    host.run_for(3);
    assert_eq!(host.exit(serial).unwrap().reason, ExitReason::Crash);
}

#[test]
fn a_pc_takes_its_devices_along_and_what_was_hot_plugged_stays_unemulated() {
    use vm_settings::qemu::Request::*;
    let steps = |host: &Sim| Vec::from_iter(host.world().pc_steps.drain(..).map(|it| it.1));
    let pair = Pair { hosts: [Sim::new(), Sim::new()], cut: None, requests: Cell::new(0) };
    let [source, target] = &pair.hosts;
    let config = format!("name='web'; type='hvm'; memory=32; {DEVICES}");
    source.create(&CreateGuest { config, ..CreateGuest::default() }).unwrap();
    source.world().provided.insert("root".into(), WHOLE.into());

    // Its frontends are connected, and it has not said that it can suspend.
    source.run_for(1);
    source.begin_leaving("web", ID, MoveState::Sending).unwrap();
    assert!(matches!(source.suspend(ID), Err(Error::NoSuspend(_))));
    source.step(ID, MoveStep::Cancel, &[]).unwrap();
    assert!(runs(source) && steps(source) == [LogWrites, Continue]);

    let id = source.domain("web").unwrap().id;
    source.world().store.peer(id).write("control/feature-poweroff", "1").unwrap();
    source.attach_disk("web", &spec("data,raw,xvdb,rw")).unwrap();
    let layout = source.describe_for_move("web").unwrap().layout;
    assert_eq!((layout.emulated_disks.len(), layout.emulated_vifs.len()), (1, 1));
    assert_eq!(pair.migrate().unwrap(), Outcome::Moved);
    assert_eq!([steps(source), steps(target)], [[LogWrites, Park], [AwaitLoad, Continue]]);
    assert_eq!(target.describe_for_move("web").unwrap().layout, layout);
    assert!(source.world().named("qemu/web").is_none() && runs(target));
}

#[test]
fn the_first_crash_is_kept_until_it_is_fetched() {
    let host = Sim::new();
    let first = host.launch("web", "on_crash='coredump-restart'").unwrap().serial;
    for _ in 0..2 {
        host.stop("web", sys::SHUTDOWN_crash);
        host.run_for(10);
        assert!(runs(&host) && host.world().guests().count() == 1);
        assert_eq!(host.world().provided["core+web"], first.to_string().as_bytes());
    }
}
