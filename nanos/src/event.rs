//! Event channels. Events are bits that the program looks at, and never interrupts.
//!
//! A loop takes a port's event, then does all the work there is, then waits. An event proves
//! nothing, and a wait may end early.

use core::mem::offset_of;
use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use core::time::Duration;

use xen_abi::{DOMID_SELF, DomId, Errno, Result, sys};

use crate::hypercall::XEN;
use crate::memory::SHARED_INFO;

const WORDS: usize = 64;
/// A poll names up to this many ports. A service VM with more has Xen watch all of its ports.
const MAX_POLLED: usize = 16;

static OPEN: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];

fn pending_words() -> &'static [AtomicU64; WORDS] {
    let offset = offset_of!(sys::shared_info, evtchn_pending);
    // SAFETY: the page is mapped at boot, and Xen changes these words atomically.
    unsafe { &*((SHARED_INFO + offset) as *const _) }
}

/// # Safety
/// `T` is the structure of `command`.
unsafe fn op<T>(command: u32, mut argument: T) -> Result<T> {
    // SAFETY: the caller's promise; none of these structures holds an address.
    unsafe { XEN.op(sys::__HYPERVISOR_event_channel_op, command, &mut argument) }.map(|_| argument)
}

/// This domain's end of an event channel. Dropping it closes it.
pub struct Port(u32);

impl Port {
    /// Takes over a port that is open already, such as the store's or the console's.
    pub fn adopt(number: u32) -> Result<Self> {
        OPEN.get(number as usize / 64).ok_or(Errno::EINVAL)?.fetch_or(1 << (number % 64), Relaxed);
        Ok(Self(number))
    }

    /// Opens a port that `peer` may bind to, again after each time that it closes its end.
    pub fn offer(peer: DomId) -> Result<Self> {
        let offer = sys::evtchn_alloc_unbound { dom: DOMID_SELF, remote_dom: peer, port: 0 };
        // SAFETY: this is the command's structure.
        Self::adopt(unsafe { op(sys::EVTCHNOP_alloc_unbound, offer) }?.port)
    }

    /// Binds to a port that `peer` offers. The new port starts with an event.
    pub fn bind(peer: DomId, remote_port: u32) -> Result<Self> {
        let bind = sys::evtchn_bind_interdomain { remote_dom: peer, remote_port, local_port: 0 };
        // SAFETY: this is the command's structure.
        Self::adopt(unsafe { op(sys::EVTCHNOP_bind_interdomain, bind) }?.local_port)
    }

    /// Binds to one of Xen's `VIRQ_*`.
    pub fn virq(virq: u32) -> Result<Self> {
        let bind = sys::evtchn_bind_virq { virq, vcpu: 0, port: 0 };
        // SAFETY: this is the command's structure.
        Self::adopt(unsafe { op(sys::EVTCHNOP_bind_virq, bind) }?.port)
    }

    pub fn number(&self) -> u32 {
        self.0
    }

    fn bit(&self) -> (usize, u64) {
        (self.0 as usize / 64, 1 << (self.0 % 64))
    }

    /// Whether an event came since the last call. Makes no hypercall.
    pub fn take(&self) -> bool {
        let (word, bit) = self.bit();
        pending_words()[word].load(SeqCst) & bit != 0
            && pending_words()[word].fetch_and(!bit, SeqCst) & bit != 0
    }

    /// Sends an event. It is lost if the peer has closed its end.
    pub fn notify(&self) {
        // SAFETY: this is the command's structure.
        let _ = unsafe { op(sys::EVTCHNOP_send, sys::evtchn_send { port: self.0 }) };
    }

    /// Waits for this port alone, until `deadline` on the clock of [`crate::time::now`]. Takes the event,
    /// and says whether there was one.
    pub fn wait(&self, deadline: Option<Duration>) -> bool {
        self.take() || {
            poll(None, &[self.0], deadline);
            self.take()
        }
    }

