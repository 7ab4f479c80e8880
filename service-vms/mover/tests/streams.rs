//! Two Movers move a guest between simulated domains, and a Toolstack tries to cheat them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use age_stream::{Decryptor, Encryptor, Identity};
use mover::{Hypervisor, Mover};
use mover_protocol::{Answer, Error, Keys, Outcome, Purpose, Request, Ticket, WINDOW_SIZE};
use sha2::{Digest, Sha256};
use xen_abi::{DomId, Errno, PAGE_SIZE, Result, Seal, sys};

const STORE: u64 = 3;
const FILL: Request = Request::Fill { guest: 1, on_demand: true };
const ANALYST: Identity = Identity([5; 32]);

#[derive(Default)]
struct Domain {
    /// A page is this byte all over.
    memory: BTreeMap<u64, u8>,
    dirty: BTreeSet<u64>,
    is_suspended: bool,
    state: BTreeMap<u32, Vec<u8>>,
    notes: Vec<sys::xen_xoar_note_move>,
    seal: Option<Seal>,
}

#[derive(Clone, Default)]
struct Xen(Rc<RefCell<Domain>>);

impl Xen {
    fn guest() -> Self {
        let memory = (0..700).chain(5000..5040).map(|frame| (frame, (frame % 5) as u8)).collect();
        let params = [1, sys::HVM_PARAM_STORE_PFN.into(), STORE].map(u64::to_le_bytes).concat();
        let state =
            [(sys::XOAR_RECORD_params, params), (sys::XOAR_RECORD_context, vec![0; 16])].into();
        Self(Rc::new(Domain { memory, state, ..Domain::default() }.into()))
    }

    fn write(&self, frame: u64, content: Option<u8>) {
        let Domain { memory, dirty, .. } = &mut *self.0.borrow_mut();
        memory.remove(&frame);
        memory.extend(content.map(|byte| (frame, byte)));
        dirty.insert(frame);
    }
}

impl Hypervisor for Xen {
    fn version(&self) -> Result<(u16, u16)> {
        Ok((4, 20))
    }

    fn note_move(&self, note: sys::xen_xoar_note_move) -> Result<()> {
        let notes = &mut self.0.borrow_mut().notes;
        let is_over = notes.last().is_some_and(|last| u32::from(last.step) == sys::XOAR_MOVE_done);
        (!is_over).then(|| notes.push(note)).ok_or(Errno::ESRCH)
    }

    fn find_memory(&self, _: DomId, first: u64) -> Result<Option<Range<u64>>> {
        Ok(self.0.borrow().memory.range(first..).next().map(|(frame, _)| *frame..frame + 1))
    }

    fn copy_out<'a>(&self, _: DomId, frames: &mut [u64], to: &'a mut [u8]) -> Result<&'a [u8]> {
        let mut copied = 0;
        for frame in frames {
            match self.0.borrow().memory.get(frame) {
                None => *frame |= xl_stream::HOLE,
                Some(0) => *frame |= xl_stream::ZEROS,
                Some(byte) => {
                    to[copied..][..PAGE_SIZE].fill(*byte);
                    copied += PAGE_SIZE;
                }
            }
        }
        Ok(&to[..copied])
    }

    fn dirty_log(&self, _: DomId, bitmap: &mut [u64]) -> Result<()> {
        for frame in std::mem::take(&mut self.0.borrow_mut().dirty) {
            bitmap[frame as usize / 64] |= 1 << (frame % 64);
        }
        Ok(())
    }

    fn get_state(&self, _: DomId, record: u32) -> Result<Vec<u8>> {
        let domain = self.0.borrow();
        let is_captured = u32::from(domain.notes[0].purpose) == sys::XOAR_PURPOSE_capture;
        let is_readable = record >= sys::XOAR_RECORD_cpuid || domain.is_suspended || is_captured;
        is_readable
            .then(|| domain.state.get(&record).cloned().unwrap_or_default())
            .ok_or(Errno::EBUSY)
    }

    fn set_state(&self, _: DomId, record: u32, bytes: &[u8]) -> std::result::Result<(), Error> {
        self.0.borrow_mut().state.insert(record, bytes.into());
        Ok(())
    }

    /// New pages hold what another domain has left, unless they come on demand.
    fn populate(&self, _: DomId, frames: &mut [u64], order: u32, flags: u32) -> Result<usize> {
        for frame in frames.iter().flat_map(|first| *first..first + (1 << order)) {
            assert_eq!(
                self.0.borrow_mut().memory.insert(frame, if flags == 0 { 0xee } else { 0 }),
                None
            );
        }
        Ok(frames.len())
    }

    fn release_frame(&self, _: DomId, frame: u64) -> Result<()> {
        self.0.borrow_mut().memory.remove(&frame).map(drop).ok_or(Errno::EINVAL)
    }

    fn copy_in(&self, _: DomId, address: u64, bytes: &[u8]) -> Result<()> {
        for (frame, page) in (address / PAGE_SIZE as u64..).zip(bytes.chunks(PAGE_SIZE)) {
            *self.0.borrow_mut().memory.get_mut(&frame).ok_or(Errno::EINVAL)? = page[0];
        }
        Ok(())
    }

    fn seal(&self, seal: Seal) -> Result<()> {
        self.0.borrow_mut().seal = Some(seal);
        Ok(())
    }
}

