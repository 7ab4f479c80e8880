//! Deletes what a host no longer needs. That can take long, so it runs beside the host's polls.
//!
//! A guest or a disk goes only if the cluster says so. One that the cluster merely does not know
//! stays, since the cluster may have been put back from a backup.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::json;
use xoar_api::Volume;

use crate::fleet::Fleet;
use crate::line::Line;
use crate::names::{IMAGE_PREFIX, Identity, image_volume};
use crate::resources::{Host, ImageSpec};
use crate::{images, log};

/// Clears the guests that went elsewhere, or were deleted, while the host was silent.
pub fn leftovers(fleet: &Arc<Fleet>, host: &str, line: &Line) {
    let Some(turn) = fleet.try_turn(format!("leftovers/{host}")) else { return };
    let (fleet, host, line) = (fleet.clone(), host.to_owned(), line.clone());
    tokio::spawn(async move {
        // A stale list could name a guest that has come back to this host since.
        let Ok(Some(now)) = fleet.cluster.get::<Host>(None, &host).await else { return };
        for (uid, vm) in now.status.leftovers {
            let id = Identity { vm: vm.clone(), uid: uid.clone() };
            let clear = async {
                line.run(move |line| line.clear(&id)).await?;
                let patch = json!({"status": {"leftovers": {uid: null}}});
                anyhow::Ok(fleet.cluster.patch::<Host>(None, &host, patch).await?)
            };
            match clear.await {
                Ok(_) => log(format_args!("host {host}: what was left of {vm} is deleted")),
                Err(error) => log(format_args!("host {host}: cannot delete {vm}: {error}")),
            }
        }
        drop(turn);
    });
}

/// Deletes the copies of Images that are gone and that no Guest was made from.
pub fn images(fleet: &Arc<Fleet>, host: &str, line: &Line, mut volumes: Vec<Volume>) {
    let keep_unused = |volumes: &mut Vec<Volume>, specs: Vec<ImageSpec>| {
        let blkbacks = HashSet::<String>::from_iter(volumes.iter().map(|it| it.backend.clone()));
        let files = specs.iter().flat_map(ImageSpec::files);
        let used = files.flat_map(|(file, format)| {
            blkbacks.iter().map(move |it| image_volume(file, format, it))
        });
        let used = HashSet::<String>::from_iter(used);
        volumes.retain(|it| it.name.starts_with(IMAGE_PREFIX) && !used.contains(&it.name));
    };
    keep_unused(
        &mut volumes,
        fleet.images.store.state().iter().map(|it| it.spec.clone()).collect(),
    );
    // Only a deleted Image is worth a look at every Guest.
    if !volumes.is_empty() {
        keep_unused(&mut volumes, images::in_use(fleet));
    }
    let Some(turn) = fleet.try_turn(format!("images/{host}")).filter(|_| !volumes.is_empty())
    else {
        return;
    };
    let (host, line) = (host.to_owned(), line.clone());
    tokio::task::spawn_blocking(move || {
        if let Err(error) = volumes.into_iter().try_for_each(|it| line.delete_volume(it)) {
            log(format_args!("host {host}: cannot delete an image: {error}"));
        }
        drop(turn);
    });
}
