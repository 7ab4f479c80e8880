//! What a service VM has printed, and what Xen has refused it. The text is passed on unread.

use xen_abi::Class;
use xoar_api::{Denial, ServiceLogs};

use super::explain;
use crate::Toolstack;
use crate::error::{Result, refusal};

/// They are gone, and what they wrote is in Xen's log.
const BOOT_VMS: [&str; 2] = ["bootstrapper", "pciback"];

impl Toolstack {
    /// A QemuVM's log is its guest's serial port, so it is given only `with_guests`.
    pub fn service_logs(&self, name: &str, with_guests: bool) -> Result<ServiceLogs> {
        if BOOT_VMS.contains(&name) && self.host_controls {
            return Ok(ServiceLogs { text: self.lines_in_dmesg(name)?, denials: Vec::new() });
        }
        let info = self.find_service(name)?;
        if info.class() == Class::Qemu && !with_guests {
            let why = "only an administrator's certificate reads that";
            return Err(refusal!(Forbidden, "the log of {name} is a guest's console; {why}"));
        }
        let denials = self.xen.denials(info.domid).map_err(|errno| explain(errno, &info))?;
        let denials = denials.map(|denial| Denial {
            permission: denial.permission().into(),
            count: denial.count,
            unrelated: denial.unrelated != 0,
            missing: flask_policy::missing_permit(denial.permission())
                .filter(|_| denial.unrelated == 0),
        });
        // A VM writes to its console ring, or to Xen's log, or to both.
        let mut text =
            if self.host_controls { self.lines_in_dmesg(info.name())? } else { String::new() };
        if let Some(console) = self.console.as_ref().filter(|_| info.console_port != 0) {
            text += &String::from_utf8_lossy(&console.history(info.serial)?);
        }
        Ok(ServiceLogs { text, denials: denials.collect() })
    }

    fn lines_in_dmesg(&self, name: &str) -> Result<String> {
        let (log, prefix) = (self.dmesg()?.text, format!("({name}) "));
        Ok(log.split_inclusive('\n').filter_map(|line| line.strip_prefix(&prefix)).collect())
    }
}
