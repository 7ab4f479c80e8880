//! The commands that change a guest's size and its share of the CPUs, with `xl`'s arguments.

use anyhow::{Result, bail};
use serde_json::json;
use xoar_api::{Guest, Pin, Route, Schedule, SetSchedule, SetSize, Size};

use crate::guests::list::fetch;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Change a running guest's memory, up to its maxmem
    MemSet {
        guest: String,
        /// In MiB, or with one of the suffixes b, k, m, g and t
        #[arg(value_parser = mib)]
        memory: u32,
    },
    /// Change a running guest's maxmem
    MemMax {
        guest: String,
        /// In MiB, or with one of the suffixes b, k, m, g and t
        #[arg(value_parser = mib)]
        memory: u32,
    },
    /// Change a running guest's number of vCPUs, up to its maxvcpus
    VcpuSet {
        guest: String,
        vcpus: u32,
        /// As in xl; it changes nothing
        #[arg(short = 'i', long = "ignore-host", hide = true)]
        _ignore_host: bool,
    },
    /// Set the CPUs that a guest's vCPUs run on
    VcpuPin {
        guest: String,
        /// A vCPU's number, or all
        vcpu: String,
        /// The CPUs that it may run on: all, a list such as 0-3,8,^2, or - for no change
        hard: String,
        /// The CPUs that it prefers, in the same form
        soft: Option<String>,
        /// As in xl; it changes nothing
        #[arg(short = 'f', long = "force", hide = true)]
        _force: bool,
        /// As in xl; it changes nothing
        #[arg(short = 'i', long = "ignore-global-affinity-masks", hide = true)]
        _ignore_masks: bool,
    },
    /// Show or change guests' weights and caps
    SchedCredit2 {
        /// The guest; without it, all are shown
        #[arg(short, long, value_name = "GUEST")]
        domain: Option<String>,
        /// Each vCPU's weight among this Toolstack's guests, from 1 to 65535
        #[arg(short, long, requires = "domain")]
        weight: Option<u32>,
        /// The most that the guest may use, in percent of one CPU; 0 for no limit
        #[arg(short, long, requires = "domain")]
        cap: Option<u32>,
    },
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let same = SetSize::default();
    match command {
        Command::MemSet { guest, memory } => {
            resize(session, guest, SetSize { memory_mib: Some(memory), ..same })
        }
        Command::MemMax { guest, memory } => {
            resize(session, guest, SetSize { max_memory_mib: Some(memory), ..same })
        }
        Command::VcpuSet { guest, vcpus, .. } => {
            resize(session, guest, SetSize { vcpus: Some(vcpus), ..same })
        }
        Command::VcpuPin { guest, vcpu, hard, soft, .. } => {
            let vcpu = match vcpu.parse() {
                Ok(number) => Some(number),
                Err(_) if vcpu == "all" => None,
                Err(_) => bail!("'{}' is not a vCPU; give its number, or all", vcpu.escape_debug()),
            };
            let [hard, soft] = [Some(hard), soft].map(|cpus| cpus.filter(|cpus| cpus != "-"));
            session.client()?.send::<()>(&Route::PinVcpus(guest), &Pin { vcpu, hard, soft })?;
            session.done()
        }
        Command::SchedCredit2 { domain: Some(guest), weight, cap } if weight.or(cap).is_some() => {
            let route = Route::SetSchedule(guest);
            let schedule: Schedule =
                session.client()?.send(&route, &SetSchedule { weight, cap })?;
            session.show(&schedule, |_| ())
        }
        Command::SchedCredit2 { domain, .. } => list_schedules(session, domain.as_slice()),
    }
}

fn resize(session: &Session, guest: String, request: SetSize) -> Result<()> {
    let size: Size = session.client()?.send(&Route::SetSize(guest), &request)?;
    session.show(&size, |size| size.warnings.iter().for_each(|it| note!("warning: {it}")))
}

fn list_schedules(session: &Session, names: &[String]) -> Result<()> {
    let (client, mut all) = (session.client()?, Vec::new());
    for guest in fetch::<Guest>(&client, names, Route::Guests, Route::Guest)? {
        match client.call::<Schedule>(&Route::Schedule(guest.name.clone())) {
            // It is still being built, or has just ended.
            Err(xoar_client::Error::Refused(_)) if names.is_empty() => {}
            schedule => all.push((guest, schedule?)),
        }
    }
    let objects = all.iter().map(|(guest, schedule)| {
        let mut object = json!(schedule);
        (object["name"], object["domid"]) = (json!(guest.name), json!(guest.domid));
        object
    });
    session.show(&Vec::from_iter(objects), |_| {
        if names.is_empty() {
            say!("Cpupool Pool-0:");
        }
        say!("Name                                ID Weight  Cap");
        for (Guest { name, domid, .. }, Schedule { weight, cap, .. }) in &all {
            say!("{name:<33} {domid:>4} {weight:>6} {cap:>4}");
        }
    })
}

/// Reads a size as `xl` does, and rounds it up to whole MiB.
fn mib(text: &str) -> Result<u32, &'static str> {
    let unit = if text.trim().ends_with(|c: char| c.is_ascii_digit()) { "M" } else { "" };
    let bytes = xoar_config::parse_size(&format!("{text}{unit}"));
    let bytes = bytes.map_err(|_| "give a whole number of MiB, or one with a suffix as in 2g")?;
    bytes.div_ceil(1 << 20).try_into().map_err(|_| "that is more than any guest can have")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_size_is_in_mib_unless_it_has_a_suffix() {
        let sizes = ["512", "512M", "2g", "1t", "1025k", "1048576b", "3GiB"];
        assert_eq!(sizes.map(|it| super::mib(it).unwrap()), [512, 512, 2048, 1 << 20, 2, 1, 3072]);
        for bad in ["", "g", "1.5g", "-1", "5x", "99999t", "99999999999999999999999"] {
            assert!(super::mib(bad).is_err(), "{bad}");
        }
    }
}
