//! The real BlkBack, which finds random bytes in its recovery box after every second rollback.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use backend::Cache;
use blkback::BlkBack;
use vm_settings::Settings;

fn main() {
    linux_agent::run(|settings: Settings<vm_settings::BlkBack>| {
        let blkback = BlkBack::new(&settings.service)?;
        let recovery_box = Arc::new(linux_agent::recovery_box(Cache::PAGES)?);
        let restarts = linux_agent::snapshot()?;
        if restarts % 2 == 1 {
            let mut noise = vec![0; recovery_box.size()];
            File::open("/dev/urandom")?.read_exact(&mut noise)?;
            recovery_box.write(0, &noise);
        }
        blkback.serve(Cache::within(recovery_box), restarts)
    })
}
