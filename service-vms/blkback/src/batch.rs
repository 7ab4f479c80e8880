//! Serves the rings: takes a batch of requests from those whose turn it is, moves the data, and
//! replies. Trusts no frontend. It maps none of their data pages, so a reply never meets a grant in
//! use.
//!
//! A batch ends before its replies go out. A rollback in between leaves the requests on their
//! rings, and the next life does them again: to the guest they were in flight all along. A request
//! that has to wait stays on its ring in the same way, with all that follow it.
//!
//! A rollback resets the controller, which may empty the drive's cache, and the guest never learns
//! of it. So every write is flushed before its reply, which leaves nothing for a guest's flush.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use linux_agent::{CopyBatch, CopyBuffer, EventChannel, Grant, PAGE_SIZE, Privcmd};
use parking_lot::MutexGuard;
use tainted::Tainted;
use volumes::protocol::column;
use volumes::{Extent, Io, Key, Operation, Outcome, Pool};
use xen_abi::Xen;
use zerocopy::FromBytes;

use crate::blkif::{
    Access, Command, MAX_SEGMENTS, Reply, Request, Segment, Segments, Status, Transfer,
};
use crate::devices::{Devices, Pause, RingId};
use crate::limit::Limit;
use crate::queue::{DEPTH, Queue};
use crate::shared::Shared;
use crate::storage::Storage;
use crate::turns::Party;

const MAX_REQUESTS: usize = DEPTH / 2;
const BUFFER_BYTES: usize = 512 * PAGE_SIZE;
/// Behind those bytes the buffer has zeros, for the reads of unmapped blocks.
const ZEROS: usize = BUFFER_BYTES;
/// A request counts as one unit of work, and so do this many of its pages.
const PAGES_PER_UNIT: usize = 8;
/// A turn has at most about this many units while others want theirs. A discard takes all of them.
pub const SHORT_TURN: u32 = 32;

/// A party's part of a batch.
pub struct Turn {
    pub party: Party,
    /// These are its rings that have requests waiting, in the order in which they are served.
    pub rings: VecDeque<RingId>,
    pub most_units: u32,
    pub units: u32,
}

/// A batch whose replies are on their rings.
pub struct Served {
    /// It has kept the other lanes from the disks.
    pub was_alone: bool,
    /// These frontends have yet to be notified.
    pub ports: Vec<Arc<EventChannel>>,
}

/// One request of a batch.
struct Job {
    ring: RingId,
    volume: Key,
    access: Access,
    is_guarded: bool,
    request: Tainted<Request>,
    /// An error as soon as any part of it has failed.
    command: Result<Command, Status>,
    transfer: Option<Transfer>,
    /// Of its pages in the buffer.
    position: usize,
    outcome: Outcome,
}

impl Job {
    fn fail_unless(&mut self, succeeded: bool) {
        if !succeeded {
            self.command = Err(Status::Error);
        }
    }

    fn note(&mut self, outcome: Outcome) {
        self.outcome = outcome;
        self.fail_unless(outcome != Outcome::Failed);
    }

    /// Whether it has data to move in that direction, and nothing has gone wrong with it.
    fn moves(&self, write: bool) -> bool {
        let is_on_course = matches!(self.outcome, Outcome::Done | Outcome::Zeros);
        is_on_course && self.command.as_ref().is_ok_and(|command| command.write == write)
    }
}

/// How far a batch has got into a ring.
struct Cursor {
    ring: RingId,
    taken: usize,
    limit: Limit,
}

/// Where a batch's requests lie on the disks.
#[derive(Default)]
struct Located {
    /// Each is the index of a job that has data, and its parts.
    jobs: Vec<(usize, Vec<Extent>)>,
    /// Each is the index of a disk that those name, and its file.
    files: Vec<(usize, Arc<File>)>,
}

pub struct Batch {
    xen: Xen<Privcmd>,
    buffer: CopyBuffer,
    queue: Queue,
    copies: CopyBatch,
    jobs: Vec<Job>,
    /// Decides which party and which of its rings goes first.
    round: usize,
}

impl Batch {
    pub fn new() -> Result<Self> {
        let mut buffer = CopyBuffer::new(BUFFER_BYTES / PAGE_SIZE + MAX_SEGMENTS)?;
        let queue = Queue::for_buffer(&mut buffer)?;
        let (xen, copies) = (Privcmd::open()?, CopyBatch::default());
        Ok(Self { xen, buffer, queue, copies, jobs: Vec::new(), round: 0 })
    }

