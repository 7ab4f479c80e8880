//! In a guest of the lab: downloads the start of a URL, and times the longest wait for more of it.

use std::error::Error;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let usage = "usage: gap-timer http://ADDRESS:PORT/PATH MIB";
    let [url, mib] = &arguments[..] else { return Err(usage.into()) };
    let (host, path) = url.trim_start_matches("http://").split_once('/').ok_or(usage)?;
    let (mut server, mut buffer) = (TcpStream::connect(host)?, vec![0; 64 << 10]);
    server.write_all(format!("GET /{path} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes())?;
    server.read_exact(&mut buffer)?;
    let (began, mut left) = (Instant::now(), mib.parse::<usize>()? << 20);
    let (mut last, mut longest) = (began, Duration::ZERO);
    while left > 0 {
        match server.read(&mut buffer)? {
            0 => return Err("the download has ended early".into()),
            bytes => left = left.saturating_sub(bytes),
        }
        let now = Instant::now();
        (longest, last) = (longest.max(now - last), now);
    }
    println!("seconds {} gap {}", (last - began).as_secs_f64(), longest.as_secs_f64() * 1e3);
    Ok(())
}
