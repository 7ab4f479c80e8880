//! Takes one request through its queue to a thread, and its answer back. The client has shown a
//! certificate of the Toolstack's authority, and is trusted with nothing else.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, EXPECT, RETRY_AFTER};
use hyper::http::request::Parts;
use hyper::{Request, Response};
use rustix::process::setpriority_process;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use xoar_api::body::{Body, Call, Content, Reply};
use xoar_api::{Caller, Error, ErrorKind, MAX_HEAD_BYTES, Route, WARNING_HEADER};

use crate::bodies::{Outgoing, Received};
use crate::peers::{LINGER, Peer, Peers, Stage};
use crate::queues::{Position, Queue, Queues, Ticket};

/// How long a stream beyond the limit waits for a place. That of a client that has gone is freed
/// only when its long poll ends.
const STREAM_WAIT: Duration = Duration::from_secs(11);
/// An answer of this size may stay in memory, since no socket takes it at once.
const LARGE_ANSWER: usize = 16 << 10;

/// What answers the requests.
pub trait Service: Send + Sync {
    /// Refuses a client, or returns the warning for it. It must not block.
    fn admit(&self, caller: &Caller) -> Result<Option<String>, Error>;

    /// Is called in a thread of its own, for a client that has just been admitted.
    fn handle(&self, call: &mut Call, route: Route, body: Body) -> Result<Reply, Error>;
}

/// What all connections share.
pub struct Server {
    service: Arc<dyn Service>,
    peers: Rc<Peers>,
    queues: Queues,
    /// The priority of the Toolstack's other threads.
    niceness: i32,
}

impl Server {
    pub fn new(service: Arc<dyn Service>, niceness: i32) -> Self {
        Self { service, peers: Rc::default(), queues: Queues::default(), niceness }
    }

    pub fn service(&self) -> &dyn Service {
        &*self.service
    }

    pub fn peers(&self) -> &Rc<Peers> {
        &self.peers
    }
}

/// A connection whose client is known.
pub struct Session {
    server: Rc<Server>,
    peer: Rc<Peer>,
    caller: Caller,
    /// Why the client was not admitted when it connected.
    refusal: Option<Error>,
    /// The position of a request that was told to come again, which the next one takes.
    former: Cell<Option<Position>>,
    /// A thread waits for this to be dropped, as it is when the connection has closed.
    until_closed: Cell<Option<std::sync::mpsc::Sender<()>>>,
}