    /// Serves one batch, and counts each turn's units. It lets go of `storage` meanwhile.
    pub fn serve(
        &mut self,
        shared: &Shared,
        storage: &mut MutexGuard<Storage>,
        turns: &mut [Turn],
        now: Duration,
    ) -> Result<Served> {
        self.gather(&mut storage.devices, turns, now);
        let version = MutexGuard::unlocked(storage, || -> Result<_> {
            self.place()?;
            self.copy(true)?;
            let version =
                (!self.transfer_beside_others(shared)).then(|| self.transfer_alone(shared));
            self.copy(false).map(|()| version)
        })?;
        // Another lane may have made room since, and nothing would wake a ring that paused now.
        if version.is_some_and(|version| version != storage.version()) {
            let full =
                self.jobs.iter_mut().filter(|job| matches!(job.outcome, Outcome::Full { .. }));
            full.for_each(|job| job.outcome = Outcome::Later);
        }
        Ok(Served { was_alone: version.is_some(), ports: self.reply(&mut storage.devices, now) })
    }

    /// Says whether it could.
    fn transfer_beside_others(&mut self, shared: &Shared) -> bool {
        let _blocks = shared.blocks.read();
        let located = shared.storage.lock().pool.as_mut().and_then(|pool| self.locate(pool));
        located.map(|located| self.transfer_located(located)).is_some()
    }

    /// Without a pool, every request fails. Returns the version of the pool that it has left.
    fn transfer_alone(&mut self, shared: &Shared) -> (u64, u64) {
        let (_blocks, mut storage) = (shared.blocks.write(), shared.storage.lock());
        let _ = storage.pool();
        match &mut *storage {
            Storage { pool: Some(pool), devices, .. } => {
                self.refuse_guarded(pool, devices);
                self.transfer(pool)
            }
            _ => self.jobs.iter_mut().for_each(|job| job.note(Outcome::Failed)),
        }
        storage.version()
    }

    /// Takes one request from each party in turn, until the batch is full.
    fn gather(&mut self, devices: &mut Devices, turns: &mut [Turn], now: Duration) {
        self.round = self.round.wrapping_add(1);
        turns.rotate_left(self.round % turns.len().max(1));
        let mut cursors = |turn: &mut Turn| {
            turn.rings.rotate_left(self.round % turn.rings.len().max(1));
            let cursor = |&ring: &RingId| {
                Some(Cursor { ring, taken: 0, limit: devices.get(ring.device)?.limit })
            };
            VecDeque::from_iter(turn.rings.iter().filter_map(cursor))
        };
        let mut queue = VecDeque::from_iter(turns.iter_mut().map(|turn| (cursors(turn), turn)));
        let mut position = 0;
        while self.jobs.len() < MAX_REQUESTS
            && position + MAX_SEGMENTS * PAGE_SIZE <= BUFFER_BYTES
            && let Some((mut cursors, turn)) = queue.pop_front()
        {
            let Some(mut cursor) = cursors.pop_front() else { continue };
            if let Some(job) = next_job(devices, &cursor, position, now) {
                let (pages, is_discard) =
                    job.command.as_ref().map_or((0, false), |it| (it.count, it.discard.is_some()));
                turn.units +=
                    if is_discard { SHORT_TURN } else { 1 + (pages / PAGES_PER_UNIT) as u32 };
                position += pages * PAGE_SIZE;
                self.jobs.push(job);
                cursor.limit.count(pages * PAGE_SIZE, now);
                cursor.taken += 1;
                // A discard may take many batches, and the requests behind it wait for it.
                cursors.extend((!is_discard).then_some(cursor));
            }
            if turn.units < turn.most_units {
                queue.push_back((cursors, turn));
            }
        }
    }

    /// Fetches the segments of indirect requests, and finds every request's place in its volume.
    fn place(&mut self) -> Result<()> {
        for job in &self.jobs {
            if let Ok(Command { segments: Segments::Indirect(reference), count, .. }) = job.command
            {
                let list = Grant { domid: job.ring.device.domid, reference, offset: 0 };
                self.copies.from_peer(list, job.position, count * size_of::<Segment>());
            }
        }
        let mut fetched = self.copies.run(&self.xen, &mut self.buffer)?.iter();
        for job in &mut self.jobs {
            let Ok(command) = &job.command else { continue };
            let segments = match &command.segments {
                Segments::Direct(segments) => Some(segments.clone()),
                Segments::Indirect(_) if fetched.next() == Some(&true) => {
                    let list = <[Segment]>::ref_from_prefix_with_elems(
                        &self.buffer[job.position..],
                        command.count,
                    );
                    list.ok().map(|(segments, _)| Tainted::new(segments.to_vec()))
                }
                Segments::Indirect(_) => None,
            };
            if command.count > 0 {
                job.transfer = segments.and_then(|segments| command.place(segments, &job.access));
                job.fail_unless(job.transfer.is_some());
            }
        }
        Ok(())
    }

