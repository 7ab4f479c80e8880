//! What the lifecycle needs from the host around it, as one trait for each provider.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xen_abi::{DomId, Errno, HostInfo, Hypercall, Info, Schedule, Xen, sys};
use xoar_api::EventKind;

use crate::device::Device;
use crate::domain::Domain;
use crate::error::Result;
use crate::guest::Config;
use crate::handover::{Entry, NotedVolume};

/// How long another domain gets for one step. It only bounds a failure, so it is generous.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Everything outside the library. Any call may block, and any thread may make one.
#[derive(Clone)]
pub struct Host {
    pub xen: Arc<dyn Hypervisor>,
    pub xenstore: Arc<dyn XenStore>,
    pub builder: Arc<dyn Builder>,
    pub volumes: Arc<dyn Volumes>,
    pub provisioner: Arc<dyn Provisioner>,
    pub console: Arc<dyn Console>,
    pub stored: Arc<dyn StoredGuests>,
    pub ledger: Arc<dyn Ledger>,
    pub cores: Arc<dyn Cores>,
    pub observer: Arc<dyn Observer>,
    pub clock: Arc<dyn Clock>,
}

/// The hypercalls that the lifecycle makes. `xoar.h` says what their errors mean.
pub trait Hypervisor: Send + Sync {
    fn host(&self) -> xen_abi::Result<HostInfo>;
    fn info(&self, id: DomId) -> xen_abi::Result<Info>;
    /// Lists every domain in view, at one hypercall each. No create or destroy may call this.
    fn list(&self) -> xen_abi::Result<Vec<Info>>;
    /// Takes the ids of the domains that have been sealed, linked, renamed, shut down or
    /// destroyed since the last call. Nothing else in the VM may take them.
    fn take_changed(&self) -> xen_abi::Result<Vec<DomId>>;
    fn vcpu(&self, id: DomId, vcpu: u32) -> xen_abi::Result<sys::xen_domctl_getvcpuinfo>;
    fn link(&self, client: DomId, service: DomId, group: &str) -> xen_abi::Result<()>;
    fn unlink(&self, client: DomId, service: DomId) -> xen_abi::Result<()>;
    fn pause(&self, id: DomId) -> xen_abi::Result<()>;
    fn unpause(&self, id: DomId) -> xen_abi::Result<()>;
    fn stop(&self, id: DomId) -> xen_abi::Result<()>;
    fn resume(&self, id: DomId) -> xen_abi::Result<()>;
    fn press_power_button(&self, id: DomId) -> xen_abi::Result<()>;
    fn rename(&self, id: DomId, name: &str) -> xen_abi::Result<()>;
    /// Adds a record on a guest to the audit log.
    fn note(&self, id: DomId, kind: u32, detail: &str, hash: [u8; 32]) -> xen_abi::Result<()>;
    fn resize(&self, id: DomId, pages: u32) -> xen_abi::Result<()>;
    fn schedule(&self, id: DomId, vcpu: u16) -> xen_abi::Result<Schedule>;
    fn set_schedule(&self, schedule: Schedule) -> xen_abi::Result<()>;
    fn destroy(&self, id: DomId) -> xen_abi::Result<()>;

    /// Describes a domain unless it is gone, in which case another may have its id.
    fn find(&self, domain: Domain) -> Result<Option<Info>> {
        match self.info(domain.id) {
            Ok(info) => Ok(Some(info).filter(|info| info.serial == domain.serial)),
            Err(Errno::ESRCH) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }
}

pub trait XenStore: Send + Sync {
    /// Opens a connection with watches and transactions of its own.
    fn connect(&self) -> Result<Box<dyn StoreTransport>>;
}

/// One connection to XenStore. Dropping it removes its watches.
pub trait StoreTransport: xenstore_client::Transport + Send {
    /// Returns when there is something to receive, or after `timeout`.
    fn wait(&self, timeout: Duration) -> Result<()>;
}

pub trait Builder: Send + Sync {
    /// Ends any build that the Toolstack left open when it was restarted.
    fn abort_stale_build(&self) -> Result<()>;

    /// Builds a paused domain. The Builder serves one call at a time, and is free again when the
    /// call returns. After an error a complete domain may be left, which the caller destroys.
    fn build(&self, domain: builder_protocol::Guest, payload: Payload) -> Result<DomId>;

