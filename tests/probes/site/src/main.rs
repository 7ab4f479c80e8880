//! Usage: site-probe ADDRESS
//!
//! A resolver and some servers, for a guest that others reach through their manifests. Every name
//! has that address. It prints a line for each query, call and datagram that arrives.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, UdpSocket};
use std::thread;

/// These greet and then echo.
const ECHOES: [u16; 2] = [5432, 8080];
const TLS: u16 = 443;
const DATAGRAMS: u16 = 9;

fn main() -> io::Result<()> {
    let address = std::env::args().nth(1).and_then(|it| it.parse().ok()).expect("an address");
    let bind = |port| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port));
    let (resolver, sink) = (bind(53)?, bind(DATAGRAMS)?);
    for port in ECHOES.into_iter().chain([TLS]) {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?;
        let calls = move || {
            listener
                .incoming()
                .flatten()
                .for_each(|it| drop(thread::spawn(move || serve(it, port))))
        };
        thread::spawn(calls);
    }
    thread::spawn(move || {
        while sink.recv(&mut [0; 64]).is_ok() {
            println!("datagram");
        }
    });
    println!("ready");
    resolve(&resolver, address)
}

/// The words of three or more characters in binary data.
fn words(bytes: &[u8]) -> String {
    let words = bytes.split(|byte| !byte.is_ascii_lowercase() && *byte != b'.');
    Vec::from_iter(words.filter(|word| word.len() > 2).map(String::from_utf8_lossy)).join(" ")
}

fn resolve(socket: &UdpSocket, address: Ipv4Addr) -> io::Result<()> {
    loop {
        let mut message = vec![0; 512];
        let (size, asker) = socket.recv_from(&mut message)?;
        message.truncate(size);
        println!("query {}", words(&message[12..]));
        message[2..8].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 1]);
        message
            .extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 1, 44, 0, 4].into_iter().chain(address.octets()));
        socket.send_to(&message, asker)?;
    }
}

fn serve(mut stream: TcpStream, port: u16) -> io::Result<()> {
    println!("call {port} from {}", stream.peer_addr()?.ip().to_canonical());
    if port == TLS {
        let mut hello = [0; 2048];
        let size = stream.read(&mut hello)?;
        println!("hello {}", words(&hello[..size]));
        return Ok(());
    }
    writeln!(stream, "welcome")?;
    io::copy(&mut &stream, &mut &stream).map(drop)
}
