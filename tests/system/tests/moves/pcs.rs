//! HVM guests, whose emulated devices move with them.

use std::process::Command;

use system_harness::traveller::console;
use system_harness::{Output, Shell, WebServer, Xoar, noise, sha256, wait_until};

use crate::{PAIR, belongings, refused};

/// A disk whose boot sector answers each byte on the serial port with the first byte of its second
/// sector and the next letter. That takes the timer, the interrupt controller and the IDE disk.
fn counting_disk() -> Vec<u8> {
    let mut disk = vec![0xb3, b'a']; // mov bl, 'a'
    disk.extend([0xfb, 0xf4, 0xba, 0xfd, 0x03, 0xec]); // sti; hlt; mov dx, 0x3fd; in al, dx
    disk.extend([0xa8, 1, 0x74, 0xf6, 0xb2, 0xf8, 0xec]); // test al, 1; jz back; read 0x3f8
    disk.extend([0x53, 0xb8, 1, 2, 0xb9, 2, 0, 0xba, 0x80, 0]); // push bx; one sector, the second
    disk.extend([0xbb, 0, 0x80, 0xcd, 0x13, 0x5b]); // to 0x8000; int 0x13; pop bx
    disk.extend([0xba, 0xf8, 0x03, 0xb0, b'!', 0x86, 0x06, 0, 0x80, 0xee]); // take that byte; out
    disk.extend([0x88, 0xd8, 0xee, 0xfe, 0xc3, 0xb0, b'\n', 0xee]); // out bl; inc bl; out '\n'
    disk.extend([0xeb, -(disk.len() as i8) as u8]); // back to the sti
    disk.resize(510, 0);
    disk.extend([0x55, 0xaa, b'#']);
    disk.resize(1 << 20, 0);
    disk
}

fn start_counter(host: &Xoar, name: &str, settings: &[&str]) {
    host.xoar(&["volume", "import", name, &host.file("counter.img", counting_disk())]).ok();
    let config = format!("name='{name}'; type='hvm'; memory=32; disk=['{name},raw,hda,rw']");
    host.xoar(&[&["create", &host.file("counter.cfg", config)], settings].concat()).ok();
    // What is typed before SeaBIOS has set the port up may be lost.
    let mut console = console(host, name);
    wait_until("the boot sector", || {
        console.type_line("");
        host.xoar(&["wait", name, "--for", "#a", "--timeout", "5"]).status == 0
    });
}

/// Returns the letter that the guest has come to.
fn letter(host: &Xoar, name: &str) -> u8 {
    let letters = || {
        Vec::from_iter(
            host.xoar(&["logs", name]).ok().split('#').skip(1).map(|it| it.as_bytes()[0]),
        )
    };
    let (before, mut console) = (letters().len(), console(host, name));
    console.type_line("");
    wait_until("the next letter", || letters().len() > before);
    letters()[before]
}

fn end(host: &Xoar, name: &str) {
    host.xoar(&["destroy", name]).ok();
    host.xoar(&["volume", "delete", name]).ok();
}

