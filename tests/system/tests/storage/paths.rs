//! Paths in configs that end in the same name.

use system_harness::Output;

use crate::{NVME, create, host, volume};

/// Makes a guest with that disk, and destroys it again.
pub fn try_disk(path: &str, mode: &str) -> Output {
    let guest = host().tiny_guest("sapling").disk(&format!("{path},raw,xvda,{mode}"));
    let created = guest.create(&["-p"]);
    if created.status == 0 {
        host().xoar(&["destroy", "sapling"]).ok();
    }
    created
}

#[test]
fn two_paths_never_mean_one_writable_volume() {
    std::fs::create_dir(host().home().join("elm")).unwrap();
    volume(&["import", &host().file("elm/root.img", "elm's")], NVME).ok();
    let refusal = try_disk("/xen/oak/root.img", "rw").fails();
    assert!(refusal.contains("volume import oak+root.img"), "{refusal}");
    try_disk("/xen/elm/root.img", "rw").ok();
    try_disk("/other/elm/root.img", "rw").fails();
    try_disk("root.img", "rw").ok();

    host().tiny_guest("oak").disk("/xen/oak/root.img,raw,xvda,ro").create(&["-p"]).ok();
    let refusal = host().xoar(&["block-attach", "oak", "/xen/oak/root.img,raw,xvdb,rw"]).fails();
    assert!(refusal.contains("under another path"), "{refusal}");
    host().xoar(&["destroy", "oak"]).ok();
}

#[test]
fn a_stored_guest_has_the_first_right_to_its_volume() {
    create("home.img", "1M", NVME);
    let config = "name = 'yew'; type = 'pvh'; kernel = 'tiny'; disk = ['/yew/home.img,,xvda']";
    host().xoar(&["define", &host().file("yew.cfg", config)]).ok();
    let refusal = try_disk("/oak/home.img", "rw").fails();
    assert!(refusal.contains("the stored guest yew"), "{refusal}");
    host().xoar(&["forget", "yew"]).ok();
}
