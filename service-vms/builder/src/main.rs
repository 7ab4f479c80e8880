//! The Builder: builds one domain for a Toolstack, then rolls back to its snapshot.
//!
//! It trusts Xen and its command line, which the Bootstrapper wrote. Whose guest it builds follows
//! from the channel that the request came on, and never from the request.
#![cfg_attr(nanos, no_std, no_main)]

mod channel;
mod moves;
mod sources;

use builder_protocol::{Answer, Content, Guest, Kind, MAX_CHANNELS, Request, Traits};
use channel::Channel;
use domain_builder::{Blueprint, Error, Machine, PAGES_PER_MIB, Platform, Rings};
use nanos::{Boot, DomId, Errno, XEN, event, log};
use sources::{Sources, read_kept};
use xen_abi::{Class, DOMID_SELF, Identity, KeptImage, Policy, sys, text};

nanos::entry!(run);

struct Builder {
    guest_sid: u32,
    private_sid: u32,
    qemu_sid: Option<u32>,
    /// Those of outgoing and of incoming Movers.
    mover_sids: [u32; 2],
    has_console: bool,
}

fn run(boot: Boot) -> Result<(), Errno> {
    let sid = |name| boot.option(name).and_then(|sid| sid.parse().ok());
    let required = |name| sid(name).ok_or(Errno::EINVAL);
    let builder = Builder {
        guest_sid: required("guest_sid")?,
        private_sid: required("private_sid")?,
        qemu_sid: sid("qemu_sid"),
        mover_sids: [required("mover_out_sid")?, required("mover_in_sid")?],
        has_console: boot.option("console") == Some("1"),
    };
    let own = XEN.info(DOMID_SELF)?;
    let mut channels = [const { None }; MAX_CHANNELS];
    let mut count = 0;
    for domain in XEN.domains() {
        let domain = domain?;
        if domain.class() == Class::Toolstack && domain.links().contains(&own.domid) {
            *channels.get_mut(count).ok_or(Errno::ENOSPC)? =
                Some(Channel::open(domain.domid, count)?);
            count += 1;
        }
    }
    if own.policy() != Policy::Event {
        log!("the Builder needs restart_policy [event, ...]");
        return Err(Errno::EPERM);
    }

    let restarts = nanos::vm_snapshot()? as usize;
    destroy_abandoned();
    // Toolstacks take turns at being first.
    let in_turn = || (0..count).filter_map(|turn| channels[(restarts + turn) % count].as_ref());
    in_turn().for_each(Channel::refuse_interrupted);
    if !in_turn().any(Channel::has_request) {
        event::wait(None);
    }
    // An event with no request also ends in a rollback, because it has started the watchdog.
    if let Some(channel) = in_turn().find(|channel| channel.has_request()) {
        nanos::start_watchdog()?;
        let mut message = [0; _];
        let built = channel.take(&mut message).and_then(|request| builder.serve(channel, request));
        channel.answer(built.map_or_else(Answer::Refused, Answer::Built));
    }
    nanos::rollback()
}

/// Destroys what an earlier run left half built. Xen announces those at each rollback.
fn destroy_abandoned() {
    for domain in XEN.take_changed().flatten().flat_map(|domid| XEN.info(domid)) {
        if domain.is(sys::XOAR_STATE_abandoned) && domain.owner().is_some() {
            match XEN.destroy(domain.domid) {
                Ok(()) => log!("destroyed the half-built domain {}", domain.domid),
                Err(error) => {
                    log!("cannot destroy the half-built domain {}: {error}", domain.domid)
                }
            }
        }
    }
}

impl Builder {
    fn serve(&self, channel: &Channel, request: Request) -> Result<DomId, Error> {
        match request {
            Request::Create(guest, content) => self.create(channel, guest, content),
            Request::Refill(domid, content) => refill(channel, domid, content).map(|()| domid),
            Request::Mover { name, memory_mib, is_incoming } => {
                let class = if is_incoming { Class::MoverIn } else { Class::MoverOut };
                let identity = identity(channel, name, memory_mib, class)?;
                moves::build_mover(self.mover_sids[usize::from(is_incoming)], identity)
            }
            Request::HandOver(guest, mover) => {
                let identity = identity(channel, guest.name, guest.memory_mib, Class::Guest)?;
                moves::hand_over(self.guest_sid, identity, guest, mover)
            }
            // The build that it belongs to ended with an earlier run.
            Request::Data => Err(Error::Interrupted),
        }
    }

