//! HVM guests, each with its QemuVM. `privileges` has the probe with a QemuVM's rights.

mod firmware;
mod keys;
mod media;
mod provisioning;
mod vnc;

use media::{boot_sector, cd_with};
use system_harness::{
    Guest, Host, Shared, WebServer, noise, part, sha256, soak, wait_for, wait_until,
};
use vnc::Viewer;

static HOST: Shared = Shared::new(|| {
    let lab = Host::lab("tests/hosts/hvm").volume("tiny", part("bin/ending-probe"));
    let (disk, cd) = (lab.file("sector.img", boot_sector("disk")), cd_with(&lab, "cd"));
    let (other, esp) = (lab.file("other.iso", noise(keys::CD_BYTES, 3)), media::esp(&lab));
    lab.volume("sector", disk).volume("cd", cd).volume("other", other).volume("esp", esp).boot()
});

/// Starts a PC with no more than a boot sector on its CD.
fn small_pc(name: &str, settings: &[&str]) {
    let config = format!("name = '{name}'\ntype = 'hvm'\nmemory = 32\ndisk = ['cd,raw,hdc,cdrom']");
    HOST.xoar(&[&["create", &HOST.file("small.cfg", config)], settings].concat()).ok();
}

fn demo(settings: &[&str]) -> Guest {
    HOST.xoar(&[&["create", "configs/guests/demo-hvm.cfg"], settings].concat()).ok();
    HOST.guest("demo-hvm").attach()
}

/// The drivers of its NIC and of the disk that it has mounted.
fn drivers(guest: &mut Guest) -> String {
    let disk = "$(awk '$2 == \"/mnt\" { print $1 }' /proc/mounts)";
    guest
        .run(&format!("echo $(basename $(readlink /sys/class/net/eth0/device/driver)) {disk}"))
        .ok()
}

