//! The pages and the event channel that the Builder or the Console offers this Toolstack.
//! The protocols' own clients check what is read from them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use builder_protocol::{MAGIC, PORT, Transport};
use linux_agent::{EventChannel, SharedPages};
use xen_abi::DomId;
use xoar_guests::PATIENCE;
use xoar_guests::sync::Monitor;

use crate::error::{Error, Result};
use crate::vm::spawn_vital;

/// What the threads that use one channel share.
pub struct Shared {
    pub pages: SharedPages,
    port: EventChannel,
    /// Counts the events, so that any number of threads can wait for one.
    pub events: Monitor<u64>,
}

pub struct Channel {
    pub shared: Arc<Shared>,
    events_seen: u64,
}

impl Channel {
    /// Waits until `service` has granted the pages and written `magic`.
    pub fn open(service: DomId, references: &[u32], magic: u32) -> Result<Self> {
        let deadline = Instant::now() + PATIENCE;
        let pages = loop {
            match SharedPages::map(service, references) {
                Ok(pages) if pages.load_u32(MAGIC).is(magic) => break pages,
                _ if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
                Ok(_) => {
                    return Err(Error::ChannelClosed(service));
                }
                Err(error) => return Err(error.into()),
            }
        };
        let port = EventChannel::bind(service, pages.load_u32(PORT).token())?;
        let shared = Arc::new(Shared { pages, port, events: Monitor::new(0) });
        spawn_vital(&shared, |shared| {
            loop {
                shared.port.wait(None)?;
                shared.events.update(|events| *events += 1);
            }
        })?;
        Ok(Self { shared, events_seen: 0 })
    }
}

impl Transport for Channel {
    type Error = Box<Error>;

    fn load(&self, offset: usize) -> u32 {
        self.shared.pages.load_u32(offset).token()
    }

    fn store(&mut self, offset: usize, value: u32) {
        self.shared.pages.store_u32(offset, value);
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.shared.pages.read_into(offset, bytes).opaque();
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.shared.pages.write(offset, bytes);
    }

    fn notify(&mut self) -> std::result::Result<(), Self::Error> {
        Ok(self.shared.port.notify().map_err(Error::from)?)
    }

    fn wait(&mut self, timeout: Duration) -> std::result::Result<(), Self::Error> {
        let newer = |events: &u64| Some(*events).filter(|n| *n != self.events_seen);
        let events = self.shared.events.wait_for(Instant::now() + timeout, newer);
        self.events_seen = events.unwrap_or(self.events_seen);
        Ok(())
    }
}