struct Vm(Mover<Xen>, Xen);

impl Vm {
    /// Movers with the same `tenant` are peers.
    fn new(domain: Xen, tenant: u8, seed: u8) -> Self {
        let (host, analysts) = (Identity([tenant * 8; 32]), vec![ANALYST.recipient()]);
        Self(
            Mover::new(domain.clone(), Keys { host, peers: [tenant; 32], analysts }, [seed; 32]),
            domain,
        )
    }

    fn ask(&mut self, request: Request) -> Outcome {
        self.0.serve(request, &[], |_| ())
    }

    fn invite(tenant: u8, seed: u8) -> (Self, Ticket) {
        let mut vm = Self::new(Xen::default(), tenant, seed);
        let Ok(Answer::Invited(ticket)) = vm.ask(Request::Invite) else { panic!() };
        vm.ask(FILL).unwrap();
        (vm, ticket)
    }

    fn read(&mut self) -> Vec<u8> {
        let mut all = Vec::new();
        loop {
            let before = all.len();
            self.0.serve(Request::Read, &[], |bytes| all.extend(bytes)).unwrap();
            if all.len() == before {
                return all;
            }
        }
    }

    fn round(&mut self, is_last: bool) -> Vec<u8> {
        self.1.0.borrow_mut().is_suspended = is_last;
        self.ask(Request::Round { is_last }).unwrap();
        self.read()
    }

    /// Returns the error, and checks that the guest is sealed only if there is none.
    fn receive(&mut self, stream: &[u8]) -> Option<Error> {
        let written = stream.chunks(WINDOW_SIZE).try_for_each(|piece| {
            match self.0.serve(Request::Write, piece, |_| ())? {
                Answer::Config => self.ask(Request::Fill { guest: 1, on_demand: false }).map(drop),
                _ => Ok(()),
            }
        });
        let sealed = self.ask(Request::Seal);
        assert_eq!(self.1.0.borrow().seal.is_some(), written.is_ok() && sealed.is_ok());
        written.and(sealed).err()
    }
}

fn saved(tenant: u8) -> Vec<u8> {
    let mut source = Vm::new(Xen::guest(), tenant, 1);
    source.0.serve(Request::Send(1, Purpose::Save), b"name = 'web'", |_| ()).unwrap();
    source.round(true)
}

fn decrypt(file: &[u8], key: Identity) -> Vec<u8> {
    let (mut decryptor, mut plain) = (Decryptor::new(key), Vec::new());
    decryptor.write(file, &mut plain).and_then(|()| decryptor.finish(&mut plain)).unwrap();
    plain
}

#[test]
fn a_guest_that_writes_and_balloons_between_rounds_arrives_as_it_was_suspended() {
    let ((mut target, ticket), guest) = (Vm::invite(1, 2), Xen::guest());
    let mut source = Vm::new(guest.clone(), 1, 1);
    source.ask(Request::Send(1, Purpose::Migrate(ticket))).unwrap();
    let mut stream = source.round(false);
    [(1, Some(9)), (2, Some(0)), (4, None), (9000, Some(7))]
        .into_iter()
        .for_each(|(frame, to)| guest.write(frame, to));
    stream.extend(source.round(false));
    [(4, Some(8)), (6, None), (900, Some(1))]
        .into_iter()
        .for_each(|(frame, to)| guest.write(frame, to));
    let last = source.round(true);
    assert!(last.len() < 100_000, "the last round has more than what changed");
    stream.extend(last);

    assert_eq!(target.receive(&stream), None);
    guest.write(STORE, Some(0));
    let (left, arrived) = (guest.0.borrow(), target.1.0.borrow());
    assert!(left.memory == arrived.memory);
    assert_eq!(arrived.seal.unwrap().store_gfn, STORE as u32);
    assert_eq!([left.notes[0].id, arrived.notes[0].id], [ticket.id(); 2]);

    // Neither another migration's Mover nor a restore can run the same stream.
    let refusal = Some(Error::Encryption(age_stream::Error::OtherKey));
    assert_eq!(Vm::invite(1, 3).0.receive(&stream), refusal);
    assert_eq!(Vm::new(Xen::default(), 1, 4).receive(&stream), refusal);
}

