//! The Toolstack's side of the channel. It trusts the Builder.

use core::fmt;
use core::time::Duration;

use service_channel::Transport;
use xen_abi::DomId;

use crate::{ANSWER, ANSWERED, Answer, Error, POSTED, Part, REQUEST, Request, WINDOW};

/// The Builder serves one Toolstack at a time, and its watchdog bounds each build.
const PATIENCE_SECONDS: u32 = 600;

#[derive(Debug, PartialEq, Eq)]
pub enum ClientError<E> {
    /// No domain is left, except that after [`Error::Interrupted`] a whole, paused guest may be.
    Refused(Error),
    Silent,
    Protocol,
    Transport(E),
}

impl<E: fmt::Display> fmt::Display for ClientError<E> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Refused(error) => error.fmt(f),
            Self::Silent => f.write_str("the Builder does not answer; see `xoar service status`"),
            Self::Protocol => {
                f.write_str("the Builder's answer makes no sense; build the host image again")
            }
            Self::Transport(error) => write!(f, "cannot reach the Builder: {error}"),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> core::error::Error for ClientError<E> {}

pub struct Client<T>(pub T);

impl<T: Transport> Client<T> {
    /// Has a domain built, and returns its id.
    ///
    /// `supply(part, offset, size, write)` passes exactly that range of an image to `write`, in
    /// any number of pieces. The Builder asks for the kernel's headers, then for its notes, which
    /// may lie anywhere, then for its segments in order, and last for the module from its start.
    pub fn build(
        &mut self,
        mut request: Request,
        mut supply: impl FnMut(Part, u64, usize, &mut dyn FnMut(&[u8])) -> Result<(), T::Error>,
    ) -> Result<DomId, ClientError<T::Error>> {
        loop {
            match self.exchange(request)? {
                Answer::Built(domid) => return Ok(domid),
                Answer::Refused(error) => return Err(ClientError::Refused(error)),
                Answer::Need { part, offset, size } => {
                    let mut end = WINDOW;
                    let supplied = supply(part, offset, size, &mut |piece| {
                        self.0.write(end, piece);
                        end += piece.len();
                    });
                    if supplied.is_err() || end != WINDOW + size {
                        self.abort()?;
                        supplied.map_err(ClientError::Transport)?;
                        return Err(ClientError::Refused(Error::Truncated));
                    }
                    request = Request::Data;
                }
            }
        }
    }

    /// Makes the Builder destroy what it has begun on this channel, as any unexpected message does.
    pub fn abort(&mut self) -> Result<(), ClientError<T::Error>> {
        self.post(&[0; 4]).map(drop)
    }

    fn exchange(&mut self, request: Request) -> Result<Answer, ClientError<T::Error>> {
        self.post(request.encode(&mut [0; _]).map_err(ClientError::Refused)?)
    }

    fn post(&mut self, message: &[u8]) -> Result<Answer, ClientError<T::Error>> {
        self.0.write(REQUEST, message);
        let number = self.0.load(POSTED).wrapping_add(1);
        self.0.store(POSTED, number);
        self.0.notify().map_err(ClientError::Transport)?;
        for _ in 0..PATIENCE_SECONDS {
            if self.0.load(ANSWERED) == number {
                let mut answer = [0; _];
                self.0.read(ANSWER, &mut answer);
                return Answer::decode(&answer).ok_or(ClientError::Protocol);
            }
            self.0.wait(Duration::from_secs(1)).map_err(ClientError::Transport)?;
        }
        Err(ClientError::Silent)
    }
}
