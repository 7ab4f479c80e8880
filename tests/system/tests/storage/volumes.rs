//! Volumes, as an operator and another tenant see them.

use std::process::{Command, Stdio};

use system_harness::{Output, Xoar, noise, wait_until};

use crate::{NVME, VIRTIO, create, export, host, volume};

fn import(name: &str, content: &[u8], blkback: &str) {
    let file = host().file(name, content);
    host().xoar(&["volume", "import", name, &file, "--backend", blkback]).ok();
}

fn has(toolstack: &Xoar, name: &str) -> bool {
    let list = toolstack.json(&["volume", "list"]);
    list.as_array().unwrap().iter().any(|volume| volume["name"] == name)
}

#[test]
fn a_volume_keeps_its_exact_bytes_through_a_clone_and_a_resize() {
    let mut content = noise(1_234_567, 1);
    import("original", &content, NVME);
    host().xoar(&["volume", "clone", "original", "copy"]).ok();
    assert!(export("copy", NVME) == content);
    host().xoar(&["volume", "resize", "original", "3M"]).ok();
    content.resize(3 << 20, 0);
    assert!(export("original", NVME) == content);
    let refusal = host().xoar(&["volume", "resize", "original", "1M"]).fails();
    assert!(refusal.contains("cut off its end"), "{refusal}");
}

#[test]
fn a_qcow2_image_is_imported_and_exported_without_its_zeros() {
    let content = [noise(300_000, 5), vec![0; 20 << 20], noise(4128, 6)].concat();
    let raw = host().file("sparse.raw", &content);
    let image = raw.replace(".raw", " disk.qcow2");
    Output::of(Command::new("qemu-img").args(["convert", "-cO", "qcow2", &raw, &image]), b"").ok();
    Output::of(Command::new("xz").args(["-0", &image]), b"").ok();
    let volume = host().json(&["volume", "import", &format!("{image}.xz"), "--backend", NVME]);
    let name = volume["name"].as_str().unwrap();
    assert!(export(name, NVME) == content);
    let route = format!("/v1/volumes/{name}/content?extents=true");
    let stream = host().curl("toolstack", Some("toolstack"), ("GET", &route), b"").ok();
    // Bytes that are no text take up to three each here.
    assert!((300_000..1_000_000).contains(&stream.len()), "{}", stream.len());
}

#[test]
fn a_body_that_is_not_what_its_checksum_says_leaves_no_volume() {
    let extents = [3, 3, 0, 1, 2, 3, 4].map(u64::to_be_bytes);
    for query in ["extents=true".into(), format!("sha256={}", "0".repeat(64))] {
        let route = format!("/v1/volumes/changed/content?{query}");
        let answer =
            host().curl("toolstack", Some("toolstack"), ("PUT", &route), extents.as_flattened());
        assert!(answer.ok().contains("SHA-256") && !has(&host(), "changed"), "{query}");
    }
}

#[test]
fn a_path_finds_the_volume_of_its_folder_first() {
    create("disk.img", "1M", NVME);
    create("elm+disk.img", "1M", NVME);
    let disks = host()
        .tiny_guest("elm")
        .disk("file:/xen/elm/disk.img,xvda,w")
        .disk("/xen/oak/disk.img,qcow2,xvdb");
    disks.disk(",hdc:cdrom,r").create(&["-p"]).ok();
    let list = host().json(&["block-list", "elm"]);
    let volumes = Vec::from_iter(list.as_array().unwrap().iter().map(|disk| &disk["volume"]));
    assert_eq!(volumes, ["elm+disk.img", "disk.img"]);
    host().xoar(&["destroy", "elm"]).ok();
    let refusal = host().tiny_guest("fir").disk("/xen/fir/swap.img,raw,xvda").create(&[]).fails();
    assert!(refusal.contains("`swap.img` or `fir+swap.img` on blkback"), "{refusal}");
}

#[test]
fn a_new_volume_never_shows_earlier_bytes() {
    for blkback in [NVME, VIRTIO] {
        import("earlier", &noise(1 << 20, 2), blkback);
        host().xoar(&["volume", "delete", "earlier"]).ok();
        // Each gets the lowest free blocks.
        import("later", &[&[1][..], &[0; (1 << 20) - 1]].concat(), blkback);
        volume(&["create", "--reserved", "last", "1M"], blkback).ok();
        assert!(export("later", blkback)[1..] == [0; (1 << 20) - 1], "{blkback}");
        assert!(export("last", blkback) == [0; 1 << 20], "{blkback}");
    }
}

