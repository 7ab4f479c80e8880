use std::collections::VecDeque;

use proptest::prelude::*;

use super::*;

fn pair() -> (Pipes, Pipes) {
    let [header, data] =
        [1, DATA_PAGES].map(|pages| Arc::new(SharedPages::private(pages).unwrap()));
    (Pipes::of_nic_vm(header.clone(), data.clone()), Pipes::of_netback(header, data))
}

fn roll_back(netback: &mut Pipes) {
    *netback = Pipes::of_netback(netback.header.clone(), netback.data.clone());
}

fn send(pipes: &mut Pipes, frame: &[u8]) -> bool {
    let (head, tail) = frame.split_at(frame.len() / 3);
    pipes.send(&[head, tail].map(IoSlice::new), Some(7))
}

fn receive(pipes: &mut Pipes) -> Option<Vec<u8>> {
    let (mut head, mut tail) = ([0; 10], vec![0; 1 << 17]);
    let (size, _) = pipes.receive(&mut [&mut head[..], &mut tail].map(IoSliceMut::new))?;
    Some([&head[..], &tail].concat().into_iter().take(size).collect())
}

#[test]
fn a_rollback_repeats_the_frames_that_were_not_passed_on_and_loses_none() {
    let (mut nic, mut netback) = pair();
    assert!([b"one", b"two", b"six"].iter().all(|frame| send(&mut nic, *frame)));
    assert_eq!(receive(&mut netback).unwrap(), b"one");
    netback.publish();
    assert_eq!(receive(&mut netback).unwrap(), b"two");
    assert!(send(&mut netback, b"out"));
    roll_back(&mut netback);
    assert!(send(&mut netback, b"next"));
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| receive(&mut netback))), [b"two", b"six"]);
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| receive(&mut nic))), [&b"out"[..], b"next"]);
}

#[test]
fn each_end_hears_once_of_what_it_waits_for() {
    let (mut nic, mut netback) = pair();
    assert!(nic.publish() && netback.publish());
    assert!(!netback.arm(true, false));
    assert!(send(&mut nic, &[1; 60_000]) && nic.publish());
    while !nic.is_congested() {
        assert!(send(&mut nic, &[1; 65_613]) && !nic.publish());
    }
    assert!(!nic.arm(false, true) && netback.arm(true, false));
    while receive(&mut netback).is_some() {}
    assert!(nic.is_congested(), "NetBack has not passed them on yet");
    assert!(netback.publish() && !netback.publish() && !nic.is_congested());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(24))]

    #[test]
    fn frames_arrive_whole_and_in_order(steps in prop::collection::vec((0..66_000usize, 0..3), 40)) {
        let (mut nic, mut netback) = pair();
        let mut sent = VecDeque::new();
        for (step, (size, reads)) in steps.into_iter().enumerate() {
            let frame = Vec::from_iter((0..=250).cycle().skip(step).take(size));
            let had_room = !nic.is_congested();
            let fits = send(&mut nic, &frame);
            prop_assert!(fits || !had_room);
            sent.extend(fits.then_some(frame));
            for _ in 0..reads {
                prop_assert!(receive(&mut netback) == sent.pop_front());
            }
            netback.publish();
        }
    }

    #[test]
    fn a_peer_that_writes_anything_causes_no_panic_and_no_endless_queue(
        indices in prop::array::uniform4(prop_oneof![any::<u32>(), (0..26_000u32).prop_map(|it| it * 8)]),
        size in prop_oneof![any::<u32>(), 20_000..300_000u32],
    ) {
        let (_, mut netback) = pair();
        for (word, index) in [WRITTEN, READ, WORDS + WRITTEN, WORDS + READ].into_iter().zip(indices) {
            netback.header.store_u32(word, index);
        }
        netback.data.write(0, &size.to_ne_bytes().repeat(FROM_WIRE.end / 4));
        roll_back(&mut netback);
        prop_assert!(std::iter::from_fn(|| receive(&mut netback)).take(20).count() < 20);
        send(&mut netback, &[1; 65_000]);
        netback.publish();
    }
}
