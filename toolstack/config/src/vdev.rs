//! The names of virtual disks, and their numbers in XenStore (Xen's `xen-vbd-interface(7)`).

/// Only leading zeros could make a name longer.
pub const MAX_VDEV: usize = 16;

pub fn device_number(vdev: &str) -> Option<u32> {
    if vdev.len() > MAX_VDEV || !vdev.bytes().all(|b| b.is_ascii_alphanumeric()) {
        return None;
    }
    let digits = |text: &str| text.parse::<u32>().ok().filter(|n| n.to_string() == text);
    let number = |text: &str| crate::settings::number("vdev", text).ok();
    let lettered = |prefix: &str| {
        let rest = vdev.strip_prefix(prefix)?;
        let (letters, partition) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_lowercase()).unwrap_or(rest.len()));
        let rank = letters.bytes().try_fold(0u32, |rank, letter| {
            rank.checked_mul(26)?.checked_add(u32::from(letter - b'a') + 1)
        })?;
        Some((rank.checked_sub(1)?, if partition.is_empty() { 0 } else { digits(partition)? }))
    };
    let numbered = || {
        let rest = vdev.strip_prefix('d')?;
        let (disk, partition) = rest.split_once('p').unwrap_or((rest, "0"));
        Some((number(disk)?, number(partition)?))
    };
    match (lettered("xvd").or_else(numbered), lettered("hd"), lettered("sd")) {
        (Some((disk @ ..16, part @ ..16)), ..) => Some(202 << 8 | disk << 4 | part),
        (Some((disk @ ..0x10_0000, part @ ..256)), ..) => Some(1 << 28 | disk << 8 | part),
        (_, Some((disk @ ..2, part @ ..64)), _) => Some(3 << 8 | disk << 6 | part),
        (_, Some((disk @ 2..4, part @ ..64)), _) => Some(22 << 8 | (disk - 2) << 6 | part),
        (.., Some((disk @ ..16, part @ ..16))) => Some(8 << 8 | disk << 4 | part),
        _ => number(vdev).filter(|&number| i32::try_from(number).is_ok()),
    }
}
