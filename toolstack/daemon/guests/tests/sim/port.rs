//! One Toolstack's way to the simulated host. It counts the calls, and can make them fail.

use std::collections::VecDeque;
use std::fmt;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xen_abi::{Class, DOMID_SELF, DomId, Errno, HostInfo, Info, Schedule, sys, text};
use xenstore_client::{Kind, Transport, path};
use xenstore_wire::{Framer, HEADER_SIZE, Header, Message, terminated};
use xoar_api::{EventKind, MoveState};
use xoar_guests::Result;
use xoar_guests::device::Device;
use xoar_guests::domain::{Domain, is_suspended};
use xoar_guests::guest::Config;
use xoar_guests::handover::{Entry, NotedVolume};
use xoar_guests::host::*;
use xoar_guests::sync::Monitor;

use super::world::{BLKBACK, TOOLSTACK, World};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// No call from this one on reaches the host, as if the Toolstack had been rolled back.
    StopAt(usize),
    /// This call alone fails.
    FailAt(usize),
}

/// What a Toolstack has asked of the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub calls: usize,
    /// The bytes to and from XenStore.
    pub bytes: usize,
}

#[derive(Default)]
pub struct State {
    pub cost: Cost,
    pub fault: Option<Fault>,
    /// Calls of this name block until it is cleared.
    pub gate: Option<&'static str>,
    pub at_gate: usize,
}

/// Runs the simulation's part of a call. A test can use it to leave that part out of a measurement.
pub type Wrapper = fn(&mut dyn FnMut());

#[derive(Clone)]
pub struct Port {
    pub world: Arc<Monitor<World>>,
    pub state: Arc<Monitor<State>>,
    pub wrapper: Wrapper,
    pub start: Instant,
}

impl Port {
    fn call<R>(&self, work: impl FnOnce(&mut World) -> xen_abi::Result<R>) -> xen_abi::Result<R> {
        let mut state = self.state.lock();
        let number = state.cost.calls;
        state.cost.calls += 1;
        match state.fault {
            Some(Fault::StopAt(first)) if number >= first => return Err(Errno::EIO),
            Some(Fault::FailAt(only)) if number == only => return Err(Errno::EIO),
            _ => drop(state),
        }
        self.simulate(work)
    }

    /// The answer may be lost although the disk has the change.
    pub fn write_disk(&self, change: impl FnOnce(&mut World)) -> Result<()> {
        self.call(|world| {
            change(world);
            Ok(())
        })?;
        Ok(self.call(|_| Ok(()))?)
    }

    fn simulate<R>(&self, work: impl FnOnce(&mut World) -> R) -> R {
        let (mut work, mut result) = (Some(work), None);
        (self.wrapper)(&mut || result = work.take().map(|work| work(&mut self.world.lock())));
        result.unwrap()
    }

    fn gate(&self, name: &str) {
        if self.state.lock().gate == Some(name) {
            self.state.update(|state| state.at_gate += 1);
            self.state.lock_when(|state| state.gate != Some(name)).at_gate -= 1;
        }
    }

    fn set_paused(&self, id: DomId, is_paused: bool) -> xen_abi::Result<()> {
        self.call(|world| {
            let info = world.domains.get_mut(&id).ok_or(Errno::ESRCH)?;
            assert_ne!(info.is(sys::XOAR_STATE_paused), is_paused, "Xen counts pauses");
            info.state ^= sys::XOAR_STATE_paused;
            Ok(())
        })
    }
}

impl Hypervisor for Port {
    fn host(&self) -> xen_abi::Result<HostInfo> {
        self.call(|World { uptime, free_pages, .. }| {
            let uptime_ns = uptime.as_nanos() as u64;
            Ok(HostInfo { uptime_ns, free_pages: *free_pages, ..HostInfo::default() })
        })
    }

    fn info(&self, id: DomId) -> xen_abi::Result<Info> {
        let id = if id == DOMID_SELF { TOOLSTACK } else { id };
        self.call(|world| world.domains.get(&id).copied().ok_or(Errno::ESRCH))
    }

    fn list(&self) -> xen_abi::Result<Vec<Info>> {
        let ids = self.call(|world| Ok(Vec::from_iter(world.domains.keys().copied())))?;
        ids.into_iter().map(|id| self.info(id)).collect()
    }

    fn take_changed(&self) -> xen_abi::Result<Vec<DomId>> {
        self.call(|world| Ok(std::mem::take(&mut world.changed).into_iter().collect()))
    }

