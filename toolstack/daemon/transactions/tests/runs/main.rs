//! Transactions on a simulated host.

mod sim;

use std::process::Command;
use std::sync::LazyLock;

use sim::{Inspectors, world};
use xoar_api::TransactionState::*;
use xoar_api::{ExitReason, Transaction, TransactionQuery, Verdict};
use xoar_config::{Guest, Source};
use xoar_transactions::{Breach, Fate, Result, Transactions};

const OFF: Fate = Fate::Ended(ExitReason::Poweroff);
const SCANNED: &str = r#"tx_check = "kernel = 'scan'\n""#;
const ONLINE: &str = "vif = ['manifest=m']";

/// These are a filesystem, the same with `/opt/tool`, and the same with `/etc/tool`.
static IMAGES: LazyLock<[Vec<u8>; 3]> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let script = "PATH=$PATH:/sbin; echo hush >key; mke2fs -q -t ext2 0 128k
        printf 'mkdir opt\nmkdir etc\nwrite key key' | debugfs -w -f - 0; cp 0 1; cp 0 2
        debugfs -w -R 'write /dev/null opt/tool' 1; debugfs -w -R 'write /dev/null etc/tool' 2";
    let made = Command::new("sh").args(["-ec", script]).current_dir(&folder).output().unwrap();
    assert!(made.status.success(), "{made:?}");
    ["0", "1", "2"].map(|name| std::fs::read(folder.path().join(name)).unwrap())
});

fn boot() -> Transactions {
    sim::boot(&[("a", &IMAGES[0]), ("b", &IMAGES[0])])
}

fn begin(toolstack: &Transactions, settings: &str) -> Result<()> {
    let config = format!(
        "name = 'job'; kernel = 'k'; disk = ['a,raw,xvda,rw', 'b,raw,xvdb,rw']; transaction = 1
         tx_deny = ['write:/etc', 'read:xvda:/key']; {settings}"
    );
    toolstack
        .begin(&Guest::parse(&Source::new("test", &config), &[]).unwrap().value, false)
        .map(drop)
}

/// Has the guest write those images to its two disks.
fn run(images: [usize; 2], fate: Fate) {
    world(|world| world.run("job", &images.map(|at| &IMAGES[at][..]), fate));
}

fn settled(toolstack: &Transactions) -> Transaction {
    toolstack.settle().unwrap();
    toolstack.describe("job", &TransactionQuery::default()).unwrap()
}

fn end(toolstack: &Transactions, verdict: Verdict) -> Result<Transaction> {
    toolstack.end("job", verdict, &TransactionQuery::default())
}

/// Says which image each volume has.
fn volumes() -> [usize; 2] {
    ["a", "b"]
        .map(|name| world(|world| world.read(name)))
        .map(|it| IMAGES.iter().position(|image| *image == it).unwrap())
}

fn assert_nothing_is_left() {
    world(|world| {
        let names = world.volumes();
        let is_kept = |name: &String| world.has_record_of(name) && name.ends_with("+pcap");
        assert_eq!(Vec::from_iter(names.iter().filter(|it| !is_kept(it))), ["a", "b"]);
        assert!(world.guests.values().all(|(_, fate)| matches!(fate, Fate::Ended(_))));
    });
}

#[track_caller]
fn assert_aborted(toolstack: &Transactions, reason: &str) {
    let found = settled(toolstack);
    assert!(found.state == Aborted && found.reasons[0].contains(reason), "{found:?}");
    assert_eq!((volumes(), world(|it| it.verdicts.clone())), ([0, 0], vec!["job abort".into()]));
    assert!(end(toolstack, Verdict::Commit).is_err());
    assert_nothing_is_left();
}

#[test]
fn a_toolstack_restart_or_a_power_cut_at_any_step_leaves_all_disks_old_or_all_new() {
    for (images, settings) in [([1, 1], SCANNED), ([1, 1], "tx_end = 'ask'"), ([1, 2], ONLINE)] {
        let go_on = |toolstack: &Transactions| {
            run(images, OFF);
            world(|world| world.run("job.scanner", &[], OFF));
            toolstack.settle()?;
            if toolstack.list()?.iter().any(|it| it.state == Waiting) {
                assert_eq!(volumes(), [0, 0]);
                end(toolstack, Verdict::Commit)?;
            }
            toolstack.settle()
        };
        for restart in [sim::restart, sim::cut_power] {
            let mut outcomes = Vec::new();
            for calls in 1.. {
                let toolstack = boot();
                world(|world| world.calls_left = calls);
                let began = begin(&toolstack, settings);
                let is_through = began.is_ok() && go_on(&toolstack).is_ok();
                assert!([[0, 0], [1, 1]].contains(&volumes()), "after {calls} calls");

                let toolstack = restart();
                go_on(&toolstack).unwrap();
                let state = toolstack.list().unwrap().pop().map(|it| it.state);
                let (expected, verdict) = match state {
                    Some(Committed) => ([1, 1], "job commit"),
                    _ => ([0, 0], "job abort"),
                };
                let verdicts = world(|world| world.verdicts.clone());
                assert!(
                    verdicts.iter().all(|it| it == verdict)
                        && verdicts.is_empty() == state.is_none()
                );
                assert_eq!(volumes(), expected, "after {calls} calls");
                assert_nothing_is_left();
                outcomes.push(state);
                if is_through {
                    break;
                }
            }
            assert!(outcomes.contains(&Some(Aborted)));
            assert_eq!(outcomes.contains(&Some(Committed)), images == [1, 1]);
        }
    }
}

