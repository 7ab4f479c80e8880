//! As much of a VNC viewer as the tests need (RFC 6143), connected through `xoar vncviewer`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use system_harness::{DEADLINE, Xoar};

const RAW: i32 = 0;
const DESKTOP_SIZE: i32 = -223;

pub struct Viewer {
    relay: Child,
    socket: TcpStream,
    pub size: (u16, u16),
}

impl Viewer {
    pub fn connect(host: &Xoar, guest: &str) -> Self {
        let mut relay = host.command(&["vncviewer", guest, "--listen", "0"]);
        let mut relay = relay.stdout(Stdio::piped()).spawn().unwrap();
        let address = BufReader::new(relay.stdout.take().unwrap()).lines().next();
        let socket = TcpStream::connect(address.expect("an address").unwrap()).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut viewer = Self { relay, socket, size: (0, 0) };

        assert_eq!(viewer.bytes(12), b"RFB 003.008\n");
        viewer.send(b"RFB 003.008\n");
        assert_eq!(viewer.bytes(2), [1, 1], "the API has authenticated the viewer");
        viewer.send(&[1]);
        assert_eq!(viewer.bytes(4), [0; 4]);
        viewer.send(&[1]);
        viewer.size = (viewer.u16(), viewer.u16());
        let format = viewer.bytes(16);
        assert_eq!([format[0], format[2], format[10]], [32, 0, 16], "blue, green, red, unused");
        let name = u32::from_be_bytes(viewer.bytes(4).try_into().unwrap());
        viewer.bytes(name as usize);
        viewer.send(&[[2, 0, 0, 2], RAW.to_be_bytes(), DESKTOP_SIZE.to_be_bytes()].concat());
        viewer
    }

    fn send(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn u16(&mut self) -> u16 {
        u16::from_be_bytes(self.bytes(2).try_into().unwrap())
    }

    /// The top left corner of the screen, as rows of red, green and blue.
    pub fn corner(&mut self, width: u16, height: u16) -> Vec<Vec<[u8; 3]>> {
        let mut rows = vec![vec![[0; 3]; width.into()]; height.into()];
        self.send(&[&[3, 0, 0, 0, 0, 0][..], &width.to_be_bytes(), &height.to_be_bytes()].concat());
        assert_eq!(self.bytes(2)[0], 0, "an update");
        for _ in 0..self.u16() {
            let [left, top, across, down] = [(); 4].map(|()| usize::from(self.u16()));
            if self.bytes(4) == DESKTOP_SIZE.to_be_bytes() {
                self.size = (across as u16, down as u16);
                continue;
            }
            for (index, pixel) in self.bytes(4 * across * down).chunks(4).enumerate() {
                let row = rows.get_mut(top + index / across);
                if let Some(place) = row.and_then(|row| row.get_mut(left + index % across)) {
                    *place = [pixel[2], pixel[1], pixel[0]];
                }
            }
        }
        rows
    }

    /// Types lower-case letters, and Return.
    pub fn type_line(&mut self, letters: &str) {
        for key in letters.bytes().map(u32::from).chain([0xff0d]) {
            for down in [1, 0] {
                self.send(&[[4, down, 0, 0], key.to_be_bytes()].concat());
            }
        }
    }
}

impl Drop for Viewer {
    fn drop(&mut self) {
        let _ = self.relay.kill();
        let _ = self.relay.wait();
    }
}