/// Downloads to its disk while both backends restart, and reads the file back.
fn survives_restarts(guest: &mut Guest) {
    let server = WebServer::gentle(&HOST, noise(100_003, 2));
    let restarts = ["netback", "blkback"].map(|name| (name, HOST.restarts(name)));
    let save = "dd of=/mnt/file bs=64k iflag=fullblock oflag=direct 2>/dev/null";
    guest.run(&format!("rm -f /mnt/file; wget -q -O - {} | {save} &", WebServer::URL)).ok();
    let grows = "size() { stat -c %s /mnt/file 2>/dev/null || echo 0; }; \
                 before=$(size); until [ $(size) -gt $before ]; do sleep 0.2; done";
    for (name, before) in restarts {
        guest.run(grows).ok();
        HOST.xoar(&["service", "restart", name]).ok();
        assert_eq!(HOST.restarts(name), before + 1);
    }
    guest.run(grows).ok();
    // What is under way could take minutes to arrive, so the guest hangs up.
    guest.run("killall wget; wait").ok();
    let size: usize = guest.run("stat -c %s /mnt/file").ok().parse().unwrap();
    let sent = Vec::from_iter(noise(100_003, 2).into_iter().cycle().take(size));
    let read_back = guest.run("echo 3 >/proc/sys/vm/drop_caches; sha256sum </mnt/file").ok();
    assert_eq!(read_back, format!("{}  -", sha256(&sent)));
    assert!(server.sent() >= size as u64);
    assert_eq!(guest.run("dmesg | grep -c -i 'i/o error'").stdout.trim(), "0");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn debian_runs_on_emulated_devices_alone_and_shows_its_screen() {
    let mut guest = demo(&["xen_platform_pci=0", "disk+=['cd,raw,hdc,cdrom']", "hostname=pc"]);
    assert_eq!(drivers(&mut guest), "e1000 /dev/sda1");
    let cd = std::fs::read(HOST.home().join("cd.iso")).unwrap();
    let read = guest.run("head -c 100000 /dev/sr0 | sha256sum").ok();
    assert_eq!(read, format!("{}  -", sha256(&cd[..100_000])));
    // With no PV drivers, its seed is a CD.
    assert!(guest.run("head -c 512 /dev/sr1 | strings").ok().contains("CIDATA"));
    survives_restarts(&mut guest);

    // A cell of the text screen is 9 by 16 pixels.
    guest.run(r"printf '\033[2J\033[H\033[41m \033[42m \033[0mTLT\n' >/dev/tty1").ok();
    let mut viewer = Viewer::connect(&HOST, "demo-hvm");
    let rows = wait_for("the red cell", || {
        Some(viewer.corner(64, 16)).filter(|rows| matches!(rows[8][4], [128..=255, 0, 0]))
    });
    assert_eq!(viewer.size, (720, 400));
    assert!(matches!(rows[8][13], [0, 128..=255, 0]), "{:?}", rows[8][13]);
    let cell = |index: usize| Vec::from_iter(rows.iter().map(|row| &row[9 * index..][..9]));
    assert!(cell(2) == cell(4) && cell(2) != cell(3) && cell(2) != cell(5));
    guest.run("exec 3</dev/tty1").ok();
    viewer.type_line("xoar");
    assert_eq!(guest.run("head -n 1 <&3").ok(), "xoar");

    assert!(HOST.xoar(&["block-detach", "demo-hvm", "sda"]).fails().contains("emulated PC"));
    HOST.xoar(&["shutdown", "--wait", "--timeout", "200", "demo-hvm"]).ok();
    assert_eq!(HOST.xoar(&["wait", "demo-hvm"]).ok(), "poweroff");
}

/// This is the one boot of Debian in `make test`, so it also tries what only a whole system shows.
#[test]
fn debian_changes_over_to_pv_drivers() {
    let mut guest = demo(&keys::SETTINGS);
    assert_eq!(drivers(&mut guest), "vif /dev/xvda1");
    keys::has_its_uuid_and_local_time(&mut guest);
    keys::finds_its_seed(&mut guest);
    keys::reads_each_cd_that_it_is_given(&mut guest);
    survives_restarts(&mut guest);
}

#[test]
fn a_pc_with_nothing_to_boot_has_failed_and_is_not_restarted() {
    HOST.xoar(&["volume", "create", "blank", "1M"]).ok();
    let restart = ["on_poweroff=restart", "on_crash=restart"];
    small_pc("blank", &[&["disk=['blank,raw,hda,rw']", "serial=none"], &restart[..]].concat());
    let end = HOST.xoar(&["wait", "blank"]);
    assert!(end.status == 3 && end.stderr.contains("no disk or CD is bootable"), "{end:?}");
    assert!(!HOST.guest_names().contains(&"blank".into()));
}

#[test]
fn the_end_of_a_qemuvm_is_the_end_of_its_guest_alone() {
    small_pc("doomed", &[]);
    // This one boots from the last CD that it is given.
    small_pc("bystander", &["-p", "vif=['']", "disk=[',,hdc,cdrom']"]);
    for volume in ["sector", "cd"] {
        HOST.xoar(&["cd-insert", "bystander", "hdc", volume]).ok();
    }
    HOST.xoar(&["unpause", "bystander"]).ok();
    HOST.tiny_guest("plain").set("hostname=plain").create(&[]).ok();
    let qemu = HOST.service("qemu/doomed");
    assert_eq!(qemu["class"], "qemu");
    assert_ne!(qemu["image_hash"], "0".repeat(64));
    assert!(HOST.xoar(&["vncviewer", "plain"]).fails().contains("only an HVM guest"));
    let viewer = Viewer::connect(&HOST, "doomed");

    HOST.xoar(&["destroy", "qemu/doomed"]).ok();
    assert_eq!(HOST.xoar(&["wait", "doomed"]).status, 3);
    drop(viewer);
    assert_eq!(HOST.guest_names(), ["bystander", "plain"]);
    // A restarted Toolstack finds the other pair again, and its screen. It keeps `plain`'s seed.
    provisioning::leave_a_seed();
    HOST.xoar(&["service", "restart", "toolstack"]).ok();
    provisioning::await_seeds(1);
    HOST.xoar(&["wait", "bystander", "--for", "from cd"]).ok();
    assert_ne!(Viewer::connect(&HOST, "bystander").size, (0, 0));
    let logs = ["service", "logs", "qemu/bystander"];
    assert!(HOST.xoar(&logs).ok().contains("from cd"));
    assert!(
        HOST.issue("toolstack", "viewer", &["--read-only"]).xoar(&logs).fails().contains("console")
    );
    assert!(!HOST.serial().contains("from cd"), "a guest's serial port reached the host's");
    for name in ["bystander", "plain"] {
        HOST.xoar(&["destroy", name]).ok();
    }
}

/// Each of the guests also shows that `boot` chooses between its disk and its CD.
#[test]
fn hvm_guests_leave_no_memory_behind() {
    let cycle = |settings: &[&str], said: &str| {
        let common = ["disk+=['sector,raw,hda,rw']", "vif=['']", "vga=stdvga", "usbdevice=tablet"];
        small_pc("brief", &[&common[..], settings].concat());
        HOST.xoar(&["wait", "brief", "--for", said, "--timeout", "200"]).ok();
        drop(Viewer::connect(&HOST, "brief"));
        HOST.xoar(&["destroy", "brief"]).ok();
    };
    // Xen's own heap and page tables grow for the first.
    cycle(&["boot=dc", "viridian=1"], "from cd under Micr");
    let before = HOST.free_kib();
    (0..soak(1, 20)).for_each(|_| cycle(&["boot=cd", "hdtype=ahci"], "from disk under XenV"));
    wait_until(&format!("{before} KiB to be free again"), || HOST.free_kib() >= before);
    assert!(!HOST.xoar(&["list", "--services"]).ok().contains("qemu/"));
}