    fn vcpu(&self, _: DomId, _: u32) -> xen_abi::Result<sys::xen_domctl_getvcpuinfo> {
        self.call(|_| Ok(Default::default()))
    }

    fn link(&self, client: DomId, service: DomId, group: &str) -> xen_abi::Result<()> {
        self.call(|world| world.link(client, service, group))
    }

    fn unlink(&self, client: DomId, service: DomId) -> xen_abi::Result<()> {
        self.call(|world| world.unlink(client, service))
    }

    fn pause(&self, id: DomId) -> xen_abi::Result<()> {
        self.set_paused(id, true)
    }

    fn unpause(&self, id: DomId) -> xen_abi::Result<()> {
        self.set_paused(id, false)
    }

    fn stop(&self, id: DomId) -> xen_abi::Result<()> {
        self.call(|world| {
            world.shut_down(id, sys::SHUTDOWN_suspend);
            Ok(())
        })
    }

    fn resume(&self, id: DomId) -> xen_abi::Result<()> {
        self.call(|world| {
            let info = world.change(id)?;
            assert!(is_suspended(info), "Xen resumes only a guest that has suspended");
            info.state ^= sys::XOAR_STATE_shutdown;
            Ok(())
        })
    }

    fn press_power_button(&self, _: DomId) -> xen_abi::Result<()> {
        self.call(|_| Ok(()))
    }

    fn rename(&self, id: DomId, name: &str) -> xen_abi::Result<()> {
        self.call(|world| {
            world.change(id).map(|info| info.identity.name = text::field(name).unwrap())
        })
    }

    fn note(&self, id: DomId, _: u32, detail: &str, hash: [u8; 32]) -> xen_abi::Result<()> {
        self.call(|world| {
            world.notes.push((id, detail.into(), hex::encode(hash)));
            Ok(())
        })
    }

    fn resize(&self, id: DomId, pages: u32) -> xen_abi::Result<()> {
        self.call(|world| world.resize(id, pages))
    }

    fn schedule(&self, id: DomId, vcpu: u16) -> xen_abi::Result<Schedule> {
        self.call(|world| Ok(world.schedule(id, vcpu)))
    }

    fn set_schedule(&self, new: Schedule) -> xen_abi::Result<()> {
        self.call(|world| {
            if new.hard[0] & 0xf == 0 {
                return Err(Errno::ENODEV);
            }
            world.schedules.insert((new.domid, new.vcpu), new);
            Ok(())
        })
    }

    fn destroy(&self, id: DomId) -> xen_abi::Result<()> {
        self.gate("destroy");
        self.call(|world| world.destroy(id))
    }
}

impl Builder for Port {
    fn abort_stale_build(&self) -> Result<()> {
        Ok(self.call(|_| Ok(()))?)
    }

    fn build(&self, domain: builder_protocol::Guest, _: Payload) -> Result<DomId> {
        let class = match domain.kind {
            builder_protocol::Kind::QemuVm => Class::Qemu,
            builder_protocol::Kind::Private => Class::Private,
            _ => Class::Guest,
        };
        let id = self.call(|world| world.build(domain.name, class, domain.memory_mib))?;
        // The answer may be lost although the domain is complete.
        Ok(self.call(|_| Ok(id))?)
    }

    fn build_for_move(&self, request: builder_protocol::Request) -> Result<DomId> {
        match request {
            builder_protocol::Request::HandOver(guest, _) => self.build(guest, Payload::default()),
            builder_protocol::Request::Mover { name, memory_mib, .. } => {
                Ok(self.call(|world| world.build(name, Class::MoverOut, memory_mib))?)
            }
            _ => unreachable!(),
        }
    }
}

impl Ledger for Port {
    fn entries(&self) -> Result<Vec<Entry>> {
        // The daemon reads these from its memory.
        self.simulate(|world| match world.is_ledger_damaged {
            true => Err(Errno::EIO.into()),
            false => Ok(world.ledger.values().cloned().collect()),
        })
    }

    fn put(&self, entry: &Entry) -> Result<()> {
        self.write_disk(|world| {
            if entry.state == MoveState::Arrived && entry.stored.is_some() {
                world.stored.insert(entry.guest.clone(), Default::default());
            }
            world.ledger.insert(entry.id.clone(), entry.clone());
        })
    }

