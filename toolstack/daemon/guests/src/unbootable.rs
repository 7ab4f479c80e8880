//! Tells a guest that found nothing to start from one that has run. Its firmware can only power
//! off or crash, so it leaves the cause as the last words on its console.
//!
//! A guest can write those words too, and then ends itself as crashed. They stay a short text.

use xoar_config::GuestType;

use crate::host::Console;
use crate::lifecycle::Record;

/// GRUB's scripts write this, and so does the last boot device of an HVM guest.
const FIRMWARE: &str = "xoar: cannot boot: ";
const GRUB_ERROR: &str = "error: ";
const SHIM: &str = "(XEN) ";
const SHIM_PANIC: &str = "(XEN) Panic on CPU 0:";
/// Each of the shim's panics over a kernel that it cannot load has one of these.
const SHIM_LOADING: [&str; 3] = ["omain 0", "DOM0", "ot enough"];
const MAX_CHARS: usize = 300;

fn cause(console: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(console);
    let lines = Vec::from_iter(text.split(['\r', '\n']).map(str::trim).filter(|it| !it.is_empty()));
    let (last, earlier) = lines.split_last()?;
    let cause = if let Some(cause) = last.strip_prefix(FIRMWARE) {
        let detail = earlier.last().and_then(|line| line.split_once(GRUB_ERROR));
        let detail = detail.filter(|_| cause.contains("does not load"));
        detail.map_or(cause.into(), |(_, detail)| format!("{cause} (GRUB: {detail})"))
    } else {
        let panic = lines.iter().position(|line| *line == SHIM_PANIC)?;
        let why = lines.get(panic + 1)?.strip_prefix(SHIM)?;
        SHIM_LOADING.iter().find(|words| why.contains(**words))?;
        format!("the PV shim cannot load the kernel ({why}); its console says more")
    };
    Some(cause.chars().filter(|c| !c.is_control()).take(MAX_CHARS).collect())
}

/// Says why a run that has stopped could not boot, if that is what happened.
pub fn boot_error(console: &dyn Console, record: &Record) -> Option<String> {
    let config = &record.guest.config;
    if config.kind == GuestType::Pvh && !config.bootloader {
        return None;
    }
    let speaker = record.run.qemu.as_ref().map_or(record.run.domain, |qemu| qemu.domain);
    cause(&console.history(speaker).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_words_of_a_console_are_a_cause() {
        let failed = "\x1b[Herror: out of memory.\n\r\n\rxoar: cannot boot: /k does not load\n\r";
        assert_eq!(cause(failed.as_bytes()).unwrap(), "/k does not load (GRUB: out of memory.)");
        assert_eq!(cause(format!("{failed}reboot: Power down\r\n").as_bytes()), None);
        assert_eq!(cause(b""), None);
    }

    #[test]
    fn a_panic_of_the_shim_is_a_cause_only_while_it_loads_the_kernel() {
        let panic = |why| cause(format!("{SHIM_PANIC}\r\n(XEN) {why}\r\n(XEN) ***\r\n").as_bytes());
        assert!(panic("Could not construct domain 0").unwrap().contains("construct domain 0"));
        assert_eq!(panic("FATAL PAGE FAULT"), None);
    }

    #[test]
    fn a_cause_is_short_and_cannot_steer_a_terminal() {
        let console = format!("{FIRMWARE}\x1b[2J\x07{}", "é".repeat(9000));
        let cause = cause(console.as_bytes()).unwrap();
        assert!(cause.starts_with("[2Jé") && cause.chars().count() == MAX_CHARS);
    }
}
