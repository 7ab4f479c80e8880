//! What rules mean, and that a mistyped one means nothing.

use manifest::Direction::{In, Out};
use manifest::Protocol::{Icmp, Tcp, Udp};
use manifest::*;

fn rules(text: &str) -> Rules {
    text.parse().unwrap()
}

#[test]
fn every_spelling_of_a_rule_has_one_text() {
    for (written, text) in [
        (" OUT : TCP : Git.Example.ORG. : 443 ", "tcp:git.example.org:443"),
        ("tcp:*.example.org:1-65535", "tcp:*.example.org:any"),
        ("in:udp:192.0.2.7/32:53-53", "in:udp:192.0.2.7:53"),
        ("tcp:[2001:DB8:0::/32]:80 - 90", "tcp:[2001:db8::]/32:80-90"),
        ("icmp:[::1]", "icmp:[::1]"),
        ("in:any:any", "in:any:any"),
    ] {
        assert_eq!(written.parse::<Rule>().unwrap().to_string(), text);
        assert_eq!(text.parse::<Rule>(), written.parse());
    }
    assert_eq!(rules("udp:any:1 icmp:any udp:any:1").lines(), "icmp:any\nudp:any:1\n");
}

#[test]
fn a_mistyped_rule_is_refused_with_its_cause() {
    for (rule, cause) in [
        ("", "no protocol and peer"),
        ("in:tcp", "no protocol and peer"),
        ("example.org:443", "`example.org` is no protocol"),
        ("inn:tcp:any:22", "`inn` is no protocol"),
        ("tpc:example.org:443", "`tpc` is no protocol"),
        ("tcp:example.org", "no port"),
        ("tcp:example.org:", "no port"),
        ("tcp::443", "no host's name"),
        ("tcp:example.org:0", "no port or range"),
        ("tcp:example.org:65536", "no port or range"),
        ("tcp:example.org:443-80", "no port or range"),
        ("tcp:example.org:443-", "no port or range"),
        ("tcp:example.org:80,443", "no port or range"),
        ("tcp:example.org:080", "no port or range"),
        ("tcp:example.org:*", "no port or range"),
        ("tcp:a.org:80 tcp:b.org:80", "too many colons"),
        ("tcp:2001:db8::1:80", "too many colons"),
        ("tcp:192.0.2:80", "no address"),
        ("tcp:192.0.2.256:80", "no address"),
        ("tcp:192.0.02.1:80", "no address"),
        ("tcp:192.0.2.*:80", "no pattern"),
        ("tcp:192.0.2.0/2:80", "not where a network of /2 starts"),
        ("tcp:192.0.2.7/24:80", "not where a network of /24 starts"),
        ("tcp:192.0.2.0/:80", "no prefix length"),
        ("tcp:192.0.2.0/33:80", "no prefix length"),
        ("tcp:0.0.0.0:80", "all zeros"),
        ("tcp:[::1:80", "no address"),
        ("tcp:example.org/path:80", "no address"),
        ("tcp:*:443", "no pattern"),
        ("tcp:*.org:443", "no pattern"),
        ("tcp:*example.org:443", "no pattern"),
        ("tcp:example.*:443", "no pattern"),
        ("tcp:exämple.org:443", "no host's name"),
        ("tcp:example..org:443", "no host's name"),
        ("any:192.0.2.7:443", "only tcp and udp have ports"),
        ("udp:example.org:53", "only outgoing tcp"),
        ("in:tcp:all:22", "only outgoing tcp"),
    ] {
        let error = rule.parse::<Rule>().expect_err(rule).to_string();
        assert!(error.contains(cause), "{rule}: {error}");
    }
}

#[test]
fn an_address_rule_covers_its_direction_protocol_network_and_ports_alone() {
    let rules = rules("tcp:192.0.2.0/25:80-81 in:udp:[2001:db8::]/32:53 icmp:0.0.0.0/0");
    for (direction, protocol, peer, port, is_allowed) in [
        (Out, Tcp, "192.0.2.127", 81, true),
        (Out, Tcp, "192.0.2.128", 81, false),
        (Out, Tcp, "192.0.2.1", 82, false),
        (Out, Udp, "192.0.2.1", 80, false),
        (In, Tcp, "192.0.2.1", 80, false),
        (Out, Tcp, "c000:201::", 80, false),
        (Out, Tcp, "::ffff:192.0.2.1", 80, false),
        (In, Udp, "2001:db8:ffff::1", 53, true),
        (In, Udp, "2001:db9::1", 53, false),
        (Out, Icmp, "8.8.8.8", 0, true),
        (Out, Icmp, "2001:db8::1", 0, false),
    ] {
        let found = rules.allows(direction, protocol, peer.parse().unwrap(), port);
        assert_eq!(found, is_allowed, "{direction:?} {protocol:?} {peer} {port}");
    }
}

#[test]
fn a_pattern_covers_only_the_names_below_its_domain() {
    let rules = rules("tcp:*.example.org:443 tcp:db.test:5432 tcp:any:22");
    for name in ["a.example.org", "a.b.example.org"] {
        assert!(rules.allows_name(name, 443) && !rules.allows_name(name, 5432));
    }
    for name in ["example.org", ".example.org", "badexample.org", "a.example.org.evil", "a.db.test"]
    {
        assert!(!rules.mentions_name(name), "{name}");
    }
    assert!(!rules.allows_name("db.test", 22) && !rules.has_names_on(22));
}

#[test]
fn a_manifest_is_bounded() {
    let mut all = Rules::default();
    let added = (1..).map(|port| all.add(format!("tcp:any:{port}").parse().unwrap()));
    assert_eq!(added.take_while(Result::is_ok).count(), MAX_RULES);
    assert_eq!(all.to_string().parse(), Ok(all));
}

#[test]
fn a_tally_loses_no_count_and_stays_small() {
    let (mut tally, mut seen) = (Tally::default(), Vec::new());
    for port in 0..1000 {
        let (carrier, peer) = (Carrier::Dns, Party::named(b"a b,\x1b[c.example.org"));
        tally.add(Sighting { verdict: Verdict::Refused, direction: Out, carrier, peer, port }, 2);
    }
    while !tally.is_empty() {
        let mut text = String::new();
        tally.append_to(&mut text);
        assert!(text.len() <= node::TRAFFIC_BYTES);
        seen.extend(Sighting::all_in(&text));
    }
    assert_eq!((seen.len(), seen.iter().map(|it| it.1).sum()), (49, 2000));
    assert_eq!(seen[1].0.peer.to_string(), "a?b???c.example.org");
}
