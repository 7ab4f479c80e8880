//! A driver VM for QEMU's `edu` device, which does DMA on request. It logs the PCI devices that it
//! finds, and whether data survives a round trip by DMA inside and outside its own memory.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use linux_agent::{CopyBuffer, PAGE_SIZE, log};
use rustix::mm::{MapFlags, ProtFlags, mmap};

const DEVICE: &str = "/sys/bus/pci/devices/0000:00:00.0";
/// The machine has memory here, and this VM has none.
const OUTSIDE: u64 = 200 << 20;
const SIZE: usize = 64;

// From QEMU's docs/specs/edu.txt.
const SOURCE: usize = 0x80;
const DESTINATION: usize = 0x88;
const COUNT: usize = 0x90;
const COMMAND: usize = 0x98;
const RUN: u64 = 1;
const TO_MEMORY: u64 = 2;
const DEVICE_BUFFER: u64 = 0x40000;

struct Edu {
    registers: *mut u8,
    config: File,
}

impl Edu {
    fn open() -> Result<Self> {
        let model = fs::read_to_string(format!("{DEVICE}/device"))?;
        ensure!(model.trim() == "0x11e8", "the device is no edu");
        let open = |name| File::options().read(true).write(true).open(format!("{DEVICE}/{name}"));
        let (access, bar) = (ProtFlags::READ | ProtFlags::WRITE, open("resource0")?);
        // SAFETY: the kernel picks an address that is not in use.
        let registers =
            unsafe { mmap(std::ptr::null_mut(), PAGE_SIZE, access, MapFlags::SHARED, bar, 0) }?;
        Ok(Self { registers: registers.cast(), config: open("config")? })
    }

    fn transfer(&self, source: u64, destination: u64, direction: u64) -> Result<()> {
        const MEMORY_AND_BUS_MASTER: u16 = 6;
        // Each time, because Xen turns bus mastering off after a number of faults.
        self.config.write_all_at(&MEMORY_AND_BUS_MASTER.to_le_bytes(), 4)?;
        let register = |offset| self.registers.wrapping_add(offset).cast::<u64>();
        let writes = [
            (SOURCE, source),
            (DESTINATION, destination),
            (COUNT, SIZE as u64),
            (COMMAND, RUN | direction),
        ];
        // SAFETY: the registers are mapped. Of our memory the device is given only a spare page.
        unsafe {
            writes.iter().for_each(|&(offset, value)| register(offset).write_volatile(value));
            while register(COMMAND).read_volatile() & RUN != 0 {
                thread::sleep(Duration::from_millis(20));
            }
        }
        Ok(())
    }

    /// Whether what the device writes to `address` is what it reads from there afterwards.
    fn round_trip(&self, address: u64) -> Result<bool> {
        let mut page = CopyBuffer::new(1)?;
        let ours = page.frames()[0] * PAGE_SIZE as u64;
        page.fill(0xa5);
        self.transfer(ours, DEVICE_BUFFER, 0)?;
        self.transfer(DEVICE_BUFFER, address, TO_MEMORY)?;
        page.fill(0);
        self.transfer(address, DEVICE_BUFFER + SIZE as u64, 0)?;
        self.transfer(DEVICE_BUFFER + SIZE as u64, ours, TO_MEMORY)?;
        Ok(page[..SIZE] == [0xa5; SIZE])
    }
}

fn probe() -> Result<Infallible> {
    linux_agent::start()?;
    let mut devices = Vec::new();
    for device in fs::read_dir("/sys/bus/pci/devices")? {
        let device = device?;
        let id = |name| fs::read_to_string(device.path().join(name));
        let (name, vendor, model) = (device.file_name(), id("vendor")?, id("device")?);
        devices.push(format!("{} {}:{}", name.display(), vendor.trim(), model.trim()));
    }
    log!("devices: {}", devices.join(", "));

    let (edu, spare) = (Edu::open()?, CopyBuffer::new(1)?);
    let inside = edu.round_trip(spare.frames()[0] * PAGE_SIZE as u64)?;
    log!("round trip: inside {inside}, outside {}", edu.round_trip(OUTSIDE)?);
    loop {
        thread::park();
    }
}

fn main() {
    let Err(error) = probe();
    linux_agent::crash(&error)
}
