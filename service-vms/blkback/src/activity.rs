//! Tells a Toolstack how many requests a disk has served, so that it can see a guest's sync end.
//!
//! The Toolstack empties the node `answered` of the device, and BlkBack fills it. A question that
//! a restart loses is asked again.

use std::collections::BTreeSet;

use xenstore_client::{Client, Error, Event, Xenbus};

use crate::devices::Devices;

/// The nodes that have changed.
#[derive(Default)]
pub struct Questions(BTreeSet<String>);

impl Questions {
    pub fn notice(&mut self, event: &Event) {
        self.0.extend(event.path.ends_with("/answered").then(|| event.path.clone()));
    }

    /// Call it after the rings have been served.
    pub fn answer(&mut self, store: &mut Client<Xenbus>, devices: &mut Devices) {
        for path in std::mem::take(&mut self.0) {
            let asked =
                devices.connected().find(|(id, ..)| path == format!("backend/vbd/{id}/answered"));
            let Some((.., connection)) = asked else { continue };
            // A plain write would bring a removed directory back.
            let _ = store.transaction(|store| match store.read_text(&path)?.as_deref() {
                Some("") => store.write(&path, connection.ring.answered().to_string()),
                _ => Ok::<_, Error>(()),
            });
        }
    }
}
