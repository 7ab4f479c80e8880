//! The Gate with no hypervisor.

mod splices;
mod world;

use std::net::Ipv4Addr;
use std::sync::Arc;

use gate::inspection::{Flaw, Inspection, MAX_HEAD};
use smoltcp::socket::tcp::{RecvError, State};
use world::World;

const RULES: &str = "tcp:*.example.org:443 tcp:www.example.org:80 tcp:*.db.test:5432";

fn bytes(count: usize) -> Vec<u8> {
    (0..count).map(|at| (at % 251) as u8).collect()
}

fn hello(name: &str) -> Vec<u8> {
    #[allow(deprecated, reason = "ring has no post-quantum algorithms, but is light to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(rustls::RootCertStore::empty());
    let name = name.to_owned().try_into().unwrap();
    let mut client =
        rustls::ClientConnection::new(Arc::new(config.with_no_client_auth()), name).unwrap();
    let mut hello = Vec::new();
    client.write_tls(&mut hello).unwrap();
    hello
}

#[test]
fn both_directions_arrive_whole_over_a_network_that_loses_packets() {
    let mut world = World::new(RULES);
    let [guest, server] = world.call("a.db.test", 5432);
    world.loss = Some(37);
    for ends in [[server, guest], [guest, server]] {
        assert!(world.carry(ends, &bytes(1 << 20)) == bytes(1 << 20));
    }
}

#[test]
fn a_slow_reader_gets_the_end_of_a_stream_and_a_reset_is_no_end() {
    let mut world = World::new(RULES);
    let [guest, server] = world.call("a.db.test", 5432);
    world.socket(guest).close();
    let (sent, mut arrived) = (bytes(150 << 10), Vec::new());
    let mut rest = &sent[..];
    while !rest.is_empty() {
        rest = &rest[world.socket(server).send_slice(rest).unwrap()..];
        world.step();
    }
    world.socket(server).close();
    world.run(60);
    while world.socket(guest).may_recv() {
        arrived.extend(world.read(guest));
        world.step();
    }
    assert!(arrived == sent);
    assert_eq!(world.socket(guest).recv_slice(&mut [0]), Err(RecvError::Finished));

    let [guest, server] = world.call("a.db.test", 5432);
    world.socket(server).abort();
    world.run(1);
    assert_eq!(world.socket(guest).recv_slice(&mut [0]), Err(RecvError::InvalidState));
}

#[test]
fn tls_goes_on_only_with_an_allowed_name_in_its_hello() {
    let mut world = World::new(RULES);
    let (allowed, first) = (hello("git.example.org"), world.call("git.example.org", 443));
    assert_eq!(world.carry(first, &allowed[..50]), b"");
    assert_eq!(world.socket(first[1]).state(), State::Listen);
    assert_eq!(world.carry(first, &allowed[50..]), allowed);
    for refused in [hello("other.test"), hello("192.0.2.80"), b"SSH-2.0".into()] {
        let ends = world.call("git.example.org", 443);
        assert_eq!(world.carry(ends, &refused), b"");
        assert_eq!(ends.map(|end| world.socket(end).state()), [State::Closed, State::Listen]);
    }
    assert!(world.log().starts_with("1,refused,out,tls,other.test,443 2,refused,out,tls,,443 "));
}

#[test]
fn each_request_of_a_connection_is_checked() {
    let mut world = World::new(RULES);
    let ends = world.call("www.example.org", 80);
    let other = "GET / HTTP/1.1\r\nHost: other.test\r\n\r\n";
    let (start, size) = ("POST / HTTP/1.1\r\nHost: WWW.example.org:80\r\n", other.len());
    let allowed = format!(
        "{start}Content-Length: {size}\r\n\r\n{other}\
         {start}Transfer-Encoding: chunked\r\n\r\n{size:x}\r\n{other}\r\n0\r\n\r\n"
    );
    assert_eq!(world.carry(ends, allowed.as_bytes()), allowed.as_bytes());
    assert_eq!(world.carry(ends, other.as_bytes()), b"");
    assert!(world.log().starts_with("1,refused,out,http,other.test,80 "));
}

#[test]
fn a_request_that_a_server_could_read_in_another_way_is_malformed() {
    for head in [
        "GET / HTTP/1.0\r\n",
        "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n",
        "GET / HTTP/1.1\r\nHost: a.test\r\n b.test\r\n",
        "GET / HTTP/1.1\r\nHost: a.test\r\nHost : b.test\r\n",
        "GET / HTTP/1.1\r\nHost: a.test:x@b.test\r\n",
        "GET / HTTP/1.1\r\nHost: a.test\nX: y\r\n",
        "GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n",
        "GET http://a.test@b.test/ HTTP/1.1\r\nHost: a.test\r\n",
        "CONNECT b.test:80 HTTP/1.1\r\nHost: a.test\r\n",
        "PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n",
        "PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: +1\r\n",
        "PUT / HTTP/1.0\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n",
        "PRI * HTTP/2.0\r\n",
        &format!("GET /{}", "a".repeat(MAX_HEAD)),
    ] {
        let stream = format!("{head}\r\n");
        assert_eq!(Inspection::on(80).read(stream.as_bytes()), Err(Flaw::Malformed), "{head}");
    }
}

#[test]
fn an_allowed_name_does_not_lead_to_a_metadata_service_or_to_loopback() {
    let mut world = World::new(RULES);
    for (name, address) in [("a.db.test", [169, 254, 0, 9]), ("b.db.test", [127, 0, 0, 1])] {
        world.names.insert(name.into(), address.into());
        let [guest, _] = world.call(name, 5432);
        assert_eq!(world.socket(guest).state(), State::Closed);
        assert!(world.log().starts_with(&format!("1,unresolved,out,tcp,{name},5432 ")));
    }
    world.names.insert("c.db.test".into(), Ipv4Addr::new(192, 0, 2, 81));
    world.call("c.db.test", 5432);
    assert!(world.log().starts_with("1,unreachable,out,tcp,c.db.test,5432 "));
    assert_eq!(world.gate.log.refusals, 0);
}

#[test]
fn a_full_gate_refuses_at_once_and_has_room_again_when_connections_end() {
    let mut world = World::new(RULES);
    let all = Vec::from_iter((0..129).map(|_| world.call("a.db.test", 5432)));
    let is_open = |world: &mut World, [guest, _]: [_; 2]| world.socket(guest).is_open();
    assert_eq!(all.iter().filter(|ends| is_open(&mut world, **ends)).count(), 128);
    all[0].iter().for_each(|end| world.socket(*end).close());
    world.socket(all[1][0]).abort();
    world.run(1);
    for _ in 0..2 {
        let ends = world.call("a.db.test", 5432);
        assert!(is_open(&mut world, ends));
    }
}

#[test]
fn a_stand_in_from_an_earlier_gate_still_serves() {
    let rules = "tcp:*.example.org:443 tcp:db.test:5432";
    let (mut old, mut new) = (World::new(rules), World::new(rules));
    for (name, port, start) in
        [("a.example.org", 443, hello("a.example.org")), ("db.test", 5432, bytes(9))]
    {
        let ends = new.connect(old.look_up(name).unwrap(), port);
        assert_eq!(new.carry(ends, &start), start);
    }
}
