//! Tells a Toolstack how many requests a disk has served, so that it can see a guest's sync end.
//!
//! The Toolstack empties the node `answered` of the device, and BlkBack fills it. A question that
//! a restart loses is asked again.

use std::collections::BTreeSet;

use backend::DeviceId;
use xenstore_client::xenbus::ANSWERED;
use xenstore_client::{Client, Error, Event, Xenbus};

use crate::devices::Devices;

/// The devices whose nodes have changed.
#[derive(Default)]
pub struct Questions(BTreeSet<DeviceId>);

impl Questions {
    pub fn notice(&mut self, event: &Event) {
        if let ["backend", "vbd", domid, number, ANSWERED] =
            Vec::from_iter(event.path.split('/'))[..]
            && let (Ok(domid), Ok(number)) = (domid.parse(), number.parse())
        {
            self.0.insert(DeviceId { domid, number });
        }
    }

    /// Call it after the rings have been served.
    pub fn answer(&mut self, store: &mut Client<Xenbus>, devices: &mut Devices) {
        for id in std::mem::take(&mut self.0) {
            let Some(device) = devices.get(id).filter(|it| !it.connections.is_empty()) else {
                continue;
            };
            let rings = device.connections.iter().map(|connection| connection.ring.answered());
            let answered = rings.fold(0, u32::wrapping_add);
            let path = format!("backend/vbd/{id}/{ANSWERED}");
            // A plain write would bring a removed directory back.
            let _ = store.transaction(|store| match store.read_text(&path)?.as_deref() {
                Some("") => store.write(&path, answered.to_string()),
                _ => Ok::<_, Error>(()),
            });
        }
    }
}
