//! A vif's `rate=`. The benchmark measures it, and what floods leave a neighbour.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Instant;

use system_harness::{DEADLINE, GATEWAY, wait_for};

use crate::HOST;
use crate::monitoring::metric;
use crate::restarts::guest_on;

/// A slow machine only makes the upload take longer, so this holds on any.
#[test]
fn a_guest_sends_no_faster_than_its_rate_through_a_rollback() {
    const SIZE: usize = 600_000;
    const BYTES_PER_SECOND: f64 = 200_000.0;
    let mut guest = guest_on("xenbr0");
    HOST.xoar(&["network-attach", "downloader", "bridge=xenbr0,rate=1600Kb/s@100ms"]).ok();
    let address = guest.address();
    guest.run("await eth3 && ip link set eth3 up && ip -4 address flush dev $dev").ok();
    guest.run(&format!("ip address add {address}/24 dev eth3; ip link set $dev arp off")).ok();
    guest.run(&format!("until ping -c 1 -W 3 {GATEWAY}; do :; done")).ok();

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    listener.set_nonblocking(true).unwrap();
    HOST.xoar(&["lab", "forward", "8002", &listener.local_addr().unwrap().port().to_string()]).ok();
    let start = Instant::now();
    guest.begin(&format!("head -c {SIZE} /dev/zero | nc 10.0.2.2 8002"));
    let (mut stream, _) = wait_for("the upload", || listener.accept().ok());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.read_exact(&mut vec![0; SIZE / 3]).unwrap();
    HOST.xoar(&["service", "restart", "netback"]).ok();
    stream.read_exact(&mut vec![0; SIZE - SIZE / 3]).unwrap();
    let seconds = start.elapsed().as_secs_f64();
    println!("{SIZE} bytes took {seconds:.2} s");
    drop(stream);
    guest.finish().ok();
    // It has the credit of one interval, and pays for each packet after it has gone.
    assert!(seconds > (SIZE - 20_000 - 65_536) as f64 / BYTES_PER_SECOND, "{seconds} s");

    let counted = |what| {
        metric(&format!(r#"xoar_guest_network_transmit_{what}_total{{name="downloader",vif="3"}}"#))
    };
    assert!((SIZE..SIZE * 3 / 2).contains(&(counted("bytes") as usize)), "{}", counted("bytes"));
    // The packets wait. Only the NIC's reset may lose a few.
    assert!(counted("drops") < 5.0);
    HOST.xoar(&["network-detach", "downloader", "3"]).ok();
    guest.run("ip link set $dev arp on; while [ -e /sys/class/net/eth3 ]; do sleep 0.2; done").ok();
}
