//! The test's end of a NIC's cable: it sees every frame there, and sends its own.

use std::io::Write;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use system_harness::wait_for;
use xoar_lab::{Lab, cables};

use crate::HOST;

const VLAN: [u8; 2] = [0x81, 0];

pub struct Frame {
    pub source: [u8; 6],
    pub vlan: Option<u16>,
    pub kind: u16,
    pub payload: Vec<u8>,
}

impl Frame {
    fn parse(bytes: &[u8]) -> Self {
        let number = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let vlan = (bytes[12..14] == VLAN).then(|| number(14));
        let start = if vlan.is_some() { 18 } else { 14 };
        let source = bytes[6..12].try_into().unwrap();
        Self { source, vlan, kind: number(start - 2), payload: bytes[start..].into() }
    }
}

pub fn parse_mac(text: &str) -> [u8; 6] {
    text.parse::<xoar_config::Mac>().unwrap().0
}

pub struct Cable {
    place: [String; 4],
    file: PathBuf,
    input: TcpStream,
}

impl Cable {
    pub fn listen(backend: &str, port: usize) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let id = format!("test{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let (lab, file) = (Lab::new(HOST.home()), HOST.home().join(format!("{id}.pcap")));
        let place = ["--backend", backend, "--port", &port.to_string()].map(String::from);

        // QEMU applies its filters in order, so the capture shows none of the test's own frames.
        Self::capture(&place, file.to_str().unwrap());
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let local = listener.local_addr().unwrap();
        let netdev = lab.far_end(&cables::Cable { backend, port }).unwrap();
        for command in [
            format!("chardev-add socket,id={id},host={},port={}", local.ip(), local.port()),
            format!("object_add filter-redirector,id={id},netdev={netdev},queue=tx,indev={id}"),
        ] {
            assert_eq!(lab.monitor().unwrap().command_line(&command).unwrap(), "");
        }
        Self { place, file, input: listener.accept().unwrap().0 }
    }

    fn capture(place: &[String; 4], argument: &str) {
        let place = place.each_ref().map(String::as_str);
        HOST.xoar(&[&["lab", "capture", argument], &place[..]].concat()).ok();
    }

    pub fn send(&mut self, to: [u8; 6], Frame { source, vlan, kind, payload }: Frame) {
        let tag =
            Vec::from_iter(vlan.into_iter().flat_map(|id| [VLAN, id.to_be_bytes()]).flatten());
        let frame = [&to[..], &source, &tag, &kind.to_be_bytes(), &payload].concat();
        self.input.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat()).unwrap();
    }

    /// All frames so far.
    pub fn frames(&self) -> Vec<Frame> {
        let (file, mut frames) = (std::fs::read(&self.file).unwrap(), Vec::new());
        let mut rest = &file[24..];
        while let Some((header, tail)) = rest.split_first_chunk::<16>()
            && let length = u32::from_le_bytes(header[8..12].try_into().unwrap())
            && let Some((frame, tail)) = tail.split_at_checked(length as usize)
        {
            frames.push(Frame::parse(frame));
            rest = tail;
        }
        frames
    }

    #[track_caller]
    pub fn wait_for(&self, what: &str, is_it: impl Fn(&Frame) -> bool) -> Frame {
        wait_for(what, || self.frames().into_iter().find(&is_it))
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            Self::capture(&self.place, "--stop");
        }
    }
}
