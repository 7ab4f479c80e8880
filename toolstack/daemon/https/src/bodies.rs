//! Carries bodies between hyper, which waits for nobody, and a request's thread, which may block.
//! The peer is not trusted, so only a bounded part of a body is ever in memory.

use std::collections::VecDeque;
use std::io::{self, Cursor, Read};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Body as _, Buf, Bytes, Frame, Incoming, SizeHint};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;
use xoar_api::body::Body;

use crate::peers::{IDLE, Peer, Stage};

/// A body up to this size is received before its request gets a thread.
const SMALL_BODY: u64 = 8 << 10;
/// A large body goes to its thread in batches of so many frames, since each handover is dear.
const FRAMES: usize = 32;
/// A batch waits this long for more frames.
const GATHERING: Duration = Duration::from_millis(50);
/// So many batches wait for the thread.
const BATCHES: usize = 2;
/// This much of an unwanted body is read, so that its sender gets to see the refusal. One that has
/// waited for `100 Continue` listens while it sends, and is refused at once.
const MAX_DISCARDED: u64 = 1 << 30;

/// A request's body, as its thread gets it.
pub struct Received {
    length: Option<u64>,
    start: Vec<u8>,
    rest: Option<Rest>,
}

/// The part of a body that had not arrived when its request was queued.
struct Rest {
    /// Tells the connection that the body is read. A client may be waiting for `100 Continue`.
    wanted: Option<oneshot::Sender<()>>,
    /// An empty frame marks the end.
    frames: mpsc::Receiver<Vec<Bytes>>,
    batch: VecDeque<Bytes>,
}

impl Received {
    /// Waits for a small body. For any other, it also returns the task that reads the rest.
    pub async fn begin(
        peer: &Rc<Peer>,
        mut body: Incoming,
        expects_continue: bool,
    ) -> hyper::Result<(Self, Option<JoinHandle<()>>)> {
        let (length, mut start) = (body.size_hint().exact(), Vec::new());
        while !expects_continue && length.unwrap_or(start.len() as u64) <= SMALL_BODY {
            match body.frame().await.transpose()? {
                Some(frame) => start.extend(frame.into_data().unwrap_or_default()),
                None => {
                    return Ok((
                        Self { length: Some(start.len() as u64), start, rest: None },
                        None,
                    ));
                }
            }
        }
        let ((wanted, is_wanted), (sender, frames)) = (oneshot::channel(), mpsc::channel(BATCHES));
        let peer = peer.clone();
        let task = spawn_local(async move {
            if is_wanted.await.is_ok() || !expects_continue {
                let most = if expects_continue { 0 } else { MAX_DISCARDED };
                forward(&peer, body, sender, most).await;
            }
        });
        let rest = Rest { wanted: Some(wanted), frames, batch: VecDeque::new() };
        Ok((Self { length, start, rest: Some(rest) }, Some(task)))
    }

    pub fn is_complete(&self) -> bool {
        self.rest.is_none()
    }

    /// Reading the result may block, so only a request's own thread may do so.
    pub fn into_body(self) -> Body {
        let (length, start) = (self.length, Cursor::new(self.start));
        match self.rest {
            Some(rest) => Body { length, bytes: Box::new(Read::chain(start, rest)) },
            None => Body { length, bytes: Box::new(start) },
        }
    }
}

/// Passes frames on for as long as the thread wants them, and discards `most` of the rest.
async fn forward(peer: &Peer, mut body: Incoming, to: mpsc::Sender<Vec<Bytes>>, most: u64) {
    let mut discarded = 0;
    while !to.is_closed() || discarded + body.size_hint().lower() <= most {
        let mut batch = Vec::new();
        let Ok(Ok(())) = timeout(IDLE, gather(&mut body, &mut batch, 1)).await else { return };
        let more = timeout(GATHERING, gather(&mut body, &mut batch, FRAMES)).await;
        let is_last = matches!(more, Ok(Err(_))) || batch.last().is_some_and(Bytes::is_empty);
        if let Err(unwanted) = to.send(batch).await {
            discarded += unwanted.0.iter().map(|frame| frame.len() as u64).sum::<u64>();
            peer.enter(Stage::Waiting);
        }
        if is_last {
            return;
        }
    }
}

/// Adds frames until `batch` has `count`, or else the empty one that marks the end.
async fn gather(body: &mut Incoming, batch: &mut Vec<Bytes>, count: usize) -> hyper::Result<()> {
    while batch.len() < count && !batch.last().is_some_and(Bytes::is_empty) {
        match body.frame().await.transpose()? {
            Some(frame) => batch.extend(frame.into_data().ok().filter(|data| !data.is_empty())),
            None => batch.push(Bytes::new()),
        }
    }
    Ok(())
}

impl Read for Rest {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wanted.take().map(|wanted| wanted.send(()));
        if self.batch.is_empty() {
            self.batch = self.frames.blocking_recv().unwrap_or_default().into();
        }
        let ended = || io::Error::other("the connection ended before the body did");
        let frame = self.batch.front_mut().ok_or_else(ended)?;
        let count = frame.len().min(buffer.len());
        frame.copy_to_slice(&mut buffer[..count]);
        self.batch.pop_front_if(|frame| count > 0 && frame.is_empty());
        Ok(count)
    }
}

/// An answer's body.
pub enum Outgoing {
    Whole(Option<Bytes>),
    /// A thread is still producing it.
    Pieces {
        length: Option<u64>,
        pieces: mpsc::Receiver<io::Result<Vec<u8>>>,
        peer: Rc<Peer>,
    },
}

impl hyper::body::Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Self::Whole(bytes) => Poll::Ready(bytes.take().map(|bytes| Ok(Frame::data(bytes)))),
            Self::Pieces { pieces, .. } => pieces.poll_recv(cx).map_ok(|it| Frame::data(it.into())),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Self::Pieces { length, .. } => length.map(SizeHint::with_exact).unwrap_or_default(),
        }
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        if let Self::Pieces { peer, .. } = self {
            peer.enter(Stage::Waiting);
        }
    }
}