#[test]
fn a_run_that_does_not_end_well_is_aborted() {
    type Case = (&'static str, Fate, fn(&mut sim::World), &'static str);
    let cases: [Case; 13] = [
        (ONLINE, Fate::Runs, |world| world.breach = Breach::Some(None), "against its manifest"),
        (ONLINE, OFF, |world| world.breach = Breach::Unknown, "is not known"),
        (ONLINE, OFF, |world| world.run("job.recorder", &[], OFF), "the recorder has ended"),
        ("", Fate::Ended(ExitReason::Crash), |_| (), "`crash`"),
        ("", Fate::Ended(ExitReason::Reboot), |_| (), "`reboot`"),
        ("", Fate::WaitsForRoom, |_| (), "the pool is full"),
        ("", OFF, |world| world.is_shutting_down = true, "the host has shut down"),
        (
            "",
            OFF,
            |world| world.inspectors = Inspectors::Crash,
            "the Inspector of xvda has crashed",
        ),
        ("tx_end = 'ask'", OFF, |world| world.inspectors = Inspectors::Shirk, "no sound report"),
        ("tx_end = 'abort'", OFF, |_| (), "its config has"),
        ("", OFF, |world| world.write("b", &IMAGES[0]), "`b` has changed"),
        (
            SCANNED,
            Fate::Runs,
            |world| world.run("job.scanner", &[], Fate::Ended(ExitReason::Crash)),
            "the scanner",
        ),
        ("", OFF, |_| (), "the host has stopped"),
    ];
    for (settings, fate, meanwhile, reason) in cases {
        let toolstack = boot();
        begin(&toolstack, settings).unwrap();
        run([1, 1], fate);
        world(meanwhile);
        assert_aborted(
            &if reason.contains("stopped") { sim::cut_power() } else { toolstack },
            reason,
        );
    }
}

#[test]
fn a_refused_read_aborts_also_if_the_guest_powers_off_before_anybody_looks() {
    let toolstack = boot();
    begin(&toolstack, "").unwrap();
    let key = IMAGES[0].windows(4).position(|it| it == b"hush").unwrap() as u64;
    assert_eq!([0, key].map(|at| world(|it| it.try_read("job", at..at + 512))), [true, false]);
    run([1, 1], OFF);
    assert_aborted(&toolstack, "against read:xvda:/key");
}

#[test]
fn a_waiting_transaction_keeps_its_diff_and_its_volumes_until_a_user_decides() {
    let toolstack = boot();
    begin(&toolstack, "tx_end = 'ask'").unwrap();
    assert!(end(&toolstack, Verdict::Commit).is_err(), "it still runs");
    run([0, 1], OFF);
    assert_eq!(settled(&toolstack).state, Waiting);

    let toolstack = sim::cut_power();
    let diff = toolstack.diff("job").unwrap();
    assert_eq!(
        Vec::from_iter(diff.changes.iter().map(|it| (&*it.disk, &*it.path))),
        [("xvdb", "/opt/tool")]
    );
    for (settings, refusal) in
        [("", "is not over"), ("name = 'other'", "in use by the transaction of job")]
    {
        assert!(begin(&toolstack, settings).unwrap_err().to_string().contains(refusal));
    }
    end(&toolstack, Verdict::Abort).unwrap();
    assert_aborted(&toolstack, "a user");
}

#[test]
fn a_transaction_that_cannot_begin_leaves_nothing() {
    for (settings, refusal) in [
        ("tx_deny = ['read:/keys']", "the rule read:/keys names no file"),
        ("disk += ['vdev=xvdc,backend=other,target=c']", "xvda and xvdc are not on one BlkBack"),
    ] {
        let toolstack = boot();
        let error = begin(&toolstack, settings).unwrap_err().to_string();
        assert!(error.contains(refusal) && toolstack.list().unwrap().is_empty(), "{error}");
        assert_nothing_is_left();
    }
}

#[test]
fn only_a_vif_with_a_manifest_is_kept_and_a_capture_goes_with_its_record() {
    let toolstack = boot();
    for (settings, vifs) in [(ONLINE, 1), (ONLINE, 1), ("vif = ['', '']", 0)] {
        begin(&toolstack, settings).unwrap();
        let given = world(|world| world.running("job").unwrap().0.vifs.clone());
        assert!(given.len() == vifs && given.iter().all(|vif| vif.recorder.is_some()));
        run([0, 0], OFF);
        assert_eq!(settled(&toolstack).state, Committed);
        assert_eq!(toolstack.capture("job").is_ok(), vifs == 1);
        assert_eq!(world(|world| world.volumes().len()), 2 + vifs);
    }
}
