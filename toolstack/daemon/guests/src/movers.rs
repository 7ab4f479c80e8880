//! Builds Movers and destroys them. A Mover has no record, so a restarted Toolstack destroys it.

use std::sync::Arc;

use builder_protocol::Request;
use mover_protocol::NAME_PREFIX;

use crate::context::Context;
use crate::device::made_up_name;
use crate::domain::Domain;
use crate::error::Result;
use crate::host::PATIENCE;
use crate::lifecycle::Record;
use crate::manager::Guests;

/// A Mover that has not run yet. Dropping it destroys it, so its pages must be unmapped first.
pub struct MoverVm {
    pub domain: Domain,
    name: String,
    cx: Arc<Context>,
}

impl Guests {
    pub fn build_mover(&self, memory_mib: u32, is_incoming: bool) -> Result<MoverVm> {
        let (name, domain) = build(&self.0, memory_mib, is_incoming)?;
        Ok(MoverVm { domain, name, cx: self.0.clone() })
    }
}

impl Drop for MoverVm {
    fn drop(&mut self) {
        end(&self.cx, &self.name);
    }
}

/// Captures a guest that has stopped, unless an earlier capture has yet to be fetched.
pub fn keep_core(cx: &Context, record: &Record) -> Result<()> {
    if cx.host.cores.has(record.name())? {
        return Ok(());
    }
    let (name, mover) = build(cx, mover_protocol::memory_mib(0), false)?;
    let kept = cx.host.cores.keep(record.name(), record.run.domain, mover);
    end(cx, &name);
    kept
}

fn build(cx: &Context, memory_mib: u32, is_incoming: bool) -> Result<(String, Domain)> {
    let name = made_up_name(NAME_PREFIX, 12)?;
    cx.movers.lock().insert(name.clone());
    let built =
        cx.host.builder.build_for_move(Request::Mover { name: &name, memory_mib, is_incoming });
    match built.and_then(|id| Ok(cx.host.xen.info(id)?)) {
        Ok(info) => Ok((name, Domain::from(&info))),
        Err(error) => {
            end(cx, &name);
            Err(error.about("the Mover"))
        }
    }
}

/// The monitor tries again if this fails.
fn end(cx: &Context, name: &str) {
    cx.movers.lock().remove(name);
    if cx.orphans(name).and_then(|domains| cx.destroy(&domains, PATIENCE)).is_err() {
        cx.changes.lock().look_now(name);
    }
}