#[test]
fn an_interrupted_import_is_of_no_use_and_can_be_made_again() {
    let file = host().file("large", noise(128 << 20, 3));
    let mut command = host().command(&["volume", "import", "partial", &file]);
    let mut importer = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let vbds = format!("/local/domain/{}/backend/vbd", host().service(NVME)["domid"]);
    let filling = || host().xoar(&["store", &vbds]).stdout.contains("partial");
    wait_until("the import to begin", filling);
    let refusal = host().tiny_guest("early").disk("partial,raw,xvda,ro").create(&[]).fails();
    assert!(refusal.contains("has not finished"), "{refusal}");
    importer.kill().unwrap();
    importer.wait().unwrap();
    std::fs::remove_file(file).unwrap();

    assert!(!has(&host(), "partial"));
    import("partial", b"whole", NVME);
    assert_eq!(export("partial", NVME), b"whole");
}

#[test]
fn a_volume_has_many_readers_or_one_writer() {
    let attach = |name: &str, mode: &str| {
        host().tiny_guest(name).disk(&format!("contended,raw,xvda,{mode}")).create(&["-p"])
    };
    let destroy = |name: &str| host().xoar(&["destroy", name]).ok();
    create("contended", "1M", NVME);
    attach("first", "rw").ok();
    // The claim outlasts a rollback, though the paused guest has never connected.
    host().xoar(&["service", "restart", NVME]).ok();
    for refusal in [attach("second", "ro"), host().xoar(&["volume", "delete", "contended"])] {
        let refusal = refusal.fails();
        assert!(refusal.contains("in use") || refusal.contains("first"), "{refusal}");
    }
    destroy("first");

    attach("first", "ro").ok();
    assert!(export("contended", NVME) == [0; 1 << 20]);
    attach("second", "rw").fails();
    destroy("first");
}

#[test]
fn another_tenant_can_neither_see_nor_use_a_volume() {
    let tenant = host().toolstack("tenant");
    import("secret", b"the owner's", NVME);
    assert!(has(&host(), "secret") && !has(&tenant, "secret"));
    let file = host().file("stolen", "");
    for refusal in [
        tenant.xoar(&["volume", "export", "secret", &format!("{file}.out")]),
        tenant.xoar(&["volume", "clone", "secret", "stolen"]),
        tenant.xoar(&["volume", "resize", "secret", "1M"]),
        tenant.xoar(&["volume", "delete", "secret"]),
        tenant.tiny_guest("thief").disk("secret,raw,xvda,ro").create(&[]),
    ] {
        let refusal = refusal.fails();
        assert!(refusal.contains("there is no volume"), "{refusal}");
    }
    tenant.xoar(&["volume", "create", "secret", "1M"]).ok();
    tenant.xoar(&["volume", "init", "--erase"]).ok();
    assert_eq!(export("secret", NVME), b"the owner's");
}

#[test]
fn an_unknown_backend_is_an_error_for_every_command() {
    let file = host().file("any", "any");
    let commands: [&[&str]; 9] = [
        &["list"],
        &["disks"],
        &["init"],
        &["create", "any", "1M"],
        &["import", "any", &file],
        &["export", "initrd", &file],
        &["clone", "initrd", "any"],
        &["resize", "initrd", "1G"],
        &["delete", "initrd"],
    ];
    for words in commands {
        let refusal = volume(words, "nosuch").fails();
        assert!(refusal.contains("called `nosuch`"), "{words:?}: {refusal}");
    }
}

#[test]
fn a_volume_that_a_stored_guest_needs_is_listed_so_and_kept() {
    let needed = ["web-kernel", "web-initrd", "web+data"];
    needed.iter().chain(&["data"]).for_each(|name| create(name, "1M", NVME));
    let config = "name = 'web'; type = 'pvh'; kernel = '/boot/web-kernel'; ramdisk = 'web-initrd'
        disk = ['/xen/web/data,raw,xvda,rw']";
    host().xoar(&["define", &host().file("web.cfg", config)]).ok();
    let list = volume(&["list"], NVME).ok();
    for name in needed {
        let row = list.lines().find(|row| row.starts_with(name)).expect(&list);
        assert!(row.ends_with(" web(stored)"), "{list}");
        let refusal = volume(&["delete", name], NVME).fails();
        assert!(refusal.contains("stored guest web") && refusal.contains("--force"), "{refusal}");
    }
    // The path leads to the volume of its folder, and not to this one.
    volume(&["delete", "data"], NVME).ok();
    volume(&["delete", "--force", "web+data"], NVME).ok();
    host().xoar(&["forget", "web"]).ok();
    volume(&["delete", "web-kernel"], NVME).ok();
}
