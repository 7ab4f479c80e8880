//! SIMULATED hosts: tables that answer the routes which the controller uses, with no Xen and no
//! delay. They follow the hand-over of `xoar_guests::handover` and Xen's rule for constraint
//! groups, and note each time that the controller would have broken a promise.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::{Value, from_value, json};
use xoar_api::ErrorKind::{Conflict, Constraint, Exhausted, Forbidden, Invalid, NotFound};
use xoar_api::MoveState::{Arrived, Discarded, Given, Over, Receiving, Sending};
use xoar_api::{Invitation, Migrant, Migrate, MoveState, MoveStep, Role, Route};
use xoar_fleet::names::DISK_PREFIX;
use xoar_fleet::toolstack::{Connect, Credentials, Error, Result, Toolstack};

type Answer<T = Value> = std::result::Result<T, xoar_api::Error>;
/// A BlkBack and a volume's name.
pub type Volume = (String, String);

#[derive(Clone)]
pub struct Vm {
    config: String,
    memory_mib: u64,
    pub group: String,
    pub netback: String,
    pub disks: Vec<Volume>,
    kernel: Option<String>,
    pub runs: bool,
    /// It changes when the guest boots, and stays when it migrates.
    pub boot: u64,
}

#[derive(Default)]
pub struct Host {
    pub pairs: usize,
    pub memory_mib: u64,
    pub is_off: bool,
    pub is_cut_off: bool,
    pub is_admin: bool,
    pub refuses_guests: bool,
    pub vms: BTreeMap<String, Vm>,
    /// Each has a size, and a number that stands for its data.
    pub volumes: BTreeMap<Volume, (u64, u64)>,
    /// Each has its guest, its state, and the disks that go if the guest ends up elsewhere.
    pub moves: BTreeMap<String, (String, MoveState, Vec<Volume>)>,
    pub imports: usize,
}

#[derive(Default)]
pub struct World {
    pub hosts: HashMap<String, Host>,
    /// What must never happen, and has.
    pub faults: Vec<String>,
    counter: u64,
}

/// Is asked before and after each request to a host, and can fail it.
pub type Hook = Arc<dyn Fn(&Route, bool) -> Result<()> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Simulated {
    world: Arc<Mutex<World>>,
    pub hook: Option<Hook>,
}

impl Simulated {
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    pub fn add(&self, name: &str, pairs: usize, memory_mib: u64) {
        self.world().hosts.insert(name.into(), Host { pairs, memory_mib, ..Host::default() });
    }
}

struct Api(Simulated, String);

impl Connect for Simulated {
    fn connect(&self, address: &str, _: &Credentials) -> Result<Arc<dyn Toolstack>> {
        Ok(Arc::new(Api(self.clone(), address.trim_end_matches(":443").into())))
    }
}

impl Toolstack for Api {
    fn ask(&self, route: &Route, body: Option<Value>) -> Result<Value> {
        let Self(simulated, name) = self;
        let hook = |is_after| simulated.hook.as_ref().map_or(Ok(()), |hook| hook(route, is_after));
        let reach = |world: &World| match world.hosts.get(name) {
            Some(host) if !host.is_off && !host.is_cut_off => Ok(()),
            _ => Err(Error::NoAnswer(format!("{name} is silent"))),
        };
        hook(false)?;
        let mut world = simulated.world();
        reach(&world)?;
        let answer = world.serve(name, route, body.unwrap_or_default());
        drop(world);
        hook(true)?;
        reach(&simulated.world())?;
        answer.map_err(Error::Refused)
    }

    fn upload(&self, route: &Route, body: &mut dyn Read) -> Result<Value> {
        let body = match route {
            Route::ImportVolume(name, _) if !name.starts_with(DISK_PREFIX) => {
                let mut stream = xoar_api::stream::Decoder::new(body).unwrap();
                json!([stream.finish().unwrap().size_bytes, 0])
            }
            _ => serde_json::from_reader(body).unwrap(),
        };
        self.ask(route, Some(body))
    }

    fn download(&self, route: &Route) -> Result<Box<dyn Read>> {
        Ok(Box::new(std::io::Cursor::new(self.ask(route, None)?.to_string())))
    }
}

