//! A NetBack that has gone wrong, played by `tests/probes/driver-vm`.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use system_harness::{wait_for, wait_until};

use crate::HOST;
use crate::restarts::Download;

const NAME: &str = "netback-probe";
const MARKERS: [u64; 2] = [0x9d41_c3e7_5a68_b2f1, 0x6e27_d9b4_83fa_1c55];

struct Probe(TcpListener);

impl Probe {
    fn listen() -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port().to_string();
        HOST.xoar(&["lab", "forward", "8001", &port]).ok();
        Self(listener)
    }

    /// Sends an order to the probe's present life, which it returns. The timer may end that life
    /// at any moment, so the order may go unheard.
    fn order(&self, order: &[u8]) -> (u64, BufReader<TcpStream>) {
        wait_for("the probe to call", || {
            let mut probe = BufReader::new(self.0.accept().ok()?.0);
            probe.get_ref().set_read_timeout(Some(Duration::from_secs(15))).unwrap();
            let life = line(&mut probe)?.strip_prefix("life ")?.parse().ok()?;
            (life == HOST.restarts(NAME)).then(|| probe.get_mut().write_all(order).ok())??;
            Some((life, probe))
        })
    }

    /// The life that answered, and how many of its pages hold each marker.
    fn search(&self, verb: &str, trailer: &[u8]) -> (u64, [u64; 2]) {
        let order = format!("{verb} {:x} {:x}\n", !MARKERS[0], !MARKERS[1]);
        let (life, answer) = wait_for("the probe's answer", || {
            let (life, mut probe) = self.order(&[order.as_bytes(), trailer].concat());
            Some((life, line(&mut probe)?))
        });
        let numbers: Vec<u64> = answer.split(' ').map(|number| number.parse().unwrap()).collect();
        assert!(numbers[2] > 55 * 256, "the probe could read only {} pages", numbers[2]);
        (life, [numbers[0], numbers[1]])
    }

    /// Repeats an order until the serial line shows that it was carried out.
    fn make_it(&self, order: &str, sign: &str) {
        wait_until(sign, || {
            let (life, _probe) = self.order(format!("{order}\n").as_bytes());
            wait_until("a rollback", || HOST.restarts(NAME) > life);
            HOST.serial().contains(sign)
        });
    }
}

fn line(probe: &mut BufReader<TcpStream>) -> Option<String> {
    probe.lines().next()?.ok()
}

#[test]
fn markers_planted_by_the_cpu_and_by_dma_are_gone_after_a_rollback() {
    let probe = Probe::listen();
    let (planted, found) = probe.search("plant", &MARKERS[1].to_ne_bytes().repeat(128));
    assert!(found[0] > 0 && found[1] > 0, "the markers are in {found:?} pages");
    HOST.xoar(&["service", "restart", NAME]).ok();
    let (later, found) = probe.search("find", b"");
    assert!(later > planted);
    assert_eq!(found, [0, 0]);
}

#[test]
fn a_download_survives_a_crash_a_hang_and_a_scrambled_recovery_box() {
    let probe = Probe::listen();
    let mut download = Download::start("probed");

    // A hang lasts until the timer, which each of the others starts anew.
    probe.make_it("hang", "hanging on request");
    download.advances();

    let before = HOST.crashes(NAME);
    // The timer may end a life while its kernel is still printing the panic.
    wait_until("a crash that Xen counts", || {
        probe.make_it("crash", "crashing on request");
        HOST.crashes(NAME) > before
    });
    download.advances();

    probe.make_it("scramble", "scrambled the recovery box");
    HOST.wait_for_serial("(netback-probe) the recovery box is damaged and was discarded");
    download.advances();
    download.finish();
}
