//! A probe in the Movers' place, and what it reaches.

use std::path::PathBuf;

use system_harness::{Xoar, part};
use xoar_api::{Layout, SavedGuest};

use crate::operations;
use crate::probes::Folder;

/// Returns the probe, with the operations in the room that it keeps for them.
pub fn program(folder: &Folder) -> PathBuf {
    let (mut bytes, list) =
        (std::fs::read(part("bin/privilege-probe")).unwrap(), operations::list());
    let room = bytes.windows(64).position(|it| it == [b'%'; 64]).unwrap();
    assert_eq!(bytes[room + list.len()], b'%', "the probe needs more room");
    bytes[room..][..list.len()].copy_from_slice(list.as_bytes());
    let file = folder.0.join("mover");
    std::fs::write(&file, bytes).unwrap();
    file
}

/// Returns the findings of an outgoing Mover for `guest`, and of an incoming one.
pub fn reports(toolstack: &Xoar, guest: &str) -> [String; 2] {
    let layout = Layout { seen_mib: 8, ..Default::default() };
    let config = SavedGuest { layout, disks: Vec::new() }
        .before("name = 'newcomer'\ntype = 'pvh'\nkernel = 'probe'\nmemory = 8\n");
    let (core, path) = (toolstack.file("probe.core", ""), "/v1/restore");
    let name = "toolstack-b";
    let answers = [
        toolstack.xoar(&["dump-core", guest, &core]).fails(),
        toolstack.curl(name, Some(name), ("POST", path), config.as_bytes()).ok(),
    ];
    answers.map(|answer| {
        let report = answer.split_once("<[").and_then(|(_, rest)| rest.split_once('>'));
        format!("[{}", report.unwrap_or_else(|| panic!("{answer}")).0)
    })
}
