//! HVM guests' screens. VNC's bytes are passed on unread, and every wait for a QemuVM is bounded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use linux_agent::{EventChannel, SharedPages};
use qemu_vm::{ACCEPTED, Corrupt, ENDED, PAGES, SESSION, TO_VIEWER_SIZE, rings};
use xenstore_client::path::home;
use xoar_api::{ScreenChunk, ScreenQuery, Viewer};
use xoar_guests::Guests;
use xoar_guests::domain::Domain;
use xoar_guests::store::{Store, read_foreign};
use xoar_guests::sync::{Monitor, poll_deadline};

use crate::error::{Error, Result};
use crate::vm::Vm;

const ANSWER_TIME: Duration = Duration::from_secs(30);
/// Threads share a port, so each also looks this often.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

pub struct Screens {
    store: Store,
    /// The key is the QemuVM's serial number. An entry maps that VM's pages, so it goes with the VM.
    open: Monitor<BTreeMap<u64, Arc<Screen>>>,
}

struct Screen {
    pages: SharedPages,
    port: EventChannel,
}

impl Screen {
    fn connect(store: &Store, qemu: Domain) -> Result<Self> {
        let node = format!("{}/{}", home(qemu.id), qemu_vm::NODE);
        let text = read_foreign::<String>(&mut store.connect()?, &node)?.unwrap_or_default();
        match Vec::from_iter(text.split(' ').map_while(|word| word.parse().ok())).split_first() {
            Some((&port, references)) if references.len() == PAGES => Ok(Self {
                pages: SharedPages::map(qemu.id, references)?,
                port: EventChannel::bind(qemu.id, port)?,
            }),
            _ => Err(Error::NoVnc),
        }
    }

    fn word(&self, offset: usize) -> u32 {
        self.pages.load_u32(offset).token()
    }
}

fn broken(_: Corrupt) -> Error {
    Error::ScreenCorrupt
}

impl Screens {
    pub fn new(vm: &Vm) -> Self {
        Self { store: vm.store().clone(), open: Monitor::default() }
    }

    pub fn close(&self, qemu: Domain) {
        self.open.lock().remove(&qemu.serial);
    }

    /// A session's number is its QemuVM's serial number and a count, so none outlives a reboot.
    pub fn open(&self, guests: &Guests, guest: &str) -> Result<Viewer> {
        let (qemu, count) = guests.with_qemu(guest, |qemu| {
            let known = self.open.lock().get(&qemu.serial).cloned();
            let screen =
                known.map_or_else(|| Screen::connect(&self.store, qemu).map(Arc::new), Ok)?;
            self.open.lock().insert(qemu.serial, screen.clone());
            let count = screen.word(SESSION).wrapping_add(1);
            screen.pages.store_u32(SESSION, count);
            screen.port.notify()?;
            Result::Ok((qemu, count))
        })??;
        let viewer = Viewer { session: qemu.serial << 32 | u64::from(count) };
        let accepted = |screen: &Screen| Ok((screen.word(ACCEPTED) == count).then_some(viewer));
        let viewer = self.await_screen(viewer, Instant::now() + ANSWER_TIME, accepted)?;
        viewer.ok_or_else(|| Error::ScreenSilent(guest.into()))
    }

    pub fn read(&self, query: ScreenQuery) -> Result<ScreenChunk> {
        let (viewer, mut asked) = (Viewer { session: query.session }, false);
        let chunk = self.await_screen(viewer, poll_deadline(query.wait_ms), |screen| {
            let ring = rings(&screen.pages).to_client;
            if !std::mem::replace(&mut asked, true) {
                if !ring.consume_until(query.offset as u32) {
                    return Err(Error::BadScreenOffset);
                }
                screen.port.notify()?;
            }
            let hung_up = screen.word(ENDED) == query.session as u32;
            let data = ring.peek(&mut vec![0; TO_VIEWER_SIZE]).map_err(broken)?.1.opaque().to_vec();
            let ended = hung_up && data.is_empty();
            Ok((ended || !data.is_empty()).then_some(ScreenChunk { data, ended }))
        })?;
        Ok(chunk.unwrap_or(ScreenChunk { data: Vec::new(), ended: false }))
    }

    pub fn write(&self, guest: &str, viewer: Viewer, mut input: &[u8]) -> Result<()> {
        let sent = self.await_screen(viewer, Instant::now() + ANSWER_TIME, |screen| {
            input = &input[rings(&screen.pages).to_service.write(input).map_err(broken)?..];
            screen.port.notify()?;
            Ok(input.is_empty().then_some(()))
        })?;
        sent.ok_or_else(|| Error::ScreenUnread(guest.into()))
    }

    /// Returns what `look` finds by the deadline, as long as the session lasts.
    fn await_screen<T>(
        &self,
        Viewer { session }: Viewer,
        deadline: Instant,
        mut look: impl FnMut(&Screen) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let screen = self.open.lock().get(&(session >> 32)).cloned();
            let screen = screen.filter(|screen| screen.word(SESSION) == session as u32);
            let screen = screen.ok_or(Error::ViewerGone)?;
            let found = look(&screen)?;
            if found.is_some() || Instant::now() >= deadline {
                return Ok(found);
            }
            screen.port.wait(Some(LOOK_AGAIN))?;
        }
    }
}
