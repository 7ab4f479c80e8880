//! Fetches each Image's files, and says in its status whether Guests can have it.

use std::collections::HashSet;
use std::sync::Arc;

use kube::ResourceExt;
use kube::runtime::controller::Action;
use serde_json::json;

use crate::cluster::Result;
use crate::files::{Files, disk_size};
use crate::fleet::Fleet;
use crate::line::blocking;
use crate::resources::{Image, ImageSpec, ImageStatus};

pub async fn reconcile(image: Arc<Image>, fleet: Arc<Fleet>) -> Result<Action> {
    let (files, spec) = (fleet.files.clone(), image.spec.clone());
    let (state, message, size_bytes) = match blocking(move || fetch(&files, &spec)).await {
        Ok(size) => ("Ready", String::new(), Some(size)),
        Err(why) => ("Failed", why, None),
    };
    let status = ImageStatus { state: state.into(), message, size_bytes };
    if status != image.status {
        fleet.cluster.update(&*image, json!({"status": status})).await?;
        crate::log(format_args!("image {}: {state} {}", image.name_any(), status.message));
    }
    Ok(size_bytes.map_or(Action::requeue(fleet.options.poll * 30), |_| Action::await_change()))
}

/// Returns the disk's size. Tenants read the error, so it has no URL.
fn fetch(files: &Files, spec: &ImageSpec) -> std::result::Result<u64, String> {
    for (key, file) in spec.boot_files() {
        files.get(file).map_err(|error| format!("cannot fetch the {key}: {error}"))?;
    }
    let disk = files.get(&spec.disk).map_err(|error| format!("cannot fetch the disk: {error}"))?;
    disk_size(&disk, spec.format).map_err(|error| format!("cannot use the disk: {error}"))
}

/// The Images of the cluster, and the deleted ones that Guests were made from.
pub fn in_use(fleet: &Fleet) -> Vec<ImageSpec> {
    let mut specs = Vec::from_iter(fleet.images.store.state().iter().map(|it| it.spec.clone()));
    for guest in fleet.guests.store.state() {
        if let Some(source) = guest.status.image.as_ref().filter(|it| !specs.contains(&it.spec)) {
            specs.push(source.spec.clone());
        }
    }
    specs
}

pub async fn tidy_cache(fleet: &Fleet) {
    let specs = in_use(fleet);
    let hashes = specs.iter().flat_map(ImageSpec::files).map(|(file, _)| file.sha256.clone());
    let (files, wanted) = (fleet.files.clone(), HashSet::from_iter(hashes));
    if let Err(error) = blocking(move || files.keep_only(&wanted)).await {
        crate::log(format_args!("cannot tidy {}: {error}", fleet.options.cache.display()));
    }
}
