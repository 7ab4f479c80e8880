//! What one guest costs the switch does not depend on how many others it has.

use backend::Start;

use super::frontend::Frontend;
use super::tests::{Host, LINUX, Numbered, OUTSIDE};
use super::wiring::Wanted;
use super::*;
use crate::addresses::HOLD;
use crate::filter::Identity;
use crate::frame::samples::{arp, mac};

/// Connects a guest, which takes an address and is then asked for it.
fn join(host: &mut Host, guest: &mut Frontend) {
    let (id, [high, low]) = (DeviceId { domid: guest.domid, number: 0 }, guest.domid.to_be_bytes());
    let own = [0, 0x16, 0x3e, 1, high, low];
    let vif =
        Wanted { identity: Identity { mac: own, ..Identity::default() }, ..Wanted::default() };
    host.switch.admit(id, &vif, &Numbered).unwrap();
    host.switch.add(id, vif, &Numbered).unwrap();
    host.attach(guest, LINUX, Start::Fresh);

    let mut claim = arp(OUTSIDE, "10.1.0.0", "10.0.0.254");
    claim[..12].copy_from_slice(&[SWITCH, own].concat());
    claim[22..32].copy_from_slice(&[&own[..], &[10, 1, high, low]].concat());
    guest.send(&claim, None);
    host.round();
    host.switch.now += HOLD;
    host.round();

    let mut request = arp(OUTSIDE, "10.0.0.254", "10.1.0.0");
    (request[21], request[40], request[41]) = (1, high, low);
    assert_eq!(request[6..12], mac(OUTSIDE));
    host.cable.arriving.push_back((request, None));
    host.round();
    assert_eq!(guest.received().len(), 1);
    assert_eq!(host.switch.addresses[0].take_notes().1.len(), 1);
}

#[test]
fn a_vif_comes_and_goes_at_the_same_cost_beside_any_number_of_others() {
    instruction_counter::assert_flat(|others| {
        let mut host = Host::new();
        (host.switch.max_vifs, host.switch.has_recovered) = (4000, true);
        let grants = host.copies.grants.clone();
        let frontend = |domid| {
            let mut guest = Frontend::new(domid, grants.clone());
            guest.offer(1);
            guest
        };
        (100..100 + others).for_each(|domid| join(&mut host, &mut frontend(domid)));
        let mut guest = frontend(5000);
        move || {
            join(&mut host, &mut guest);
            host.switch.remove(DeviceId { domid: 5000, number: 0 });
        }
    });
}
