//! A host on `tests/hosts/awkward`, where it has to work.

use std::fs;
use std::process::Command;

use system_harness::{Host, Output, Shared, noise, repository};
use xoar_lab::Lab;

static HOST: Shared = Shared::new(|| {
    let (source, folder) = (repository("tests/hosts/awkward"), Host::fresh_home());
    fs::write(folder.join("host.cfg"), format!("base = {source:?}")).unwrap();
    fs::copy(source.join("lab.json"), folder.join("lab.json")).unwrap();
    let assemble = "as \"$0\" -o rom.o && ld -Ttext 0 -e 0 --oformat binary rom.o -o rom.bin";
    let mut shell = Command::new("sh");
    shell.args(["-c", assemble]).arg(source.join("memory-map.s")).current_dir(&folder);
    Output::of(&mut shell, b"").ok();
    let mut rom = fs::read(folder.join("rom.bin")).unwrap();
    rom[511] = rom.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte));
    fs::write(folder.join("memory-map.rom"), rom).unwrap();
    Host::lab(folder).through_grub().boot()
});

#[test]
fn holes_reserved_ranges_and_a_huge_bar_leave_disk_and_network_working() {
    let serial = HOST.serial();
    for range in ["0000000004000000, 00000000040fffff", "0000000400000000, 000000f9ffffffff"] {
        assert!(serial.contains(&format!("[{range}] (reserved)")), "{serial}");
    }
    let devices = Lab::new(HOST.home()).monitor().unwrap().command_line("info pci").unwrap();
    assert!(devices.contains("memory at 0x4000000000 [0x7fffffffff]"), "{devices}");

    let (content, copy) = (noise(1 << 16, 1), HOST.file("copy", ""));
    HOST.xoar(&["volume", "import", "data", &HOST.file("original", &content)]).ok();
    HOST.xoar(&["service", "restart", "blkback"]).ok();
    HOST.xoar(&["volume", "export", "data", &copy]).ok();
    assert!(fs::read(&copy).unwrap() == content);
    HOST.assert_xen_is_well();
    // The Bootstrapper has read ACPI's tables, which this BIOS puts in a reserved range.
    assert!(!serial.contains("no S5 state"), "{serial}");
}

#[test]
fn a_vm_whose_device_does_not_come_back_from_its_reset_stays_stopped() {
    HOST.xoar(&["service", "restart", "netback-spare"]).ok();
    let restarts = HOST.restarts("netback-spare");

    // The switch's port at 02:03.0 forgets its buses. Xen may be between the two ports' accesses.
    let mut qemu = Lab::new(HOST.home()).monitor().unwrap();
    let mut run = |line: &str| qemu.command_line(line).unwrap();
    run("stop");
    let address = run("i /w 0xcf8").split_whitespace().last().unwrap().to_owned();
    for line in ["o /w 0xcf8 0x80021818", "o /w 0xcfc 0", &format!("o /w 0xcf8 {address}"), "cont"]
    {
        assert_eq!(run(line), "");
    }

    HOST.xoar(&["service", "restart", "netback-spare"]).fails();
    HOST.wait_for_serial("netback-spare stays stopped: a device did not come back from its reset");
    assert_eq!(HOST.restarts("netback-spare"), restarts);
    HOST.xoar(&["service", "restart", "netback"]).ok();
}
