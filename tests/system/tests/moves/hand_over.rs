//! P11: a host loses its power or its Toolstack in the hand-over, and the client is gone.

use system_harness::traveller::{Traveller, light};
use system_harness::{Host, Xoar, wait_until};
use xoar_api::{MoveState, MoveStep};

use crate::cheats::{play, record, step};
use crate::{pair, refused};

const GUEST: &str = "heir";

/// Returns the migration's id, with the guest ready on the target.
fn make_ready(source: &Xoar, target: &Xoar) -> String {
    let (_, id, round) = record(GUEST, source, target);
    play(target, &id, &round).unwrap();
    id
}

fn runs(host: &Xoar) -> bool {
    let is_it = |guest: &serde_json::Value| {
        guest["name"] == GUEST
            && ["running", "blocked"].iter().any(|state| guest["state"] == *state)
    };
    host.json(&["list"]).as_array().unwrap().iter().any(is_it)
}

fn has_disk(host: &Xoar) -> bool {
    host.json(&["volume", "list"]).as_array().unwrap().iter().any(|volume| volume["name"] == GUEST)
}

fn restart_toolstack(host: &Xoar) {
    host.xoar(&["service", "restart", "toolstack"]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn whatever_fails_in_the_hand_over_one_copy_runs_and_has_its_disk() {
    let [one, two] = Host::boot_both(pair());
    let mut guest = Traveller::start(&one, GUEST, light);
    one.xoar(&["config-update", GUEST, "on_crash='preserve'"]).ok();
    one.xoar(&["autostart", GUEST]).ok();
    guest.verify(4000);

    println!("the source's Toolstack restarts before it has given the guest away");
    let id = make_ready(&one, &two);
    restart_toolstack(&one);
    wait_until("the guest to resume", || runs(&one));
    assert_eq!(
        [step(&one, &id, MoveStep::Give), step(&two, &id, MoveStep::Cancel)],
        [MoveState::Over, MoveState::Discarded]
    );
    assert!(!runs(&two) && !has_disk(&two));

    println!("the target loses its power after the source has given the guest away");
    step(&one, &make_ready(&one, &two), MoveStep::Give);
    let two = two.cut_power();
    restart_toolstack(&one);
    assert!(!runs(&one));
    let two = two.boot();
    refused(one.xoar(&["migrate", GUEST, "lab-2"]), "heir stays here");
    assert!(runs(&one) && !runs(&two) && !has_disk(&two));
    guest.meet(&one);

    println!("the source loses its power after the target has taken the guest");
    let id = make_ready(&one, &two);
    assert_eq!(
        [step(&one, &id, MoveStep::Give), step(&two, &id, MoveStep::Take)],
        [MoveState::Given, MoveState::Arrived]
    );
    restart_toolstack(&two);
    let one = one.cut_power().boot();
    wait_until("autostart to fail", || {
        one.json(&["list", "--stored"])[0]["error"].to_string().contains("given to another host")
    });
    assert!(!runs(&one) && runs(&two) && has_disk(&one));
    one.xoar(&["migrate", GUEST, "lab-2"]).ok();
    assert!(!has_disk(&one) && one.json(&["list", "--stored"]) == one.json(&["move", "list"]));
    guest.meet(&two);
    guest.check();

    println!("both lose their power after the target has taken the guest");
    let digest = guest.shell.run("sha256sum /dev/xvda").ok();
    let id = make_ready(&two, &one);
    assert_eq!(
        [step(&two, &id, MoveStep::Give), step(&one, &id, MoveStep::Take)],
        [MoveState::Given, MoveState::Arrived]
    );
    let [one, two] = Host::boot_both([one, two].map(Host::cut_power));
    wait_until("autostart", || runs(&one));
    two.xoar(&["migrate", GUEST, "lab-1"]).ok();
    assert!(!runs(&two) && !has_disk(&two));
    let mut shell = Traveller::found(&one, GUEST).shell;
    shell.await_guest();
    assert_eq!(shell.run("await /dev/xvda; sha256sum /dev/xvda").ok(), digest);
}
