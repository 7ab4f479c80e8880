//! The disks below the volumes: damaged ones, other people's, and what is left on them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use system_harness::{noise, wait_until};
use xoar_lab::Lab;

use crate::pool::space;
use crate::worker::worker;
use crate::{NVME, SCRAMBLED, create, disk_file, export, host, restart, volume};

const MIB: u64 = 1 << 20;

fn read(disk: &File, offset: u64, bytes: u64) -> Vec<u8> {
    let mut found = vec![0; bytes as usize];
    disk.read_exact_at(&mut found, offset).map(|()| found).unwrap()
}

/// The offsets of the first and the last MiB.
fn ends(disk: &File) -> [u64; 2] {
    [0, disk.metadata().unwrap().len() - MIB]
}

#[test]
fn a_deleted_volume_leaves_no_data_on_the_disk() {
    let (disk, secret) = (disk_file(&host(), &format!("{SCRAMBLED}.img")), noise(4096, 7));
    let is_on_disk = || read(&disk, 0, 128 * MIB).chunks(4096).any(|block| block == secret);
    volume(&["import", "erased", &host().file("erased", &secret)], SCRAMBLED).ok();
    assert!(is_on_disk());
    volume(&["delete", "erased"], SCRAMBLED).ok();
    assert!(!is_on_disk());
}

#[test]
fn other_data_on_a_disk_is_left_alone_until_it_is_erased_and_a_second_disk_makes_room() {
    let [disk, spare] = ["img", "spare"].map(|it| disk_file(&host(), &format!("{SCRAMBLED}.{it}")));
    let foreign = noise(MIB as usize, 4);
    for file in [&disk, &spare] {
        ends(file).into_iter().for_each(|at| file.write_all_at(&foreign, at).unwrap());
    }
    restart(SCRAMBLED);
    for words in [&["create", "new", "1M"][..], &["init"]] {
        let refusal = volume(words, SCRAMBLED).fails();
        assert!(refusal.contains("holds data that is not Xoar's"), "{refusal}");
    }
    let listed = host().json(&["volume", "disks", "--backend", SCRAMBLED]);
    let serials = [0, 1].map(|index| listed[index]["serial"].as_str().unwrap());
    let refusal = volume(&["init", "--erase"], SCRAMBLED).fails();
    assert!(serials.iter().all(|serial| refusal.contains(serial)), "{refusal}");
    assert!(read(&disk, 0, MIB) == foreign);

    volume(&["init", "--erase", "--disk", serials[0]], SCRAMBLED).ok();
    create("wide", "5M", SCRAMBLED);
    let mut guest = worker(&[("xvda", "target=wide")]);
    guest.begin("yes wide | dd of=/dev/xvda bs=1M count=5 iflag=fullblock oflag=direct");
    wait_until("the small disk to be full", || space(&host(), SCRAMBLED, "paused_disks") == 1);
    assert!(read(&disk, 0, MIB) == foreign);

    let report = volume(&["init", "--erase", "--disk", serials[1]], SCRAMBLED).ok();
    for part in ["QEMU NVMe Ctrl", serials[0], serials[1], "16.0 GiB"] {
        assert!(report.contains(part), "{report}");
    }
    guest.finish().ok();
    restart(SCRAMBLED);
    assert!(export("wide", SCRAMBLED) == b"wide\n".repeat(MIB as usize));
}

#[test]
fn a_disk_with_both_copies_of_its_table_damaged_never_reads_as_empty() {
    create("intact", "1M", SCRAMBLED);
    let disk = disk_file(&host(), &format!("{SCRAMBLED}.img"));
    let places = [0, disk.metadata().unwrap().len() - (32 << 10)];
    let own = places.map(|at| read(&disk, at, 32 << 10));
    places.iter().for_each(|at| disk.write_all_at(&[0; 32 << 10], *at).unwrap());
    restart(SCRAMBLED);
    let refusals = [
        host().xoar(&["volume", "list"]),
        volume(&["init"], SCRAMBLED),
        volume(&["init", "--erase"], SCRAMBLED),
        volume(&["export", "never-seen", "-"], SCRAMBLED),
    ];
    places.into_iter().zip(own).for_each(|(at, own)| disk.write_all_at(&own, at).unwrap());
    for refusal in refusals.map(|refusal| refusal.fails()) {
        assert!(refusal.contains("is damaged") && !refusal.contains("erase"), "{refusal}");
    }
    assert!(volume(&["list"], SCRAMBLED).ok().contains("intact"));
}

#[test]
fn a_scrape_leaves_out_a_blkback_whose_disk_hangs_and_shows_the_others() {
    let limit_to = |bytes_per_second: u32| {
        let mut qemu = Lab::new(host().home()).monitor().unwrap();
        for drive in [SCRAMBLED, &format!("{SCRAMBLED}.spare")] {
            let order = format!("block_set_io_throttle {drive} {bytes_per_second} 0 0 0 0 0");
            assert_eq!(qemu.command_line(&order).unwrap(), "");
        }
    };
    let shows = |expected: [bool; 2]| {
        let metrics = host().xoar(&["metrics"]).ok();
        let line = |name| format!("xoar_pool_free_bytes{{backend=\"{name}\"}}");
        [NVME, SCRAMBLED].map(|name| metrics.contains(&line(name))) == expected
    };
    limit_to(1);
    std::thread::scope(|scope| {
        let stuck = scope.spawn(|| create("stuck", "1M", SCRAMBLED));
        wait_until("a scrape without the hung BlkBack", || {
            assert!(!stuck.is_finished(), "the scrape has waited for the disk");
            shows([true, false])
        });
        limit_to(0);
    });
    wait_until("a scrape with both", || shows([true, true]));
}
