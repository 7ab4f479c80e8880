//! The soak's host, and what it takes to get an answer from it while it is being hurt.

use std::path::PathBuf;

use system_harness::{
    Host, HostBuilder, Output, Value, Xoar, part, repository, traveller, wait_for,
};

/// Each VM that has a saboteur, with its memory and its rights.
const SABOTAGED: [(&str, u32, &str); 3] = [
    ("netback", 64, "assign_pci_class(network); allow_delegation(toolstack); nic_vm [event];"),
    ("blkback", 64, "assign_pci_class(storage); allow_delegation(toolstack);"),
    ("toolstack", 128, ""),
];

/// The default host, with the same programs but for XenStore-Logic's tricks and the saboteurs.
fn folder(toolstack_timer_s: u32) -> PathBuf {
    let folder = Host::fresh_home();
    let write = |file: &str, bytes: &[u8]| std::fs::write(folder.join(file), bytes).unwrap();
    let read =
        |name: &str| std::fs::read(part(&format!("bin/{name}"))).expect("run `make test-parts`");
    let base = repository("configs/hosts/public-cloud");
    write("host.cfg", format!("base = {base:?}\nname = 'soak'\ndebug_keys = 1\n").as_bytes());
    write("lab.json", br#"{ "disk_mib": 512 }"#);
    write("xenstore-logic.cfg", b"image = 'rogue-logic'\n");
    // A hang lasts until the timer ends it.
    for ((name, memory, rights), timer_s) in SABOTAGED.into_iter().zip([60, 70, toolstack_timer_s])
    {
        let block = format!("{rights} restart_policy [timer, '{timer_s}s']");
        let program = read(name);
        write(name, &[&read("saboteur"), &program, &program.len().to_le_bytes()[..]].concat());
        let config = format!("image = './{name}'\nmemory = {memory}\nserviceVM {{ {block} }}\n");
        write(&format!("{name}.cfg"), config.as_bytes());
    }
    folder
}

pub fn lab(toolstack_timer_s: u32) -> HostBuilder {
    let lab = Host::lab(folder(toolstack_timer_s)).patient();
    let zeros = |name, bytes| (name, lab.file(name, vec![0; bytes]));
    let volumes = [zeros("shared", 4096), zeros("ledger", crate::load::LEDGER_BYTES)];
    let lab = volumes.into_iter().fold(lab, |lab, (name, file)| lab.volume(name, file));
    traveller::with_volumes(lab.volume("tiny", part("bin/ending-probe")))
}

/// Returns what a command has printed, or its refusal.
pub fn outcome(output: Output) -> anyhow::Result<String> {
    anyhow::ensure!(output.status == 0, "{}", (output.stdout + &output.stderr).trim());
    Ok(output.stdout)
}

/// Repeats a command that a fault may cut short, and that does no harm if it is done twice.
#[track_caller]
pub fn insist(xoar: &Xoar, arguments: &[&str]) -> String {
    wait_for(&format!("{arguments:?} to succeed"), || {
        let Output { status, stdout, stderr, .. } = xoar.xoar(arguments);
        if status != 0 {
            println!("repeating {arguments:?}: {}", (stdout.clone() + &stderr).trim());
        }
        (status == 0).then_some(stdout)
    })
}

#[track_caller]
pub fn json(xoar: &Xoar, arguments: &[&str]) -> Value {
    serde_json::from_str(&insist(xoar, &[&["--json"], arguments].concat())).expect("JSON")
}

#[track_caller]
pub fn list(xoar: &Xoar, arguments: &[&str]) -> Vec<Value> {
    serde_json::from_value(json(xoar, arguments)).expect("an array")
}
