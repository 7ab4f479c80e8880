//! What a guest gets of the switch beside one that floods it, and what `rate=` lets it send.

use std::sync::Arc;

use backend::Start;
use linux_agent::SharedPages;

use super::frontend::Frontend;
use super::tests::*;
use super::wiring::Wanted;
use super::*;
use crate::counts::{RECEIVED_BYTES, RECEIVED_DROPS, SENT_BYTES, SENT_DROPS, SENT_PACKETS};
use crate::frame::Mac;
use crate::frame::samples::mac;
use crate::vif::Rings;
use crate::violation::Violation;

const MILLISECOND: Duration = Duration::from_millis(1);

/// Fills a ring with frames from `mac(from)`.
fn flood(guest: &Frontend, from: u8, to: Mac, size: usize) {
    let frame = frame(from, to, size);
    while guest.room() as usize >= size.div_ceil(3000) {
        guest.send(&frame, None);
    }
}

fn on_wire(host: &Host, from: u8) -> usize {
    host.cable.sent.iter().filter(|(frame, _)| frame[6..12] == mac(from)).count()
}

#[test]
fn a_guest_with_sixteen_vifs_gets_no_more_than_one_with_one() {
    let mut host = Host::new();
    let single = host.guest(1, "lan", LINUX, 0);
    let many = Vec::from_iter((0..16).map(|number| {
        let (id, vif) = (DeviceId { domid: 2, number }, 100 + number as u8);
        let guest = Frontend::new(2, host.copies.grants.clone());
        host.switch.add(id, wanted(vif, None), &Numbered).unwrap();
        let rings =
            Rings::attach(2, vec![[guest.tx.clone(), guest.rx.clone()]], LINUX, Start::Fresh);
        host.switch.set_rings(id, rings.ok());
        (guest, vif)
    }));
    for _ in 0..32 {
        flood(&single, 1, mac(OUTSIDE), 60);
        many.iter().for_each(|(guest, vif)| flood(guest, *vif, mac(OUTSIDE), 60));
        host.round();
    }
    let each = Vec::from_iter(many.iter().map(|(_, vif)| on_wire(&host, *vif)));
    let (one, sixteen) = (on_wire(&host, 1), each.iter().sum::<usize>());
    assert!(one * 10 >= sixteen * 9 && !each.contains(&0), "{one} against {each:?}");
}

#[test]
fn a_flood_of_small_packets_does_not_outweigh_a_stream_of_large_ones() {
    let mut host = Host::new();
    let [small, large, _sink] = [1, 2, 3].map(|number| host.guest(number, "lan", LINUX, 0));
    for _ in 0..20 {
        flood(&small, 1, mac(OUTSIDE), 60);
        flood(&large, 2, mac(3), 60_000);
        host.round();
    }
    // A small packet takes about as long as copying a page.
    let (pages, packets) = (host.count(2, SENT_BYTES) / 4096, host.count(1, SENT_PACKETS));
    assert!(pages * 3 > packets * 2 && packets * 3 > pages * 2, "{pages} pages, {packets} packets");
}

#[test]
fn a_full_wire_holds_back_its_filler_and_not_a_neighbours_acknowledgements() {
    let mut host = Host::new();
    let [filler, neighbour] = [1, 2].map(|number| host.guest(number, "lan", LINUX, 0));
    host.cable.capacity = Some(10);
    flood(&filler, 1, mac(OUTSIDE), 1500);
    host.settle();
    let queued = on_wire(&host, 1);
    assert!(queued < 64 && host.round().awaits_wire, "{queued}");
    neighbour.send(&frame(2, mac(OUTSIDE), 66), None);
    host.settle();
    assert_eq!((on_wire(&host, 1), on_wire(&host, 2)), (queued, 1));

    // A NIC that is stuck holds nobody for good, and one that drains holds nobody at all.
    let patience = host.round().again_in.unwrap();
    host.switch.now += patience;
    host.settle();
    assert!(on_wire(&host, 1) > queued);
    host.cable.capacity = None;
    host.settle();
    assert_eq!((on_wire(&host, 1), host.count(1, SENT_DROPS)), (256, 0));
}

/// How many packets a flood gets through in 100 ms, if each takes 10 us. A neighbour gets
/// `frames` from the wire every 2 ms, and those take as long.
fn flooded_beside(frames: usize) -> usize {
    const EACH: Duration = Duration::from_micros(10);
    let mut host = Host::new();
    let (flooder, _neighbour) = (host.guest(1, "lan", LINUX, 0), host.guest(2, "lan", LINUX, 0));
    let (mut arrival, mut total) = (Duration::ZERO, 0);
    while host.switch.now < 100 * MILLISECOND {
        flood(&flooder, 1, mac(OUTSIDE), 60);
        if host.switch.now >= arrival {
            host.cable.arriving.extend(vec![(frame(OUTSIDE, mac(2), 60), None); frames]);
            arrival += 2 * MILLISECOND;
        }
        let (arriving, outcome) = (host.cable.arriving.len(), host.round());
        let (sent, arrived) =
            (host.cable.sent.drain(..).count(), arriving - host.cable.arriving.len());
        let ended = host.switch.now + EACH * (sent + arrived + 1) as u32;
        host.switch.end_round(&outcome, ended);
        let rest = outcome.again_in.filter(|_| !outcome.busy).unwrap_or_default();
        (host.switch.now, total) = (ended.max(arrival.min(ended + rest)), total + sent);
    }
    total
}

