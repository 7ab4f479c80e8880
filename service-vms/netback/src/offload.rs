//! Checksum and segmentation offload: work that a sender has left undone, which travels with the
//! frame and is done here only for a receiver that cannot take it over. Frames are untrusted.

use serde::{Deserialize, Serialize};

use crate::checksum::{self, fold, pseudo_header_sum, set16};
use crate::frame::{ETHERNET_HEADER, Ip, TCP, UDP, tcp_header_size};
use crate::segments::Segments;

/// Smaller segments would let one frame make thousands.
const MIN_SEGMENT: u16 = 48;

/// What is known of a frame's transport checksum, and what is left to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    #[default]
    Nothing,
    /// Whoever received it from the wire has checked the checksum.
    Verified,
    Pending(Pending),
}

impl Offload {
    fn segment_size(self) -> Option<(Pending, usize)> {
        let Self::Pending(pending) = self else { return None };
        Some((pending, pending.segment_size?.into()))
    }

    /// About how many segments a frame of that size is still to be cut into.
    pub fn segments(self, size: usize) -> usize {
        self.segment_size().map_or(0, |(_, each)| size.div_ceil(each.max(1)))
    }

    /// The least MTU that lets `frame` through, once it is cut.
    pub fn largest_payload(self, frame: &[u8]) -> usize {
        let segment = self.segment_size().and_then(|(pending, each)| {
            let start = usize::from(pending.start);
            Some(start + usize::from(frame.get(start + 12)? >> 4) * 4 + each)
        });
        segment.unwrap_or(usize::MAX).min(frame.len()).saturating_sub(ETHERNET_HEADER)
    }
}

/// The checksum field holds only the pseudo header's sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    pub ipv6: bool,
    /// Where the summed bytes start in the frame.
    pub start: u16,
    /// Where the checksum is, from `start`.
    pub offset: u16,
    /// The frame is a TCP stream to be cut into segments with this much data.
    pub segment_size: Option<u16>,
}

/// What a receiver can take over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abilities {
    /// It takes frames of several pages.
    pub scatter_gather: bool,
    /// For IPv4 and for IPv6.
    pub checksum: [bool; 2],
    pub segmentation: [bool; 2],
}

impl Abilities {
    pub fn cover(&self, offload: Offload) -> bool {
        let Offload::Pending(pending) = offload else { return true };
        let version = usize::from(pending.ipv6);
        self.checksum[version]
            && (pending.segment_size.is_none() || self.scatter_gather && self.segmentation[version])
    }
}

impl Pending {
    /// Checks that `frame` is one whose checksum, and perhaps segmentation, can be left to
    /// another, and writes the pseudo header's sum, which not every frontend does.
    pub fn prepare(frame: &mut [u8], segment_size: Option<u16>) -> Option<Self> {
        let ip = Ip::parse(frame).filter(|ip| !ip.fragment)?;
        let (offset, header) = match (ip.protocol, segment_size) {
            (TCP, None | Some(MIN_SEGMENT..)) => (16, tcp_header_size(frame, &ip)?),
            (UDP, None) => (6, 8),
            _ => return None,
        };
        if ip.transport + header > ip.end {
            return None;
        }
        let sum = fold(pseudo_header_sum(&ip));
        set16(frame, ip.transport + usize::from(offset), sum);
        let start = u16::try_from(ip.transport).ok()?;
        Some(Self { ipv6: ip.source.is_ipv6(), start, offset, segment_size })
    }

    /// Does the work on a prepared frame, and gives the frames that would be on a wire.
    pub fn finish(self, frame: &[u8]) -> Option<Vec<Vec<u8>>> {
        let mut frame = frame.to_vec();
        if let Some(size) = self.segment_size {
            return Some(Segments::new(frame, size)?.collect());
        }
        let ip = Ip::parse(&frame)?;
        checksum::fill_transport(&mut frame, &ip, self.offset.into());
        Some(vec![frame])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::checksum::sum;
    use crate::frame::{be16, samples};

    #[test]
    fn a_udp_checksum_is_the_one_worked_out_by_hand() {
        let mut frame = samples::ip("10.0.0.1", UDP, &[0, 1, 0, 2, 0, 9, 0xde, 0xad, 0x61]);
        let pending = Pending::prepare(&mut frame, None).unwrap();
        // 2 * (0x0a00 + 0x0001) + 17 + 9
        assert_eq!(be16(&frame, 40), Some(0x141c));
        // !(0x141c + 1 + 2 + 9 + 0x6100)
        assert_eq!(be16(&pending.finish(&frame).unwrap()[0], 40), Some(0x8ad7));
    }

    #[test]
    fn segments_carry_the_stream_in_order_with_good_checksums() {
        let data: Vec<u8> = (0..2501).map(|byte| byte as u8).collect();
        for source in ["10.0.0.1", "2001:db8::1"] {
            let mut frame = samples::tcp(source, &data);
            let frames = Pending::prepare(&mut frame, Some(1000)).unwrap().finish(&frame).unwrap();
            let (mut stream, mut headers) = (Vec::<u8>::new(), Vec::new());
            for frame in &frames {
                let ip = Ip::parse(frame).unwrap();
                let tcp = &frame[ip.transport..ip.end];
                assert_eq!(fold(pseudo_header_sum(&ip) + sum(tcp)), 0xffff);
                assert!(ip.source.is_ipv6() || fold(sum(&frame[14..34])) == 0xffff);
                headers.push((be16(tcp, 6).unwrap(), tcp[13]));
                stream.extend(&tcp[20..]);
            }
            assert_eq!(headers, [(1000, 0x90), (2000, 0x10), (3000, 0x19)]);
            assert_eq!(stream, data);
        }
    }

    #[test]
    fn work_that_cannot_be_done_is_refused() {
        assert_eq!(Pending::prepare(&mut samples::tcp("10.0.0.1", &[0; 99]), Some(1)), None);
        assert_eq!(Pending::prepare(&mut samples::ip("10.0.0.1", UDP, &[0; 99]), Some(64)), None);
        assert_eq!(Pending::prepare(&mut samples::ip("10.0.0.1", UDP, &[0; 7]), None), None);
        assert_eq!(Pending::prepare(&mut samples::ip("10.0.0.1", 1, &[0; 99]), None), None);
    }

    proptest! {
        #[test]
        fn a_damaged_frame_is_refused_or_finished(
            ipv6: bool,
            damage in prop::collection::vec((14..80usize, any::<u8>()), 0..4),
            length in 0..400usize,
            size in prop::option::of(0..200u16),
        ) {
            let mut frame = samples::tcp(if ipv6 { "::1" } else { "10.0.0.1" }, &[0; 200]);
            damage.into_iter().for_each(|(at, byte)| frame[at] = byte);
            frame.truncate(length);
            if let Some(pending) = Pending::prepare(&mut frame, size) {
                prop_assert!(pending.finish(&frame).is_some());
            }
        }
    }
}