    fn remove(&self, id: &str) -> Result<()> {
        self.write_disk(|world| _ = world.ledger.remove(id))
    }

    fn remove_with_guest(&self, entry: &Entry) -> Result<()> {
        self.write_disk(|world| {
            _ = (world.ledger.remove(&entry.id), world.stored.remove(&entry.guest))
        })
    }

    fn delete_volume(&self, volume: &NotedVolume) -> Result<()> {
        self.write_disk(|world| _ = world.provided.remove(&volume.name))
    }
}

impl Cores for Port {
    fn has(&self, guest: &str) -> Result<bool> {
        Ok(self.call(|world| Ok(world.provided.contains_key(&format!("core+{guest}"))))?)
    }

    fn keep(&self, guest: &str, domain: Domain, _: Domain) -> Result<()> {
        let core = domain.serial.to_string().into_bytes();
        self.write_disk(|world| _ = world.provided.insert(format!("core+{guest}"), core))
    }
}

impl Volumes for Port {
    fn find_disk(&self, disk: &xoar_config::Disk) -> Result<(String, Vec<DomId>)> {
        Ok(self.call(|_| Ok((disk.target.clone(), vec![BLKBACK])))?)
    }

    fn make_private(&self, _: DomId, _: &str) -> Result<()> {
        Ok(self.call(|_| Ok(()))?)
    }

    fn prepare_to_write(&self, _: DomId, volume: &str, _: Option<&str>) -> Result<()> {
        Ok(self.call(|world| {
            *world.changes.entry(volume.into()).or_default() += 1;
            Ok(())
        })?)
    }

    fn editions(&self, path: &str, _: Option<&str>) -> Result<Vec<xoar_guests::host::Edition>> {
        let id = self.call(|world| Ok(world.changes.get(path).copied().unwrap_or(0)))?;
        let (volume, since) = (path.into(), std::time::UNIX_EPOCH);
        Ok(vec![xoar_guests::host::Edition { backend: BLKBACK, volume, id, bytes: 0, since }])
    }

    fn open_boot_files(
        &self,
        config: &Config,
        _: bool,
        _: &dyn Fn(DomId, &str) -> bool,
    ) -> Result<Option<BootFiles<'_>>> {
        let Some(kernel_name) = config.kernel.clone() else { return Ok(None) };
        self.gate(&kernel_name);
        let (kernel, footprint) = (Box::new(self.call(|_| Ok(vec![0; 64]))?), Footprint::default());
        Ok(Some(BootFiles { kernel_name, kernel, ramdisk: None, footprint }))
    }
}

impl Provisioner for Port {
    fn clone_base(&self, disk: &xoar_config::Disk, base: &str) -> Result<Option<(DomId, String)>> {
        let (name, size) = self.look_up(BLKBACK, &disk.target)?;
        size.map_or_else(|| self.create(BLKBACK, &name, base.as_bytes()), |_| Ok(()))?;
        Ok(size.is_none().then_some((BLKBACK, name)))
    }

    fn look_up(&self, _: DomId, path: &str) -> Result<(String, Option<u64>)> {
        Ok((
            path.into(),
            self.call(|world| Ok(world.provided.get(path).map(|it| it.len() as u64)))?,
        ))
    }

    fn create(&self, _: DomId, volume: &str, content: &[u8]) -> Result<()> {
        Ok(self.call(|world| Ok(world.provided.insert(volume.into(), content.into()))).map(drop)?)
    }

    fn read(&self, _: DomId, volume: &str) -> Result<Vec<u8>> {
        Ok(self.call(|world| world.provided.get(volume).cloned().ok_or(Errno::ENOENT))?)
    }

    fn discard(&self, _: DomId, volume: &str) {
        if self.call(|world| Ok(world.provided.remove(volume))).is_err() {
            self.world.lock().has_leftovers = true;
        }
    }
}

impl Console for Port {
    fn attach(&self, _: Domain) -> Result<()> {
        Ok(self.call(|_| Ok(()))?)
    }

    fn length(&self, _: Domain) -> Result<u64> {
        Ok(self.call(|_| Ok(0))?)
    }

    fn history(&self, _: Domain) -> Result<Vec<u8>> {
        Ok(self.call(|_| Ok(Vec::new()))?)
    }
}

impl StoredGuests for Port {
    fn contains(&self, name: &str) -> Result<bool> {
        Ok(self.call(|world| Ok(world.stored.contains_key(name)))?)
    }

