//! A manifest is the list of what one vif may reach, and be reached from. This crate has its rules,
//! and what a Toolstack, a NetBack and a Gate tell each other about them. It trusts no text.
#![no_std]

extern crate alloc;

pub mod node;
mod peer;
mod rule;
mod rules;
mod sighting;
pub mod splice;

use core::net::Ipv4Addr;
use core::ops::RangeInclusive;

pub use peer::{Peer, is_name};
pub use rule::{BadRule, Direction, Protocol, Rule};
pub use rules::{Change, MAX_RULES, MAX_TEXT, Manifest, Rules};
pub use sighting::{Carrier, Party, Sighting, Tally, Verdict};

pub const DNS_PORT: u16 = 53;
/// A Gate connects from its guest's address, and from these ports. They are below those that Linux
/// and Windows choose for themselves.
pub const GATE_PORTS: RangeInclusive<u16> = 20480..=24575;
/// A Gate's answers to DNS are in 198.18.0.0/15, which RFC 2544 keeps off the Internet.
pub const FIRST_STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
pub const STAND_INS: u32 = 1 << 17;

pub fn is_stand_in(address: Ipv4Addr) -> bool {
    address.to_bits().wrapping_sub(FIRST_STAND_IN.to_bits()) < STAND_INS
}
