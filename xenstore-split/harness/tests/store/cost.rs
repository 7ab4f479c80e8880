//! What one guest costs the store does not depend on how many others it has.

use std::time::Duration;
use tainted::Tainted;
use xenstore_client::{Kind, Permission};
use xenstore_harness::{Host, domain, offer, request};
use xenstore_mailbox::{Command, Step, encode};
use xenstore_state::Role;

const TOOLSTACK: u16 = 1;
const BACKEND: u16 = 2;

/// A guest's device in its backend, and the backend's watch on the frontend.
fn paths(guest: u16) -> [String; 2] {
    [format!("/local/domain/{BACKEND}/backend/vif/{guest}"), format!("/local/domain/{guest}/state")]
}

#[test]
fn a_guest_comes_and_goes_at_the_same_cost_beside_any_number_of_others() {
    instruction_counter::assert_flat(|others| {
        let host = Host::new(256 << 20);
        let mut toolstack = host.admit(TOOLSTACK, Role::Toolstack { host: true }, &[]);
        let mut backend = host.admit(BACKEND, Role::Service, &[TOOLSTACK]);
        for guest in 10..10 + others {
            let [device, state] = paths(guest);
            host.guest(guest, TOOLSTACK).watch("control", "t").unwrap();
            toolstack.mkdir(&device).unwrap();
            let rights = [Permission::owner(BACKEND), Permission::read(guest)];
            toolstack.set_permissions(&device, &rights).unwrap();
            backend.watch(&state, "t").unwrap();
            backend.poll_event().unwrap();
        }
        host.store().take_due();
        // Logic's steps are made beforehand, so that only State's work is counted.
        let ([device, state], read) = (paths(5000), request(Kind::Read, 0, b""));
        let watch = Command::Watch { path: state.clone(), token: b"t", relative: false };
        let steps = [
            (TOOLSTACK, Command::Mkdir(device)),
            (BACKEND, watch),
            (BACKEND, Command::Unwatch(state, b"t")),
        ];
        let steps = steps.map(|(client, command)| (client, encode(&Step::Do(command))));
        move || {
            let mut store = host.store();
            store.admit(domain(5000, Role::Guest { owner: TOOLSTACK }, &[])).unwrap();
            for (client, step) in &steps {
                offer(&mut store, *client, &read);
                assert!(store.serve_next(Duration::ZERO, |_| Some(Tainted::new(step.clone()))));
                assert_eq!(store.next_turn(), None);
            }
            store.remove(5000);
            assert!(store.take_due().into_iter().eq([TOOLSTACK, BACKEND]));
        }
    });
}
