//! In a guest of the lab: sends UDP datagrams of one size as fast as it can, until it is killed.

use std::error::Error;
use std::net::UdpSocket;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [to, bytes] = &arguments[..] else {
        return Err("usage: packet-flood ADDRESS:PORT BYTES".into());
    };
    let (socket, datagram) = (UdpSocket::bind("0.0.0.0:0")?, vec![0; bytes.parse()?]);
    socket.connect(to)?;
    loop {
        // A full queue or an answer that nobody listens there is no reason to stop.
        let _ = socket.send(&datagram);
    }
}
