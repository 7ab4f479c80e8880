//! Two probes that log at the same time, one through Xen and one through the Console.

use system_harness::Host;

use crate::probes::Folder;

/// Each logs by one of the two ways to the serial line, for about as long as the other.
const TALKERS: [(&str, &str, &str); 2] = [
    ("by-console", "blkback", "chatter;"),
    ("by-xen", "xenstore-logic", "chatter; chatter; chatter;"),
];

pub fn add_talkers(folder: &Folder) {
    TALKERS.iter().for_each(|(name, class, script)| folder.probe(name, class, "", script));
}

/// The serial line, once the talkers have finished.
pub fn after_talkers(host: &Host) -> String {
    TALKERS
        .iter()
        .for_each(|(name, ..)| drop(host.wait_for_serial(&format!("({name}) probe done"))));
    host.serial()
}
