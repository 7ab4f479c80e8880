//! Commands from the serial line, which the Console passes to the host's Toolstack as its input.
//!
//! Whoever has that line is the administrator, and the Console could pose as them. So the commands
//! look, stop and restart, and none reaches a guest's data or brings anything onto the host.

use linux_agent::log;
use xoar_api::{Clock, GuestAction, Power, PowerAction, ServiceAction, Word, word};

use crate::Toolstack;
use crate::error::{Result, refusal};

const HELP: &str = "\
info | list | list --services | list --stored
start | shutdown | reboot | destroy | pause | unpause  GUEST
service restart | hold | release | logs  NAME
host power-off | reboot  [--force]
host set-clock 2030-01-31T12:00:00Z";
/// The line is slow.
const LOG_LINES: usize = 40;

impl Toolstack {
    /// Returns if this VM has no console.
    pub fn serve_serial_line(&'static self) {
        for line in std::io::stdin().lines().map_while(std::result::Result::ok) {
            // One that waits for a held VM must not stop the one that would release it.
            let started = std::thread::Builder::new().spawn(move || {
                match self.obey(&Vec::from_iter(line.split_whitespace())) {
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
        if !self.settings.service.serial_admin {
            return Err(refusal!(Forbidden, "this host has serial_admin = 0"));
        }
        let (words, force) = match words {
            ["host", "power-off" | "poweroff" | "reboot", "--force"] => (&words[..2], true),
            _ => (words, false),
        };
        let power =
            |action| self.begin_power(Power { action, grace_ms: None, force }).map(|end| end());
        let unknown = || refusal!(Invalid, "no such command; `help` lists them");
        match *words {
            [] | ["help" | "?"] => return Ok(format!("{HELP}\n")),
            ["info"] => return self.summary(),
            ["list", ref which @ ..] => return self.listing(which),
            ["service", "logs", name] => {
                let text = self.service_logs(name, false)?.text;
                let skipped = text.lines().count().saturating_sub(LOG_LINES);
                return Ok(text.lines().skip(skipped).map(|line| format!("| {line}\n")).collect());
            }
            ["start", guest] => drop(self.start_stored(guest, false)?),
            ["destroy", guest] => self.destroy_guest(guest)?,
            ["host", "power-off" | "poweroff"] => power(PowerAction::Poweroff)?,
            ["host", "reboot"] => power(PowerAction::Reboot)?,
            ["host", "set-clock", ref time @ ..] => self.set_clock(
                Clock::parse(&time.join(" ")).map_err(|why| refusal!(Invalid, "{why}"))?,
            )?,
            [action, guest] => {
                self.act_on_guest(guest, GuestAction::named(action).ok_or_else(unknown)?)?
            }
            ["service", action, name] => {
                self.service_command(name, ServiceAction::named(action).ok_or_else(unknown)?)?
            }
            _ => return Err(unknown()),
        }
        Ok(String::new())
    }

    fn service_command(&self, name: &str, action: ServiceAction) -> Result<()> {
        let info = self.find_service(name)?;
        let is_own = info.domid == self.domid;
        match action {
            ServiceAction::Restart if is_own => self.begin_own_restart(&info).map(|go| go()),
            ServiceAction::Hold if is_own || info.class() == xen_abi::Class::Console => {
                Err(refusal!(Conflict, "the serial line needs {name}, so it could not release it"))
            }
            _ => self.act_on_service(&info, action).map(drop),
        }
    }

    fn summary(&self) -> Result<String> {
        let (host, management) = (self.host_info()?, &self.settings.service.management);
        let address = self.address.lock().map_or("none yet".into(), |address| {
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
                .guests()?
                .iter()
                .map(|vm| row(&vm.name, Some(vm.domid), word(vm.state)))
                .collect(),
            ["--services"] => (self.services()?.iter())
                .map(|vm| {
                    let state = format!("{}, {} crashes", word(vm.state), vm.rollbacks.crashes);
                    row(&vm.name, Some(vm.domid), state)
                })
                .collect(),
            ["--stored"] => (self.stored_guests()?.into_iter())
                .map(|vm| row(&vm.name, vm.domid, vm.error.unwrap_or_default()))
                .collect(),
            _ => return Err(refusal!(Invalid, "`list` takes --services or --stored")),
        };
        Ok(format!("{:<32} {:>5}  State\n{rows}", "Name", "ID"))
    }
}