    /// The same for a Mover, or for a guest that is handed over to one.
    fn build_for_move(&self, request: builder_protocol::Request) -> Result<DomId>;
}

/// What goes into a new domain. One without a kernel starts in firmware from the host's image.
#[derive(Default)]
pub struct Payload<'a> {
    /// The name that an error calls the kernel by.
    pub kernel_name: &'a str,
    pub kernel: Option<&'a mut dyn Image>,
    pub ramdisk: Option<&'a mut dyn Image>,
    pub cmdline: &'a str,
}

/// A kernel or a ramdisk, whose bytes the Builder may ask for in any order.
pub trait Image {
    fn size(&self) -> u64;

    /// Fills `buffer` from a range that lies within [`Image::size`].
    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()>;

    /// Checks whatever the Builder has not read, such as a checksum at the end.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

pub trait Volumes: Send + Sync {
    /// Returns the name of the volume that a disk means, and the BlkBacks that could serve it.
    /// There is at least one.
    fn find_disk(&self, disk: &xoar_config::Disk) -> Result<(String, Vec<DomId>)>;

    /// Refuses a volume that is private, or a transaction's unless the guest is part of that. The
    /// guest has reserved the volume, so it becomes neither afterwards.
    fn admit(&self, _guest: &Config, _backend: DomId, _volume: &str) -> Result<()> {
        Ok(())
    }

    /// Closes a volume and its later copies to every guest, for good.
    fn make_private(&self, backend: DomId, volume: &str) -> Result<()>;

    /// Is called before a guest can write to a volume. `path` is what its config calls the volume.
    fn prepare_to_write(&self, backend: DomId, volume: &str, path: Option<&str>) -> Result<()>;

    /// Returns the present edition of each volume that a path means, which may be none.
    fn editions(&self, path: &str, backend: Option<&str>) -> Result<Vec<Edition>>;

    /// Opens the kernel and the ramdisk that a config names, if it names a kernel. A volume for
    /// which `has_writer` is true may change, so its content must not be cached. Only a private
    /// application gets a private volume.
    fn open_boot_files(
        &self,
        config: &Config,
        is_private: bool,
        has_writer: &dyn Fn(DomId, &str) -> bool,
    ) -> Result<Option<BootFiles<'_>>>;
}

/// It differs once the volume has been replaced or reverted, or been given to a writer.
#[derive(Hash)]
pub struct Edition {
    pub backend: DomId,
    pub volume: String,
    pub id: u64,
    pub bytes: u64,
    pub since: std::time::SystemTime,
}

/// Makes the volumes that a guest gets without a command of their own.
pub trait Provisioner: Send + Sync {
    /// Clones a disk's target from `base`, unless it exists. Returns the volume if it is new.
    fn clone_base(&self, disk: &xoar_config::Disk, base: &str) -> Result<Option<(DomId, String)>>;

    /// Returns the name of the volume that a path means on a BlkBack, and its size if it exists.
    fn look_up(&self, backend: DomId, path: &str) -> Result<(String, Option<u64>)>;

    /// Makes a volume with that content, wholly or not at all.
    fn create(&self, backend: DomId, volume: &str, content: &[u8]) -> Result<()>;

    /// Reads a volume of a few MiB at most.
    fn read(&self, backend: DomId, volume: &str) -> Result<Vec<u8>>;

    /// Deletes a volume if it exists. A seed that cannot be deleted now goes later, and so does one
    /// that the Toolstack finds with no guest when it starts.
    fn discard(&self, backend: DomId, volume: &str);
}

pub struct BootFiles<'a> {
    pub kernel_name: String,
    /// For a PVH guest this is the unpacked ELF file. The shim unpacks a PV guest's kernel itself.
    pub kernel: Box<dyn Image + 'a>,
    pub ramdisk: Option<Box<dyn Image + 'a>>,
    /// Only a PV guest needs this.
    pub footprint: Footprint,
}

/// How much room a kernel takes while it is loaded, as far as its headers tell. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    /// The size of the ELF file if the kernel is packed, and otherwise 0.
    pub unpacked: u64,
    /// The first address above the loaded kernel.
    pub end: u64,
}

/// The Console. On a host that has none, every call succeeds and finds no output.
pub trait Console: Send + Sync {
    /// Has the Console keep a domain's output from its first byte.
    fn attach(&self, domain: Domain) -> Result<()>;
    /// Says how many bytes a domain has written.
    fn length(&self, domain: Domain) -> Result<u64>;
    /// Returns what the Console still has of a domain's output.
    fn history(&self, domain: Domain) -> Result<Vec<u8>>;
}

