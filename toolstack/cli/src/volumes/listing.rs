//! The tables of `xoar volume`: volumes, pools, disks and jobs.

use anyhow::Result;
use xoar_api::{Drive, Job, Pool, Route, Volume, VolumeQuery};
use xoar_client::Client;
use xoar_config::show_size;

use crate::output::{table, word};
use crate::session::Session;

pub fn volumes(session: &Session, client: &Client, query: VolumeQuery) -> Result<()> {
    let volumes: Vec<Volume> = client.call(&Route::Volumes(query))?;
    session.show(&volumes, |volumes| {
        let row = |volume: &Volume| {
            let Volume { name, backend, size_bytes, used_bytes, .. } = volume.clone();
            let kind = match (volume.snapshot, volume.reserved) {
                (true, _) => "snapshot",
                (_, true) => "reserved",
                _ => "thin",
            };
            [name, show_size(size_bytes), backend, kind.into(), rounded(used_bytes), guests(volume)]
        };
        table(["Name", "Size", "Backend", "Kind", "Used", "Guests"], volumes.iter().map(row));
        if volumes.iter().any(|volume| volume.stored_by.is_none()) {
            note!("warning: the stored guests cannot be read; `xoar list --stored` says why");
        }
    })
}

/// Those that have a volume attached, and then the other stored guests that need it.
fn guests(Volume { used_by, stored_by, .. }: &Volume) -> String {
    let stored = stored_by.iter().flatten().filter(|guest| !used_by.contains(guest));
    let all = used_by.iter().cloned().chain(stored.map(|guest| format!("{guest}(stored)")));
    Vec::from_iter(all.chain(stored_by.is_none().then(|| "?".into()))).join(",")
}

pub fn pools(session: &Session, client: &Client, query: VolumeQuery) -> Result<()> {
    let pools: Vec<Pool> = client.call(&Route::Pools(query))?;
    session.show(&pools, |pools| {
        let row = |pool: &Pool| {
            let [size, free, quota, used, available] = [
                pool.size_bytes,
                pool.free_bytes,
                pool.quota_bytes,
                pool.used_bytes,
                pool.available_bytes,
            ]
            .map(rounded);
            let (percent, volumes) =
                (format!("{}%", pool.percent_used()), pool.volumes.to_string());
            [pool.backend.clone(), size, free, quota, used, available, percent, volumes]
        };
        let header = ["Backend", "Size", "Free", "Quota", "Used", "Avail", "Use%", "Volumes"];
        table(header, pools.iter().map(row));
        for Pool { backend, freeing_bytes, paused_disks, .. } in pools {
            if *freeing_bytes > 0 {
                note!("note: {backend} is still freeing {}", rounded(*freeing_bytes));
            }
            if *paused_disks > 0 {
                note!("warning: disks on {backend} wait for room; `xoar list` names their guests");
            }
        }
    })
}

pub fn disks(session: &Session, client: &Client, query: VolumeQuery) -> Result<()> {
    let drives: Vec<Drive> = client.call(&Route::Drives(query))?;
    session.show(&drives, |drives| {
        let row = |drive: &Drive| {
            let Drive { backend, model, serial, size_bytes, content } = drive.clone();
            [backend, model, serial, show_size(size_bytes), word(content)]
        };
        table(["Backend", "Model", "Serial", "Size", "Holds"], drives.iter().map(row));
    })
}

pub fn jobs(session: &Session, client: &Client) -> Result<()> {
    let jobs: Vec<Job> = client.call(&Route::Jobs)?;
    session.show(&jobs, |jobs| {
        let row = |job: &Job| {
            let Job { id, kind, subject, done_bytes, total_bytes, error } = job.clone();
            let state = error.map_or("running".into(), |error| format!("failed: {error}"));
            let total = total_bytes.map(rounded).unwrap_or_default();
            [id.to_string(), word(kind), subject, rounded(done_bytes), total, state]
        };
        table(["Job", "Kind", "Subject", "Done", "Of", "State"], jobs.iter().map(row));
    })
}

/// Writes a size as `df -h` does.
fn rounded(bytes: u64) -> String {
    match bytes.max(1).ilog(1024).min(5) {
        0 => bytes.to_string(),
        power => {
            let unit = char::from(b"KMGTP"[power as usize - 1]);
            format!("{:.1}{unit}", bytes as f64 / 1024f64.powi(power as i32))
        }
    }
}
