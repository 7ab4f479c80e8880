//! One connection, from its handshake to its close. The peer is not trusted.

use std::convert::Infallible;
use std::io;
use std::rc::Rc;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use xoar_api::{Caller, Error, ErrorKind, Role};

use crate::peers::{Peer, Socket, Stage, capacity};
use crate::request::{Server, Session};
use crate::tls::Tls;

/// hyper holds at most this much of what a peer sends. A longer head gets its bare status 431.
const BUFFER_BYTES: usize = 32 << 10;

pub async fn run(server: Rc<Server>, tls: Rc<Tls>, peer: Rc<Peer>) {
    // A connection that breaks is its peer's concern.
    if peer.await_hello().await.is_ok() {
        let _last_session = converse(server, &tls, &peer).await;
        peer.linger().await;
    }
}

/// Returns the session, whose end lets any work begin that was to wait for the close.
async fn converse(server: Rc<Server>, tls: &Tls, peer: &Rc<Peer>) -> io::Result<Rc<Session>> {
    let stream = tls.acceptor().accept(Socket::new(peer.clone())).await?;
    let caller = tls.identify(stream.get_ref().1).ok_or(io::ErrorKind::InvalidData)?;
    // A client that is refused stays a stranger, so it takes no place from those who are admitted.
    let refusal = admit(&server, &caller).err();
    if refusal.is_none() {
        peer.set_role(caller.role);
    }
    peer.enter(Stage::Waiting);

    let session = Rc::new(Session::new(server, peer.clone(), caller, refusal));
    let answer = service_fn(|request| {
        let session = session.clone();
        async move { Ok::<_, Infallible>(session.answer(request).await) }
    });
    let _ = http1::Builder::new()
        .half_close(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .max_buf_size(BUFFER_BYTES)
        .header_read_timeout(None)
        .writev(true)
        .serve_connection(TokioIo::new(stream), answer)
        .await;
    Ok(session)
}

fn admit(server: &Server, caller: &Caller) -> Result<(), Error> {
    server.service().admit(caller)?;
    let role = Some(caller.role);
    if caller.role != Role::Admin && server.peers().is_full(role) {
        let why = format!("{} have their {} connections", caller.role.clients(), capacity(role));
        return Err(ErrorKind::TooMany.because(why));
    }
    Ok(())
}
