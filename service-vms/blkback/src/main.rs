//! BlkBack's `/init`.

use backend::Cache;
use blkback::BlkBack;
use vm_settings::Settings;

fn main() {
    linux_agent::run(|settings: Settings<vm_settings::BlkBack>| {
        let (blkback, cache) = (BlkBack::new()?, Cache::new(settings.restart)?);
        blkback.serve(cache, linux_agent::snapshot()?)
    })
}