impl World {
    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    /// Its VMs are lost. What it has noted of a hand-over is on its disk.
    pub fn cut_power(&mut self, name: &str) {
        let host = self.host(name);
        host.is_off = true;
        host.vms.clear();
        host.moves.retain(|_, (_, state, _)| *state != Sending);
        for id in Vec::from_iter(host.moves.keys().cloned()) {
            host.step(&id, MoveStep::Cancel).unwrap();
        }
    }

    fn serve(&mut self, name: &str, route: &Route, body: Value) -> Answer {
        if route.role() > Role::Operator {
            self.faults.push(format!("{route:?} is not for operators"));
            return Err(Forbidden.because("this certificate is an operator's"));
        }
        self.counter += 1;
        let (fresh, started) =
            (self.counter, matches!(route, Route::CreateGuest | Route::MoveStep(..)));
        let vm = match route {
            Route::MoveStep(id, _) => self.host(name).moves.get(id).map(|it| it.0.clone()),
            _ => None,
        };
        let answer = self.host(name).serve(name, route, body, fresh);
        match &answer {
            Ok(answer) if started => {
                let vm = vm.as_deref().or(answer["guest"]["name"].as_str()).unwrap_or_default();
                if self.hosts.values().filter(|it| it.vms.get(vm).is_some_and(|vm| vm.runs)).count()
                    > 1
                {
                    self.faults.push(format!("{vm} runs twice"));
                }
            }
            Err(error) if [Constraint, Exhausted].contains(&error.kind) => {
                self.faults.push(error.to_string())
            }
            _ => {}
        }
        answer
    }
}

impl Host {
    fn backends(&self, class: &str) -> impl Iterator<Item = String> {
        (1..=self.pairs).map(move |pair| format!("{class}-{pair}"))
    }

    fn vm(&mut self, name: &str) -> Answer<&mut Vm> {
        self.vms.get_mut(name).ok_or_else(|| NotFound.because("there is no such guest"))
    }

    fn describe(&self, name: &str) -> Answer {
        let vm = self.vms.get(name).ok_or_else(|| NotFound.because("there is no such guest"))?;
        let state = if vm.runs { "blocked" } else { "paused" };
        Ok(
            json!({"name": name, "domid": 1, "serial": vm.boot, "memory_mib": vm.memory_mib, "vcpus": 1, "state": state, "cpu_ns": 0}),
        )
    }

    fn volume(&self, key: &Volume) -> Answer {
        let (size, _) = self
            .volumes
            .get(key)
            .ok_or_else(|| NotFound.because(format!("there is no volume {}", key.1)))?;
        Ok(json!({"name": key.1, "backend": key.0, "size_bytes": size, "used_by": []}))
    }

    fn make(&mut self, key: Volume, content: (u64, u64)) -> Answer {
        if self.volumes.contains_key(&key) {
            return Err(Conflict.because("the volume exists"));
        }
        self.volumes.insert(key.clone(), content);
        self.volume(&key)
    }

    /// Checks a config as a Toolstack and Xen would, but for its disks.
    fn admit(&self, config: &str, boot: u64) -> Answer<(String, Vm)> {
        let parsed = xoar_config::Guest::parse(&xoar_config::Source::new("config", config), &[]);
        let guest = parsed.map_err(|error| Invalid.because(error.message))?.value;
        let disks = guest.disks.iter().map(|it| (it.backend.clone().unwrap(), it.target.clone()));
        let vm = Vm {
            config: config.into(),
            memory_mib: guest.memory().into(),
            group: guest.disks[0].constraint_group.clone().unwrap_or_default(),
            netback: guest.vifs[0].backend.clone().unwrap(),
            disks: disks.collect(),
            kernel: guest.kernel,
            runs: false,
            boot,
        };
        let shares = |it: &Vm| it.netback == vm.netback || it.disks[0].0 == vm.disks[0].0;
        if self.vms.contains_key(&guest.name)
            || self.moves.values().any(|it| it.0 == guest.name && it.1 == Given)
        {
            Err(Conflict.because("the name is taken"))
        } else if self.refuses_guests || guest.cmdline.is_some_and(|it| it.contains("unbootable")) {
            Err(Invalid.because("it cannot run on this CPU"))
        } else if self.vms.values().any(|it| shares(it) && it.group != vm.group) {
            Err(Constraint.because(format!("{} was sent to another group's backend", guest.name)))
        } else if self.vms.values().chain([&vm]).map(|it| it.memory_mib).sum::<u64>()
            > self.memory_mib
        {
            Err(Exhausted.because(format!("{} was sent to a host with no memory", guest.name)))
        } else {
            let kernel = vm.kernel.clone().map(|name| self.volume(&(vm.disks[0].0.clone(), name)));
            kernel.transpose().map(|_| (guest.name, vm))
        }
    }

