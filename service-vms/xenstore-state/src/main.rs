//! The XenStore-State service VM: moves bytes between the rings, the store and XenStore-Logic.
//! Trusts Xen alone.
#![cfg_attr(nanos, no_std, no_main)]

extern crate alloc;

mod clients;
mod error;
mod logic;

use clients::Clients;
use core::convert::Infallible;
use error::{Error, failed};
use logic::Logic;
use nanos::abi::sys;
use nanos::event::{self, Port};
use nanos::{PAGE_SIZE, log, memory, time};
use nanos_heap as _;
use xenstore_state::Store;

nanos::entry!(run);

fn run(_: nanos::Boot) -> Result<Infallible, Error> {
    let logic = Logic::start()?;
    let changes = Port::virq(sys::VIRQ_DOM_EXC).map_err(failed("bind VIRQ_DOM_EXC"))?;
    let mut store = Store::new(memory::free_pages() * PAGE_SIZE);
    let mut clients = Clients::start(&mut store)?;
    loop {
        clients.exchange(&mut store);
        // After the rings: a guest that a request mentions was sealed before it was sent.
        let changed = changes.take();
        if changed {
            clients.follow_xen(&mut store)?;
        }
        let served = store.serve_next(time::now(), |job| logic.ask(job));
        for notice in store.take_notices() {
            log!("{notice}");
        }
        if served {
            // The client need not wait for the rollback.
            clients.exchange(&mut store);
            logic.roll_back()?;
        } else if !changed {
            event::wait(store.next_turn());
        }
    }
}
