//! Keeps collecting what the guests' manifests allow and refuse.

use xoar_guests::Guests;

use crate::state::volume::RETRY;
use crate::vm::Trouble;

pub fn follow(guests: &Guests) {
    let mut trouble = Trouble::default();
    loop {
        let Err(error) = guests.follow_traffic(|_, _| {});
        trouble.report(format!("cannot follow the guests' traffic: {error}"));
        std::thread::sleep(RETRY);
    }
}
