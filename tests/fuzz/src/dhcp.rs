//! A DHCP reply from anyone on the management network.

use std::time::Duration;

use dhcp_client::message::{MessageType, Request, Sender};

const SENDER: Sender = Sender { mac: [2; 6], name: "host", exchange: 7 };

pub fn reply(input: &[u8]) {
    let Some(reply) = SENDER.read(input) else { return };
    assert!(Sender { exchange: 8, ..SENDER }.read(input).is_none());
    assert!(Sender { mac: [4; 6], ..SENDER }.read(input).is_none());
    if let Some((address, time)) = reply.lease {
        let ip = address.ip;
        assert!(
            !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast() || ip.is_broadcast())
        );
        assert!((1..=32).contains(&address.prefix) && time >= Duration::from_secs(20));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut reply = SENDER.write(Request::Discover);
    reply.truncate(240);
    reply[0] = 2;
    reply[16..20].copy_from_slice(&[192, 0, 2, 9]);
    // The kind, the server, the mask, the router and the lease's time.
    reply.extend([53, 1, MessageType::Ack.into(), 54, 4, 192, 0, 2, 1, 1, 4, 255, 255, 255, 0]);
    reply.extend([3, 4, 192, 0, 2, 1, 51, 4, 0, 0, 0, 100, 255]);
    assert!(SENDER.read(&reply).is_some_and(|reply| reply.lease.is_some()));
    vec![reply]
}
