//! HVM guests' screens. VNC's bytes are passed on unread, and every wait for a QemuVM is bounded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use linux_agent::{EventChannel, SharedPages};
use qemu_vm::{ACCEPTED, Corrupt, ENDED, PAGES, SESSION, TO_VIEWER_SIZE, rings};
use xenstore_client::path::home;
use xoar_api::{ScreenChunk, ScreenQuery, Viewer};

use crate::Toolstack;
use crate::error::{Error, Result, refusal};
use crate::guests::Domain;
use crate::store::{Store, read_foreign};
use crate::sync::{Monitor, poll_deadline};

const ANSWER_TIME: Duration = Duration::from_secs(30);
/// Threads share a port, so each also looks this often.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// By the serial number of the QemuVM. An entry keeps that VM's pages, so it goes with the VM.
pub type Screens = Monitor<BTreeMap<u64, Arc<Screen>>>;

pub struct Screen {
    pages: SharedPages,
    port: EventChannel,
}

impl Screen {
    fn connect(qemu: Domain) -> Result<Self> {
        let node = format!("{}/{}", home(qemu.domid), qemu_vm::NODE);
        let text = read_foreign::<String>(&mut Store::open()?, &node)?.unwrap_or_default();
        match Vec::from_iter(text.split(' ').map_while(|word| word.parse().ok())).split_first() {
            Some((&port, references)) if references.len() == PAGES => Ok(Self {
                pages: SharedPages::map(qemu.domid, references)?,
                port: EventChannel::bind(qemu.domid, port)?,
            }),
            _ => Err(refusal!(Unsupported, "the guest offers no screen; set vnc = 1")),
        }
    }

    fn word(&self, offset: usize) -> u32 {
        self.pages.load_u32(offset).opaque()
    }
}

fn broken(_: Corrupt) -> Error {
    refusal!(Internal, "the guest's QemuVM has corrupted the rings of its screen")
}

impl Toolstack {
    /// A session's number is its QemuVM's serial number and a count, so none outlives a reboot.
    pub fn open_screen(&self, guest: &str) -> Result<Viewer> {
        let (claim, qemu) = self.claim_qemu(guest)?;
        let known = self.screens.lock().get(&qemu.serial).cloned();
        let screen = known.map_or_else(|| Screen::connect(qemu).map(Arc::new), Ok)?;
        self.screens.lock().insert(qemu.serial, screen.clone());
        let count = screen.word(SESSION).wrapping_add(1);
        screen.pages.store_u32(SESSION, count);
        screen.port.notify()?;
        drop((screen, claim));
        let viewer = Viewer { session: qemu.serial << 32 | u64::from(count) };
        let accepted = |screen: &Screen| Ok((screen.word(ACCEPTED) == count).then_some(viewer));
        let viewer = self.await_screen(viewer, Instant::now() + ANSWER_TIME, accepted)?;
        viewer.ok_or_else(|| refusal!(Timeout, "the QemuVM of {guest} does not answer"))
    }

    pub fn read_screen(&self, query: ScreenQuery) -> Result<ScreenChunk> {
        let (viewer, mut asked) = (Viewer { session: query.session }, false);
        let chunk = self.await_screen(viewer, poll_deadline(query.wait_ms), |screen| {
            let ring = rings(&screen.pages).to_client;
            if !std::mem::replace(&mut asked, true) {
                if !ring.consume_until(query.offset as u32) {
                    return Err(refusal!(Invalid, "the offset is not where the last read ended"));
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

    pub fn write_screen(&self, guest: &str, viewer: Viewer, mut input: &[u8]) -> Result<()> {
        let sent = self.await_screen(viewer, Instant::now() + ANSWER_TIME, |screen| {
            input = &input[rings(&screen.pages).to_service.write(input).map_err(broken)?..];
            screen.port.notify()?;
            Ok(input.is_empty().then_some(()))
        })?;
        sent.ok_or_else(|| refusal!(Timeout, "the QemuVM of {guest} takes no input"))
    }

    /// What `look` finds by the deadline, as long as the session lasts.
    fn await_screen<T>(
        &self,
        Viewer { session }: Viewer,
        deadline: Instant,
        mut look: impl FnMut(&Screen) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            let screen = self.screens.lock().get(&(session >> 32)).cloned();
            let screen = screen.filter(|screen| screen.word(SESSION) == session as u32);
            let screen = screen.ok_or_else(|| {
                refusal!(NotFound, "the guest has ended, or another viewer has its screen")
            })?;
            let found = look(&screen)?;
            if found.is_some() || Instant::now() >= deadline {
                return Ok(found);
            }
            screen.port.wait(Some(LOOK_AGAIN))?;
        }
    }
}
