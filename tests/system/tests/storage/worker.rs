//! One Linux guest that the tests share, since a boot costs far more than attaching a disk.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

use system_harness::Guest;

use crate::{guest, host};

const NAME: &str = "worker";

static SHARED: Mutex<Option<Guest>> = Mutex::new(None);

/// Dropping it detaches its disks, and checks that the guest has seen no error on them.
pub struct Worker {
    guest: MutexGuard<'static, Option<Guest>>,
    disks: Vec<&'static str>,
}

/// Returns the guest with these disks. Each is a vdev and the rest of its spec.
pub fn worker(disks: &[(&'static str, &str)]) -> Worker {
    let mut shared = SHARED.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    shared.get_or_insert_with(|| guest(NAME).start());
    let mut worker = Worker { guest: shared, disks: Vec::new() };
    for (vdev, spec) in disks {
        host().xoar(&["block-attach", NAME, &format!("vdev={vdev},{spec}")]).ok();
        worker.disks.push(vdev);
        worker.run(&format!("await /dev/{vdev}")).ok();
    }
    worker
}

/// Destroys the guest, if there is one.
pub fn dismiss() {
    SHARED.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).take();
}

impl Worker {
    /// Gives the guest to a test that ends the host. The next test boots another.
    pub fn into_guest(mut self) -> Guest {
        self.guest.take().unwrap()
    }
}

impl Deref for Worker {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        self.guest.as_ref().unwrap()
    }
}

impl DerefMut for Worker {
    fn deref_mut(&mut self) -> &mut Guest {
        self.guest.as_mut().unwrap()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some(mut guest) = self.guest.take().filter(|_| !std::thread::panicking()) else {
            return;
        };
        let complaints = "dmesg | grep -Ei 'I/O error|EXT4-fs error|disabled for further use'";
        assert_eq!(guest.run(&format!("{complaints} || true")).ok(), "");
        for vdev in &self.disks {
            host().xoar(&["block-detach", NAME, vdev]).ok();
            guest.run(&format!("while [ -e /dev/{vdev} ]; do sleep 0.2; done")).ok();
        }
        *self.guest = Some(guest);
    }
}