    /// Copies the data of the writes in, or that of the reads out. The buffer still holds other
    /// guests' bytes, so a job that has failed at any stage goes no further.
    fn copy(&mut self, write: bool) -> Result<()> {
        let chosen = |job: &Job| job.moves(write);
        let segments = |job: &Job| job.transfer.as_ref().map_or(0, |t| t.segments.len());
        for job in self.jobs.iter().filter(|job| chosen(job)) {
            let (domid, mut position) = (job.ring.device.domid, job.position);
            for segment in job.transfer.iter().flat_map(|transfer| &transfer.segments) {
                let grant = Grant { domid, reference: segment.reference, offset: segment.offset() };
                let add = if write { CopyBatch::from_peer } else { CopyBatch::to_peer };
                add(&mut self.copies, grant, position, segment.bytes());
                position += segment.bytes();
            }
        }
        let mut results = self.copies.run(&self.xen, &mut self.buffer)?;
        for job in self.jobs.iter_mut().filter(|job| chosen(job)) {
            let own;
            (own, results) = results.split_at(segments(job));
            job.fail_unless(!own.contains(&false));
        }
        Ok(())
    }

    /// Fails each read that its disk's guard forbids. That is on the disk before the guest hears of it.
    fn refuse_guarded(&mut self, pool: &mut Pool, devices: &mut Devices) {
        for job in self.jobs.iter_mut().filter(|job| job.is_guarded && job.moves(false)) {
            let guard = devices.get(job.ring.device).and_then(|device| device.guard.as_ref());
            let (Some(guard), Some(Transfer { offset, bytes, .. })) = (guard, &job.transfer) else {
                continue;
            };
            if let Some(tag) = guard.forbids(&(*offset..offset + *bytes as u64)) {
                job.note(Outcome::Failed);
                if let Err(error) = guard.note(pool, tag) {
                    linux_agent::log!(
                        "cannot note that a read of {} is refused: {error}",
                        job.ring.device
                    );
                }
                devices.pause_changes += u64::from(devices.refused.insert(job.ring.device));
            }
        }
    }

    /// Finds the places of all jobs, unless one of them needs the pool for more than that.
    fn locate(&self, pool: &mut Pool) -> Option<Located> {
        let mut located = Located::default();
        for (index, job) in self.jobs.iter().enumerate() {
            let Ok(Command { write, discard, .. }) = &job.command else { continue };
            if discard.is_some() || job.is_guarded && !write {
                return None;
            }
            let Some(Transfer { offset, bytes, .. }) = job.transfer else { continue };
            let extents = pool.locate(job.volume, *write, offset..offset + bytes as u64)?;
            for (disk, _) in extents.iter().filter_map(|extent| extent.place) {
                if !located.files.iter().any(|(known, _)| *known == disk) {
                    located.files.push((disk, pool.file(disk)?));
                }
            }
            located.jobs.push((index, extents));
        }
        Some(located)
    }

    /// Carries out the jobs at their places, and flushes the disks that they have written.
    fn transfer_located(&mut self, Located { jobs, files }: Located) {
        let (mut rest, mut start, mut operations) = (&mut self.buffer[..], 0, Vec::new());
        for (index, extents) in jobs {
            let job = &mut self.jobs[index];
            if let [Extent { place: None, .. }] = extents[..] {
                (job.outcome, job.position) = (Outcome::Zeros, ZEROS);
                continue;
            }
            (rest, start) = (&mut rest[job.position - start..], job.position);
            for Extent { place, length } in extents {
                let data;
                ((data, rest), start) = (rest.split_at_mut(length), start + length);
                let Some((disk, offset)) = place else {
                    data.fill(0);
                    continue;
                };
                let operation =
                    Operation { write: job.moves(true), offset, data, succeeded: false };
                operations.push((index, disk, operation));
            }
        }
        for (disk, file) in files {
            let own = operations.iter_mut().filter(|it| it.1 == disk).map(|it| &mut it.2);
            let mut own = Vec::from_iter(own);
            self.queue.run(&file, &mut own);
            if own.iter().any(|it| it.write) && file.sync_data().is_err() {
                own.iter_mut().for_each(|it| it.succeeded &= !it.write);
            }
        }
        for (index, ..) in operations.iter().filter(|it| !it.2.succeeded) {
            self.jobs[*index].note(Outcome::Failed);
        }
    }