    fn config(&self, name: &str) -> Result<Option<Config>> {
        let text = self.call(|world| Ok(world.edited.get(name).cloned()))?;
        let parse = |text: String| Config::parse(&xoar_config::Source::new("stored", &text), &[]);
        Ok(text.map(parse).transpose()?.map(|checked| checked.value))
    }

    fn add_device(&self, name: &str, device: &Device, _: &str) -> Result<()> {
        Ok(self
            .call(|world| Ok(world.stored.get_mut(name).map(|it| it.insert(device.slot()))))
            .map(drop)?)
    }

    fn remove_device(&self, name: &str, device: &Device) -> Result<()> {
        Ok(self
            .call(|world| Ok(world.stored.get_mut(name).map(|it| it.remove(&device.slot()))))
            .map(drop)?)
    }

    fn change_rules(&self, _: &str, _: &str, _: &manifest::Change) -> Result<()> {
        Ok(self.call(|_| Ok(()))?)
    }

    fn rename(&self, old: &str, new: &str) -> Result<()> {
        let rename = |World { stored, .. }: &mut World| {
            Ok(stored.remove(old).map(|devices| stored.insert(new.into(), devices)))
        };
        Ok(self.call(rename).map(drop)?)
    }
}

impl Observer for Port {
    fn event(&self, kind: EventKind, subject: &str, _: &str) {
        self.simulate(|world| world.events.push(format!("{} {subject}", xoar_api::word(kind))));
    }

    fn log(&self, _: fmt::Arguments) {}

    fn destroying(&self, _: Domain) {}
}

/// No test sleeps. A wait moves the host's clock on instead.
impl Clock for Port {
    fn now(&self) -> Instant {
        self.start + self.world.lock().uptime
    }

    fn sleep(&self, time: Duration) {
        self.simulate(|world| world.pass(time));
    }
}

impl XenStore for Port {
    fn connect(&self) -> Result<Box<dyn StoreTransport>> {
        Ok(Box::new(Connection { port: self.clone(), replies: VecDeque::new(), watched: None }))
    }
}

/// Plays Linux, which shares the VM's one ring among connections. A watch is not passed on.
/// Instead, a wait lets the domain run whose nodes are watched, and then returns.
struct Connection {
    port: Port,
    replies: VecDeque<u8>,
    watched: Option<DomId>,
}

impl Transport for Connection {
    fn send(&mut self, bytes: &[u8]) -> std::result::Result<(), xenstore_client::Error> {
        let reply = self.port.call(|world| {
            let (mut framer, (head, body)) = (Framer::default(), bytes.split_at(HEADER_SIZE));
            let Message { header, payload } =
                framer.push(head).or_else(|| framer.push(body)).unwrap();
            let kind = Kind::from_number(header.kind).unwrap();
            if kind == Kind::Watch {
                self.watched = client_of(str::from_utf8(&payload).unwrap());
                return Ok(Message { header, payload: terminated(["OK"]) }.encode());
            }
            let reply =
                match world.store.peer(TOOLSTACK).request_in(header.transaction, kind, &payload) {
                    Ok(payload) => Message { header, payload },
                    Err(error) => Message {
                        header: Header::new(Kind::Error, header.request, header.transaction),
                        payload: terminated([error.errno().unwrap().name()]),
                    },
                };
            Ok(reply.encode())
        });
        let reply = reply.map_err(|errno| xenstore_client::Error::Transport(errno.to_string()))?;
        self.port.state.lock().cost.bytes += bytes.len() + reply.len();
        self.replies.extend(reply);
        Ok(())
    }

    fn receive(
        &mut self,
        buffer: &mut [u8],
        _: bool,
    ) -> std::result::Result<usize, xenstore_client::Error> {
        Ok(self.replies.read(buffer).unwrap())
    }
}

impl StoreTransport for Connection {
    fn wait(&self, _: Duration) -> Result<()> {
        self.port.gate("backend");
        self.port.simulate(|world| {
            self.watched.into_iter().for_each(|id| world.run(id));
            world.pass(Duration::from_millis(100));
        });
        Ok(())
    }
}

/// Says which domain a path is about. In a backend's home that is the device's client.
fn client_of(path: &str) -> Option<DomId> {
    let (home, rest) = path::in_home(path)?;
    rest.strip_prefix("backend/").map_or(Some(home), |rest| rest.split('/').nth(1)?.parse().ok())
}
