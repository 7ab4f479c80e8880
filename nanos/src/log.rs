//! The log: Xen's console, or the domain's own console ring.

use core::fmt::{self, Write};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tainted::Tainted;
use xen_abi::{Result, sys};

use crate::hypercall::XEN;
use crate::ring;

static USE_RING: AtomicBool = AtomicBool::new(false);

/// Logs one line. Xen prints it as `(name) text`.
#[macro_export]
macro_rules! log {
    ($($text:tt)*) => { $crate::log::line(format_args!($($text)*)) };
}

/// Sends the log to the console ring from now on, as a guest must.
pub fn use_console_ring() {
    USE_RING.store(true, Relaxed);
}

#[doc(hidden)]
pub fn line(text: fmt::Arguments) {
    let mut line = Line { bytes: [0; 256], used: 0 };
    let _ = write!(line, "{text}{}", if USE_RING.load(Relaxed) { "\r\n" } else { "\n" });
    line.flush();
}

/// Gathers pieces, so that a line costs one hypercall.
struct Line {
    bytes: [u8; 256],
    used: usize,
}

impl Line {
    fn flush(&mut self) {
        let bytes = &self.bytes[..core::mem::take(&mut self.used)];
        if !USE_RING.load(Relaxed) {
            let _ = write_raw(bytes);
        } else if let Ok(console) = ring::Client::console() {
            let _ = console.send(bytes);
        }
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if self.used == self.bytes.len() {
                self.flush();
            }
            self.bytes[self.used] = byte;
            self.used += 1;
        }
        Ok(())
    }
}

/// Writes to Xen's console. The Console VM's bytes reach the serial line as they are.
pub fn write_raw(bytes: &[u8]) -> Result<()> {
    let args = [sys::CONSOLEIO_write as usize, bytes.len(), bytes.as_ptr() as usize];
    // SAFETY: Xen only reads the slice.
    unsafe { XEN.raw(sys::__HYPERVISOR_console_io, args) }.map(drop)
}

/// Takes what was typed on the serial line. `VIRQ_CONSOLE` announces it.
pub fn read_raw(to: &mut [u8]) -> Result<Tainted<&[u8]>> {
    let args = [sys::CONSOLEIO_read as usize, to.len(), to.as_mut_ptr() as usize];
    // SAFETY: Xen writes at most the slice.
    let count = unsafe { XEN.raw(sys::__HYPERVISOR_console_io, args) }?;
    Ok(Tainted::new(&to[..count]))
}
