//! A manifest's rules, a guest's frames at NetBack's guard, and all that a Gate reads.

use std::net::Ipv4Addr;
use std::time::Duration;

use gate::dns::{self, Answer, Query};
use gate::inspection::{Finding, Flaw, Inspection};
use manifest::{Peer, Rule, Rules, Sighting, Tally};
use netback::frame::Ip;
use netback::guard::{Guard, Passage};

fn has(bytes: &[u8], part: &[u8]) -> bool {
    part.is_empty() || bytes.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part))
}

/// A rule means the same once it is written again, and is as wide as `any` only if it says so.
pub fn rules(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(rule) = text.parse::<Rule>() {
        let written = rule.to_string();
        assert_eq!(written.parse().as_ref(), Ok(&rule));
        assert!(written.bytes().all(|byte| byte.is_ascii_graphic()));
        match rule.peer() {
            Peer::Any => assert!(has(input, b"any")),
            Peer::Network(_, 0) => assert!(has(input, b"/0")),
            Peer::Below(parent) => assert!(has(input, format!("*.{parent}").as_bytes())),
            _ => {}
        }
        assert!(!written.ends_with(":any") || has(input, b"any") || has(input, b"65535"));
    }
    if let Ok(rules) = text.parse::<Rules>() {
        assert_eq!(rules.iter().count(), rules.lines().lines().count());
    }
    let (mut tally, mut report) = (Tally::default(), String::new());
    Sighting::all_in(&text).for_each(|(sighting, count)| tally.add(sighting, count));
    tally.append_to(&mut report);
    assert_eq!(Sighting::all_in(&report).count(), report.split_whitespace().count());
}

pub fn rule_seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "tcp:*.example.org:443",
        "in: udp :192.0.2.0/24:8000-8099",
        "any:[2001:db8::]/32",
        "tcp:[::/0]:any",
        "icmp:any tcp:db:5432",
        "2,refused,out,tls,a.test,443 1,allowed,in,ip-47,::1,0",
    ];
    seeds.map(Vec::from).into()
}

/// No frame that a router would forward passes, unless it is for the one address that has a rule.
pub fn guard(input: &[u8]) {
    let (frame, now) = (crate::input::split::<2>(input).1, Duration::ZERO);
    let mut guard = Guard::new("any:10.0.0.1 tcp:a.test:80".parse().unwrap());
    guard.incoming(frame, now);
    guard.lets_gate_send(frame);
    if let (Passage::Open, Some(ip)) = (guard.outgoing(frame, now, |_| true), Ip::parse(frame)) {
        let to = ip.destination.to_string();
        let is_local =
            ["224.0.0.", "ff02:", "fe8", "fe9", "fea", "feb"].iter().any(|it| to.starts_with(it));
        assert!(is_local || ["10.0.0.1", "255.255.255.255"].contains(&&*to), "{to}");
    }
}

/// The Gate's own query for a name is the guest's, and its answer is to that query.
pub fn dns(input: &[u8]) {
    let id = u16::from_be_bytes(crate::input::split(input).0);
    if let Some(answer) = Answer::parse(input, id, "a.example.org") {
        assert!(answer.addresses.iter().all(|address| has(input, &address.octets())));
        assert_eq!(Answer::parse(input, !id, "a.example.org"), None);
    }
    let Some(query) = Query::parse(input) else { return };
    let answer = query.answer(Some(Ipv4Addr::LOCALHOST));
    assert!(answer.len() <= 512 && Query::parse(&answer).is_none());
    if manifest::is_name(&query.name) {
        let own = dns::query(id, &query.name);
        assert!(own[12..own.len() - 4].eq_ignore_ascii_case(&input[12..own.len() - 4]));
        let found = Answer::parse(&answer, id, &query.name);
        assert!(found.is_none_or(|it| it.addresses == [Ipv4Addr::LOCALHOST]));
    }
}

pub fn dns_seeds() -> Vec<Vec<u8>> {
    let query = dns::query(7, "a.example.org");
    vec![Query::parse(&query).unwrap().answer(Some(Ipv4Addr::LOCALHOST)), query]
}

/// Reads a whole stream. No finding depends on bytes that have not come yet, so it does not matter
/// how the guest cuts its stream into segments.
fn findings(port: u16, mut stream: &[u8]) -> Vec<Finding> {
    let (mut inspection, mut all) = (Inspection::on(port), Vec::new());
    while let (before, Ok(finding)) = (inspection, inspection.read(stream)) {
        assert!(finding.bytes > 0);
        let taken = stream.len().min(finding.bytes.try_into().unwrap());
        for cut in [taken / 3, taken / 2, taken.saturating_sub(1), taken] {
            let early = before.clone().read(&stream[..cut]);
            assert!(
                early.as_ref() == Ok(&finding) || early == Err(Flaw::Incomplete) && cut < taken
            );
        }
        all.push(finding);
        stream = &stream[taken..];
        if stream.is_empty() {
            break;
        }
    }
    all
}

pub fn tls(input: &[u8]) {
    findings(443, input);
}

pub fn tls_seeds() -> Vec<Vec<u8>> {
    let extensions = b"\0\x14\0\0\0\x0b\0\x09\0\0\x06a.test\0\x17\0\x01\0";
    let hello =
        [&[1, 0, 0, 63, 3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], extensions].concat();
    let record = |part: &[u8]| [&[22, 3, 1, 0, part.len() as u8], part].concat();
    let seeds = vec![record(&hello), hello.chunks(20).flat_map(record).collect()];
    assert!(seeds.iter().all(|seed| findings(443, seed)[0].name.as_deref() == Some(b"a.test")));
    seeds
}

pub fn http(input: &[u8]) {
    for name in findings(80, input).into_iter().filter_map(|finding| finding.name) {
        assert!(has(input, &name));
    }
}

pub fn http_seeds() -> Vec<Vec<u8>> {
    let stream =
        b"POST http://a.test:80/ HTTP/1.1\r\nHost: a.test:80\r\nContent-Length: 2\r\n\r\nab\
        PUT / HTTP/1.1\r\nhost:b.test\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n\
        GET / HTTP/1.0\r\nHost: c.test\r\n\r\n";
    assert_eq!(findings(80, stream).len(), 7);
    vec![stream.into()]
}