/// What a request's thread hands back.
struct Answer {
    content: Result<(&'static str, Produced), Error>,
    warning: Option<String>,
    /// Whether the connection ends with it.
    is_last: bool,
    until_closed: Option<std::sync::mpsc::Sender<()>>,
    /// The thread gives its ticket back, unless it goes on to produce pieces.
    ticket: Option<Ticket>,
}

enum Produced {
    Whole(Vec<u8>),
    Pieces(Option<u64>, mpsc::Receiver<io::Result<Vec<u8>>>),
}

impl Answer {
    fn refusal(error: Error, is_last: bool) -> Self {
        Self { content: Err(error), warning: None, is_last, until_closed: None, ticket: None }
    }
}

impl Session {
    pub fn new(server: Rc<Server>, peer: Rc<Peer>, caller: Caller, refusal: Option<Error>) -> Self {
        Self { server, peer, caller, refusal, former: None.into(), until_closed: None.into() }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Response<Outgoing> {
        let (head, body) = request.into_parts();
        if let Some(error) = self.refusal.clone().or(check_size(&head).err()) {
            return self.respond(Answer::refusal(error, true));
        }
        let expects_continue = head
            .headers
            .get(EXPECT)
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        let (body, reader) = match Received::begin(&self.peer, body, expects_continue).await {
            Ok(begun) => begun,
            Err(error) => {
                let error = ErrorKind::Invalid.because(format!("bad HTTP request: {error}"));
                return self.respond(Answer::refusal(error, true));
            }
        };
        let mut answer = self.serve(&head, body).await;
        let is_stream = |ticket: &Ticket| matches!(ticket.position().0, Queue::Stream(_));
        self.peer.swap_stream(answer.ticket.take().filter(is_stream));
        // Many clients read nothing until they have sent all of their body.
        if let Some(reader) = reader.filter(|_| !answer.is_last) {
            self.peer.enter(Stage::Waiting);
            let _ = reader.await;
        }
        self.respond(answer)
    }

    async fn serve(&self, head: &Parts, body: Received) -> Answer {
        let (service, caller) = (self.server.service.clone(), self.caller.clone());
        let route = match route(head) {
            Ok(route) => route,
            // A client that is not admitted is told nothing else.
            Err(error) => match service.admit(&caller) {
                Ok(_) => return Answer::refusal(error, false),
                Err(refusal) => return Answer::refusal(refusal, true),
            },
        };
        let queue = Queue::of(&caller, &route, body.is_complete());
        let Some(ticket) = self.await_turn(queue, head).await else {
            return Answer::refusal(queue.refusal(), false);
        };
        self.peer.enter(Stage::Served);
        let (niceness, (to, answer)) =
            (self.server.niceness + queue.niceness(), oneshot::channel());
        tokio::task::spawn_blocking(move || {
            let _ = setpriority_process(None, niceness);
            work(&*service, Call { caller, afterwards: None }, route, body, ticket, to);
        });
        let failed = |_| Answer::refusal(ErrorKind::Internal.because("the request failed"), true);
        answer.await.unwrap_or_else(failed)
    }

    /// Returns `None` if the request has waited for as long as its client allows.
    async fn await_turn(&self, queue: Queue, head: &Parts) -> Option<Ticket> {
        if let Some(ticket) = self.peer.swap_stream(None).filter(|it| it.position().0 == queue) {
            return Some(ticket);
        }
        self.peer.enter(Stage::Queued);
        let (ticket, turn) = self.server.queues.join(queue, self.former.take());
        let patience =
            if matches!(queue, Queue::Stream(_)) { Some(STREAM_WAIT) } else { patience(head) };
        if timeout(patience.unwrap_or(Duration::MAX), turn).await.is_err() {
            self.former.set(Some(ticket.position()));
            return None;
        }
        Some(ticket)
    }

    fn respond(&self, answer: Answer) -> Response<Outgoing> {
        self.until_closed.set(answer.until_closed);
        let mut response = Response::builder();
        if answer.is_last {
            response = response.header(CONNECTION, "close");
        }
        let (media_type, produced) = match answer.content {
            Ok(content) => {
                let warning = answer.warning.into_iter();
                response = warning.fold(response, |it, text| it.header(WARNING_HEADER, text));
                content
            }
            Err(error) => {
                response = response.status(error.kind.status());
                if error.kind == ErrorKind::TooMany {
                    response = response.header(RETRY_AFTER, "1");
                }
                (
                    "application/json",
                    Produced::Whole(serde_json::to_vec(&error).unwrap_or_default()),
                )
            }
        };
        let body = match produced {
            Produced::Whole(bytes) => {
                self.peer.enter(Stage::Waiting);
                if bytes.len() > LARGE_ANSWER {
                    self.server.peers.make_room(Some(self.caller.role));
                }
                self.peer.owe(bytes.len());
                Outgoing::Whole(Some(bytes.into()))
            }
            Produced::Pieces(length, pieces) => {
                self.peer.enter(Stage::Served);
                Outgoing::Pieces { length, pieces, peer: self.peer.clone() }
            }
        };
        let response = response.header(CONTENT_TYPE, media_type).body(body);
        response.expect("no status and no header comes from a client")
    }
}

/// Runs in the request's own thread.
fn work(
    service: &dyn Service,
    mut call: Call,
    route: Route,
    body: Received,
    ticket: Ticket,
    to: oneshot::Sender<Answer>,
) {
    // The certificate may have been revoked while the request waited.
    let warning = match service.admit(&call.caller) {
        Ok(warning) => warning,
        Err(error) => return drop(to.send(Answer::refusal(error, true))),
    };
    let reply = service.handle(&mut call, route, body.into_body());
    let (until_closed, closed) =
        call.afterwards.as_ref().map(|_| std::sync::mpsc::channel()).unzip();
    let send = |content, is_last: bool, ticket| {
        let is_last = is_last || until_closed.is_some();
        // The work goes on whether or not the client still listens.
        let _ = to.send(Answer { content, warning, is_last, until_closed, ticket });
    };
    match reply {
        Err(error) => send(Err(error), false, Some(ticket)),
        Ok(Reply { media_type, content: Content::Whole(bytes) }) => {
            send(Ok((media_type, Produced::Whole(bytes))), false, Some(ticket));
        }
        Ok(Reply { media_type, content: Content::Pieces { length, pieces } }) => {
            let (sender, receiver) = mpsc::channel(1);
            send(Ok((media_type, Produced::Pieces(length, receiver))), length.is_none(), None);
            // The source is dropped before the sender, so an export's volume is free at its end.
            for piece in pieces {
                let has_failed = piece.is_err();
                if sender.blocking_send(piece).is_err() || has_failed {
                    break;
                }
            }
        }
    }
    if let Some((work, closed)) = call.afterwards.zip(closed) {
        let _ = closed.recv_timeout(2 * LINGER);
        work();
    }
}

fn route(head: &Parts) -> Result<Route, Error> {
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    let mut route = Route::parse(head.method.as_str(), target)?;
    if let (Route::Events(query), Some(id)) = (&mut route, head.headers.get("last-event-id")) {
        query.after = Some(String::from_utf8_lossy(id.as_bytes()).into());
    }
    Ok(route)
}

/// Says how long the client would wait for its turn, from `Prefer: wait` of RFC 7240.
fn patience(head: &Parts) -> Option<Duration> {
    let mut values = head.headers.get_all("prefer").iter();
    let seconds =
        values.find_map(|it| it.to_str().ok()?.trim().strip_prefix("wait=")?.parse::<u32>().ok());
    seconds.map(|seconds| Duration::from_secs(seconds.into()))
}

/// hyper could check this too, but its refusal would not be in the API's one shape.
fn check_size(head: &Parts) -> Result<(), Error> {
    let line = format!("{} {} HTTP/1.1\r\n\r\n", head.method, head.uri).len();
    let headers =
        head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + ": \r\n".len());
    if line + headers.sum::<usize>() > MAX_HEAD_BYTES {
        let why = format!("the request's line and headers exceed {MAX_HEAD_BYTES} bytes");
        return Err(ErrorKind::TooLarge.because(why));
    }
    Ok(())
}
