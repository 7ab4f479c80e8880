//! Has the Builder build guests, over the channel that the real Toolstack uses.

use core::time::Duration;

use builder_protocol::{self as protocol, Client, Content, Guest, Kind, Request, Transport};
use nanos::abi::sys;
use nanos::event::Port;
use nanos::grant::Mapping;
use nanos::{DomId, Errno, Shared, XEN, log, time};

use crate::waiting::{Error, NAP, find, wait_for};

/// `kernel` is `rollback-probe`, which powers off or crashes as its command line says.
pub fn run(kernel: &[u8]) -> Result<(), Error> {
    let mut builder = Client(Channel::open(find("builder")?.domid)?);
    for (name, kernel, command_line) in [
        ("sound", kernel, "role=fault fault=none"),
        ("cut", &kernel[..6000], ""),
        ("faulty", kernel, "role=fault fault=write-code"),
    ] {
        let guest = Guest {
            name,
            memory_mib: 4,
            vcpus: 1,
            kind: Kind::Pvh,
            headroom: Default::default(),
            traits: Default::default(),
        };
        let content = Content { kernel_size: kernel.len() as u64, module_size: 0, command_line };
        let built = builder.build(Request::Create(guest, content), |_, offset, size, write| {
            write(&kernel[offset as usize..][..size]);
            Ok(())
        });
        match built {
            Ok(domid) => log!("{name}: shutdown={}", run_guest(domid)?),
            Err(error) => log!("{name}: refused: {error}"),
        }
        time::sleep(NAP);
        let vm = find("builder")?;
        log!("builder after {name}: rollbacks={} cause={}", vm.restarts.count, vm.last_cause());
    }
    Ok(())
}

/// Returns the `SHUTDOWN_*` that it ends with.
fn run_guest(domid: DomId) -> Result<u32, Error> {
    XEN.unpause(domid)?;
    let ended =
        wait_for(|| Ok(Some(XEN.info(domid)?).filter(|vm| vm.is(sys::XOAR_STATE_shutdown))))?;
    XEN.destroy(domid)?;
    Ok(ended.shutdown_reason)
}

struct Channel {
    pages: Shared<'static>,
    port: Port,
}

impl Channel {
    fn open(builder: DomId) -> Result<Self, Error> {
        // The Builder opens its channels before it takes its snapshot.
        wait_for(|| Ok(XEN.info(builder)?.is(sys::XOAR_STATE_snapshot).then_some(())))?;
        let pages = Mapping::new(builder, protocol::grant_references(0))?.leak();
        Ok(Self { pages, port: Port::bind(builder, pages.load(protocol::PORT).token())? })
    }
}

impl Transport for Channel {
    type Error = Errno;

    fn load(&self, offset: usize) -> u32 {
        self.pages.load(offset).token()
    }

    fn store(&mut self, offset: usize, value: u32) {
        self.pages.store(offset, value);
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        let _ = self.pages.read(offset, bytes);
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.pages.write(offset, bytes);
    }

    fn notify(&mut self) -> Result<(), Errno> {
        self.port.notify();
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Result<(), Errno> {
        self.port.wait(Some(time::now() + timeout));
        Ok(())
    }
}
