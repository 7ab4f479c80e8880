//! The Internet checksum of RFC 1071. Callers have checked that their offsets are in the frame.

use std::net::IpAddr;
use std::ops::Range;

use crate::frame::Ip;

/// Writes the checksum of the bytes in `range` at `offset` from their start.
pub fn fill(frame: &mut [u8], range: Range<usize>, offset: usize) {
    set16(frame, range.start + offset, 0);
    let checksum = !fold(sum(&frame[range.clone()]));
    set16(frame, range.start + offset, checksum);
}

/// Writes the checksum of TCP, UDP or ICMPv6, at `offset` in that header.
pub fn fill_transport(frame: &mut [u8], ip: &Ip, offset: usize) {
    set16(frame, ip.transport + offset, fold(pseudo_header_sum(ip)));
    complete(&mut frame[ip.transport..ip.end], offset);
}

/// Completes a checksum whose field, at `offset`, holds the pseudo header's sum.
pub fn complete(bytes: &mut [u8], offset: usize) {
    let checksum = !fold(sum(bytes));
    // To UDP a zero means that there is no checksum.
    set16(bytes, offset, if checksum == 0 { 0xffff } else { checksum });
}

pub fn pseudo_header_sum(ip: &Ip) -> u64 {
    let address = |address| match address {
        IpAddr::V4(address) => sum(&address.octets()),
        IpAddr::V6(address) => sum(&address.octets()),
    };
    let length = (ip.end - ip.transport) as u64;
    address(ip.source) + address(ip.destination) + u64::from(ip.protocol) + length
}

pub fn sum(bytes: &[u8]) -> u64 {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    bytes.chunks(2).map(word).sum()
}

pub fn fold(mut sum: u64) -> u16 {
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    sum as u16
}

pub fn set16(frame: &mut [u8], offset: usize, value: u16) {
    frame[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}