    fn serve(&mut self, own: &str, route: &Route, body: Value, fresh: u64) -> Answer {
        let text = |key: &str| body[key].as_str().unwrap().to_owned();
        let key =
            |backend: &Option<String>, name: &str| (backend.clone().unwrap(), name.to_owned());
        Ok(match route {
            Route::Caller => json!({"key_id": "", "role": if self.is_admin { "admin" } else { "operator" }, "expires_s": 2_000_000_000}),
            Route::Host => json!({
                "host": own, "toolstack": "toolstack", "host_controls": true, "xoar_version": "simulated",
                "xen_version": "", "boot_id": "", "uptime_ns": 0, "wallclock_ns": 0, "nr_cpus": 1, "virt_caps": [],
                "boot_retired": true,
                "memory": {"total_kib": self.memory_mib << 10, "free_kib": 0, "service_kib": 0, "snapshot_kib": 0, "boot_kib": 0, "image_kib": 0},
            }),
            Route::Services => self.backends("netback").map(|name| json!({
                "name": name, "domid": 1, "serial": 1, "class": "netback", "memory_mib": 48, "vcpus": 1, "state": "blocked",
                "cpu_ns": 0, "version": "", "image_hash": "", "policy": "none", "policy_ms": 0, "has_snapshot": true,
                "restarts": 0, "linked_guests": 0, "delegated_to": ["toolstack"], "devices": [],
                "rollbacks": {
                    "crashes": 0, "last_cause": "none", "last_downtime_ns": 0, "total_downtime_ns": 0, "last_pages": 0,
                    "pages_restored": 0, "retained_pages": 0, "reserved_pages": 0,
                },
            })).collect(),
            Route::Pools(_) => self.backends("blkback").map(|backend| json!(xoar_api::Pool { backend, quota_bytes: 1 << 40, ..Default::default() })).collect(),
            Route::Bridges => self.backends("netback").map(|backend| json!({
                "name": "xenbr0", "backend": backend, "uplink": true, "mtu": 1500, "tenant_permits": false, "toolstacks": [], "added": false,
            })).collect(),

            Route::Guests => self.vms.keys().map(|name| self.describe(name)).collect::<Answer>()?,
            Route::Guest(name) => self.describe(name)?,
            Route::WaitGuest(..) => return Err(NotFound.because("there is no such guest")),
            Route::Vifs(name) => json!([{
                "mac": "", "bridge": "xenbr0", "addresses": ["fe80::1", "192.0.2.7"], "devid": 0, "backend": self.vm(name)?.netback,
                "backend_domid": 1, "backend_path": "", "frontend_state": 4, "backend_state": 4,
            }]),
            Route::CreateGuest => {
                let (name, vm) = self.admit(&text("config"), fresh)?;
                vm.disks.iter().try_for_each(|disk| self.volume(disk).map(drop))?;
                self.vms.insert(name.clone(), Vm { runs: true, ..vm });
                json!({"guest": self.describe(&name)?, "warnings": []})
            }
            Route::DestroyGuest(name) => self.describe(name).map(|_| json!(drop(self.vms.remove(name))))?,

            Route::Volumes(_) => self.volumes.keys().map(|key| self.volume(key)).collect::<Answer>()?,
            Route::Volume(name, query) => self.volume(&key(&query.backend, name))?,
            Route::CreateVolume => self.make((text("backend"), text("name")), (body["size_bytes"].as_u64().unwrap(), fresh))?,
            Route::ImportVolume(name, query) => {
                self.imports += 1;
                self.make(key(&query.backend, name), from_value(body).unwrap())?
            }
            Route::ExportVolume(name, query) => json!(self.volumes[&key(&query.backend, name)]),
            Route::CloneVolume(name, query) => {
                let size = self.volume(&key(&query.backend, name))?["size_bytes"].as_u64().unwrap();
                self.make(key(&query.backend, &text("name")), (size, fresh))?
            }
            Route::ResizeVolume(name, query) => {
                self.volumes.entry(key(&query.backend, name)).and_modify(|it| it.0 = body["size_bytes"].as_u64().unwrap());
                self.volume(&key(&query.backend, name))?
            }
            Route::DeleteVolume(name, query) => {
                let key = key(&query.backend, name);
                if self.vms.values().any(|vm| vm.disks.contains(&key)) {
                    return Err(Conflict.because("the volume is in use"));
                }
                self.volume(&key).map(|_| json!(self.volumes.remove(&key).map(drop)))?
            }

            Route::Moves => self.moves.iter().map(|(id, it)| json!({"id": id, "guest": it.0, "state": it.1})).collect(),
            Route::Migrant(name) => json!({"name": name, "config": self.vm(name)?.config, "layout": xoar_api::Layout::default(), "volumes": []}),
            Route::Invite => {
                let (name, vm) = self.admit(&from_value::<Migrant>(body).unwrap().config, 0)?;
                if vm.disks.iter().any(|disk| self.volumes.contains_key(disk)) {
                    return Err(Conflict.because("a volume's name is taken"));
                }
                self.moves.insert(fresh.to_string(), (name.clone(), Receiving, vm.disks.clone()));
                self.vms.insert(name, vm);
                json!(Invitation { id: fresh.to_string(), ticket: String::new(), volumes: Vec::new() })
            }
            Route::Migrate(name) => {
                let (id, disks) = (from_value::<Migrate>(body).unwrap().invitation.id, self.vm(name)?.disks.clone());
                self.moves.insert(id.clone(), (name.clone(), Sending, disks));
                json!({"id": id, "guest": name, "state": Sending})
            }
            Route::SendRound(id, query) => {
                let (name, _, disks) = self.moves.get(id).filter(|it| it.1 == Sending).ok_or_else(over)?.clone();
                self.vm(&name)?.runs = !query.last;
                let content = Vec::from_iter(disks.iter().map(|disk| self.volumes[disk]));
                json!(query.last.then_some((self.vm(&name)?.boot, content)))
            }
            Route::ReceiveRound(id) => {
                let (name, _, disks) = self.moves.get(id).filter(|it| it.1 == Receiving).ok_or_else(over)?.clone();
                if let Some((boot, content)) = from_value::<Option<(u64, Vec<(u64, u64)>)>>(body).unwrap() {
                    self.vm(&name)?.boot = boot;
                    self.volumes.extend(disks.into_iter().zip(content));
                }
                Value::Null
            }
            Route::MoveStep(id, step) => json!(self.step(id, *step)?),
            _ => panic!("a simulated host has no {route:?}"),
        })
    }

