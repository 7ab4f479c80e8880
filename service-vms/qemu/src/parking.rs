//! Keeps the state of a PC's devices in its own memory while it is saved or migrated. So a Mover
//! encrypts that state with the rest, and no Toolstack sees it.
//!
//! The guest can change these pages, which gives it nothing that it could not get from QEMU.

use anyhow::{Context, Result, ensure};
use linux_agent::EmulatedGuest;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vm_settings::qemu::Machine;

use crate::flash::Mode;

/// The area is between the local APIC's range and the rings, which the firmware reserves. OVMF
/// takes the first page above the APIC's range for itself.
const ADDRESS: u64 = 0xfef4_0000;
/// The memory that a guest has for ROMs leaves this much.
const SIZE: usize = 512 << 10;
/// The last character is the format's version. The lengths of a [`Header`] and of QEMU's state
/// follow, and then those two.
const MAGIC: [u8; 4] = *b"XPC1";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    hardware: Value,
    /// How many vCPUs QEMU has. It takes none back.
    pub vcpus: u32,
    pub flash: Mode,
}

/// The bytes are QEMU's.
type Parked = (Header, Vec<u8>);

pub struct Parking {
    guest: EmulatedGuest,
    hardware: Value,
}

/// Returns all of a machine that stays the same for a run.
fn hardware(Machine { ram_mib, hole, vcpus, pc, drives, nics, .. }: &Machine) -> Value {
    let mut drives = Vec::from_iter(drives.iter().map(|it| (it.place.vdev(), it.cdrom)));
    drives.sort();
    let nics = Vec::from_iter(nics.iter().map(|nic| (nic.devid, nic.model)));
    json!([ram_mib, hole, vcpus, pc, drives, nics])
}

impl Parking {
    /// Returns what is parked, if the guest has run before. The guest's memory alone decides that.
    /// A QEMU that started afresh, or with another machine, would take the guest's memory for
    /// video memory, and show it to the Toolstack.
    pub fn open(machine: &Machine) -> Result<(Self, Option<Parked>)> {
        let (guest, hardware) = (EmulatedGuest::open(machine.guest)?, hardware(machine));
        if guest.read(ADDRESS, &mut [0]).is_err() {
            guest.populate(ADDRESS, SIZE)?;
            return Ok((Self { guest, hardware }, None));
        }
        let mut lengths = [0; 12];
        let lengths = guest.read(ADDRESS, &mut lengths)?.validate(lengths_in)?;
        let mut bytes = vec![0; lengths.iter().sum()];
        let parked = guest
            .read(ADDRESS + 12, &mut bytes)?
            .validate(|it| unpack(it, lengths[0], &hardware))?;
        Ok((Self { guest, hardware }, Some(parked)))
    }

    pub fn park(&self, vcpus: u32, flash: Mode, state: &[u8]) -> Result<()> {
        let header = Header { hardware: self.hardware.clone(), vcpus, flash };
        self.guest.write(ADDRESS, &pack(&header, state)?)
    }

    /// Old devices beside newer memory would send whatever that holds by now.
    pub fn clear(&self) -> Result<()> {
        self.guest.write(ADDRESS, &[0; MAGIC.len()])
    }
}

fn pack(header: &Header, state: &[u8]) -> Result<Vec<u8>> {
    let header = serde_json::to_vec(header)?;
    let lengths = [header.len(), state.len()].map(|it| (it as u32).to_le_bytes());
    let bytes = [&MAGIC, lengths.as_flattened(), &header, state].concat();
    ensure!(bytes.len() <= SIZE, "the devices' state has over {} KiB; try again", SIZE >> 10);
    Ok(bytes)
}

fn lengths_in(start: &[u8]) -> Result<[usize; 2]> {
    let words = start.as_chunks().0;
    let lengths = [words[1], words[2]].map(|word| u32::from_le_bytes(word) as usize);
    let fits = lengths[0] > 0 && start.len() + lengths[0] + lengths[1] <= SIZE;
    ensure!(words[0] == MAGIC && fits, "the guest's memory has no state of its devices");
    Ok(lengths)
}

fn unpack(bytes: &[u8], header_length: usize, hardware: &Value) -> Result<Parked> {
    let (header, state) = bytes.split_at(header_length);
    let header: Header =
        serde_json::from_slice(header).ok().context("the state of its devices is damaged")?;
    ensure!(
        header.hardware == *hardware,
        "the guest was saved with other emulated hardware; keep its memory, vCPUs, drives and NICs"
    );
    Ok((header, state.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header() -> Header {
        Header { hardware: json!([15]), vcpus: 2, flash: Mode::Erasing }
    }

    #[test]
    fn a_state_reads_back_only_for_the_same_hardware() {
        let bytes = pack(&header(), b"devices").unwrap();
        let [length, _] = lengths_in(&bytes[..12]).unwrap();
        let read = |hardware| unpack(&bytes[12..], length, &hardware);
        assert_eq!(read(json!([15])).unwrap(), (header(), b"devices".into()));
        assert!(read(json!([14])).unwrap_err().to_string().contains("other emulated hardware"));
    }

    #[test]
    fn nothing_reaches_beyond_the_area() {
        assert!(pack(&header(), &[0; SIZE]).is_err());
        assert!(lengths_in(b"XPC1\x01\0\0\0\0\0\x08\0").is_err());
        assert!(lengths_in(b"\0\0\0\0\x01\0\0\0\x01\0\0\0").is_err());
    }
}
