//! Carries out the Toolstack's requests while the guest runs. They are a closed set, so none of
//! the Toolstack's own words reach QEMU's monitor.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use vm_settings::qemu::{ANSWER, Answer, Numbered, REQUEST, Request};
use xenstore_client::{Client, Xenbus};

use crate::flash::Flash;
use crate::frontends;
use crate::parking::Parking;
use crate::qmp::Qmp;

/// The file through which QEMU gives and takes the state of its devices.
pub const STATE: &str = "/state";

pub struct Devices {
    pub qmp: Qmp,
    pub parking: Parking,
    pub flash: Option<Arc<Mutex<Flash>>>,
}

pub fn serve(mut store: Client<Xenbus>, mut devices: Devices) -> Result<Infallible> {
    store.watch(REQUEST, REQUEST)?;
    let mut answered = None;
    loop {
        store.wait_event()?;
        let Some(text) = store.read_text(REQUEST)? else { continue };
        let Numbered(number, request) = serde_json::from_str(&text)?;
        if answered.replace(number) != Some(number) {
            let answer: Answer =
                carry_out(request, &mut devices).map_err(|error| format!("{error:#}"));
            store.write(ANSWER, serde_json::to_string(&Numbered(number, answer))?)?;
        }
    }
}

fn carry_out(request: Request, Devices { qmp, parking, flash }: &mut Devices) -> Result<()> {
    match request {
        Request::Eject(drive) => {
            qmp.execute("eject", json!({ "device": drive.vdev(), "force": true })).map(drop)
        }
        Request::AwaitRemoval(drive) => frontends::await_removal(&drive.vdev()),
        Request::Insert(drive) => {
            let vdev = drive.vdev();
            frontends::open_disk(&vdev, false)?;
            let filename = format!("/dev/{vdev}");
            let medium =
                json!({ "device": vdev, "filename": filename, "format": "raw", "force": true });
            qmp.execute("blockdev-change-medium", medium).map(drop)
        }
        Request::LogWrites => qmp.log_writes(true),
        Request::Park => {
            qmp.execute("stop", json!({}))?;
            qmp.execute("xen-save-devices-state", json!({ "filename": STATE, "live": false }))?;
            let vcpus = qmp.execute("query-cpus-fast", json!({}))?.as_array().map_or(0, Vec::len);
            let park = |it: &Mutex<Flash>| it.lock().unwrap_or_else(PoisonError::into_inner).park();
            let mode = flash.as_deref().map(park).transpose()?.unwrap_or_default();
            parking.park(vcpus as u32, mode, &std::fs::read(STATE)?)
        }
        Request::AwaitLoad => {
            while qmp.execute("query-status", json!({}))?["status"] == "inmigrate" {
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(())
        }
        Request::Continue => {
            // A guest that has given those pages back has nothing parked.
            let _ = parking.clear();
            qmp.log_writes(false)?;
            qmp.execute("cont", json!({}))?;
            let rounds = json!({ "initial": 50, "max": 550, "rounds": 5, "step": 100 });
            qmp.execute("announce-self", rounds).map(drop)
        }
    }
}
