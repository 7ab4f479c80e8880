//! What the `xoar` command does with no host.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use manual::Runner;
use serde_json::Value;
use tempfile::TempDir;

/// A working folder that is also the state folder, and has no QEMU until a test writes one.
struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(manual::repository("configs"), desk.0.path().join("configs"))
            .unwrap();
        desk
    }

    fn write(&self, name: &str, content: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// The status, the output and the errors.
    fn run(&self, line: &str) -> (i32, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xoar"));
        command.args(line.split(' ')).current_dir(&self.0).env_remove("XOAR_CONTEXT");
        command.env("XOAR_HOME", self.0.path()).env("XOAR_QEMU", "./qemu");
        command.env("XOAR_PARTS", manual::repository("out/parts"));
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    #[track_caller]
    fn fails(&self, line: &str, expected: &str) {
        let (status, _, errors) = self.run(line);
        assert!(status == 1 && errors.contains(expected), "{line}: {status}: {errors}");
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line).1).unwrap()
    }
}

#[test]
fn a_word_that_is_no_command_is_explained() {
    let desk = Desk::new();
    desk.fails("remus web other", "does not support xl's 'remus'");
    desk.fails("cpupool-l", "does not support xl's 'cpupool-list'");
    desk.fails("d web", "ambiguous: destroy, domid, domname, define, dump-core, dmesg");
    desk.fails("frobnicate", "there is no command 'frobnicate'");
    for prefix in
        ["li", "shu web", "dest -f web", "cons web", "un web", "-vvv i", "ren a b", "vcpu-l", "to"]
    {
        desk.fails(prefix, "no host is chosen");
    }
}

#[test]
fn create_takes_flags_and_overrides_in_any_order() {
    let desk = Desk::new();
    for line in [
        "create -n configs/guests/demo.cfg memory=512",
        "cr configs/guests/demo.cfg -n memory=512 -c",
        "create memory=512 -nf configs/guests/demo.cfg",
    ] {
        let guest = desk.json(line);
        assert!(guest["name"] == "demo" && guest["memory_mib"] == 512, "{line}: {guest}");
    }
}

#[test]
fn a_bad_config_is_refused_with_its_line_before_any_host_is_asked() {
    let desk = Desk::new();
    desk.write("bad.cfg", "\u{feff}name = 'web'\r\nmemory = '2G'\r\n");
    for command in ["check", "create"] {
        desk.fails(&format!("{command} bad.cfg"), "bad.cfg:2");
        let refusal = desk.json(&format!("{command} --json bad.cfg"));
        assert!(refusal["ok"] == false && refusal["line"] == 2, "{refusal}");
        desk.fails(&format!("{command} absent.cfg"), "cannot read absent.cfg");
    }
    for good in ["guests/demo.cfg", "hosts/partitioned", "hosts/public-cloud/netback.cfg"] {
        let report = desk.json(&format!("check configs/{good} --json"));
        assert!(report["ok"] == true && report["warnings"] == Value::Array(vec![]), "{report}");
    }
}

#[test]
fn check_refuses_what_image_or_create_would() {
    let desk = Desk::new();
    desk.write("host/host.cfg", "base = '../configs/hosts/public-cloud'\n");
    let permit = "serviceVM { permit_hypercall('domctl.createdomain') }";
    for (text, expected) in [(permit, "only the Builder"), ("image = './absent'", "absent")] {
        desk.write("host/console.cfg", text);
        for line in ["check host", "image host -o host.iso"] {
            desk.fails(line, "console.cfg:1");
            desk.fails(line, expected);
        }
    }
    desk.write("alone.cfg", &format!("name = 'a'; image = './a'; memory = 8\n{permit}"));
    desk.fails("check alone.cfg", "only the Builder");
    desk.write("pci.cfg", "name = 'a'; kernel = 'k'\npci = ['03:00.0']");
    desk.fails("check pci.cfg", "pci.cfg:2");
    desk.write("long.cfg", &format!("name = 'a'; kernel = 'k'{}", "\n".repeat(200_000)));
    desk.fails("check long.cfg", "larger than 256 KiB");
}

#[test]
fn a_qemu_that_is_known_to_fail_is_refused() {
    let desk = Desk::new();
    desk.fails("lab up configs/hosts/public-cloud", "install QEMU 7.2");
    desk.write("qemu", "#!/bin/sh\necho 'QEMU emulator version 10.0.2 (Debian)'\n");
    fs::set_permissions(desk.0.path().join("qemu"), fs::Permissions::from_mode(0o755)).unwrap();
    desk.fails("lab up configs/hosts/public-cloud", "QEMU 10.0.2 cannot run the lab");
    desk.fails("lab status", "no lab runs");
    desk.fails("lab up --host 2", "--host 2 needs --hosts 2");
    assert_eq!(desk.run("lab up --hosts 3").0, 2);
    assert_eq!(desk.run("lab down").0, 0);
}

