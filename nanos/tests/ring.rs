//! Byte rings, with indices that a peer controls.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;

use nanos::Shared;
use nanos::ring::{Corrupt, Rings};
use proptest::prelude::*;

const CONSUMER: usize = 2048;
const PRODUCER: usize = 2052;

fn page() -> [AtomicU32; 1024] {
    [const { AtomicU32::new(0) }; _]
}

#[test]
fn indices_too_far_apart_are_refused() {
    let words = page();
    let page = Shared::new(&words);
    let ring = Rings::store(page).to_service;
    for producer in [1025, u32::MAX] {
        page.store(PRODUCER, producer);
        assert_eq!(ring.read(&mut [0; 4096]).err(), Some(Corrupt));
        assert_eq!(ring.write(b"x"), Err(Corrupt));
    }
}

#[test]
fn a_reader_that_discards_follows_the_producer_again() {
    let words = page();
    let page = Shared::new(&words);
    let ring = Rings::store(page).to_service;
    page.store(PRODUCER, 5000);
    assert_eq!(ring.room(), Err(Corrupt));
    ring.discard();
    assert_eq!(ring.write(b"x"), Ok(1));
    assert_eq!((page.load(CONSUMER).token(), ring.room()), (5000, Ok(1023)));
}

#[test]
fn peeked_bytes_stay_until_they_are_consumed() {
    let words = page();
    let ring = Rings::store(Shared::new(&words)).to_service;
    let peek = || {
        let mut buffer = [0; 8];
        let (index, bytes) = ring.peek(&mut buffer).unwrap();
        (index, bytes.opaque().to_vec())
    };
    ring.write(b"abc").unwrap();
    assert_eq!([peek(), peek()], [(0, b"abc".into()), (0, b"abc".into())]);
    assert!(ring.consume_until(2));
    assert!(!ring.consume_until(1) && !ring.consume_until(4));
    assert_eq!(peek(), (2, b"c".into()));
}

proptest! {
    #[test]
    fn a_ring_is_a_queue_wherever_its_indices_start(
        start in prop_oneof![any::<u32>(), u32::MAX - 2000..],
        steps in prop::collection::vec((prop::collection::vec(any::<u8>(), 0..1500), 0..1500_usize), 1..8),
    ) {
        let words = page();
        let page = Shared::new(&words);
        page.store(CONSUMER, start);
        page.store(PRODUCER, start);
        let (ring, mut queue) = (Rings::store(page).to_service, VecDeque::<u8>::new());
        for (bytes, wanted) in steps {
            let written = ring.write(&bytes).unwrap();
            prop_assert_eq!(written, bytes.len().min(1024 - queue.len()));
            queue.extend(&bytes[..written]);
            let expected: Vec<u8> = queue.drain(..wanted.min(queue.len())).collect();
            prop_assert_eq!(ring.read(&mut vec![0; wanted]).unwrap().opaque().to_vec(), expected);
        }
    }
}
