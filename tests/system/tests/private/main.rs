//! P15: private applications, on two hosts that share a network.

mod agent;
mod calls;
mod desk;
mod operators;

use desk::Desk;
use system_harness::Shared;

static DESK: Shared<Desk> = Shared::new(Desk::new);