#[test]
fn a_pc_with_no_pv_drivers_is_saved_and_comes_back_only_as_the_same_pc() {
    let [one, _] = &*PAIR;
    let file = one.path("abacus.saved");
    start_counter(one, "abacus", &["vif=['']", "disk+=[',,hdc,cdrom']"]);
    let first = letter(one, "abacus");
    one.xoar(&["save", "abacus", &file]).ok();
    let before = belongings(one);
    refused(one.xoar(&["restore", &file, "memory=33"]), "saved with other emulated hardware");
    assert_eq!(belongings(one), before);
    one.xoar(&["restore", &file]).ok();
    assert_eq!(letter(one, "abacus"), first + 1);
    end(one, "abacus");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_pc_goes_on_after_a_checkpoint_and_a_migration_and_xen_loads_no_hostile_record() {
    let [one, two] = &*PAIR;
    let (file, plain) = (one.path("tally.saved"), one.path("tally.plain"));
    start_counter(one, "tally", &["viridian=1", "vga=stdvga", "hdtype=ahci", "maxmem=64"]);
    let first = letter(one, "tally");
    one.xoar(&["save", "-c", "tally", &file]).ok();
    assert_eq!(letter(one, "tally"), first + 1);
    one.xoar(&["migrate", "tally", "lab-2"]).ok();
    assert_eq!(letter(two, "tally"), first + 2);
    two.xoar(&["migrate", "tally", "lab-1"]).ok();
    assert_eq!(letter(one, "tally"), first + 3);
    one.xoar(&["destroy", "tally"]).ok();

    let key = format!("{}/analyst.key", one.lab_context("toolstack").1);
    Output::of(Command::new("age").args(["-d", "-i", &key, "-o", &plain, &file]), b"").ok();
    let stream = std::fs::read(&plain).unwrap();
    let restore = |bytes: &[u8]| one.xoar(&["restore", "--keep-disks", &one.file("edited", bytes)]);
    // Each is the type of one of Xen's records, an offset in it, and a byte for there. They make
    // LSTAR no address, the APIC's divisor 0, and move the I/O APIC and an HPET timer's interrupts.
    for (kind, offset, byte) in [(2, 967, 0x55), (5, 12, 0), (4, 3, 0xfd), (12, 0x106, 0)] {
        let mut hostile = stream.clone();
        hostile[record(&stream, kind) + offset] = byte;
        refused(restore(&hostile), "Xen refuses the guest's saved state");
    }
    restore(&stream).ok();
    assert_eq!(letter(one, "tally"), first + 1);
    one.assert_xen_is_well();
    end(one, "tally");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_uefi_guest_is_saved_and_migrates_with_its_variables() {
    let [one, two] = &*PAIR;
    let config = "name='modern'; type='hvm'; memory=128; firmware='uefi'; vga='none'; \
                  xen_platform_pci=0";
    let file = one.path("modern.saved");
    one.xoar(&["create", &one.file("modern.cfg", config)]).ok();
    one.xoar(&["wait", "modern", "--for", "Press any key"]).ok();
    one.xoar(&["save", "modern", &file]).ok();
    one.xoar(&["restore", &file]).ok();
    one.xoar(&["migrate", "modern", "lab-2"]).ok();
    let mut console = console(two, "modern");
    console.type_line(" ");
    console.expect("Boot Maintenance Manager");
    two.xoar(&["destroy", "modern"]).ok();
    two.xoar(&["volume", "delete", "modern.nvram"]).ok();
    one.xoar(&["volume", "delete", "modern.nvram"]).fails();
}

/// Returns where the first of Xen's records of that type has its body.
fn record(stream: &[u8], kind: u16) -> usize {
    let header = [1, 0, 0, 0, 24, 0, 0, 0, 0x86, 0x12, 0x38, 0x54];
    let mut at = stream.windows(header.len()).rposition(|it| it == header).unwrap();
    while stream[at..][..2] != kind.to_le_bytes() {
        at += 8 + u32::from_le_bytes(stream[at + 4..][..4].try_into().unwrap()) as usize;
    }
    at + 8
}

/// Migrates Debian while it downloads to its disk, and reads the file back.
fn debian_migrates(name: &str, settings: &[&str]) {
    let [one, two] = &*PAIR;
    one.xoar(&["volume", "clone", "demo-hvm-disk", name]).ok();
    let own = [format!("name={name}"), format!("disk=['{name},raw,sda,rw']")];
    let create = ["create", "configs/guests/demo-hvm.cfg", "memory=192", &own[0], &own[1]];
    one.xoar(&[&create, settings].concat()).ok();
    let mut shell: Shell = console(one, name);
    shell.await_guest();
    let server = WebServer::paced(one, noise(1 << 14, 1), std::time::Duration::from_secs(4));
    let save = "dd of=/mnt/file bs=16k iflag=fullblock oflag=direct 2>/dev/null";
    shell.run(&format!("( (wget -q -O - {} | {save}; touch /tmp/done) & )", WebServer::URL)).ok();
    shell.run("until [ -s /mnt/file ]; do sleep 0.2; done").ok();

    // This can take longer than the harness gives one command.
    assert!(one.command(&["migrate", name, "lab-2"]).status().unwrap().success());
    let mut shell = console(two, name);
    let grows = "size=$(stat -c %s /mnt/file); until [ $(stat -c %s /mnt/file) -gt $size ]; do sleep 0.2; done";
    shell.run(grows).ok();
    let checksum = server.finish();
    shell.run("until [ -e /tmp/done ]; do sleep 0.2; done; echo 3 >/proc/sys/vm/drop_caches").ok();
    assert_eq!(shell.run("sha256sum </mnt/file").ok()[..64], checksum);
    assert_ne!(checksum, sha256(b""));
    shell.run("! dmesg | grep -E 'I/O error|BUG:|Oops'").ok();
    two.xoar(&["shutdown", "--wait", "--timeout", "200", name]).ok();
    two.xoar(&["volume", "delete", name]).ok();
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn debian_migrates_with_its_pv_drivers() {
    debian_migrates("driven", &[]);
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn debian_migrates_on_emulated_devices() {
    debian_migrates("emulated", &["xen_platform_pci=0"]);
}
