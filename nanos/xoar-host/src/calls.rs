//! Carries out one forwarded call with Linux's own.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use private_protocol::call::{
    Answer, Call, Descriptor, Interest, MAX_DATA, MAX_DESCRIPTORS, Mode, Seek, Status,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, OFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, SocketFlags};
use rustix::stdio::{stdin, stdout};

use crate::sockets;

/// The descriptors of one session. Dropping it closes them.
#[derive(Default)]
pub struct Descriptors(BTreeMap<Descriptor, Open>);

enum Open {
    File(OwnedFd),
    /// The standard input and output, which other processes share, and which therefore block.
    Ui,
}

/// A poll has ended because one of the caller's own files is readable.
#[derive(Debug)]
pub struct Interrupted;

impl Descriptors {
    /// `data` came with the call, and `read` gets what goes with the answer. A poll also watches `own`.
    pub fn serve(
        &mut self,
        call: &Call,
        data: &[u8],
        read: &mut Vec<u8>,
        own: &[BorrowedFd],
    ) -> Result<Answer, Interrupted> {
        read.clear();
        let outcome = match call {
            Call::Poll { wanted, wait_ms } => self.poll(wanted, *wait_ms, own).transpose(),
            _ => Some(self.carry_out(call, data, read)),
        };
        Ok(outcome.ok_or(Interrupted)?.unwrap_or_else(|error| {
            read.clear();
            Answer::Failed(error.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error()) as u16)
        }))
    }

    fn carry_out(&mut self, call: &Call, data: &[u8], read: &mut Vec<u8>) -> io::Result<Answer> {
        let done = |()| Answer::Done;
        Ok(match *call {
            Call::Null | Call::Poll { .. } => Answer::Done,
            Call::Open(fd, path, mode) => self.add(fd, |_| Ok(Open::File(open(path, mode)?)))?,
            Call::OpenUi(fd) => self.add(fd, |_| Ok(Open::Ui))?,
            Call::Listen(fd, address) => {
                self.add(fd, |_| sockets::listen(address).map(Open::File))?
            }
            Call::Connect(fd, address) => {
                self.add(fd, |_| sockets::connect(address).map(Open::File))?
            }
            Call::Accept { new, listener } => self.add(new, |all| {
                let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
                Ok(Open::File(net::accept_with(all.get(listener, Interest::Read)?, flags)?))
            })?,
            Call::Close(fd) => self.0.remove(&fd).map(drop).map(done).ok_or(Errno::BADF)?,
            Call::Read(fd, most) => {
                let file = self.get(fd, Interest::Read)?;
                if matches!(self.0[&fd], Open::Ui) {
                    let files = &mut [PollFd::new(&file, PollFlags::IN)];
                    (poll(files, Some(&Timespec::default()))? > 0)
                        .then_some(())
                        .ok_or(Errno::AGAIN)?;
                }
                read.resize(MAX_DATA.min(most as usize), 0);
                let count = retry_on_intr(|| rustix::io::read(file, &mut read[..]))?;
                read.truncate(count);
                Answer::Data
            }
            Call::Write(fd) => {
                let file = self.get(fd, Interest::Write)?;
                Answer::Written(retry_on_intr(|| rustix::io::write(file, data))? as u32)
            }
            Call::Seek(fd, to) => {
                let to = match to {
                    Seek::Start(offset) => SeekFrom::Start(offset),
                    Seek::Current(by) => SeekFrom::Current(by),
                    Seek::End(by) => SeekFrom::End(by),
                };
                Answer::Offset(fs::seek(self.get(fd, Interest::Read)?, to)?)
            }
            Call::Sync(fd) => fs::fsync(self.get(fd, Interest::Write)?).map(done)?,
            Call::Shutdown(fd) => {
                net::shutdown(self.get(fd, Interest::Write)?, net::Shutdown::Write).map(done)?
            }
            Call::Fstat(fd) => status(fs::fstat(self.get(fd, Interest::Read)?)?),
            Call::Stat(path) => status(fs::stat(path)?),
            Call::Unlink(path) => match fs::unlink(path) {
                Err(Errno::ISDIR) => fs::rmdir(path),
                other => other,
            }
            .map(done)?,
            Call::Mkdir(path) => fs::mkdir(path, fs::Mode::RWXU).map(done)?,
            Call::Rename(from, to) => fs::rename(from, to).map(done)?,
        })
    }

    fn add(
        &mut self,
        fd: Descriptor,
        open: impl FnOnce(&Self) -> io::Result<Open>,
    ) -> io::Result<Answer> {
        if usize::from(fd) >= MAX_DESCRIPTORS || self.0.contains_key(&fd) {
            return Err(Errno::BADF.into());
        }
        let open = open(self)?;
        self.0.insert(fd, open);
        Ok(Answer::Opened(fd))
    }

    fn get(&self, fd: Descriptor, interest: Interest) -> Result<BorrowedFd<'_>, Errno> {
        Ok(match (self.0.get(&fd).ok_or(Errno::BADF)?, interest) {
            (Open::File(file), _) => file.as_fd(),
            (Open::Ui, Interest::Read) => stdin(),
            (Open::Ui, Interest::Write) => stdout(),
        })
    }

    /// Returns `None` if only one of `own` has ended the wait.
    fn poll(
        &self,
        wanted: &[(Descriptor, Interest)],
        wait_ms: Option<u32>,
        own: &[BorrowedFd],
    ) -> io::Result<Option<Answer>> {
        let mut files = Vec::new();
        for &(fd, interest) in wanted {
            let flags = if interest == Interest::Read { PollFlags::IN } else { PollFlags::OUT };
            files.push(PollFd::from_borrowed_fd(self.get(fd, interest)?, flags));
        }
        files.extend(own.iter().map(|file| PollFd::new(file, PollFlags::IN)));
        let limit =
            wait_ms.and_then(|ms| Timespec::try_from(Duration::from_millis(ms.into())).ok());
        let count = retry_on_intr(|| poll(&mut files, limit.as_ref()))?;
        let ready = wanted.iter().zip(&files).filter(|(_, file)| !file.revents().is_empty());
        let ready = Vec::from_iter(ready.map(|((fd, _), _)| *fd));
        Ok((count == 0 || !ready.is_empty()).then_some(Answer::Ready(ready)))
    }
}

fn open(path: &str, mode: Mode) -> Result<OwnedFd, Errno> {
    let flags = match mode {
        Mode::Read => OFlags::RDONLY,
        Mode::Replace => OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC,
        Mode::Append => OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND,
        Mode::Update => OFlags::RDWR | OFlags::CREATE,
    };
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    fs::open(path, flags, fs::Mode::RUSR | fs::Mode::WUSR)
}

fn status(stat: fs::Stat) -> Answer {
    Answer::Status(Status { size: stat.st_size as u64, mode: stat.st_mode })
}