    fn create(&self, channel: &Channel, guest: Guest, content: Content) -> Result<DomId, Error> {
        let Guest { name, memory_mib, vcpus, kind, headroom, traits } = guest;
        let mut images = Sources::new(channel, kind, content)?;
        let platform = images.platform;
        let mut identity = identity(channel, name, memory_mib, Class::Guest)?;
        let mut buffer = [0; nanos::PAGE_SIZE];
        let (sid, command_line) = match kind {
            Kind::QemuVm => (
                self.qemu_sid.ok_or(Error::NoFirmware)?,
                describe_qemu(&mut identity, &mut buffer)?,
            ),
            Kind::Private => {
                identity.vm_class = Class::Private as u8;
                (self.private_sid, content.command_line.as_bytes())
            }
            Kind::PvGrub | Kind::PvhGrub => (self.guest_sid, &[][..]),
            _ => (self.guest_sid, content.command_line.as_bytes()),
        };
        let blueprint = Blueprint::with_headroom(
            &mut images,
            platform,
            memory_mib,
            vcpus,
            headroom,
            command_line,
        )?;
        let uuid = traits.uuid;
        let machine = Machine { domid: 0, sid, identity, uuid, vcpus, platform, devices: false };
        let domid = domain_builder::create(&XEN, &machine)?;
        blueprint
            .populate(&XEN, domid)
            .and_then(|()| blueprint.set_memory_map(&XEN, domid))
            .and_then(|()| blueprint.load(&XEN, domid, &mut images))
            .and_then(|()| set_traits(domid, traits).map_err(Error::Create))
            .and_then(|()| {
                blueprint.seal(&XEN, domid, Rings { store: true, console: self.has_console })
            })
            .inspect_err(|_| _ = XEN.destroy(domid))?;
        Ok(domid)
    }
}

fn identity(
    channel: &Channel,
    name: &str,
    memory_mib: u32,
    class: Class,
) -> Result<Identity, Error> {
    Ok(Identity {
        name: text::field(name).map_err(|_| Error::Name)?,
        memory_pages: memory_mib.saturating_mul(PAGES_PER_MIB),
        owner: channel.toolstack,
        vm_class: class as u8,
        ..Default::default()
    })
}

/// Xen checks the values, and refuses both calls for a QemuVM.
fn set_traits(domid: DomId, Traits { viridian, time_offset, .. }: Traits) -> Result<(), Errno> {
    if viridian != 0 {
        XEN.set_hvm_param(domid, sys::HVM_PARAM_VIRIDIAN, viridian.into())?;
    }
    if time_offset != 0 {
        XEN.set_time_offset(domid, time_offset.into())?;
    }
    Ok(())
}

/// Makes `identity` a QemuVM's, and returns that VM's command line.
fn describe_qemu<'a>(identity: &mut Identity, buffer: &'a mut [u8]) -> Result<&'a [u8], Error> {
    let size = read_kept(KeptImage::QemuDescription, 0, &mut [])?;
    let description = buffer.get_mut(..size).ok_or(Error::CommandLine)?;
    read_kept(KeptImage::QemuDescription, 0, description)?;
    let (hash, rest) = description.split_first_chunk().ok_or(Error::NoFirmware)?;
    let (version, command_line) = rest.split_first_chunk().ok_or(Error::NoFirmware)?;
    identity.vm_class = Class::Qemu as u8;
    (identity.image_hash, identity.version) = (*hash, version.map(u8::cast_signed));
    Ok(command_line)
}

/// On failure the VM stays unsealed, until its Toolstack or Xen's timeout restores the old image.
fn refill(channel: &Channel, domid: DomId, content: Content) -> Result<(), Error> {
    let vm = XEN.info(domid).map_err(|_| Error::NotUpgrading)?;
    let manages = vm.delegates() == [channel.toolstack]
        || XEN.info(channel.toolstack).is_ok_and(|toolstack| toolstack.is_host());
    if !manages || !vm.is(sys::XOAR_STATE_upgrading) || vm.is(sys::XOAR_STATE_sealed) {
        return Err(Error::NotUpgrading);
    }
    let mut images = Sources::new(channel, Kind::Pvh, content)?;
    let (memory_mib, line) = (vm.identity.memory_pages / PAGES_PER_MIB, content.command_line);
    let blueprint =
        Blueprint::new(&mut images, Platform::Pvh, memory_mib, vm.vcpus.into(), line.as_bytes())?;
    blueprint.load(&XEN, domid, &mut images)?;
    blueprint.seal(&XEN, domid, Rings { store: vm.store_port != 0, console: vm.console_port != 0 })
}
