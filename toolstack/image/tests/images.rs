//! Builds images from the real parts, with the real `checkpolicy` and GRUB.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use xoar_config::{Class, Host};
use xoar_image::{Options, Parts, build, compile_policy, rehearse, update};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn parts() -> Parts {
    Parts::at(std::env::var("XOAR_PARTS").unwrap_or(format!("{ROOT}/out/parts")))
}

/// The partitioned host, with `text` added to `file`.
fn folder(file: &str, text: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let base = format!("base = '{ROOT}/configs/hosts/partitioned'");
    std::fs::write(folder.path().join("host.cfg"), base).unwrap();
    std::fs::write(folder.path().join(file), text).unwrap();
    folder
}

fn host(file: &str, text: &str) -> (TempDir, Host) {
    let folder = folder(file, text);
    let host = Host::read(folder.path()).unwrap().value;
    (folder, host)
}

fn permit(vm: &str, hypercall: &str) -> Result<(), String> {
    let rest = if vm == "netback-a" { "allow_delegation(toolstack-a)" } else { "" };
    let block =
        format!("serviceVM {{ restart_policy [event]\n permit_hypercall('{hypercall}'); {rest} }}");
    let folder = folder(&format!("{vm}.cfg"), &block);
    let host = Host::read(folder.path()).map_err(|error| error.to_string())?.value;
    compile_policy(&host, &parts(), folder.path()).map(drop).map_err(|error| error.to_string())
}

fn image(folder: &Path, host: &Host) -> Result<(), String> {
    let options = Options { lab: true, credentials: folder.join("credentials"), audit: None };
    build(host, &parts(), &options, &folder.join("host.iso")).map_err(|error| error.to_string())
}

#[test]
fn a_permit_that_breaks_a_promise_fails_with_its_file_and_line() {
    for (vm, hypercall, promise) in [
        ("toolstack-a", "domctl.createdomain", "only the Builder"),
        ("toolstack-a", "xoar_op.copy_in", "only the Builder"),
        ("toolstack-a", "domctl.getvcpucontext", "without a grant"),
        ("toolstack-a", "xsm_op.load", "nobody changes the policy"),
        ("toolstack-a", "xsm_op.setenforce", "nobody changes the policy"),
        ("toolstack-a", "xoar_op.delegate", "only the boot VMs"),
        ("toolstack-b", "xoar_op.power", "the one Toolstack"),
        ("builder", "memory_op.add_to_physmap_batch", "without a grant"),
        ("netback-a", "domctl.pausedomain", "only a Toolstack"),
        ("netback-a", "domctl.iomem_permission", "assign_pci_device"),
        ("xenstore-logic", "grant_table_op.copy", "reaches no guest"),
    ] {
        let error = permit(vm, hypercall).expect_err(hypercall);
        assert!(error.contains(&format!("{vm}.cfg:2")) && error.contains(promise), "{error}");
    }
    permit("netback-a", "sysctl.physinfo").unwrap();
    permit("toolstack-a", "platform_op.settime64").unwrap();
}

#[test]
fn the_config_and_checkpolicy_agree_on_which_permits_break_a_promise() {
    let (folder, host) = host("notes.txt", "");
    let definitions = parts().path("xen/flask").unwrap();
    for service in ["toolstack-a", "xenstore-logic"].map(|name| host.service(name).unwrap()) {
        let with = |permits: &[&str]| flask_policy::Vm {
            permits: permits.iter().map(|name| name.to_string()).collect(),
            ..service.in_policy()
        };
        let compiles = |permits: &[&str]| {
            let others = host.services.iter().filter(|other| *other.name != *service.name);
            let mut vms = Vec::from_iter(others.chain(&host.qemu).map(|vm| vm.in_policy()));
            vms.extend([with(permits), flask_policy::Vm::new("pciback", Class::PciBack)]);
            flask_policy::compile(&vms, false, &definitions, folder.path()).is_ok()
        };
        let (allowed, mut refused): (Vec<&str>, Vec<&str>) =
            flask_policy::operations().partition(|name| with(&[name]).broken_promise().is_none());
        assert!(compiles(&allowed), "{}", *service.name);
        refused.sort_by_key(|name| with(&[name]).broken_promise());
        refused.dedup_by_key(|name| with(&[name]).broken_promise());
        assert!(refused.iter().all(|name| !compiles(&[name])), "{}", *service.name);
    }
}

#[test]
fn every_line_that_a_denial_offers_outright_compiles() {
    let advice = flask_policy::permissions().filter_map(flask_policy::missing_permit);
    let lines: Vec<String> = advice.filter(|advice| advice.ends_with(')')).collect();
    assert!(lines.len() > 20);
    let (folder, host) = host("console.cfg", &format!("serviceVM {{ {} }}", lines.join(";")));
    compile_policy(&host, &parts(), folder.path()).unwrap();
}

