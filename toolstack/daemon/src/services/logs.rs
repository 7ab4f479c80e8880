//! What a service VM has printed, and what Xen has refused it. The text is passed on unread.

use xen_abi::Class;
use xoar_api::{Denial, ServiceLogs};
use xoar_guests::host::Console as _;

use super::control::explain;
use super::status;
use crate::console::reader::Console;
use crate::error::{Error, Result};
use crate::host;
use crate::vm::Vm;

/// They are gone, and what they wrote is in Xen's log.
const BOOT_VMS: [&str; 2] = ["bootstrapper", "pciback"];

/// A QemuVM's log is its guest's serial port, so it is given only `with_guests`.
pub fn read(vm: &Vm, console: &Console, name: &str, with_guests: bool) -> Result<ServiceLogs> {
    if BOOT_VMS.contains(&name) && vm.has_host_controls() {
        return Ok(ServiceLogs { text: lines_in_dmesg(vm, name)?, denials: Vec::new() });
    }
    let info = status::find(vm, name)?;
    if info.class() == Class::Qemu && !with_guests {
        return Err(Error::LogIsConsole(name.into()));
    }
    let denials = vm.xen().denials(info.domid).map_err(|errno| explain(errno, &info))?;
    let denials = denials.map(|denial| Denial {
        permission: denial.permission().into(),
        count: denial.count,
        unrelated: denial.unrelated != 0,
        missing: flask_policy::missing_permit(denial.permission())
            .filter(|_| denial.unrelated == 0),
    });
    // A VM writes to its console ring, or to Xen's log, or to both.
    let mut text =
        if vm.has_host_controls() { lines_in_dmesg(vm, info.name())? } else { String::new() };
    if info.console_port != 0 {
        text += &String::from_utf8_lossy(&console.history((&info).into())?);
    }
    Ok(ServiceLogs { text, denials: denials.collect() })
}

fn lines_in_dmesg(vm: &Vm, name: &str) -> Result<String> {
    let (log, prefix) = (host::dmesg(vm)?.text, format!("({name}) "));
    Ok(log.split_inclusive('\n').filter_map(|line| line.strip_prefix(&prefix)).collect())
}