/// The configs on the host's disk, which follow the changes to the running guest of their name.
/// A call for a name that is not stored changes nothing, and so does repeating a call.
pub trait StoredGuests: Send + Sync {
    fn contains(&self, name: &str) -> Result<bool>;
    fn config(&self, name: &str) -> Result<Option<Config>>;
    fn add_device(&self, name: &str, device: &Device, spec: &str) -> Result<()>;
    fn remove_device(&self, name: &str, device: &Device) -> Result<()>;
    fn change_rules(&self, name: &str, manifest: &str, change: &manifest::Change) -> Result<()>;
    /// Fails if a guest is stored as `new`.
    fn rename(&self, old: &str, new: &str) -> Result<()>;
}

/// The migrations that are noted on the host's disk. A change is there when its call returns.
pub trait Ledger: Send + Sync {
    fn entries(&self) -> Result<Vec<Entry>>;
    /// Adds or replaces an entry. One that has `Arrived` stores its guest in the same write.
    fn put(&self, entry: &Entry) -> Result<()>;
    fn remove(&self, id: &str) -> Result<()>;
    /// Removes the stored guest too, in the same write.
    fn remove_with_guest(&self, entry: &Entry) -> Result<()>;
    /// Deletes a volume, unless it is gone.
    fn delete_volume(&self, volume: &NotedVolume) -> Result<()>;
}

/// The captures of guests that have crashed.
pub trait Cores: Send + Sync {
    fn has(&self, guest: &str) -> Result<bool>;
    /// Has a new outgoing Mover capture a domain, and keeps that under the guest's name.
    fn keep(&self, guest: &str, domain: Domain, mover: Domain) -> Result<()>;
}

/// Is told what happens. No call may block.
pub trait Observer: Send + Sync {
    fn event(&self, kind: EventKind, subject: &str, detail: &str);
    fn log(&self, line: fmt::Arguments);
    /// A run is over, and its exit can be read.
    fn forgotten(&self) {}
    /// The domain is about to be destroyed, so the Toolstack must unmap any of its pages.
    fn destroying(&self, domain: Domain);
}

/// The time that waits are measured in.
pub trait Clock: Send + Sync {
    fn now(&self) -> Instant;
    fn sleep(&self, time: Duration);
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }
}

impl Image for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(&self[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

impl<H: Hypercall + Send + Sync> Hypervisor for Xen<H> {
    fn host(&self) -> xen_abi::Result<HostInfo> {
        Xen::host(self)
    }

    fn info(&self, id: DomId) -> xen_abi::Result<Info> {
        Xen::info(self, id)
    }

    fn list(&self) -> xen_abi::Result<Vec<Info>> {
        self.domains().collect()
    }

    fn take_changed(&self) -> xen_abi::Result<Vec<DomId>> {
        Xen::take_changed(self).collect()
    }

    fn vcpu(&self, id: DomId, vcpu: u32) -> xen_abi::Result<sys::xen_domctl_getvcpuinfo> {
        self.vcpu_info(id, vcpu)
    }

    fn link(&self, client: DomId, service: DomId, group: &str) -> xen_abi::Result<()> {
        Xen::link(self, client, service, 0, group)
    }

    fn unlink(&self, client: DomId, service: DomId) -> xen_abi::Result<()> {
        Xen::unlink(self, client, service)
    }

    fn pause(&self, id: DomId) -> xen_abi::Result<()> {
        Xen::pause(self, id)
    }

    fn unpause(&self, id: DomId) -> xen_abi::Result<()> {
        Xen::unpause(self, id)
    }

    fn stop(&self, id: DomId) -> xen_abi::Result<()> {
        Xen::stop(self, id)
    }

    fn resume(&self, id: DomId) -> xen_abi::Result<()> {
        Xen::resume(self, id)
    }

    fn press_power_button(&self, id: DomId) -> xen_abi::Result<()> {
        Xen::press_power_button(self, id)
    }

    fn rename(&self, id: DomId, name: &str) -> xen_abi::Result<()> {
        Xen::rename(self, id, name)
    }

    fn note(&self, id: DomId, kind: u32, detail: &str, hash: [u8; 32]) -> xen_abi::Result<()> {
        self.note_guest(id, kind, detail, hash)
    }

    fn resize(&self, id: DomId, pages: u32) -> xen_abi::Result<()> {
        Xen::resize(self, id, pages)
    }

    fn schedule(&self, id: DomId, vcpu: u16) -> xen_abi::Result<Schedule> {
        Xen::schedule(self, id, vcpu)
    }

    fn set_schedule(&self, schedule: Schedule) -> xen_abi::Result<()> {
        Xen::set_schedule(self, schedule)
    }

    fn destroy(&self, id: DomId) -> xen_abi::Result<()> {
        Xen::destroy(self, id)
    }
}
