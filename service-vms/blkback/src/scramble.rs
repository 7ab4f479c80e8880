//! Only in the test build: a recovery box that holds random bytes after every second rollback.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Result, ensure};
use backend::Cache;
use linux_agent::{recovery_box, snapshot as take_snapshot};
use vm_settings::RestartMode;

pub fn snapshot(mode: Option<RestartMode>) -> Result<(Cache, u64)> {
    ensure!(mode == Some(RestartMode::Fast), "only fast restarts have a recovery box");
    let pages = Arc::new(recovery_box(Cache::PAGES)?);
    let restarts = take_snapshot()?;
    if restarts % 2 == 1 {
        let mut noise = vec![0; pages.size()];
        File::open("/dev/urandom")?.read_exact(&mut noise)?;
        pages.write(0, &noise);
    }
    Ok((Cache::within(pages), restarts))
}
