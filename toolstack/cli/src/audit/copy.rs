//! Copies the records of a host that has no audit database into a server of this command's own.
//!
//! It trusts the host for its records, as a database does, and this machine for the time.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use lab_postgres::{SUPERUSER, Scratch};
use xoar_api::{AuditQuery, AuditRecords, Clock, HostInfo, Route};
use xoar_client::Client;

/// A host whose clock is this near to this machine's keeps its own times, so that they are the
/// same in every answer.
const SLACK_US: i128 = 2_000_000;

/// With `dated`, times are corrected for what the host's clock shows now. `verify` would report that.
pub fn fetch(client: &Client, first: &HostInfo, dated: bool) -> Result<Scratch> {
    note!("{} has no audit database, so its records are read from its disk", first.host);
    let scratch = Scratch::start().context("cannot start a PostgreSQL to hold them")?;
    let host = scratch.cluster.connect(&scratch.cluster.add_host(&first.host)?)?;
    let mut place = Some(0);
    while let Some(from) = place {
        let answer: AuditRecords = client.call(&Route::AuditRecords(AuditQuery { from }))?;
        host.append_rows(&answer.records, true)?;
        place = answer.next;
    }

    let asked = Clock::at(SystemTime::now());
    let last: HostInfo = client.call(&Route::Host)?;
    let answered = Clock::at(SystemTime::now());
    ensure!(
        (&last.boot_id, last.toolstack_restarts) == (&first.boot_id, first.toolstack_restarts),
        "the Toolstack restarted while its records were read; ask again"
    );
    if let Some(trouble) = last.audit.and_then(|audit| audit.trouble) {
        note!("warning: records of earlier boots may be missing: {trouble}");
    }
    if dated {
        // The host looked at its clock at some moment between the question and the answer.
        let then = last.wallclock_ns.max(asked.wallclock_ns).min(answered.wallclock_ns);
        let behind_us = (i128::from(then) - i128::from(last.wallclock_ns)) / 1000;
        let behind_us = if behind_us.abs() <= SLACK_US { 0 } else { behind_us.try_into()? };
        scratch.cluster.connect(SUPERUSER)?.calibrate(&last.host, &last.boot_id, behind_us)?;
    }
    Ok(scratch)
}