    /// [`Self::notify`] and [`Self::wait`] in one exit to Xen.
    pub fn notify_and_wait(&self, deadline: Option<Duration>) -> bool {
        poll(Some(self.0), &[self.0], deadline);
        self.take()
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let (word, bit) = self.bit();
        OPEN[word].fetch_and(!bit, Relaxed);
        // SAFETY: this is the command's structure.
        let _ = unsafe { op(sys::EVTCHNOP_close, sys::evtchn_close { port: self.0 }) };
    }
}

/// The ports whose bits are set in the words that `word` gives.
fn ports_in(word: impl Fn(usize) -> u64) -> impl Iterator<Item = u32> {
    (0..WORDS).flat_map(move |index| {
        let rests =
            core::iter::successors(Some(word(index)), |bits| Some(bits & bits.wrapping_sub(1)));
        rests
            .take_while(|bits| *bits != 0)
            .map(move |bits| index as u32 * 64 + bits.trailing_zeros())
    })
}

/// The numbers of the ports that have an event. It takes none, and idle ports cost it nothing.
pub fn pending() -> impl Iterator<Item = u32> {
    ports_in(|word| OPEN[word].load(Relaxed) & pending_words()[word].load(SeqCst))
}

/// Waits until any [`Port`] has an event, or until `deadline` on the clock of
/// [`crate::time::now`]. Takes no event, so it returns at once until each has been taken.
pub fn wait(deadline: Option<Duration>) {
    let (mut ports, mut open) = ([0; MAX_POLLED], ports_in(|word| OPEN[word].load(Relaxed)));
    let count = ports.iter_mut().zip(&mut open).map(|(slot, port)| *slot = port).count();
    let named = if open.next().is_none() { &ports[..count] } else { &[] };
    clear_upcall();
    if pending().next().is_none() {
        poll(None, named, deadline);
    }
}

/// Xen raises the vCPU's upcall flag at the next event. A service VM's poll of no ports returns at
/// once while the flag is up, so it misses no event that comes after this call.
pub(crate) fn clear_upcall() {
    let selector = SHARED_INFO + offset_of!(sys::vcpu_info, evtchn_pending_sel);
    // SAFETY: the page starts with vCPU 0's `vcpu_info`, and that with the flag. Xen changes both
    // fields atomically.
    unsafe {
        AtomicU8::from_ptr(SHARED_INFO as *mut u8).store(0, SeqCst);
        AtomicU64::from_ptr(selector as *mut u64).store(0, SeqCst);
    }
}

pub(crate) fn poll(notify: Option<u32>, ports: &[u32], deadline: Option<Duration>) {
    let poll = sys::sched_poll {
        ports: sys::__guest_handle_evtchn_port_t { p: ports.as_ptr().cast_mut() },
        nr_ports: ports.len() as u32,
        timeout: deadline.map_or(0, |time| time.as_nanos().clamp(1, i64::MAX as u128) as u64),
    };
    let send = sys::evtchn_send { port: notify.unwrap_or(0) };
    let call = |op: u32, command: u32, argument: u64| sys::multicall_entry {
        op: op.into(),
        result: 0,
        args: [command.into(), argument, 0, 0, 0, 0],
    };
    let mut calls = [
        call(sys::__HYPERVISOR_event_channel_op, sys::EVTCHNOP_send, &raw const send as u64),
        call(sys::__HYPERVISOR_sched_op, sys::SCHEDOP_poll, &raw const poll as u64),
    ];
    let (number, args) = match notify {
        Some(_) => (sys::__HYPERVISOR_multicall, [calls.as_mut_ptr() as usize, calls.len(), 0]),
        None => (sys::__HYPERVISOR_sched_op, [sys::SCHEDOP_poll as usize, &raw const poll as _, 0]),
    };
    // SAFETY: each command has its own structure, and all of them outlive the call.
    let _ = unsafe { XEN.raw(number, args) };
}
