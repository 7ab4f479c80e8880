//! Commands from the serial line, which the Console passes to the host's Toolstack as its input.
//!
//! Whoever has that line is the administrator, and the Console could pose as them. So the commands
//! look, stop and restart, and none reaches a guest's data or brings anything onto the host.

use std::sync::Arc;

use linux_agent::log;
use xoar_api::{Clock, GuestAction, PowerAction, ServiceAction, Word, word};
use xoar_guests::Guests;

use crate::console::reader::Console;
use crate::error::{Error, Result};
use crate::host;
use crate::management::Management;
use crate::power::Power;
use crate::services::{control, logs, status};
use crate::stored::starter::Starter;
use crate::vm::{Vm, spawn};

const HELP: &str = "\
info | list | list --services | list --stored
start | shutdown | reboot | destroy | pause | unpause  GUEST
service restart | hold | release | logs  NAME
host power-off | reboot  [--force]
host set-clock 2030-01-31T12:00:00Z";
/// The line is slow.
const LOG_LINES: usize = 40;

pub struct SerialLine {
    vm: Arc<Vm>,
    guests: Arc<Guests>,
    starter: Arc<Starter>,
    console: Arc<Console>,
    power: Arc<Power>,
    management: Arc<Management>,
}

impl SerialLine {
    pub fn new(
        vm: &Arc<Vm>,
        guests: &Arc<Guests>,
        starter: &Arc<Starter>,
        console: &Arc<Console>,
        power: &Arc<Power>,
        management: &Arc<Management>,
    ) -> Self {
        let (vm, guests, starter) = (vm.clone(), guests.clone(), starter.clone());
        let (console, power, management) = (console.clone(), power.clone(), management.clone());
        Self { vm, guests, starter, console, power, management }
    }

    /// Returns if this VM has no console.
    pub fn serve(self: Arc<Self>) {
        for line in std::io::stdin().lines().map_while(std::result::Result::ok) {
            // A command that waits for a held VM must not stop the one that would release it.
            let started = spawn(&self, move |serial| {
                match serial.obey(&Vec::from_iter(line.split_whitespace())) {
                    Ok(text) => log!("{text}ok: {line}"),
                    Err(error) => log!("error: {line}: {error}"),
                }
            });
            if let Err(error) = started {
                log!("error: {error}");
            }
        }
    }

    fn obey(&self, words: &[&str]) -> Result<String> {
        if !self.vm.settings().serial_admin {
            return Err(Error::SerialLineOff);
        }
        let (words, force) = match words {
            ["host", "power-off" | "poweroff" | "reboot", "--force"] => (&words[..2], true),
            _ => (words, false),
        };
        let power = |action| {
            self.power.begin(xoar_api::Power { action, grace_ms: None, force }).map(|end| end())
        };
        let unknown = || Error::BadCommand("no such command; `help` lists them");
        match *words {
            [] | ["help" | "?"] => return Ok(format!("{HELP}\n")),
            ["info"] => return self.summary(),
            ["list", ref which @ ..] => return self.listing(which),
            ["service", "logs", name] => {
                let text = logs::read(&self.vm, &self.console, name, false)?.text;
                let skipped = text.lines().count().saturating_sub(LOG_LINES);
                return Ok(text.lines().skip(skipped).map(|line| format!("| {line}\n")).collect());
            }
            ["start", guest] => drop(self.starter.start(guest, false)?),
            ["destroy", guest] => self.guests.destroy(guest)?,
            ["host", "power-off" | "poweroff"] => power(PowerAction::Poweroff)?,
            ["host", "reboot"] => power(PowerAction::Reboot)?,
            ["host", "set-clock", ref time @ ..] => host::set_clock(
                &self.vm,
                Clock::parse(&time.join(" ")).map_err(Error::BadCommand)?,
            )?,
            [action, guest] => {
                self.guests.act(guest, GuestAction::named(action).ok_or_else(unknown)?)?
            }
            ["service", action, name] => {
                self.service_command(name, ServiceAction::named(action).ok_or_else(unknown)?)?
            }
            _ => return Err(unknown()),
        }
        Ok(String::new())
    }

    fn service_command(&self, name: &str, action: ServiceAction) -> Result<()> {
        let info = status::find(&self.vm, name)?;
        let is_own = info.domid == self.vm.id();
        match action {
            ServiceAction::Restart if is_own => {
                control::begin_own_restart(&self.vm, &self.guests, &info).map(|go| go())
            }
            ServiceAction::Hold if is_own || info.class() == xen_abi::Class::Console => {
                Err(Error::NeededBySerialLine(name.into()))
            }
            _ => control::act(&self.vm, &info, action).map(drop),
        }
    }

    fn summary(&self) -> Result<String> {
        let (host, management) = (host::info(&self.vm, None)?, &self.vm.settings().management);
        let address = self.management.address().map_or("none yet".into(), |address| {
            format!("{}/{}, port {}", address.ip, address.prefix, management.port)
        });
        let fields = [
            ("host", host.host),
            ("address", address),
            ("mac", management.mac.clone()),
            ("time", Clock { wallclock_ns: host.wallclock_ns }.to_string()),
            ("xen_version", host.xen_version),
            ("free_memory", (host.memory.free_kib >> 10).to_string()),
        ];
        Ok(fields.iter().map(|(key, value)| format!("{key:<12}: {value}\n")).collect())
    }

    fn listing(&self, which: &[&str]) -> Result<String> {
        let row = |name: &str, domid: Option<u16>, state: String| {
            format!("{name:<32} {:>5}  {state}\n", domid.map_or("-".into(), |id| id.to_string()))
        };
        let rows: String = match which {
            [] => self
                .guests
                .list()?
                .iter()
                .map(|vm| row(&vm.name, Some(vm.domid), word(vm.state)))
                .collect(),
            ["--services"] => (status::list(&self.vm)?.iter())
                .map(|vm| {
                    let state = format!("{}, {} crashes", word(vm.state), vm.rollbacks.crashes);
                    row(&vm.name, Some(vm.domid), state)
                })
                .collect(),
            ["--stored"] => (self.starter.list()?.into_iter())
                .map(|vm| row(&vm.name, vm.domid, vm.error.unwrap_or_default()))
                .collect(),
            _ => return Err(Error::BadCommand("`list` takes --services or --stored")),
        };
        Ok(format!("{:<32} {:>5}  State\n{rows}", "Name", "ID"))
    }
}
