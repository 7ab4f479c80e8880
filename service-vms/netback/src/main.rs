//! `/init` of a NetBack.

use backend::Cache;
use netback::NetBack;
use vm_settings::Settings;

fn main() {
    linux_agent::run(|settings: Settings<vm_settings::NetBack>| {
        let netback = NetBack::new(settings.service)?;
        let cache = Cache::new(settings.restart, netback.max_vifs)?;
        let restarts = linux_agent::snapshot()?;
        netback.serve(cache, restarts)
    })
}
