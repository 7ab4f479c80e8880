//! BlkBack's `/init`.

use backend::Cache;
use blkback::BlkBack;
use vm_settings::Settings;

/// The recovery box has room for this many disks if their volumes have the longest names.
const CACHED_DISKS: usize = 600;

fn main() {
    linux_agent::run(|settings: Settings<vm_settings::BlkBack>| {
        let (blkback, cache) = (BlkBack::new()?, Cache::new(settings.restart, CACHED_DISKS)?);
        blkback.serve(cache, linux_agent::snapshot()?)
    })
}
