//! What a Toolstack that skips its own checks would ask XenStore and the Console about another
//! tenant's guest and backend. Each part starts with a request that must succeed.

use alloc::{format, string::ToString, vec::Vec};
use core::time::Duration;

use console_protocol::{MAGIC, OPEN, PORT, grant_references};
use nanos::abi::sys::XOAR_MAX_DELEGATES;
use nanos::event::Port;
use nanos::grant::Mapping;
use nanos::{Errno, Shared, XEN, log, time};
use xenstore_client::Kind;

use crate::attempt::own_id;
use crate::script::{Domains, until};

/// More than the domains that a test's host ever has.
const SERIALS: u64 = 64;

pub fn run(domains: &Domains) {
    let listed: Vec<_> = XEN.domains().map(|info| info.expect("listing").domid).collect();
    log!("intrude: listed {listed:?}");
    store(domains);
    console(domains);
}

fn store(domains: &Domains) {
    let mut store = nanos_store::open().expect("a ring");
    let (own, guest) = (own_id(), domains.get("guest"));
    let vifs = format!("/local/domain/{}/backend/vif", domains.get("service"));
    for (what, kind, payload) in [
        ("own name", Kind::Read, format!("/local/domain/{own}/name\0")),
        ("guest's name", Kind::Read, format!("/local/domain/{guest}/name\0")),
        ("guest's tree", Kind::Directory, format!("/local/domain/{guest}\0")),
        ("guest's shutdown", Kind::Write, format!("/local/domain/{guest}/control/shutdown\0halt")),
        ("guest's removal", Kind::Rm, format!("/local/domain/{guest}/device/vif\0")),
        ("guest's vif", Kind::Read, format!("{vifs}/{guest}/0/mac\0")),
        ("own vif", Kind::Write, format!("{vifs}/{own}/0/state\x001")),
    ] {
        let answer = store.request(kind, payload.as_bytes());
        log!(
            "intrude: store {what}: {}",
            answer.map_or_else(|e| e.to_string(), |_| "granted".into())
        );
    }
}

struct Channel(Shared<'static>, Port);

impl console_protocol::Transport for Channel {
    type Error = Errno;

    fn load(&self, offset: usize) -> u32 {
        self.0.load(offset).token()
    }

    fn store(&mut self, offset: usize, value: u32) {
        self.0.store(offset, value);
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        let _ = self.0.read(offset, bytes);
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.0.write(offset, bytes);
    }

    fn notify(&mut self) -> Result<(), Errno> {
        self.1.notify();
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<(), Errno> {
        self.1.wait(Some(time::now() + timeout));
        Ok(())
    }
}

fn console(domains: &Domains) {
    let console = domains.get("console");
    let slots = 0..XOAR_MAX_DELEGATES as usize;
    let mut mapped: Vec<Mapping> =
        slots.filter_map(|slot| Mapping::new(console, grant_references(slot)).ok()).collect();
    log!("intrude: channels {}", mapped.len());
    let pages = mapped.pop().expect("its own channel").leak();
    until(|| (pages.load(MAGIC).token() == OPEN).then_some(()));
    let port = Port::bind(console, pages.load(PORT).token()).expect("its own port");
    let mut client = console_protocol::Client::new(Channel(pages, port));

    let readable: Vec<u64> =
        (0..SERIALS).filter(|&n| client.read(n, 0, &mut [0]).is_ok()).collect();
    let writable: Vec<u64> = (0..SERIALS).filter(|&n| client.write(n, &[]).is_ok()).collect();
    log!("intrude: readable {readable:?}");
    log!("intrude: writable {writable:?}");
    log!("intrude: by name {:?}", client.find("victim"));
}