#[test]
fn a_mistake_in_the_lab_file_is_named() {
    let desk = Desk::new();
    desk.write("host/host.cfg", "base = '../configs/hosts/public-cloud'\n");
    for (file, expected) in [
        (r#"{"iomu": false}"#, "unknown field `iomu`"),
        ("\u{feff}{\r\n\"devices\": {\"netbak\": \"e1000e\"}}", "no NetBack or BlkBack 'netbak'"),
        (r#"{"devices": {"netback": "nvme"}}"#, "netback cannot drive"),
        (r#"{"disks": {"netback": {"volatile_cache": true}}}"#, "no BlkBack 'netback'"),
        (r#"{"disks": {"blkback": {"sector_bytes": 1000}}}"#, "512 or 4096"),
        (r#"{"extra_devices": ["edu,x=y"]}"#, "expected one of"),
    ] {
        desk.write("host/lab.json", file);
        desk.fails("lab up host", expected);
    }
}

#[test]
fn the_manuals_lab_file_is_read() {
    let desk = Desk::new();
    desk.write("host/host.cfg", "base = '../configs/hosts/public-cloud'\n");
    for example in Runner::LabFile.examples() {
        desk.write("host/lab.json", &example.text);
        // QEMU is looked for once the file has been accepted.
        desk.fails("lab up host", "install QEMU 7.2");
    }
}

#[test]
fn the_manuals_configs_pass_the_check() {
    let desk = Desk::new();
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    std::thread::spawn(move || server.incoming().for_each(drop));
    assert_eq!(desk.run("audit credentials host/pki --host cloud1 --host rack4-07").0, 0);
    for example in Runner::Check.examples() {
        let is_whole = example.text.starts_with("name ");
        let parts =
            if is_whole { vec![&*example.text] } else { example.text.split("\n\n").collect() };
        for text in parts {
            let sets = |key| text.lines().any(|line| line.split(' ').next() == Some(key));
            let (file, start) = if ["bridge", "management", "audit"].into_iter().any(sets) {
                ("host/host.cfg", "base = '../configs/hosts/public-cloud'")
            } else {
                ("example.cfg", if is_whole { "" } else { "name = 'web'; kernel = 'vmlinuz'" })
            };
            // `check` tries the audit database, so that is a server here which hangs up.
            let text = text.replace("192.0.2.5:5432", &address);
            desk.write(file, &format!("{start}\n{text}"));
            let mut report = desk.json(&format!("check {file} --json"));
            if let Some(warnings) = report["warnings"].as_array_mut() {
                warnings.retain(|it| !it["why"].to_string().contains("not tried on the server"));
            }
            assert_eq!(report["warnings"], Value::Array(vec![]), "{}: {report}", example.page);
        }
    }
}

#[test]
fn contexts_are_checked_and_a_newer_file_is_left_alone() {
    let desk = Desk::new();
    desk.fails("context add a 127.0.0.1 keys", "write HOST:PORT");
    desk.fails("context add a 127.0.0.1:8443 keys", "keys/ca.pem");
    desk.fails("context use a", "there is no context 'a'");
    desk.write("contexts.json", r#"{"version": 2}"#);
    desk.fails("list", "use a newer xoar");
    desk.fails("context remove a", "use a newer xoar");
}

#[test]
fn completions_know_the_commands() {
    let (status, script, _) = Desk::new().run("completions bash");
    assert!(status == 0 && script.contains("block-attach") && script.contains("--services"));
}

#[test]
fn installed_as_xl_it_answers_to_that_name() {
    let desk = Desk::new();
    let xl = desk.0.path().join("xl");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_xoar"), &xl).unwrap();
    let run = |words: &[&str]| Command::new(&xl).args(words).output().unwrap();
    let wrong = run(&["domid"]);
    assert!(
        wrong.status.code() == Some(2)
            && String::from_utf8_lossy(&wrong.stderr).contains("xl domid")
    );
    assert!(String::from_utf8_lossy(&run(&["completions", "bash"]).stdout).contains("_xl()"));
}

#[test]
fn every_command_has_a_man_page() {
    let desk = Desk::new();
    assert_eq!(desk.run("manual man").0, 0);
    for (page, text) in
        [("xoar", "xoar\\-create"), ("xoar-create", "paused"), ("xoar-volume-clone", "SYNOPSIS")]
    {
        let roff = fs::read_to_string(desk.0.path().join(format!("man/{page}.1"))).unwrap();
        assert!(roff.contains(text), "{roff}");
    }
}
