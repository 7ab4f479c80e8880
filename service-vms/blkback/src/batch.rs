//! Serves the rings: takes a batch of requests from those that are awake, moves the data, and replies.
//! Trusts no frontend. It maps none of their data pages, so a reply never meets a grant in use.
//!
//! A batch ends before its replies go out. A rollback in between leaves the requests on their
//! rings, and the next life does them again: to the guest they were in flight all along.
//!
//! A rollback resets the controller, which may empty the drive's cache, and the guest never learns
//! of it. So every write is flushed before its reply, which leaves nothing for a guest's flush.

use anyhow::Result;
use backend::{Broken, DeviceId};
use linux_agent::{CopyBatch, CopyBuffer, Grant, PAGE_SIZE, Privcmd};
use tainted::Tainted;
use volumes::Medium;
use xen_abi::Xen;
use zerocopy::FromBytes;

use crate::blkif::{
    Access, Command, MAX_SEGMENTS, Reply, Request, Segment, Segments, Status, Transfer,
};
use crate::devices::Devices;
use crate::disk::Disk;
use crate::queue::{Operation, Queue};

const MAX_REQUESTS: usize = 128;
const BUFFER_PAGES: usize = 512;

/// One request of a batch.
struct Job {
    device: DeviceId,
    access: Access,
    request: Tainted<Request>,
    /// An error as soon as any part of it has failed.
    command: Result<Command, Status>,
    transfer: Option<Transfer>,
    /// Of its pages in the buffer.
    position: usize,
}

impl Job {
    fn fail_unless(&mut self, succeeded: bool) {
        if !succeeded {
            self.command = Err(Status::Error);
        }
    }

    fn has(&self, wanted: impl Fn(&Command) -> bool) -> bool {
        self.command.as_ref().is_ok_and(wanted)
    }
}

pub struct Batch {
    xen: Xen<Privcmd>,
    queue: Queue,
    buffer: CopyBuffer,
    copies: CopyBatch,
    jobs: Vec<Job>,
    /// Decides which device goes first.
    round: usize,
}

impl Batch {
    pub fn new() -> Result<Self> {
        let (xen, queue) = (Privcmd::open()?, Queue::new(MAX_REQUESTS)?);
        let (buffer, copies) = (CopyBuffer::new(BUFFER_PAGES)?, CopyBatch::default());
        Ok(Self { xen, queue, buffer, copies, jobs: Vec::new(), round: 0 })
    }

    /// Serves one batch, and returns the devices whose rings are broken.
    pub fn serve(&mut self, disk: &mut Disk, devices: &mut Devices) -> Result<Vec<DeviceId>> {
        let broken = self.gather(devices);
        self.place()?;
        self.copy(true)?;
        self.transfer(disk);
        self.flush(disk);
        self.copy(false)?;
        for id in devices.awake.clone() {
            let Some((_, connection)) = devices.connection(id) else { continue };
            let reply = |job: &Job| {
                Reply::to(job.request, *job.command.as_ref().err().unwrap_or(&Status::Okay))
            };
            let replies: Vec<_> =
                self.jobs.iter().filter(|job| job.device == id).map(reply).collect();
            connection.ring.publish(&replies);
            if connection.ring.needs_notification() {
                connection.port.notify()?;
            }
        }
        devices.arm();
        self.jobs.clear();
        Ok(broken)
    }

    /// Takes one request from each device in turn, until the batch is full.
    fn gather(&mut self, devices: &mut Devices) -> Vec<DeviceId> {
        let (mut broken, mut position) = (Vec::new(), 0);
        let mut turns = Vec::from_iter(devices.awake.iter().copied());
        self.round = (self.round + 1) % turns.len().max(1);
        turns.rotate_left(self.round);
        while !turns.is_empty() {
            turns.retain(|&device| {
                let Some((access, connection)) = devices.connection(device) else { return false };
                let waiting = connection.ring.waiting().unwrap_or_else(|Broken| {
                    broken.push(device);
                    0
                });
                let full = self.jobs.len() == MAX_REQUESTS
                    || position + MAX_SEGMENTS * PAGE_SIZE > self.buffer.len();
                if waiting == 0 || full {
                    return false;
                }
                let request = connection.ring.take();
                let command = request.validate(|request| Command::parse(request, &access));
                let pages = command.as_ref().map_or(0, |command| command.count);
                self.jobs.push(Job { device, access, request, command, transfer: None, position });
                position += pages * PAGE_SIZE;
                true
            });
        }
        broken
    }

    /// Fetches the segments of indirect requests, and finds every request's place on the disk.
    fn place(&mut self) -> Result<()> {
        for job in &self.jobs {
            if let Ok(Command { segments: Segments::Indirect(reference), count, .. }) = job.command
            {
                let list = Grant { domid: job.device.domid, reference, offset: 0 };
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
        let chosen = |job: &Job| job.has(|command| command.write == write);
        let segments = |job: &Job| job.transfer.as_ref().map_or(0, |t| t.segments.len());
        for job in self.jobs.iter().filter(|job| chosen(job)) {
            let (domid, mut position) = (job.device.domid, job.position);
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

    fn transfer(&mut self, disk: &mut Disk) {
        let operation = |job: &Job| {
            let (command, transfer) = (job.command.as_ref().ok()?, job.transfer.as_ref()?);
            let range = job.position..job.position + transfer.bytes;
            Some(Operation { write: command.write, offset: transfer.offset, range })
        };
        let is_whole = |(operation, _): &(Operation, _)| {
            (operation.offset | operation.range.len() as u64).is_multiple_of(disk.sector_size())
        };
        let (whole, partial): (Vec<_>, Vec<_>) =
            self.jobs.iter_mut().filter_map(|job| Some((operation(job)?, job))).partition(is_whole);
        let (operations, jobs): (Vec<_>, Vec<_>) = whole.into_iter().unzip();
        let results = self.queue.run(&disk.file, &mut self.buffer, &operations);
        jobs.into_iter().zip(results).for_each(|(job, succeeded)| job.fail_unless(succeeded));
        // Two of these may share one of the disk's sectors, so each has the disk to itself.
        for (Operation { write, offset, range }, job) in partial {
            let data = &mut self.buffer[range];
            let result =
                if write { disk.write_part(offset, data) } else { disk.read_part(offset, data) };
            job.fail_unless(result.is_ok());
        }
    }

    /// Empties the drive's cache, once, if any job has written. Linux sends no flush to a drive
    /// that has no volatile cache.
    fn flush(&mut self, disk: &mut Disk) {
        let mut flushed = None;
        for job in self.jobs.iter_mut().filter(|job| job.has(|command| command.write)) {
            job.fail_unless(*flushed.get_or_insert_with(|| disk.flush().is_ok()));
        }
    }
}