    fn transfer(&mut self, pool: &mut Pool) {
        let (mut rest, mut start) = (&mut self.buffer[..], 0);
        let (mut requests, mut jobs) = (Vec::new(), Vec::new());
        for job in &mut self.jobs {
            let (Ok(command), Some(transfer)) = (&job.command, &job.transfer) else { continue };
            let data;
            (data, rest) = rest[job.position - start..].split_at_mut(transfer.bytes);
            start = job.position + transfer.bytes;
            requests.push(Io {
                volume: job.volume,
                write: command.write,
                offset: transfer.offset,
                data,
            });
            jobs.push(job);
        }
        for (job, outcome) in jobs.into_iter().zip(pool.serve(&mut requests)) {
            job.note(outcome);
            if outcome == Outcome::Zeros {
                job.position = ZEROS;
            }
        }
        for job in &mut self.jobs {
            if let Ok(Command { discard: Some(range), .. }) = &job.command {
                job.note(pool.discard(job.volume, range.clone()));
            }
        }
    }

    /// Answers each ring's requests up to the first that has to wait. Returns the ports to notify.
    fn reply(&mut self, devices: &mut Devices, now: Duration) -> Vec<Arc<EventChannel>> {
        let mut ports = Vec::new();
        self.jobs.sort_by_key(|job| job.ring);
        for jobs in self.jobs.chunk_by(|one, next| one.ring == next.ring) {
            let Some(device) = devices.get(jobs[0].ring.device) else { continue };
            let (mut replies, mut pause) = (Vec::new(), Pause::None);
            for job in jobs {
                let status = match job.outcome {
                    Outcome::Later => break,
                    // An import that can never fit is refused, where a guest has to wait.
                    Outcome::Full { is_freeing: false }
                        if matches!(device.party, Party::Toolstack(_)) =>
                    {
                        Status::Error
                    }
                    Outcome::Full { .. } => {
                        pause = Pause::Waiting;
                        break;
                    }
                    _ => *job.command.as_ref().err().unwrap_or(&Status::Okay),
                };
                replies.push(Reply::to(job.request, status));
                let bytes = job.transfer.as_ref().map_or(0, |transfer| transfer.bytes);
                let is_flush =
                    job.command.as_ref().is_ok_and(|it| it.count == 0 && it.discard.is_none());
                if !is_flush {
                    device.limit.count(bytes, now);
                }
                if bytes > 0 && status == Status::Okay {
                    let (count, sum) = match job.moves(true) {
                        true => (column::WRITES, column::WRITTEN_BYTES),
                        false => (column::READS, column::READ_BYTES),
                    };
                    device.meter.add(count, 1);
                    device.meter.add(sum, bytes as u64);
                }
            }
            if let Some(connection) = device.connections.get_mut(jobs[0].ring.index) {
                connection.ring.answer(&replies);
                if connection.ring.needs_notification() {
                    ports.push(connection.port.clone());
                }
            }
            devices.set_pause(jobs[0].ring, pause);
        }
        self.jobs.clear();
        ports
    }
}

/// Returns the next request of a ring, if it may join the batch.
fn next_job(devices: &mut Devices, cursor: &Cursor, position: usize, now: Duration) -> Option<Job> {
    let device = devices.get(cursor.ring.device)?;
    let (volume, access, ring) =
        (device.volume, device.access, &device.connections.get(cursor.ring.index)?.ring);
    let is_guarded = device.guard.is_some();
    // A ring that is broken is found to be so before the next batch.
    if cursor.taken >= ring.waiting().ok()? || cursor.limit.opens() > now {
        return None;
    }
    let request = ring.peek(cursor.taken);
    let command = request.validate(|request| Command::parse(request, &access));
    let (ring, transfer, outcome) = (cursor.ring, None, Outcome::Done);
    let is_late = cursor.taken > 0 && command.as_ref().is_ok_and(|it| it.discard.is_some());
    (!is_late).then_some(Job {
        ring,
        volume,
        access,
        is_guarded,
        request,
        command,
        transfer,
        position,
        outcome,
    })
}