/// Says how often the middle of a key's file occurs in `bytes`.
fn copies(folder: &Path, key: &str, bytes: &[u8]) -> usize {
    let key = std::fs::read_to_string(folder.join("credentials").join(key)).unwrap();
    String::from_utf8_lossy(bytes).matches(key.lines().take(3).last().unwrap()).count()
}

fn extract(iso: &Path, path: &str) -> Vec<u8> {
    let file = iso.with_file_name(Path::new(path).file_name().unwrap());
    let mut xorriso = Command::new("osirrox");
    xorriso.arg("-indev").arg(iso).args(["-extract", path]).arg(&file);
    assert!(xorriso.output().unwrap().status.success());
    std::fs::read(file).unwrap()
}

#[test]
fn a_medium_is_private_and_only_its_key_opens_the_servers_keys_in_an_update() {
    let (folder, host) = host("notes.txt", "");
    let (folder, iso) = (folder.path(), &folder.path().join("host.iso"));
    image(folder, &host).unwrap();
    assert_eq!(iso.metadata().unwrap().permissions().mode() & 0o077, 0);
    let menu = String::from_utf8(extract(iso, "/boot/grub/grub.cfg")).unwrap();
    let digits = &menu.split_once("xoar_key=").unwrap().1[..64];
    let key = hex::decode(digits).unwrap().try_into().unwrap();

    let options = Options::of_medium(&folder.join("credentials")).unwrap();
    assert!(options.lab);
    let (_, update) = update(&host, &parts(), &options, 60).unwrap();
    let mut image = cpio::NewcReader::new(&update[host_update::HEAD_BYTES..]).unwrap();
    while image.entry().name() != "archive" {
        image = cpio::NewcReader::new(image.finish().unwrap()).unwrap();
    }
    let mut archive = Vec::new();
    image.read_to_end(&mut archive).unwrap();

    let keys = ["b/server.key", "b/admin.key", "b/ca.key", "a/update.key", "a/image.secret"];
    let found = |bytes: &[u8]| keys.map(|key| copies(folder, &format!("toolstack-{key}"), bytes));
    let plan = host_plan::Archive::read(&archive, &key).unwrap().plan;
    let settings = Vec::from_iter(plan.vms.into_iter().flat_map(|vm| vm.settings));
    assert_eq!((found(&settings), found(menu.as_bytes())), ([1, 0, 0, 0, 0], [0; 5]));
    assert_eq!(found(&update), [0; 5]);
    assert!(!String::from_utf8_lossy(&update).contains(digits));

    // An update never replaces a tenant's authority with a new one.
    std::fs::remove_dir_all(folder.join("credentials/toolstack-b")).unwrap();
    let error = xoar_image::update(&host, &parts(), &options, 60).map(drop).unwrap_err();
    assert!(error.to_string().contains("toolstack-b has no ca.key"), "{error}");
}

#[test]
fn a_folder_of_the_first_release_gains_its_keys_for_updates_with_its_next_medium() {
    let folder = tempfile::tempdir().unwrap();
    let sample = format!("{ROOT}/toolstack/daemon/samples/home-1/credentials");
    assert!(
        Command::new("cp").args(["-r", &sample]).arg(folder.path()).status().unwrap().success()
    );
    let host = Host::read(Path::new(&format!("{ROOT}/configs/hosts/public-cloud"))).unwrap().value;
    let options = Options::of_medium(&folder.path().join("credentials")).unwrap();
    let error = update(&host, &parts(), &options, 60).map(drop).unwrap_err();
    assert!(error.to_string().contains("has no update.key"), "{error}");

    image(folder.path(), &host).unwrap();
    let mut diff = Command::new("diff");
    let changes = diff.args(["-r", &sample]).arg(&options.credentials).output().unwrap().stdout;
    let changes = String::from_utf8(changes).unwrap();
    let added = Vec::from_iter(changes.lines().map(|line| line.rsplit(": ").next().unwrap()));
    let keys = ["analyst.key", "analysts.txt", "image.secret", "moves.secret", "update.key"];
    assert_eq!(added, [&["lab.json"][..], &keys].concat());
}

#[test]
fn an_image_that_could_not_boot_is_refused_at_its_line() {
    for (line, expected) in [
        ("image = './absent'", "starts from this file's folder"),
        ("image = './host.cfg'", "not an ELF file"),
        ("image = '/bin/sh'", "needs shared libraries"),
        ("drivers = ['ne2000']", "no driver named `ne2000`"),
        ("ramdisk = './host.cfg'", "goes with a kernel"),
        ("memory = 2", "the image alone takes"),
    ] {
        let (folder, host) = host("netback-a.cfg", line);
        let error = image(folder.path(), &host).expect_err(line);
        assert!(error.contains("netback-a.cfg:1") && error.contains(expected), "{error}");
        assert!(!folder.path().join("host.iso").exists());
        // A rehearsal has the server drivers once those are built, so its sizes can differ.
        let rehearsed = rehearse(&host, &parts()).unwrap_err().to_string();
        assert!(
            rehearsed.contains(expected) && rehearsed.lines().skip(1).eq(error.lines().skip(1))
        );
    }
}
