//! Reads Xen's domains and vCPUs from the machine's memory, through QEMU's monitor. That is the same
//! on every side, and runs nothing on the host. It trusts Xen's memory.
//!
//! The structures differ between releases, and Xen is built without debug information. So each field
//! is found in the idle vCPU, where its value is known.

use std::thread;
use std::time::Duration;

use xoar_lab::Monitor;

use crate::symbols::Symbols;

pub const IDLE_DOMAIN: u16 = 0x7fff;
/// Where Xen maps all memory, and its own image.
const DIRECT_MAP: u64 = 0xffff_8300_0000_0000;
pub const XEN_IMAGE: u64 = 0xffff_82d0_4000_0000;
/// A `struct vcpu` and a `struct domain` each have a page to themselves.
const PAGE_WORDS: usize = 512;
/// The length of Xen's `domain_hash`, in which a lower id is the first of its bucket.
const HASH_BUCKETS: u16 = 256;

/// Where things are in one boot of Xen.
pub struct XenMemory {
    /// The physical addresses of these two variables.
    domain_hash: u64,
    current_vcpu: u64,
    /// The indices of the words that hold `vcpu.domain`, `domain.vcpu` and the vCPU's running time.
    vcpu_domain: usize,
    domain_vcpus: usize,
    running_time: usize,
}

pub struct Vcpu {
    address: u64,
    /// Its `struct vcpu` when it was found.
    words: Vec<u64>,
}

impl Vcpu {
    /// Whether the VMCB at this physical address, with which the CPU enters a VM, is this vCPU's.
    pub fn has_vmcb(&self, address: u64) -> bool {
        self.words.contains(&address)
    }
}

impl XenMemory {
    pub fn find(qemu: &mut Monitor, xen: &Symbols) -> Self {
        let symbol = |name| xen.address(name).unwrap_or_else(|| panic!("Xen has no {name}"));
        let idle_vcpus = symbol("idle_vcpu");
        let shift = idle_vcpus - translate(qemu, idle_vcpus);
        let idle = word(qemu, idle_vcpus - shift, 0) - DIRECT_MAP;
        // QEMU reads while the machine runs, and Xen may be halfway through an update.
        let (vcpu, running_time) = system_harness::wait_for("the idle vCPU's run state", || {
            let vcpu = words(qemu, idle, PAGE_WORDS);
            running_time_index(&vcpu).map(|index| (vcpu, index))
        });
        let is_idle_domain = |pointer: &u64| {
            (DIRECT_MAP..DIRECT_MAP + (1 << 40)).contains(pointer)
                && domain_id(qemu, pointer - DIRECT_MAP) == IDLE_DOMAIN
        };
        let vcpu_domain = vcpu.iter().position(is_idle_domain).expect("the idle vCPU's domain");
        let domain = words(qemu, vcpu[vcpu_domain] - DIRECT_MAP, PAGE_WORDS);
        let domain_vcpus = domain.iter().position(|pointer| *pointer == idle_vcpus);
        Self {
            domain_hash: symbol("domain_hash") - shift,
            current_vcpu: symbol("per_cpu__curr_vcpu") - shift,
            vcpu_domain,
            domain_vcpus: domain_vcpus.expect("the idle domain's vCPUs"),
            running_time,
        }
    }

    /// The domain whose state the first CPU holds. Xen leaves it there when it goes idle.
    pub fn current_domain(&self, qemu: &mut Monitor) -> u16 {
        let vcpu = word(qemu, self.current_vcpu, 0) - DIRECT_MAP;
        let domain = word(qemu, vcpu, self.vcpu_domain) - DIRECT_MAP;
        domain_id(qemu, domain)
    }

