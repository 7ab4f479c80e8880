//! Postmark in a transaction, against the same on a volume that the guest has to itself.
//!
//! Each turn has a disk of its own, so in a transaction it pays for every first write to a block.

use std::process::Command;

use system_harness::{Output, noise};

use super::rig::Rig;

const MIB: usize = 48;
/// These are the sizes of `cost-postmark`.
const TRANSACTIONS: u32 = 1000;
const SCRIPT: &str = r"set number 200\nset subdirectories 10\nrun\nquit\n";
/// Each is a row, and whether the disk's free blocks hold old data, which an overlay has to copy.
const ROWS: [(&str, bool); 2] = [("tx-postmark", false), ("tx-postmark-used", true)];

pub fn run(rig: &mut Rig) {
    for (row, is_used) in ROWS {
        let content = if is_used { noise(MIB << 20, 1) } else { vec![0; MIB << 20] };
        let image = rig.xoar.file("postmark.ext4", content);
        let options = [
            "-qFt",
            "ext4",
            "-b",
            "4096",
            "-E",
            "nodiscard,lazy_itable_init=0,lazy_journal_init=0",
        ];
        Output::of(Command::new("/sbin/mke2fs").args(options).arg(&image), b"").ok();
        let volumes = Vec::from_iter((0..rig.turns()).map(|turn| format!("{row}-{turn}")));
        volumes.iter().for_each(|name| rig.volume(&["import", name, &image]));
        // The aborted transaction leaves the volumes as they were for the other side.
        let costs = [true, false].map(|is_transaction| measure(rig, &volumes, is_transaction));
        rig.record(row, "transaction", costs);
    }
}

fn measure(rig: &Rig, volumes: &[String], is_transaction: bool) -> crate::cost::model::Breakdown {
    let letters = || ('a'..).take(volumes.len());
    let mut builder = rig.xoar.guest("mail");
    for (name, letter) in volumes.iter().zip(letters()) {
        builder = builder.disk(&format!("{name},raw,xvd{letter},rw"));
    }
    if is_transaction {
        builder = builder.set("transaction=1").set("tx_end='abort'");
        builder = builder.set("tx_deny=['write:/usr/local/bin', 'read:/lost+found']");
    }
    let mut guest = builder.start();
    for (turn, letter) in letters().enumerate() {
        let script = format!(r"set location /{turn}\nset transactions {TRANSACTIONS}\n{SCRIPT}");
        guest
            .run(&format!(
                "await /dev/xvd{letter}; mkdir /{turn}; mount -t ext4 /dev/xvd{letter} /{turn}"
            ))
            .ok();
        guest
            .run(&format!("printf '{script}' >/tmp/{turn}; postmark </dev/null >/dev/null; sync"))
            .ok();
    }
    let cost = rig.cost(TRANSACTIONS, |turn| {
        let report = guest.run(&format!("postmark /tmp/{turn} && sync")).ok();
        assert!(report.contains(" created (") && !report.contains("Error"), "{report}");
    });
    guest.type_line("umount -a -r 2>/dev/null; poweroff -f");
    // This fails if the transaction has broken a rule.
    rig.xoar.xoar(&["wait", "mail"]).ok();
    cost
}
