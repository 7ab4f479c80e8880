//! A guest's private applications.

use xen_abi::sys;
use xoar_api::{MoveState, MoveStep};

use crate::sim::{Sim, spec};

pub const KEYS: &str = r#"private=["class='private'; name='keys'; image='agent'; files=['/key=secret']; routes=['disk:*=private']\n"]"#;

pub fn with_secret() -> Sim {
    let sim = Sim::new();
    sim.world().provided.insert("secret".into(), b"a key".into());
    sim
}

#[test]
fn an_application_that_crashes_is_replaced_ever_more_slowly_and_one_that_is_done_is_not() {
    let sim = with_secret();
    let guest = sim.launch("web", KEYS).unwrap().domid;
    let live = || {
        let id = sim.world().named("private/web/keys");
        id.filter(|id| !sim.world().domains[id].is(sys::XOAR_STATE_shutdown))
    };
    let mut waits = Vec::new();
    for _ in 0..5 {
        let old = live().unwrap();
        assert!(sim.world().domains[&guest].links().contains(&old));
        sim.world().shut_down(old, sys::SHUTDOWN_crash);
        waits.push((1..).find(|_| (sim.run_for(1), live()).1.is_some()).unwrap());
    }
    assert!(waits.is_sorted() && waits[0] < 5 && waits[4] >= 15, "{waits:?}");

    sim.stop("private/web/keys", sys::SHUTDOWN_poweroff);
    sim.run_for(400);
    assert_eq!(live(), None);
    sim.destroy("private/web/keys").unwrap();
    assert!(live().is_some());
    sim.destroy("web").unwrap();
    assert_eq!(sim.world().named("private/web/keys"), None);
}

#[test]
fn a_private_files_volume_stays_closed_through_a_rename_and_a_restart_of_the_toolstack() {
    let sim = with_secret();
    sim.launch("web", KEYS).unwrap();
    sim.rename("web", "shop").unwrap();
    let sim = sim.restart();
    assert!(sim.world().named("private/shop/keys").is_some());
    for error in [
        sim.attach_disk("shop", &spec("secret,raw,xvdb,ro")).map(drop),
        sim.attach_disk("shop", &spec("base=secret,vdev=xvdb,target=copy")).map(drop),
        sim.launch("other", "ramdisk='/boot/secret'").map(drop),
    ] {
        assert!(error.unwrap_err().to_string().contains("private file of shop"));
    }
    sim.destroy("shop").unwrap();
    sim.launch("other", "disk=['secret,raw,xvda,ro']").unwrap();
    assert!(sim.launch("web", KEYS).unwrap_err().to_string().contains("is a disk of other"));
}

#[test]
fn a_guest_has_no_session_while_it_is_suspended_and_a_new_one_if_it_stays() {
    let sim = with_secret();
    let node = format!("/local/domain/{}/private/keys", sim.launch("web", KEYS).unwrap().domid);
    let notice = || sim.world().nodes().remove(&node);
    let first = notice().unwrap();
    sim.begin_leaving("web", "1d", MoveState::Sending).unwrap();
    sim.suspend("1d").unwrap();
    assert_eq!(notice(), None);
    sim.step("1d", MoveStep::Cancel, &[]).unwrap();
    assert_ne!(notice().unwrap(), first);
}

#[test]
fn files_that_are_too_large_are_refused_and_not_cut_short() {
    let sim = Sim::new();
    sim.world().provided.insert("secret".into(), vec![0; (1 << 20) + 1]);
    assert!(sim.launch("web", KEYS).unwrap_err().to_string().contains("more than 1024 KiB"));
    assert_eq!(sim.world().named("web"), None);
}
