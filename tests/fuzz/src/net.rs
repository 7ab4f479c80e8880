//! A guest's frame, through NetBack's filter and its offloads. What leaves is still the guest's own.
//! The same bytes are also a frame from the wire, and a note that NetBack finds after a restart.

use std::time::Duration;

use backend::DeviceId;
use netback::addresses::{Addresses, Client};
use netback::filter::Identity;
use netback::frame::{Ip, MAX_FRAME};
use netback::offload::Pending;
use netback::segments::Segments;

const MAC: [u8; 6] = [0, 0x16, 0x3e, 0, 0, 1];
const IPV4: [u8; 4] = [10, 0, 0, 1];
const IPV6: [u8; 16] = [0x20, 1, 0xd, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1];

/// The first two bytes are the segment size, or 0 for none.
pub fn frame(input: &[u8]) {
    let (size, frame) = crate::input::split(input);
    let size = Some(u16::from_le_bytes(size)).filter(|size| *size > 0);
    let mut frame = frame[..frame.len().min(MAX_FRAME)].to_vec();
    let vif = Identity { mac: MAC, addresses: vec![IPV4.into(), IPV6.into()], permits: vec![] };
    overhear(&frame, size);
    let Ok(uses) = vif.may_send(&frame) else { return };
    assert_eq!(frame[6..12], MAC);
    let Some(pending) = Pending::prepare(&mut frame, size) else { return };
    let whole = Ip::parse(&frame).unwrap();
    let frames = pending.finish(&frame).expect("a prepared frame can be finished");
    assert!(frames.len() <= frame.len() / 48 + 1);
    for frame in &frames {
        assert_eq!(vif.may_send(frame), Ok(uses));
        let ip = Ip::parse(frame).unwrap();
        assert_eq!((ip.source, ip.destination), (whole.source, whole.destination));
        assert!(size.is_none_or(|size| ip.end - ip.transport <= 60 + usize::from(size)));
    }
}

fn overhear(frame: &[u8], size: Option<u16>) {
    let (mut addresses, now) = (Addresses::default(), Duration::from_secs(9));
    let (id, note) = (DeviceId { domid: 1, number: 0 }, String::from_utf8_lossy(frame));
    let vif = Identity { mac: MAC, ..Identity::default() };
    addresses.join(id, &Client::default(), vif.clone(), &note, now).unwrap();
    addresses.recall(&note, now);
    addresses.overhear(frame, true, now);
    for used in vif.may_send(frame).unwrap_or_default().into_iter().flatten() {
        let _ = addresses.judge(MAC, used, now);
    }
    // A guest's node in XenStore holds no more.
    assert!(addresses.take_notes().1.iter().all(|(_, note)| note.len() <= 2048));
    for packet in Segments::new(frame.into(), size.unwrap_or(0)).into_iter().flatten().take(64) {
        assert_eq!(Ip::parse(&packet).unwrap().end, packet.len());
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
    let (ports, options) =
        ([0, 67, 0, 68, 1, 8, 0, 0], [53, 1, 5, 51, 4, 0, 0, 1, 0, 3, 4, 1, 1, 1, 1, 255]);
    let lease = [&ports[..], &[2; 16], &IPV4, &[0; 8], &MAC, &[0; 206], &options].concat();
    vec![
        ethernet(0, [8, 0], &[&[0x45, 0, 1, 28, 0, 1, 0, 0, 64, 17, 0, 0], &IPV4, &IPV4, &lease]),
        ethernet(
            64,
            [0x86, 0xdd],
            &[&ipv6(224, 47), &IPV6, &IPV6, &[0, 0, 8, 0], &ipv4(6), &IPV4, &IPV4, &tcp],
        ),
        b"\0\x001 10.0.0.1 ::2@99 gateway,00:16:3e:00:00:02,10.0.0.2@99".into(),
        ethernet(64, [8, 0], &[&ipv4(6), &IPV4, &IPV4, &tcp]),
        ethernet(0, [8, 0], &[&ipv4(17), &IPV4, &IPV4, &tcp]),
        ethernet(64, [0x86, 0xdd], &[&ipv6(208, 0), &IPV6, &IPV6, &hop_by_hop, &tcp]),
        ethernet(0, [0x86, 0xdd], &[&ipv6(24, 58), &IPV6, &IPV6, &advertisement, &IPV6]),
        ethernet(0, [8, 6], &[&[0, 1, 8, 0, 6, 4, 0, 2], &MAC, &IPV4, &[0; 10]]),
    ]
}
