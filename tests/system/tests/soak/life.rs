//! One small guest, which is created, perhaps hot-plugged and rebooted, and ended.

use std::fmt;

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use system_harness::{Value, wait_for};
use xoar_api::{Attach, CreateGuest, Exit, ExitReason, GuestAction, InputQuery, Route, WaitQuery};

use crate::api::{Api, VIF, small_guest};

/// What the test knows of a lifecycle that went through.
#[derive(Debug)]
pub struct Life {
    /// One for each run.
    pub serials: Vec<u64>,
    pub had_vif: bool,
    pub had_disk: bool,
    pub hot_plugged: bool,
}

/// The context of a wait for a guest's end that failed.
#[derive(Debug)]
pub struct NoExit;

impl fmt::Display for NoExit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("waiting for its end")
    }
}

impl Life {
    pub fn live(api: &Api, name: &str, rng: &mut Rng) -> Result<Self> {
        let Api(client) = api;
        let mut one_in = |count| rng.u8(..count) == 0;
        // A device takes several times as long as a guest, so most of the time is theirs even so.
        let (had_vif, had_disk, hot_plugged) = (one_in(8), one_in(8), one_in(8));
        // It has no frontends, and a running guest's attach would wait for one.
        let request = CreateGuest { paused: hot_plugged, ..small_guest(name, had_vif, had_disk) };
        let mut serial = api.create(&request).context("create")?.serial;
        let mut life = Self { serials: vec![serial], had_vif, had_disk, hot_plugged };
        if hot_plugged {
            let (attach, detach, spec) = if one_in(2) {
                life.had_vif = true;
                (Route::AttachVif(name.into()), Route::DetachVif(name.into(), "0".into()), VIF)
            } else {
                life.had_disk = true;
                let detach = Route::DetachDisk(name.into(), "xvdb".into(), Default::default());
                (Route::AttachDisk(name.into()), detach, "shared,raw,xvdb,r")
            };
            let device = Attach { spec: spec.into(), timeout_ms: None, no_wait: true };
            client.send::<Value>(&attach, &device).context("attach")?;
            if one_in(2) {
                client.call::<()>(&detach).context("detach")?;
            }
            let unpause = Route::GuestAction(name.into(), GuestAction::Unpause);
            client.call::<()>(&unpause).context("unpause")?;
        }
        if one_in(8) {
            let exit = end_by_key(api, name, serial, b'r', ExitReason::Reboot)?;
            let Some(next) = exit.restarted_as else { bail!("reboot: {exit:?}") };
            serial = next;
            life.serials.push(serial);
        }
        match rng.u8(..6) {
            0 => drop(end_by_key(api, name, serial, b'p', ExitReason::Poweroff)?),
            1 => drop(end_by_key(api, name, serial, b'c', ExitReason::Crash)?),
            _ => client.call(&Route::DestroyGuest(name.into())).context("destroy")?,
        }
        Ok(life)
    }
}

fn end_by_key(api: &Api, name: &str, serial: u64, key: u8, reason: ExitReason) -> Result<Exit> {
    let serial = Some(serial);
    let console = Route::WriteConsole(name.into(), InputQuery { serial, kind: None });
    api.0.send_bytes::<()>(&console, &[key]).context("typing")?;
    let wait = Route::WaitGuest(name.into(), WaitQuery { serial, wait_ms: 2_000 });
    let exit: Exit =
        wait_for(&format!("{name} to end"), || api.0.call::<Option<Exit>>(&wait).transpose())
            .context(NoExit)?;
    // No upset excuses a wrong answer.
    assert_eq!(exit.reason, reason, "{name}");
    Ok(exit)
}
