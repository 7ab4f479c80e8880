//! BlkBack's `/init`.

use backend::Cache;
use blkback::{BlkBack, CACHED_DISKS};
use vm_settings::Settings;

fn main() {
    linux_agent::run(|settings: Settings<vm_settings::BlkBack>| {
        let blkback = BlkBack::new(&settings.service)?;
        let cache = Cache::new(settings.restart, CACHED_DISKS)?;
        blkback.serve(cache, linux_agent::snapshot()?)
    })
}
