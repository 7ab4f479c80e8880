//! Keeps collecting what the guests' manifests allow and refuse.

use xoar_guests::Guests;

use crate::events::Events;
use crate::state::volume::RETRY;
use crate::vm::Trouble;

/// A refusal may end a transaction, so it rings their bell.
pub fn follow(guests: &Guests, events: &Events) {
    let mut trouble = Trouble::default();
    loop {
        let Err(error) = guests.follow_traffic(|_, _| events.ring());
        trouble.report(format!("cannot follow the guests' traffic: {error}"));
        std::thread::sleep(RETRY);
    }
}
