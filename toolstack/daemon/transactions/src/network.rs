//! A transaction's network: none, or one vif with a manifest, whose frames a recorder keeps.

use std::time::{Duration, Instant};

use inspection::Capture;
use xoar_api::{ExitReason, Transaction};
use xoar_config::transaction::Member;
use xoar_config::{GuestType, Mac, Vif};
use xoar_guests::guest::Config;

use crate::error::{Error, Result};
use crate::host::{Breach, Fate, Host};
use crate::inspect::KERNEL;
use crate::record::Record;

/// A recorder takes no longer frames.
const MTU: u16 = 1500;
/// A recorder has this long to connect, and to write its last frames.
const PATIENCE: Duration = Duration::from_secs(30);
const LOOK_AGAIN: Duration = Duration::from_millis(20);

pub const LEFT_OUT: &str = "a transaction has no network unless its vif has manifest=NAME";

pub fn vif(config: &Config) -> Option<&Vif> {
    config.vifs.iter().find(|vif| vif.manifest.is_some())
}

/// Returns the recorder's serial number, and the vif that the guest gets in place of `asked`.
pub fn start_recorder(host: &dyn Host, record: &Record, asked: &Vif) -> Result<(u64, Vif)> {
    let (name, [_, a, b, c, d, e]) = (record.recorder(), host.random()?);
    let (mac, mtu) = (Some(Mac([0x02, a, b, c, d, e])), Some(asked.mtu.unwrap_or(MTU).min(MTU)));
    let empty = Capture { boot_ns: host.boot_ns()?, bytes: 0 }.encode();
    let bytes = Capture::START + Transaction::MAX_CAPTURE_BYTES;
    host.create_volume(&record.backend, &record.capture(), bytes, &empty)?;

    let disk = xoar_config::Disk {
        target: record.capture(),
        vdev: inspection::VDEVS[0].into(),
        writable: true,
        backend: Some(record.backend.clone()),
        constraint_group: record.disks.first().and_then(|disk| disk.group.clone()),
        ..Default::default()
    };
    let Vif { bridge, backend, constraint_group, .. } = asked.clone();
    let own = Vif { mac, recorder: mac, mtu, bridge, backend, constraint_group, ..Vif::default() };
    let config = Config {
        name: name.clone(),
        kind: GuestType::Pvh,
        memory_mib: Some(Capture::RECORDER_MIB),
        kernel: Some(KERNEL.into()),
        disks: vec![disk],
        vifs: vec![own],
        member: Some(Member { id: record.id.clone(), overlays: Vec::new() }),
        ..Config::default()
    };
    let serial = host.create(config, false).map_err(|error| error.about("the recorder"))?.serial;
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline && host.fate(serial) == Fate::Runs {
        if let backend @ Some(_) = host.netback_of(&name)? {
            return Ok((serial, Vif { backend, recorder: mac, mtu, ..asked.clone() }));
        }
        host.await_news(host.news(), LOOK_AGAIN);
    }
    Err(Error::NoRecorder)
}

/// Lets the recorder write what NetBack still has for it, and ends it.
pub fn stop_recorder(host: &dyn Host, record: &Record, serial: u64) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let runs = || Instant::now() < deadline && host.fate(serial) == Fate::Runs;
    if runs() && host.ask_to_power_off(&record.recorder()).is_ok() {
        while runs() {
            host.await_news(host.news(), LOOK_AGAIN);
        }
    }
    Ok(host.destroy(&record.recorder(), &record.id)?)
}

/// Returns the reasons to abort that a run's network gives. `fate` was asked first.
pub fn reasons(host: &dyn Host, [run, recorder]: [u64; 2], fate: Fate) -> Vec<String> {
    let breach = match host.breach(run) {
        Breach::Some(Some(what)) => Some(format!("against its manifest, the run has sent {what}")),
        Breach::Some(None) => Some("the run has sent something against its manifest".into()),
        Breach::Unknown if fate == Fate::Ended(ExitReason::Poweroff) => {
            Some("whether the run has kept to its manifest is not known".into())
        }
        Breach::Unknown | Breach::None => None,
    };
    let recording = match host.fate(recorder) {
        Fate::Runs => None,
        Fate::WaitsForRoom => Some("the recorder has no room, as the pool is full".into()),
        Fate::Ended(_) | Fate::Forgotten => Some("the recorder has ended before the guest".into()),
    };
    breach.into_iter().chain(recording).collect()
}
