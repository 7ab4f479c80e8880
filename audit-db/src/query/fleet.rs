//! Questions by Kubernetes namespace and Guest, for hosts that the fleet's controller runs.

use super::{Analyst, EXPOSURE, EXPOSURE_ORDER, SPAN, Window};
use crate::Error;
use crate::report::{Layout, Report};

impl Analyst<'_> {
    /// The Guests of one namespace, or all guests, that depended on a service VM in `window`.
    pub fn fleet_exposed(
        &self,
        service: &str,
        namespace: Option<&str>,
        window: Window,
        via_toolstacks: bool,
    ) -> Result<Report, Error> {
        let when = self.resolve(window)?;
        let (from, to) = (when.from.as_deref(), when.to.as_deref());
        let whose = namespace.unwrap_or("any namespace");
        self.report(
            format!("Guests in {whose} that depended on {service} {}", when.words),
            &when,
            Layout::Exposure,
            &["namespace", "name", "uid", "host", "serial", "via", "since", "until", "ended_by"],
            &format!(
                "{EXPOSURE}, namespace, coalesce(name, guest) as name, uid
                 from audit.fleet_exposed($1, tstzrange($2::timestamptz, $3::timestamptz, '[]'), $4, $5, $6::bool)
                 {EXPOSURE_ORDER}"
            ),
            &[Some(service), from, to, self.host, namespace, Some(&via_toolstacks.to_string())],
        )
    }

    /// The VMs that the Guests of that name have been at some time in `window`.
    pub fn fleet_lineage(
        &self,
        namespace: &str,
        name: &str,
        window: Window,
    ) -> Result<Report, Error> {
        let when = self.resolve(window)?;
        self.report(
            format!("The VMs of the Guest {namespace}/{name} {}", when.words),
            &when,
            Layout::Lives,
            &["namespace", "name", "uid", "host", "serial", "came_by", "came_from", "since", "until", "ended_by"],
            &format!(
                "select f.*, host, boot, guest, serial, domid, owner, relation, came_by, came_from, ended_by, {SPAN}
                 from audit.fleet_vms($1, $2) vm, audit.fleet_name(vm) f, audit.lineage(vm)
                 where period && tstzrange($3::timestamptz, $4::timestamptz, '[]') and ($5::text is null or host = $5)
                 order by since, host, serial"
            ),
            &[Some(namespace), Some(name), when.from.as_deref(), when.to.as_deref(), self.host],
        )
    }

    /// The service VMs that those VMs depended on at some time in `window`.
    pub fn fleet_exposure_of(
        &self,
        namespace: &str,
        name: &str,
        window: Window,
        via_toolstacks: bool,
    ) -> Result<Report, Error> {
        let when = self.resolve(window)?;
        let (from, to) = (when.from.as_deref(), when.to.as_deref());
        self.report(
            format!("The service VMs of the Guest {namespace}/{name} {}", when.words),
            &when,
            Layout::Services,
            &["uid", "host", "serial", "service", "via", "version", "since", "until", "ended_by"],
            &format!(
                "{EXPOSURE}, f.*, version, encode(image_hash, 'hex') as image_hash,
                     (select subject_class from audit.log r
                      where r.subject_name = e.service and r.host = e.host and r.boot = e.boot
                          and kind = 'create' and subject_class <> 'guest' limit 1) as service_class
                 from audit.fleet_vms($1, $2) vm, audit.fleet_name(vm) f,
                     audit.exposure_of(vm, tstzrange($3::timestamptz, $4::timestamptz, '[]'), null, null, $6::bool) e
                 where $5::text is null or host = $5 {EXPOSURE_ORDER}"
            ),
            &[Some(namespace), Some(name), from, to, self.host, Some(&via_toolstacks.to_string())],
        )
    }
}
