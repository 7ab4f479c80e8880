//! NetBack under guests with Debian's kernel, and what confines a driver VM.

mod cable;
mod monitoring;
mod nic_vm;
mod probe;
mod restarts;
mod servers;
mod shares;
mod spoofing;
mod switching;

use system_harness::{Host, Shared, part};

static HOST: Shared =
    Shared::new(|| Host::lab("tests/hosts/network").volume("hello", part("bin/hello")).boot());

#[test]
fn a_driver_vm_sees_no_pci_device_but_its_own() {
    let line = HOST.wait_for_serial("(dma-probe) devices: ");
    assert!(line.ends_with("devices: 0000:00:00.0 0x1234:0x11e8"), "{line}");
}

#[test]
fn dma_outside_the_driver_vm_faults() {
    let line = HOST.wait_for_serial("(dma-probe) round trip: ");
    assert!(line.ends_with("inside true, outside false"), "{line}");
    HOST.wait_for_serial("[DMA Write] Request device [0000:05:00.0] fault addr c800000");
}
