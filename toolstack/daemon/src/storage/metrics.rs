//! The metrics of the pools and of the guests' disks, as the BlkBacks state them.

use volumes::protocol::column::*;
use xoar_api::Pool;

use crate::counters::Counted;
use crate::metrics::{Column, Sheet};

const POOL: &[Column<Pool>] = &[
    ("size_bytes", "The pool's room for all Toolstacks", |pool| pool.size_bytes as f64),
    ("free_bytes", "What no Toolstack uses of it", |pool| pool.free_bytes as f64),
    ("quota_bytes", "This Toolstack's share of it", |pool| pool.quota_bytes as f64),
    ("used_bytes", "What this Toolstack uses of it", |pool| pool.used_bytes as f64),
];

fn disk_columns<'a>() -> [Column<&'a Counted>; 7] {
    fn count<const COLUMN: usize>(disk: &&Counted) -> f64 {
        disk.sum(COLUMN) as f64
    }
    fn gauge<const COLUMN: usize>(disk: &&Counted) -> f64 {
        disk.gauge(COLUMN) as f64
    }
    [
        ("read_bytes_total", "Bytes that it has read", count::<READ_BYTES>),
        ("written_bytes_total", "Bytes that it has written", count::<WRITTEN_BYTES>),
        ("reads_total", "Its requests to read", count::<READS>),
        ("writes_total", "Its requests to write", count::<WRITES>),
        ("size_bytes", "The size that it sees", gauge::<SIZE_BYTES>),
        ("used_bytes", "The volume's blocks, with those that it shares", gauge::<MAPPED_BYTES>),
        ("paused", "1 while its writes wait for room in the pool", gauge::<PAUSED>),
    ]
}

pub fn add_to(sheet: &Sheet, pools: &[Pool], devices: &[Counted]) -> prometheus::Result<()> {
    sheet.add(("pool", POOL), ["backend"], pools, |pool| [&pool.backend])?;
    let disks = Vec::from_iter(devices.iter().filter(|it| it.device.vdev().is_some()));
    sheet.add(("guest_disk", &disk_columns()), ["name", "vdev"], &disks, |disk| {
        [&disk.guest, disk.device.vdev().unwrap_or_default()]
    })
}
