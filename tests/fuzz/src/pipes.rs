//! A NIC VM or its NetBack, whose peer writes anything into the pages that they share.

use std::io::{IoSlice, IoSliceMut};
use std::sync::Arc;

use linux_agent::{PAGE_SIZE, SharedPages};
use nic::Pipes;
use nic::connection::PAGES;

use crate::input::split;

/// Each step is a kind, a place and a word. No frame is longer than the pages, no queue is
/// endless, and an end that is not congested has room for a frame.
pub fn peer(input: &[u8]) {
    let ([is_netback], steps) = split(input);
    let [header, data] = [1, PAGES - 1].map(|pages| Arc::new(SharedPages::private(pages).unwrap()));
    let attach = if is_netback & 1 == 0 { Pipes::of_nic_vm } else { Pipes::of_netback };
    let (mut own, bytes) = (attach(header.clone(), data.clone()), (PAGES - 1) * PAGE_SIZE);
    let mut frame = vec![0; 1 << 16];
    for step in steps.chunks(8) {
        let ([kind, a, b, c], word) = split(step);
        let (place, word) = (u32::from_le_bytes([a, b, c, 0]) as usize, split::<4>(word).0);
        match kind % 6 {
            0 => header.store_u32(place % 64 * 4, u32::from_le_bytes(word)),
            1 => data.write(place * 4 % bytes, &word),
            2 => {
                let had_room = !own.is_congested();
                assert!(
                    own.send(&[IoSlice::new(&frame[..place % frame.len()])], None) || !had_room
                );
            }
            3 => {
                let mut receive = || own.receive(&mut [IoSliceMut::new(&mut frame)]);
                let sizes = std::iter::from_fn(&mut receive).map(|(size, _)| 8 + size);
                assert!(sizes.take(bytes).sum::<usize>() <= bytes);
            }
            4 => _ = own.publish() | own.arm(true, true),
            _ => own = attach(header.clone(), data.clone()),
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let step = |kind, place, word: u32| [[kind, place, 0, 0], word.to_le_bytes()].concat();
    let steps = [step(1, 0, 60), step(0, 0, 72), step(3, 0, 0), step(2, 99, 0), step(4, 0, 0)];
    vec![[&[1], &steps.concat()[..], &step(5, 0, 0)].concat(), [&[0], &steps.concat()[..]].concat()]
}