    fn step(&mut self, id: &str, step: MoveStep) -> Answer<MoveState> {
        use MoveStep::{Cancel, Finish, Give, Resume, Take};
        let Some((name, state, disks)) = self.moves.get(id).cloned() else { return Ok(Over) };
        let vm = self.vms.get(&name);
        let (is_suspended, is_ready) =
            (vm.is_some_and(|it| !it.runs), vm.is_some_and(|it| it.boot != 0));
        let (next, keeps_guest) = match (state, step) {
            (Sending, Give) if is_suspended => (Given, None),
            (Given, Give | Cancel) => (Given, None),
            (Sending, Cancel | Resume) | (Given, Resume) => (Over, Some(true)),
            (Given, Finish) => (Over, Some(false)),
            (Receiving, Take) if is_ready => (Arrived, Some(true)),
            (Receiving, Take | Cancel) => (Discarded, Some(false)),
            (Arrived | Discarded, Take | Cancel) => (state, None),
            (Arrived | Discarded, Finish) => (Over, None),
            _ => return Err(Conflict.because("that step does not come next")),
        };
        match keeps_guest {
            Some(true) => self.vms.get_mut(&name).into_iter().for_each(|vm| vm.runs = true),
            Some(false) => {
                self.vms.remove(&name);
                self.volumes.retain(|volume, _| !disks.contains(volume));
            }
            None => {}
        }
        self.moves.insert(id.into(), (name, next, disks));
        self.moves.retain(|_, it| it.1 != Over);
        Ok(next)
    }
}

fn over() -> xoar_api::Error {
    Conflict.because("the move is over")
}