    pub fn vcpus(&self, qemu: &mut Monitor, id: u16) -> Vec<Vcpu> {
        let bucket = word(qemu, self.domain_hash, (id % HASH_BUCKETS).into());
        let domain = bucket.checked_sub(DIRECT_MAP).filter(|domain| domain_id(qemu, *domain) == id);
        let domain = domain.unwrap_or_else(|| panic!("domain {id} is not first in its bucket"));
        // `max_vcpus` follows the id.
        let count = word(qemu, domain, 0) >> 32;
        let list = word(qemu, domain, self.domain_vcpus) - DIRECT_MAP;
        let pointers = words(qemu, list, count as usize);
        let addresses = pointers.iter().filter_map(|pointer| pointer.checked_sub(DIRECT_MAP));
        addresses.map(|address| Vcpu { address, words: words(qemu, address, PAGE_WORDS) }).collect()
    }

    /// The nanoseconds for which the vCPU had run when it last left the CPU.
    pub fn running_time(&self, qemu: &mut Monitor, vcpu: &Vcpu) -> u64 {
        word(qemu, vcpu.address, self.running_time)
    }
}

/// Finds the idle vCPU's `vcpu_runstate_info`: a state, when it was entered, and the time spent in
/// each of four states, of which running is the first. That vCPU has existed since time 0, so the
/// four add up to when the state was entered, and it has both run and made way for others.
fn running_time_index(idle_vcpu: &[u64]) -> Option<usize> {
    let is_runstate = |words: &[u64]| {
        let (state, entered, times) = (words[0], words[1], &words[2..]);
        let sum = times.iter().try_fold(0, |sum: u64, time| sum.checked_add(*time));
        state < 4 && sum == Some(entered) && 0 < times[0] && times[0] < entered
    };
    idle_vcpu.windows(6).position(is_runstate).map(|start| start + 2)
}

fn ask(qemu: &mut Monitor, line: &str) -> String {
    qemu.command_line(line).expect("QEMU's monitor")
}

/// The physical address of one in Xen's image. QEMU can tell it only while the CPU is in Xen.
fn translate(qemu: &mut Monitor, address: u64) -> u64 {
    loop {
        if let Some(physical) = hex_after(&ask(qemu, &format!("gva2gpa {address:#x}")), "gpa: ") {
            return physical;
        }
        thread::sleep(Duration::from_millis(4));
    }
}

/// A `struct domain` starts with the id.
fn domain_id(qemu: &mut Monitor, domain: u64) -> u16 {
    word(qemu, domain, 0) as u16
}

fn word(qemu: &mut Monitor, physical: u64, index: usize) -> u64 {
    words(qemu, physical + 8 * index as u64, 1)[0]
}

fn words(qemu: &mut Monitor, physical: u64, count: usize) -> Vec<u64> {
    let dump = ask(qemu, &format!("xp /{count}gx {physical:#x}"));
    parse_dump(&dump).filter(|words| words.len() == count).unwrap_or_else(|| panic!("{dump}"))
}

/// Each line has an address, a colon and some words.
fn parse_dump(dump: &str) -> Option<Vec<u64>> {
    let words = dump.split_whitespace().filter(|word| !word.ends_with(':'));
    words.map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect()
}

pub fn hex_after(text: &str, label: &str) -> Option<u64> {
    let word = text.split_once(label)?.1.split_whitespace().next()?;
    u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_gives_its_words_and_a_complaint_gives_none() {
        let dump = "0000000000001000: 0xffff830000002000 0x0000000000000000\r\n\
                    0000000000001010: 0x0000000000007fff\r\n";
        assert_eq!(parse_dump(dump), Some(vec![DIRECT_MAP + 0x2000, 0, 0x7fff]));
        assert_eq!(parse_dump("0000000000001000: Cannot access memory\r\n"), None);
    }

    #[test]
    fn the_run_state_is_the_times_that_add_up() {
        let (zeros, pointers, list_head) = ([0; 7], [u64::MAX; 6], [0, 5, 5, 0, 0, 0]);
        let others = [&zeros[..], &pointers, &list_head].concat();
        let vcpu = |runstate: [u64; 6]| [&others[..], &runstate, &[0; 3]].concat();
        assert_eq!(running_time_index(&vcpu([1, 900, 700, 200, 0, 0])), Some(others.len() + 2));
        assert_eq!(running_time_index(&vcpu([1, 900, 750, 200, 0, 0])), None);
    }
}
