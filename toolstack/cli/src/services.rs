//! `xoar service`: the service VMs.

use std::time::Duration;

use anyhow::{Context, Result};
use xoar_api::{HostInfo, Privileges, RestartPolicy, Route, Service, ServiceAction, ServiceLogs};
use xoar_client::Client;

use crate::output::{self, field, table, word};
use crate::session::Session;
use crate::time::Deadline;
use crate::upgrade;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show restart policies, restarts, their last cause and the downtime
    Status { name: Option<String> },
    /// Roll a service VM back to its snapshot, and wait until it serves again
    Restart { name: String },
    /// Stop a service VM as it is, so that no rollback erases evidence
    Hold { name: String },
    /// Let a held service VM go on
    Release { name: String },
    /// Capture a service VM's memory as an ELF core, and decrypt it on this machine
    DumpCore {
        name: String,
        #[command(flatten)]
        output: crate::moves::capture::Output,
    },
    /// Replace a driver VM's image under running guests; the old one returns if the new one fails
    Upgrade(upgrade::Options),
    /// Print a service VM's log, and what Xen has refused it
    Logs { name: String },
    /// Show what service VMs may do beyond any guest
    Privileges { name: Option<String> },
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let client = session.client()?;
    let act = |name, action| client.call::<Service>(&Route::ServiceAction(name, action));
    let service = match command {
        Command::Status { name: None } => return status_of_all(session, &client),
        Command::Status { name: Some(name) } => return status(session, &client, name),
        Command::Logs { name } => return logs(session, &client, name),
        Command::Privileges { name } => return privileges(session, &client, name),
        Command::DumpCore { name, output } => {
            return crate::moves::capture::of_service(session, name, &output);
        }
        Command::Restart { name } => restart(session, &client, name)?,
        Command::Hold { name } => act(name, ServiceAction::Hold)?,
        Command::Release { name } => act(name, ServiceAction::Release)?,
        Command::Upgrade(options) => upgrade::run(session, options)?,
    };
    session.show(&service, |_| ())
}

fn restart(session: &Session, client: &Client, name: String) -> Result<Service> {
    let host: HostInfo = client.call(&Route::Host)?;
    let answer: Service = client.call(&Route::ServiceAction(name, ServiceAction::Restart))?;
    if answer.name != host.toolstack {
        return Ok(answer);
    }
    // A Toolstack answers before it restarts itself, and takes the connection with it.
    let deadline = Deadline::after(Some(session.patience));
    loop {
        std::thread::sleep(Duration::from_millis(500));
        let now: Service = session.client()?.call(&Route::Service(answer.name.clone()))?;
        if now.restarts > answer.restarts {
            return Ok(now);
        }
        deadline.check().with_context(|| format!("{} has not restarted", answer.name))?;
    }
}

fn policy(policy: RestartPolicy, ms: u32) -> String {
    let time = if ms.is_multiple_of(1000) { format!("{}s", ms / 1000) } else { format!("{ms}ms") };
    match policy {
        RestartPolicy::Timer => format!("timer {time}"),
        RestartPolicy::Event if ms > 0 => format!("event, watchdog {time}"),
        _ => word(policy),
    }
}

fn milliseconds(ns: u64) -> String {
    format!("{:.1}", ns as f64 / 1e6)
}

fn status_of_all(session: &Session, client: &Client) -> Result<()> {
    let services: Vec<Service> = client.call(&Route::Services)?;
    let rows = services.iter().map(|vm| {
        [
            vm.name.clone(),
            word(vm.state),
            policy(vm.policy, vm.policy_ms),
            vm.restarts.to_string(),
            vm.rollbacks.crashes.to_string(),
            vm.rollbacks.last_cause.clone(),
            milliseconds(vm.rollbacks.last_downtime_ns),
            vm.version.clone(),
        ]
    });
    let header =
        ["Name", "State", "Policy", "Restarts", "Crashes", "Last cause", "Down(ms)", "Version"];
    session.show(&services, |_| table(header, rows))
}

fn status(session: &Session, client: &Client, name: String) -> Result<()> {
    let vm: Service = client.call(&Route::Service(name))?;
    session.show(&vm, |vm| {
        field("name", &vm.name);
        field("domid", vm.domid);
        field("class", &vm.class);
        field("state", word(vm.state));
        field("memory", vm.memory_mib);
        field("version", &vm.version);
        field("image_hash", &vm.image_hash);
        field("devices", vm.devices.join(" "));
        field("delegated_to", vm.delegated_to.join(" "));
        field("linked_guests", vm.linked_guests);
        let group = vm.constraint_group.as_deref();
        field(
            "constraint_group",
            group.map_or("(any)", |tag| if tag.is_empty() { "(untagged)" } else { tag }),
        );
        field("restart_policy", policy(vm.policy, vm.policy_ms));
        field("restarts", vm.restarts);
        field("crashes", vm.rollbacks.crashes);
        field("last_cause", &vm.rollbacks.last_cause);
        field("last_downtime_ms", milliseconds(vm.rollbacks.last_downtime_ns));
        field("total_downtime_ms", milliseconds(vm.rollbacks.total_downtime_ns));
        field("last_pages_restored", vm.rollbacks.last_pages);
        field("retained_pages", vm.rollbacks.retained_pages);
        if let Some(requests) = vm.requests {
            field("requests", requests);
        }
    })
}

fn logs(session: &Session, client: &Client, name: String) -> Result<()> {
    let logs: ServiceLogs = client.call(&Route::ServiceLogs(name))?;
    session.show(&logs, |logs| {
        logs.text.lines().for_each(|line| say!("{line}"));
        for denial in &logs.denials {
            let why = match &denial.missing {
                _ if denial.unrelated => "it may not act on that domain".into(),
                Some(line) if line.starts_with("permit_hypercall") => {
                    format!("its serviceVM block lacks {line}")
                }
                Some(reason) => reason.clone(),
                None => "no permit_hypercall line allows it".into(),
            };
            say!("denied {} (count {}): {why}", denial.permission, denial.count);
        }
    })
}

fn privileges(session: &Session, client: &Client, name: Option<String>) -> Result<()> {
    let all: Vec<Privileges> = client.call(&Route::Privileges)?;
    let Some(name) = name else {
        return session.show(&all, |all| print_privileges(all));
    };
    let Service { name, .. } = client.call(&Route::Service(name))?;
    let one = all.into_iter().find(|vm| vm.name == name);
    let one = one.with_context(|| format!("this Toolstack does not know what {name} may do"))?;
    session.show(&one, |one| print_privileges(std::slice::from_ref(one)))
}

/// One row for each privilege, under the VM that has it.
fn print_privileges(all: &[Privileges]) {
    let mut rows = Vec::new();
    for vm in all {
        let restart = (vm.policy != RestartPolicy::None).then(|| policy(vm.policy, vm.policy_ms));
        let kinds = [
            ("class", vm.class_operations.as_slice()),
            ("permitted", &vm.permitted_hypercalls),
            ("device", &vm.devices),
            ("delegated", &vm.delegated_to),
            ("restart", restart.as_slice()),
        ];
        let row = |kind: &str, what: &str| [&vm.name, &vm.class, kind, what].map(String::from);
        let before = rows.len();
        rows.extend(kinds.iter().flat_map(|(kind, list)| list.iter().map(|what| row(kind, what))));
        if rows.len() == before {
            rows.push(row("", ""));
        }
    }
    output::table(["Name", "Class", "Kind", "Privilege"], rows);
}
