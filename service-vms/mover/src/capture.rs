//! Writes a stopped domain as an ELF core, and has Xen record that file's hash.

use alloc::{vec, vec::Vec};
use core::ops::Range;

use age_stream::Encryptor;
use mover_protocol::{Error, WINDOW_SIZE};
use sha2::{Digest, Sha256};
use xen_abi::{PAGE_SIZE, sys};
use xl_stream::FRAME_KIND;

use crate::subject::Subject;
use crate::{Hypervisor, core_file};

/// So many frames are read in one go.
const STEP: usize = WINDOW_SIZE / PAGE_SIZE;

pub struct Capture<H: Hypervisor> {
    /// The length of the encrypted file.
    pub bytes: u64,
    memory: Memory<H>,
    /// The pages that were read ahead, with the last first.
    copied: Vec<Vec<u8>>,
    out: Encryptor,
    /// It is taken when the file has ended.
    hash: Option<Sha256>,
}

struct Memory<H: Hypervisor> {
    domain: Subject<H>,
    /// The frames that are left, with the last run first.
    runs: Vec<Range<u64>>,
    buffer: Vec<u8>,
}

impl<H: Hypervisor> Capture<H> {
    pub fn new(domain: Subject<H>, mut out: Encryptor, copy_first: bool) -> Result<Self, Error> {
        let mut runs = Vec::<Range<u64>>::new();
        domain.find_memory(0, |run| {
            let is_full = runs.len() == core_file::MAX_RUNS;
            match runs.last_mut() {
                // Where there are too many runs, the holes between the rest become zeros.
                Some(last) if last.end == run.start || is_full => last.end = run.end,
                _ => runs.push(run),
            }
            Ok(())
        })?;
        let head = core_file::head(&runs, &domain.state(sys::XOAR_RECORD_context)?);
        let frames: u64 = runs.iter().map(|run| run.end - run.start).sum();
        let bytes = out.file_size(head.len() as u64 + frames * PAGE_SIZE as u64);
        out.write(&head);
        runs.reverse();
        let (mut memory, mut copied) =
            (Memory { domain, runs, buffer: vec![0; WINDOW_SIZE] }, Vec::new());
        if copy_first {
            while let Some(pages) = memory.next()? {
                copied.push(pages);
            }
            copied.reverse();
            memory.domain.note(sys::XOAR_MOVE_release, [0; 32])?;
        }
        Ok(Self { bytes, memory, copied, out, hash: Some(Sha256::new_with_prefix(head)) })
    }

    /// Returns no bytes at the file's end.
    pub fn read(&mut self) -> Result<&[u8], Error> {
        while self.out.ready() < WINDOW_SIZE
            && let Some(mut hash) = self.hash.take()
        {
            if let Some(pages) =
                self.copied.pop().map_or_else(|| self.memory.next(), |it| Ok(Some(it)))?
            {
                hash.update(&pages);
                self.out.write(&pages);
                self.hash = Some(hash);
            } else {
                // The last chunk leaves only after the record, so no whole file lacks one.
                self.memory.domain.note(sys::XOAR_MOVE_done, hash.finalize().into())?;
                self.out.finish();
            }
        }
        Ok(self.out.take(WINDOW_SIZE))
    }
}

impl<H: Hypervisor> Memory<H> {
    fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Some(run) = self.runs.last_mut() else { return Ok(None) };
        let mut frames = Vec::from_iter(run.take(STEP));
        self.runs.pop_if(|run| run.is_empty());
        let copied = self.domain.xen.copy_out(self.domain.id, &mut frames, &mut self.buffer)?;
        let (mut copied, mut pages) = (copied.chunks(PAGE_SIZE), Vec::new());
        pages.try_reserve_exact(frames.len() * PAGE_SIZE).map_err(|_| Error::TooSparse)?;
        for frame in frames {
            let page = (frame & FRAME_KIND == 0).then(|| copied.next()).flatten();
            pages.extend_from_slice(page.unwrap_or(&[0; PAGE_SIZE]));
        }
        Ok(Some(pages))
    }
}
