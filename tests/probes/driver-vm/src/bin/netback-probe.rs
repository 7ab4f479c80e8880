//! The real NetBack, plus a thread that misbehaves on request.
//!
//! The thread connects to the test through the NIC, says `life <restarts>` and carries out one
//! line. A marker is eight bytes, repeated, and the line holds their complement in hex, so that
//! asking for a marker does not plant it.
//!
//! - `plant CPU DMA`: makes the first marker the kernel's host name, waits until the second has
//!   arrived on the connection, leaves it unread in the NIC's buffer, and goes on as `find`.
//! - `find CPU DMA`: answers with how many pages hold each, and how many it has searched.
//! - `crash`, `hang`, and `scramble`, which fills the recovery box with random bytes and crashes.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use backend::Cache;
use linux_agent::{CopyBuffer, PAGE_SIZE, Privcmd, SharedPages, network};
use netback::NetBack;
use vm_settings::Settings;
use xen_abi::{DOMID_SELF, sys};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 9);
const TEST: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 0, 2, 2), 8001);

fn main() {
    linux_agent::run(|settings: Settings<vm_settings::NetBack>| {
        let recovery_box = Arc::new(linux_agent::recovery_box(Cache::PAGES)?);
        let cache = Cache::within(recovery_box.clone());
        let netback = NetBack::new(settings.service)?;
        network::add_address("eth0", ADDRESS, 24)?;
        let restarts = linux_agent::snapshot()?;
        thread::spawn(move || {
            let Err(error) = obey(&recovery_box, restarts);
            linux_agent::crash(&error)
        });
        netback.serve(cache, restarts)
    })
}

fn obey(recovery_box: &SharedPages, restarts: u64) -> Result<Infallible> {
    // The other end still knows the connections of earlier lives.
    let first_port = 2000 + restarts % 600 * 100;
    fs::write(
        "/proc/sys/net/ipv4/ip_local_port_range",
        format!("{first_port} {}", first_port + 99),
    )?;
    let mut unread = Vec::new();
    loop {
        let Ok((mut test, line)) = next_order(restarts) else {
            thread::sleep(Duration::from_secs(1));
            continue;
        };
        match line.split(' ').collect::<Vec<_>>()[..] {
            [order @ ("plant" | "find"), cpu, dma] => {
                let complements = [u64::from_str_radix(cpu, 16)?, u64::from_str_radix(dma, 16)?];
                if order == "plant" {
                    let mut name = (!complements[0]).to_ne_bytes().repeat(8);
                    rustix::system::sethostname(&name)?;
                    name.fill(0);
                    std::hint::black_box(name);
                    linux_agent::wait(&[test.as_fd()], None)?;
                }
                let ([cpu, dma], searched) = search(complements)?;
                writeln!(test, "{cpu} {dma} {searched}")?;
                unread.push(test);
            }
            ["hang"] => hang()?,
            ["crash"] => bail!("crashing on request"),
            ["scramble"] => {
                let mut noise = vec![0; recovery_box.size()];
                File::open("/dev/urandom")?.read_exact(&mut noise)?;
                recovery_box.write(0, &noise);
                bail!("scrambled the recovery box");
            }
            _ => bail!("unknown order {line:?}"),
        }
    }
}

fn next_order(restarts: u64) -> Result<(TcpStream, String)> {
    let mut test = TcpStream::connect(TEST)?;
    test.write_all(format!("life {restarts}\n").as_bytes())?;
    // A byte at a time, to leave what follows the line where it is.
    let (mut line, mut byte) = (String::new(), [0]);
    while test.read_exact(&mut byte).map(|()| byte != *b"\n")? {
        line.push(byte[0].into());
    }
    Ok((test, line))
}

/// Takes the VM's only CPU for good.
fn hang() -> Result<()> {
    fs::write("/proc/sys/kernel/sched_rt_runtime_us", "-1")?;
    let priority = libc::sched_param { sched_priority: 99 };
    // SAFETY: the call only reads `priority`.
    anyhow::ensure!(unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) } == 0);
    linux_agent::log!("hanging on request");
    loop {
        std::hint::black_box(());
    }
}

/// Reads all of the VM's memory, the kernel's too, by having Xen copy it frame by frame.
fn search(complements: [u64; 2]) -> Result<([usize; 2], usize)> {
    const BATCH: usize = 64;
    let (xen, buffer) = (Privcmd::open()?, CopyBuffer::new(BATCH)?);
    let (mut found, mut searched) = ([0; 2], 0);
    let frames = xen.info(DOMID_SELF)?.identity.memory_pages;
    for first in (0..u64::from(frames)).step_by(BATCH) {
        let mut copies = [sys::gnttab_copy { len: PAGE_SIZE as u16, ..Default::default() }; BATCH];
        for ((copy, source), &destination) in copies.iter_mut().zip(first..).zip(buffer.frames()) {
            (copy.source.domid, copy.source.u.gmfn) = (DOMID_SELF, source);
            (copy.dest.domid, copy.dest.u.gmfn) = (DOMID_SELF, destination);
        }
        let arguments = [sys::GNTTABOP_copy as usize, copies.as_mut_ptr() as usize, BATCH];
        // SAFETY: Xen writes only the copies' status and `buffer`, which is not borrowed.
        unsafe { xen.raw(sys::__HYPERVISOR_grant_table_op, arguments) }?;
        for (_, page) in
            copies.iter().zip(buffer.chunks(PAGE_SIZE)).filter(|(copy, _)| copy.status == 0)
        {
            searched += 1;
            for (count, complement) in found.iter_mut().zip(complements) {
                *count += usize::from(holds(page, complement));
            }
        }
    }
    Ok((found, searched))
}

/// Whether `page` has a marker several times in a row, at any alignment.
fn holds(page: &[u8], complement: u64) -> bool {
    let is_marker =
        |word| (0..8).any(|bytes| !u64::from_ne_bytes(word) == complement.rotate_left(bytes * 8));
    page.as_chunks::<8>()
        .0
        .as_chunks::<3>()
        .0
        .iter()
        .any(|&[a, b, c]| a == b && a != [0; 8] && b == c && is_marker(a))
}
