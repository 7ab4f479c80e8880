//! The Console as a Xen domain: gives the library its rings, ports and the serial line.

#![cfg_attr(nanos, no_std, no_main)]

use console_vm::{Link, Machine, Server};
use nanos::abi::{Info, sys};
use nanos::event::{self, Port};
use nanos::grant::{self, Mapping};
use nanos::{Boot, DomId, PAGE_SIZE, Result, Shared, Tainted, XEN, memory};
use nanos_heap as _;

enum Pages {
    Mapped(Mapping),
    Granted(Shared<'static>),
}

struct Peer {
    pages: Pages,
    port: Port,
}

impl Link for Peer {
    fn port(&self) -> u32 {
        self.port.number()
    }

    fn notify(&self) {
        self.port.notify();
    }

    fn take_event(&self) -> bool {
        self.port.take()
    }

    fn pages(&self) -> Shared<'_> {
        match &self.pages {
            Pages::Mapped(mapping) => mapping.shared(),
            Pages::Granted(shared) => *shared,
        }
    }
}

struct Domain;

impl Machine for Domain {
    type Link = Peer;

    fn domains(&self) -> impl Iterator<Item = Result<Info>> {
        XEN.domains()
    }

    fn take_changed(&self) -> impl Iterator<Item = DomId> {
        XEN.take_changed().flatten()
    }

    fn info(&self, domid: DomId) -> Option<Info> {
        XEN.info(domid).ok()
    }

    fn pending(&self) -> impl Iterator<Item = u32> {
        event::pending()
    }

    fn connect(&self, vm: &Info) -> Result<Peer> {
        let pages = Pages::Mapped(Mapping::new(vm.domid, [sys::GNTTAB_RESERVED_CONSOLE])?);
        Ok(Peer { pages, port: Port::bind(vm.domid, vm.console_port)? })
    }

    fn offer(&self, toolstack: DomId, references: &[u32]) -> Result<Peer> {
        let pages = Shared::allocate(references.len())?;
        grant::give(pages, toolstack, references[0])?;
        Ok(Peer { pages: Pages::Granted(pages), port: Port::offer(toolstack)? })
    }

    fn write_serial(&self, text: &str) {
        // Xen keeps each write of up to 1,023 bytes in one piece.
        for line in text.split_inclusive('\n') {
            // The text is in the VM's log too, and there is nowhere to report a failure.
            let _ = nanos::log::write_raw(line.as_bytes());
        }
    }

    fn now_ms(&self) -> u64 {
        nanos::time::now().as_millis() as u64
    }
}

/// Xen lets only a host's first Console read.
fn read_serial(mut take: impl FnMut(&[u8])) {
    let mut buffer = [0; 128];
    while let Ok(keys @ [_, ..]) = nanos::log::read_raw(&mut buffer).map(Tainted::opaque) {
        take(keys);
    }
}

fn run(_: Boot) -> Result<()> {
    let domains_changed = Port::virq(sys::VIRQ_DOM_EXC)?;
    let typed = Port::virq(sys::VIRQ_CONSOLE)?;
    let mut server = Server::start(Domain, memory::free_pages() * PAGE_SIZE)?;
    // What was typed during the boot was meant for the firmware or GRUB.
    read_serial(|_| ());
    loop {
        if typed.take() {
            read_serial(|keys| server.on_serial_input(keys));
        }
        if domains_changed.take() {
            server.on_domains_changed();
        }
        server.poll();
        event::wait(None);
    }
}

nanos::entry!(run);