#[test]
fn a_toolstack_cannot_have_a_guest_sent_to_a_key_of_its_own_or_of_another_tenant() {
    let (own, other_tenants) = (Vm::invite(1, 2).1, Vm::invite(2, 2).1);
    for ticket in [Ticket { key: Identity([9; 32]).recipient(), ..own }, other_tenants] {
        let mut source = Vm::new(Xen::guest(), 1, 1);
        assert_eq!(source.ask(Request::Send(1, Purpose::Migrate(ticket))), Err(Error::NoPeer));
        assert_eq!(source.ask(Request::Send(1, Purpose::Save)), Err(Error::OutOfOrder));
        assert!(source.1.0.borrow().notes.is_empty());
    }
}

#[test]
fn a_saved_guest_runs_again_and_again_but_only_whole_and_for_its_own_tenant() {
    use age_stream::Error::{BadEnd, Changed, CutShort, OtherKey};
    let restore = |file: &[u8]| Vm::new(Xen::default(), 1, 2).receive(file);
    let file = saved(1);
    assert_eq!([restore(&file), restore(&file)], [None, None]);
    let mut changed = file.clone();
    changed[file.len() / 2] ^= 1;
    for (bad, cause) in [
        (&changed[..], Changed),
        (&file[..file.len() - 1], BadEnd),
        (&file[..50], CutShort),
        (&saved(2), OtherKey),
    ] {
        assert_eq!(restore(bad), Some(cause.into()));
    }
}

/// Anybody can encrypt to a host, so the stream inside may be anything.
#[test]
fn a_malformed_stream_is_refused_or_harms_only_its_own_guest() {
    let plain = decrypt(&saved(1), ANALYST);
    let restore = |plain: &[u8]| {
        let mut file = Encryptor::new(&[Identity([8; 32]).recipient()], &[1; 32]).unwrap();
        file.write(plain);
        file.finish();
        Vm::new(Xen::default(), 1, 2).receive(file.take(usize::MAX))
    };
    assert_eq!(restore(&plain[..plain.len() - 8]), Some(xl_stream::Error::CutShort.into()));
    assert_eq!(restore(&[&plain[..], &[0; 8]].concat()), Some(xl_stream::Error::Damaged.into()));
    let places =
        (0..190).step_by(4).map(|at| at + 3).chain((plain.len() - 80..plain.len()).step_by(4));
    let refused =
        places.filter(|at| restore(&[&plain[..*at], &[0xf3], &plain[at + 1..]].concat()).is_some());
    assert!(refused.count() > 30);
}

#[test]
fn a_capture_has_each_page_at_its_address_and_xen_gets_its_hash() {
    for copy_first in [false, true] {
        let mut vm = Vm::new(Xen::guest(), 1, 1);
        let Ok(Answer::Sending { bytes, .. }) =
            vm.ask(Request::Send(1, Purpose::Capture { copy_first }))
        else {
            panic!()
        };
        let is_released =
            u32::from(vm.1.0.borrow().notes.last().unwrap().step) == sys::XOAR_MOVE_release;
        let file = vm.read();
        let core = decrypt(&file, ANALYST);
        assert_eq!((is_released, bytes), (copy_first, Some(file.len() as u64)));
        assert_eq!(vm.1.0.borrow().notes.last().unwrap().hash[..], Sha256::digest(&core)[..]);

        let number = |at: usize| usize::from_le_bytes(core[at..][..8].try_into().unwrap());
        let pages = (1..core[56] as usize).map(|index| 64 + 56 * index).flat_map(|at| {
            let pages = core[number(at + 8)..][..number(at + 32)].chunks(PAGE_SIZE);
            ((number(at + 24) / PAGE_SIZE) as u64..).zip(pages.map(|page| page[0]))
        });
        assert!(BTreeMap::from_iter(pages) == vm.1.0.borrow().memory);
    }
}

#[test]
fn a_capture_that_fails_lets_its_domain_go_on() {
    let mut vm = Vm::new(Xen::guest(), 1, 1);
    vm.ask(Request::Send(1, Purpose::Capture { copy_first: false })).unwrap();
    assert_eq!(vm.ask(Request::Seal), Err(Error::OutOfOrder));
    assert_eq!(u32::from(vm.1.0.borrow().notes.last().unwrap().step), sys::XOAR_MOVE_release);
}
