//! A guest's connections outlive its NetBack's rollbacks and upgrades.

use std::io::Read;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use system_harness::{
    DEADLINE, GATEWAY, Guest, GuestBuilder, WebServer, Xoar, noise, part, sha256, soak, wait_for,
    wait_until,
};

use crate::HOST;

const BRIDGES: [&str; 3] = ["xenbr0", "intel", "probed"];

/// The guest of every download, with a vif on each bridge, and a disk for the metrics.
static GUEST: LazyLock<Mutex<Guest>> = LazyLock::new(|| {
    let with_vif = |guest: GuestBuilder, bridge| guest.vif(&format!("bridge={bridge}"));
    Mutex::new(
        BRIDGES
            .into_iter()
            .fold(HOST.guest("downloader").disk("hello,raw,xvda,ro"), with_vif)
            .start(),
    )
});

/// That guest, with its address on `bridge`. Its shell has that interface's name in `$dev`.
pub fn guest_on(bridge: &str) -> MutexGuard<'static, Guest> {
    let mut guest = GUEST.lock().unwrap_or_else(PoisonError::into_inner);
    let (vif, address) =
        (BRIDGES.iter().position(|name| *name == bridge).unwrap(), guest.address());
    // Every NIC of the lab has the same network, so one interface at a time has the address.
    guest.run("for n in 0 1 2; do await eth$n && ip -4 address flush dev eth$n; done").ok();
    guest.run(&format!("nic=$(echo /sys/devices/vif-{vif}/net/*); dev=${{nic##*/}}")).ok();
    guest.run(&format!("ip link set $dev up; ip address add {address}/24 dev $dev")).ok();
    // A timer may reset the NIC now, and its link can take longer than ARP's usual three tries.
    guest.run("echo 60 >/proc/sys/net/ipv4/neigh/$dev/mcast_solicit").ok();
    guest.run(&format!("until ping -c 1 -W 3 {GATEWAY}; do :; done")).ok();
    guest
}

/// One TCP connection that lasts for as long as the test needs it.
pub struct Download {
    server: WebServer,
    pub guest: MutexGuard<'static, Guest>,
}

impl Download {
    pub fn start(bridge: &str) -> Self {
        Self::served_by(bridge, WebServer::endless)
    }

    pub fn served_by(bridge: &str, serve: fn(&Xoar, Vec<u8>) -> WebServer) -> Self {
        let mut guest = guest_on(bridge);
        let server = serve(&HOST, noise(1_000_003, 5));
        // It is no child of the shell, which takes a SIGCHLD between commands for the end of input.
        let fetch = format!("wget -q -O - {} | sha256sum >/tmp/sum", WebServer::URL);
        guest.run(&format!("rm -f /tmp/sum; ({fetch} &)")).ok();
        let mut download = Self { server, guest };
        download.advances();
        download
    }

    /// Waits until more of it has reached the guest than NetBack could have had on its way.
    pub fn advances(&mut self) {
        let bytes = "$(cat $nic/statistics/rx_bytes)";
        let wait = format!("until [ {bytes} -gt $target ]; do sleep 0.2; done");
        self.guest.run(&format!("target=$(({bytes} + 200000)); {wait}")).ok();
    }

    pub fn finish(mut self) {
        let checksum = self.server.finish();
        let sum = self.guest.run("until [ -s /tmp/sum ]; do sleep 0.2; done; cat /tmp/sum").ok();
        assert_eq!(sum, format!("{checksum}  -"));
        // netfront has not seen its device go, and has found nothing to complain of.
        assert_eq!(self.guest.run("cat $nic/carrier_down_count").ok(), "0");
        assert_eq!(self.guest.run("cat $nic/statistics/rx_errors").ok(), "0");
    }
}

/// The guest leaves checksums and segmentation to NetBack and its NIC.
fn upload(guest: &mut Guest) {
    const SIZE: usize = 500_000;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    listener.set_nonblocking(true).unwrap();
    HOST.xoar(&["lab", "forward", "8002", &listener.local_addr().unwrap().port().to_string()]).ok();
    let checksum =
        guest.run(&format!("head -c {SIZE} /dev/urandom | tee /tmp/up | sha256sum")).ok();
    guest.begin("nc 10.0.2.2 8002 </tmp/up");
    let (mut stream, _) = wait_for("the upload", || listener.accept().ok());
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    let mut received = vec![0; SIZE];
    stream.read_exact(&mut received).unwrap();
    drop(stream);
    guest.finish().ok();
    assert_eq!(format!("{}  -", sha256(&received)), checksum);
}

/// Returns after a rollback by the timer and some that were asked for.
fn roll_back(netback: &str, download: &mut Download) {
    // Each request starts the timer anew, so the timer comes first.
    let before = HOST.restarts(netback);
    while HOST.restarts(netback) == before {
        download.advances();
    }
    assert_eq!(HOST.json(&["service", "status", netback])["rollbacks"]["last_cause"], "timer");
    download.advances();
    for _ in 0..soak(3, 100) {
        HOST.xoar(&["service", "restart", netback]).ok();
        download.advances();
    }
}

#[test]
fn a_download_survives_fast_rollbacks_on_virtio() {
    let mut download = Download::start("xenbr0");
    roll_back("netback", &mut download);
    upload(&mut download.guest);
    download.finish();
}

#[test]
fn a_download_survives_slow_rollbacks_on_e1000e() {
    let mut download = Download::start("intel");
    roll_back("netback-intel", &mut download);
    upload(&mut download.guest);
    download.finish();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn guests_come_and_go_while_netback_restarts() {
    std::thread::scope(|scope| {
        let work = scope.spawn(|| {
            let mut guest = HOST.guest("visitor").vif("bridge=xenbr0").start();
            for _ in 0..soak(1, 20) {
                // The lab has only 16 leases, one for each MAC address.
                HOST.xoar(&["network-attach", "visitor", "mac=00:16:3e:00:02:01"]).ok();
                guest.run("await eth1 && ip link set eth1 up").ok();
                guest.run("udhcpc -q -i eth1 -T 1 -A 1 -s /bin/true").ok();
                HOST.xoar(&["network-detach", "visitor", "1"]).ok();
                guest.run("while [ -e /sys/class/net/eth1 ]; do sleep 0.2; done").ok();
            }
            guest.run(&format!("until ping -c 1 -W 3 {GATEWAY}; do :; done")).ok();
        });
        while !work.is_finished() {
            HOST.xoar(&["service", "restart", "netback"]).ok();
            std::thread::sleep(std::time::Duration::from_secs(2));
        }
    });
    // A domain lingers for as long as a backend maps one of its pages.
    wait_until("the guest to be gone", || !HOST.guest_names().contains(&"visitor".into()));
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn an_upgrade_and_a_failed_upgrade_keep_a_download_alive() {
    let mut download = Download::served_by("intel", WebServer::gentle);
    let upgrade = |program: &str| {
        HOST.xoar(&["service", "upgrade", "netback-intel", part(program).to_str().unwrap()])
    };
    upgrade("bin/netback").ok();
    download.advances();
    // It finds no device of its kind and crashes.
    upgrade("bin/dma-probe").fails();
    download.advances();
    download.finish();
}
