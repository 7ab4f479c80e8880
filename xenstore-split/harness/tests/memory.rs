//! The store stays within its heap, counted by the allocator, whatever its clients fill it with.

use cap::Cap;
use std::{alloc::System, time::Duration};
use xenstore_client::Kind::*;
use xenstore_harness::{Host, Peer, Raw, domain, honest, offer, request};
use xenstore_state::Role;

const HEAP: usize = 4 << 20;

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

const FILLERS: [fn(&mut Peer); 7] = [
    |peer| _ = peer.until_refused(0, Mkdir, "d/#|"),
    |peer| _ = peer.until_refused(0, Write, &format!("d/#|{}", "x".repeat(2048))),
    |peer| _ = peer.until_refused(0, Mkdir, &format!("d/#{}|", "x".repeat(2000))),
    |peer| _ = peer.until_refused(0, Mkdir, &format!("d/#{}|", "/a".repeat(40))),
    |peer| _ = peer.until_refused(0, Watch, "d/#|t|"),
    |peer| _ = peer.until_refused(0, Watch, &format!("d|#{}|", "x".repeat(3000))),
    |peer| {
        while let Ok(id) = peer.ask(TransactionStart, "|") {
            peer.until_refused(id.trim_end_matches('|').parse().unwrap(), Mkdir, "d/#/a|");
        }
    },
];

/// Sends requests with long replies and events, and reads none.
fn clog(host: &Host, id: u16) {
    let mut store = host.store();
    for n in 0.. {
        let watch = format!("{n}\0{}\0", "x".repeat(4000));
        for kind in [Watch, Unwatch] {
            if offer(&mut store, id, &request(kind, 0, watch.as_bytes())) == 0 {
                return;
            }
            store.serve_next(Duration::MAX / 2, honest);
        }
    }
}

#[test]
fn no_mix_of_clients_outgrows_the_heap_and_all_comes_back() {
    for fill in FILLERS {
        let before = ALLOCATOR.allocated();
        let host = Host::new(HEAP);
        let role = |id| if id == 1 { Role::Service } else { Role::Guest { owner: 99 } };
        let admitted =
            (1..).take_while(|&id| host.store().admit(domain(id, role(id), &[])).is_ok());
        let ids: Vec<u16> = admitted.collect();
        for &id in &ids {
            let mut peer = host.peer(id);
            fill(&mut peer);
            peer.events();
            clog(&host, id);
        }
        let full = ALLOCATOR.allocated() - before;
        assert!((HEAP / 8..=HEAP / 4 * 3).contains(&full), "{full} bytes");
        ids.iter().for_each(|&id| host.store().remove(id));
        host.log();
        assert!(ALLOCATOR.allocated() - before < 32 << 10);
        assert!(ALLOCATOR.max_allocated() - before < HEAP);
    }
}