#[test]
fn a_flood_leaves_a_downloads_gaps_free_and_loses_next_to_nothing_to_a_quiet_neighbour() {
    let [alone, beside_pings, beside_download] = [0, 1, 60].map(flooded_beside);
    assert!(beside_pings * 100 > alone * 97, "{beside_pings} of {alone}");
    // The download takes 30% of the time, and the switch waits for it as long again.
    assert!((35..45).contains(&(beside_download * 100 / alone)), "{beside_download} of {alone}");
}

#[test]
fn a_flood_at_a_slow_guest_neither_delays_nor_displaces_its_download() {
    let mut host = Host::new();
    let (flooder, mut slow) = (host.guest(1, "lan", LINUX, 0), host.guest(2, "lan", LINUX, 0));
    while host.count(2, RECEIVED_DROPS) == 0 {
        flood(&flooder, 1, mac(2), 1400);
        host.settle();
    }
    host.cable.arriving.extend(vec![(frame(OUTSIDE, mac(2), 1500), None); 100]);
    host.settle();
    slow.offer(220);
    host.settle();
    let got = frames(&mut slow);
    assert_eq!(got.iter().filter(|frame| frame.len() == 1500).count(), 100);
    assert_eq!(host.count(2, RECEIVED_BYTES), got.concat().len() as u64);
}

#[test]
fn a_guests_broadcasts_reach_its_neighbours_at_a_bounded_rate_and_the_wire_in_full() {
    let mut host = Host::new();
    let (flooder, mut quiet) = (host.guest(1, "lan", LINUX, 0), host.guest(2, "lan", LINUX, 0));
    let (mut heard, mut log) = (0, Vec::new());
    for _ in 0..=10 {
        flood(&flooder, 1, BROADCAST, 60);
        for _ in 0..6 {
            quiet.offer(256 - quiet.offered());
            log.extend(host.round().violations);
            heard += frames(&mut quiet).len();
        }
        host.switch.now += 10 * MILLISECOND;
    }
    assert_eq!((heard, on_wire(&host, 1)), (420, 11 * 256));
    assert_eq!(log, [(id(1), Violation::Storm)]);
}

/// What a vif with `rate` sends in ten seconds, if NetBack is away for `outage` in every second.
fn sent_in_ten_seconds(rate: &str, size: usize, outage: Option<Duration>) -> u64 {
    let (pages, start) = (Arc::new(SharedPages::private(1).unwrap()), Duration::from_secs(100));
    let mut host = Host::new();
    let guest = Frontend::new(1, host.copies.grants.clone());
    let restart = |host: &mut Host, now, start| {
        host.switch = Host::new().switch;
        (host.switch.now, host.switch.counters) = (now, Counters::recall(pages.clone()));
        let vif = Wanted { rate: rate.parse().ok(), ..wanted(1, Some("dark")) };
        host.switch.add(id(1), vif, &Numbered).unwrap();
        host.attach(&guest, LINUX, start);
    };
    restart(&mut host, start, Start::Fresh);
    let mut rollback = start + Duration::from_millis(300);
    while host.switch.now < start + Duration::from_secs(10) {
        flood(&guest, 1, mac(OUTSIDE), size);
        let outcome = host.round();
        // The switch sleeps until the time that it asks for, and its timer is late.
        if !outcome.busy {
            host.switch.now += outcome.again_in.unwrap_or_default() + MILLISECOND;
        }
        if let Some(outage) = outage.filter(|_| host.switch.now >= rollback) {
            let now = host.switch.now + outage;
            restart(&mut host, now, Start::Live);
            rollback += Duration::from_secs(1);
        }
    }
    assert_eq!(host.count(1, SENT_DROPS), 0);
    host.count(1, SENT_BYTES)
}

#[test]
fn a_rate_holds_with_any_packets_and_through_rollbacks() {
    for (rate, size, outage_ms, expected) in [
        ("80Kb/s", 60, None, 100_000),
        ("200KB/s@1us", 60_000, None, 2_000_000),
        ("100KB/s", 1500, Some(400), 1_000_000),
        // A new run gives no new credit, though it comes sooner than the interval.
        ("100KB/s@5s", 1500, Some(1), 1_500_000),
    ] {
        let sent = sent_in_ten_seconds(rate, size, outage_ms.map(Duration::from_millis));
        assert!(sent.abs_diff(expected) < expected / 25, "{rate}: {sent}");
    }
}

#[test]
fn an_hvm_guest_has_its_rate_once_and_not_on_each_of_its_nics() {
    let mut host = Host::new();
    let limited = || Wanted { rate: "1MB/s".parse().ok(), ..wanted(1, None) };
    let [emulated, own] = [51, 1].map(|domid| host.plug(domid, limited()));
    [emulated, own].iter().for_each(|nic| nic.send(&frame(1, mac(OUTSIDE), 60), None));
    host.settle();
    assert_eq!((on_wire(&host, 1), host.count(51, SENT_DROPS)), (1, 1));
}
