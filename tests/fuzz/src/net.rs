//! A guest's frame, through NetBack's filter and its offloads. What leaves is still the guest's own.

use netback::filter::Identity;
use netback::frame::{Ip, MAX_FRAME};
use netback::offload::Pending;

const MAC: [u8; 6] = [0, 0x16, 0x3e, 0, 0, 1];
const IPV4: [u8; 4] = [10, 0, 0, 1];
const IPV6: [u8; 16] = [0x20, 1, 0xd, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];

/// The first two bytes are the segment size, or 0 for none.
pub fn frame(input: &[u8]) {
    let (size, frame) = crate::split(input);
    let size = Some(u16::from_le_bytes(size)).filter(|size| *size > 0);
    let mut frame = frame[..frame.len().min(MAX_FRAME)].to_vec();
    let vif = Identity { mac: MAC, addresses: vec![IPV4.into(), IPV6.into()] };
    if vif.may_send(&frame).is_err() {
        return;
    }
    assert_eq!(frame[6..12], MAC);
    let Some(pending) = Pending::prepare(&mut frame, size) else { return };
    let whole = Ip::parse(&frame).unwrap();
    let frames = pending.finish(&frame).expect("a prepared frame can be finished");
    assert!(frames.len() <= frame.len() / 48 + 1);
    for frame in &frames {
        assert_eq!(vif.may_send(frame), Ok(()));
        let ip = Ip::parse(frame).unwrap();
        assert_eq!((ip.source, ip.destination), (whole.source, whole.destination));
        assert!(size.is_none_or(|size| ip.end - ip.transport <= 60 + usize::from(size)));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let tcp = [&[0, 1, 0, 2, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x18][..], &[0; 6], &[7; 180]].concat();
    let ethernet = |size: u8, kind: [u8; 2], parts: &[&[u8]]| {
        [&[size, 0][..], &[0xff; 6], &MAC, &kind, &parts.concat()].concat()
    };
    let ipv4 = |protocol| [0x45, 0, 0, 220, 0, 1, 0x40, 0, 64, protocol, 0, 0];
    let (hop_by_hop, advertisement) = ([6, 0, 0, 0, 0, 0, 0, 0], [136, 0, 0, 0, 0, 0, 0, 0]);
    let ipv6 = |length, next| [0x60, 0, 0, 0, 0, length, next, 64];
    vec![
        ethernet(64, [8, 0], &[&ipv4(6), &IPV4, &IPV4, &tcp]),
        ethernet(0, [8, 0], &[&ipv4(17), &IPV4, &IPV4, &tcp]),
        ethernet(64, [0x86, 0xdd], &[&ipv6(208, 0), &IPV6, &IPV6, &hop_by_hop, &tcp]),
        ethernet(0, [0x86, 0xdd], &[&ipv6(24, 58), &IPV6, &IPV6, &advertisement, &IPV6]),
        ethernet(0, [8, 6], &[&[0, 1, 8, 0, 6, 4, 0, 2], &MAC, &IPV4, &[0; 10]]),
    ]
}
