//! Carries out the Toolstack's requests while the guest runs. They are a closed set, so none of
//! the Toolstack's own words reach QEMU's monitor.

use std::convert::Infallible;

use anyhow::Result;
use serde_json::json;
use vm_settings::qemu::{ANSWER, Answer, Numbered, REQUEST, Request};
use xenstore_client::{Client, Xenbus};

use crate::frontends;
use crate::qmp::Qmp;

pub fn serve(mut store: Client<Xenbus>, mut qmp: Qmp) -> Result<Infallible> {
    store.watch(REQUEST, REQUEST)?;
    let mut answered = None;
    loop {
        store.wait_event()?;
        let Some(text) = store.read_text(REQUEST)? else { continue };
        let Numbered(number, request) = serde_json::from_str(&text)?;
        if answered.replace(number) != Some(number) {
            let answer: Answer = carry_out(request, &mut qmp).map_err(|error| format!("{error:#}"));
            store.write(ANSWER, serde_json::to_string(&Numbered(number, answer))?)?;
        }
    }
}

fn carry_out(request: Request, qmp: &mut Qmp) -> Result<()> {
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
    }
}
