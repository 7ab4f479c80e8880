//! The thin pool under a running guest: discards, growth, limits, and a share that is full.

use system_harness::{Value, Xoar, noise, sha256, wait_until};

use crate::worker::worker;
use crate::{NVME, VIRTIO, create, export, host, restart, volume};

const MIB: u64 = 1 << 20;

pub fn space(toolstack: &Xoar, blkback: &str, field: &str) -> u64 {
    let pools: Value = toolstack.json(&["volume", "df", "--backend", blkback]);
    pools[0][field].as_u64().unwrap()
}

#[test]
fn a_guests_discard_frees_room_and_leaves_zeros_and_its_disk_grows_under_it() {
    let mut content = noise(MIB as usize, 9);
    volume(&["import", "trimmed", &host().file("trimmed", &content)], VIRTIO).ok();
    create("untrimmed", "1M", VIRTIO);
    let mut guest = worker(&[("xvda", "target=trimmed"), ("xvdb", "no-discard,target=untrimmed")]);
    let before = space(&host(), VIRTIO, "used_bytes");
    guest.run("blkdiscard -o 512 -l 524288 /dev/xvda && ! blkdiscard /dev/xvdb").ok();
    assert_eq!(before - space(&host(), VIRTIO, "used_bytes"), 7 << 16);

    volume(&["resize", "trimmed", "2M"], VIRTIO).ok();
    guest.run("until [ $(cat /sys/block/xvda/size) = 4096 ]; do sleep 0.2; done").ok();
    guest.run("printf end | dd of=/dev/xvda seek=4095 conv=fsync").ok();
    content[512..524_800].fill(0);
    content.resize(2 * MIB as usize, 0);
    content[4095 * 512..][..3].copy_from_slice(b"end");
    assert!(guest.run("sha256sum /dev/xvda").ok().starts_with(&sha256(&content)));
}

#[test]
fn a_disk_gets_no_more_requests_and_bytes_a_second_than_its_limits() {
    ["counted", "weighed"].into_iter().for_each(|name| create(name, "1M", NVME));
    let mut guest =
        worker(&[("xvda", "iops=10,target=counted"), ("xvdb", "bps=1M,target=weighed")]);
    // A slow machine only makes these rates lower, and without the limits they are far higher.
    for (load, most) in
        [("read 4096 4096 4 24 /dev/xvda", 11.5), ("read 131072 0 4 20 /dev/xvdb", 9.0)]
    {
        let [requests, seconds] =
            crate::shares::numbers(&guest.run(&format!("block-flood {load}")).ok());
        assert!(requests / seconds <= most, "{load}: {requests} in {seconds} s");
    }
}

#[test]
fn a_full_share_pauses_its_own_writers_through_a_rollback_until_there_is_room() {
    let (own, tenant) = (host(), host().toolstack("tenant"));
    let define = |name: &str| {
        let config = format!("name = '{name}'; type = 'pvh'; kernel = 'tiny'");
        own.xoar(&["define", &own.file("small.cfg", config)]).ok();
        own.xoar(&["forget", name]).ok();
    };
    define("before");
    create("greedy", "4M", NVME);
    volume(&["create", "--reserved", "safe", "1M"], NVME).ok();
    let mut guest = worker(&[("xvda", "target=greedy"), ("xvdb", "target=safe")]);
    let filler = space(&own, NVME, "available_bytes") - MIB;
    volume(&["create", "--reserved", "filler", &filler.to_string()], NVME).ok();
    let write = "dd if=/tmp/data of=/dev/xvda bs=1M oflag=direct 2>/dev/null; echo $? >/tmp/status";
    guest
        .run(&format!("rm -f /tmp/status; yes greedy | head -c 2097152 >/tmp/data; (({write}) &)"))
        .ok();
    let is_paused = || space(&own, NVME, "paused_disks") == 1;
    wait_until("the writer to pause", is_paused);
    restart(NVME);
    wait_until("the writer to pause again", is_paused);

    guest
        .run("yes | head -c 1048576 | dd of=/dev/xvdb bs=64k conv=fsync && [ ! -e /tmp/status ]")
        .ok();
    let file = own.file("more", noise(200_000, 1));
    tenant.xoar(&["volume", "import", "more", &file]).ok();
    assert_eq!(space(&tenant, NVME, "paused_disks"), 0);
    define("during");
    assert!(export("greedy", NVME).starts_with(b"greedy"));
    let refusal = volume(&["import", "more", &file], NVME).fails();
    assert!(refusal.contains("no room"), "{refusal}");

    volume(&["delete", "filler"], NVME).ok();
    guest.run("until [ -s /tmp/status ]; do sleep 0.2; done").ok();
    guest.run("[ $(cat /tmp/status) = 0 ] && head -c 2097152 /dev/xvda | cmp - /tmp/data").ok();
}
