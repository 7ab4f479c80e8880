//! In a guest of the lab: sends UDP datagrams of one size as fast as it can, until it is killed
//! or has sent as many as it was told.

use std::error::Error;
use std::net::UdpSocket;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [to, bytes, count @ ..] = &arguments[..] else {
        return Err("usage: packet-flood ADDRESS:PORT BYTES [COUNT]".into());
    };
    let (socket, datagram) = (UdpSocket::bind("0.0.0.0:0")?, vec![0; bytes.parse()?]);
    socket.connect(to)?;
    let mut left = count.first().map_or(Ok(u64::MAX), |count| count.parse())?;
    while left > 0 {
        // A full queue or an answer that nobody listens there is no reason to stop.
        left -= u64::from(socket.send(&datagram).is_ok());
    }
    Ok(())
}
