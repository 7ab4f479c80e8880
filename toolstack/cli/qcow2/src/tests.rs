//! Images that the real `qemu-img` has made, and damage to them.

use std::io::Write;
use std::process::Command;

use super::*;

/// Data that packs well, data that does not, zeros, and an end inside a cluster.
fn disk() -> Vec<u8> {
    let mixed = |n: u64| (n.wrapping_mul(n).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    [vec![7; 70_000], vec![0; 3 << 20], (0..134_800).map(mixed).collect()].concat()
}

/// Runs `script` beside `disk.raw`, and returns the file `image`.
fn image(script: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("disk.raw"), disk()).unwrap();
    let output = Command::new("sh").args(["-ec", script]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    std::fs::read(folder.path().join("image")).unwrap()
}

fn converted(options: &str) -> Vec<u8> {
    image(&format!("qemu-img convert -O qcow2 {options} disk.raw image"))
}

fn pieces(image: &[u8]) -> io::Result<(u64, Vec<Cluster>)> {
    let mut file = tempfile::tempfile()?;
    file.write_all(image)?;
    let clusters = Clusters::open(&file, image.len() as u64)?;
    Ok((clusters.size, clusters.collect::<io::Result<_>>()?))
}

fn content(image: &[u8]) -> Vec<u8> {
    let (size, pieces) = pieces(image).unwrap();
    let mut content = vec![0; size as usize];
    for (offset, bytes) in pieces {
        content[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
    }
    content
}

fn refusal(image: &[u8]) -> String {
    pieces(image).map(drop).unwrap_err().to_string()
}

fn number(image: &[u8], at: usize) -> usize {
    (u64::from_be_bytes(image[at..at + 8].try_into().unwrap()) & OFFSET) as usize
}

#[test]
fn every_kind_of_image_reads_as_its_disk() {
    for options in [
        "",
        "-o compat=0.10",
        "-o cluster_size=512",
        "-o cluster_size=2M,preallocation=metadata",
        "-c",
        "-c -o compat=0.10,cluster_size=4k",
        "-c -o compression_type=zstd",
    ] {
        assert!(content(&converted(options)) == disk(), "{options}");
    }
}

#[test]
fn a_zeroed_cluster_and_a_snapshot_do_not_show_earlier_bytes() {
    let image = image(
        "qemu-img convert -O qcow2 disk.raw image; qemu-img snapshot -c before image
         qemu-io -c 'write -P 9 64k 64k' -c 'write -z 0 128k' image",
    );
    let mut expected = disk();
    expected[..128 << 10].fill(0);
    assert!(content(&image) == expected);
}

#[test]
fn an_image_that_needs_more_than_itself_is_refused_by_name() {
    for (options, name) in [
        ("-b disk.raw -F raw", "a backing file"),
        ("-o data_file=data", "an external data file"),
        ("-o extended_l2=on", "extended L2 entries"),
        ("--object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s", "encryption"),
    ] {
        let why = refusal(&image(&format!("qemu-img create -f qcow2 {options} image 1M")));
        assert!(why.contains(name), "{why}");
    }
}

#[test]
fn a_cut_image_is_refused() {
    for image in ["", "-c"].map(converted) {
        for length in [0, 100, 4096, image.len() - 70_000] {
            assert!(refusal(&image[..length]).contains("damaged"), "{length}");
        }
    }
}

#[test]
fn a_small_file_cannot_repeat_itself_into_a_large_disk() {
    for options in ["", "-c"] {
        let mut image = converted(options);
        let l2 = number(&image, number(&image, 40));
        let densest = l2 + 8 * 50;
        (0..8192).for_each(|index| image.copy_within(densest..densest + 8, l2 + 8 * index));
        image[24..32].copy_from_slice(&(512u64 << 20).to_be_bytes());
        assert!(refusal(&image).contains("twice"), "{options}");
    }
}

#[test]
fn no_damage_to_the_tables_causes_a_panic_or_a_piece_beyond_the_disk() {
    let image = converted("-c");
    let l1 = number(&image, 40);
    let l2 = number(&image, l1);
    for at in (0..112).chain(l1..l1 + 8).chain(l2..l2 + 16) {
        for byte in [0, 0x40, 0xff] {
            let mut damaged = image.clone();
            damaged[at] = byte;
            let (size, pieces) = pieces(&damaged).unwrap_or_default();
            assert!(pieces.iter().all(|(offset, bytes)| offset + bytes.len() as u64 <= size));
        }
    }
}

#[test]
fn qemu_finds_a_written_image_sound_and_equal_to_its_disk() {
    // The second has more than one L2 table, and the third more than one block of counts.
    let sparse = Vec::from_iter((0..33_000).map(|cluster| (cluster << 16, vec![1])));
    for (size, pieces) in [
        (1000, vec![]),
        (3 << 30, vec![(100, disk()), (1 << 30, vec![5; 10]), ((3 << 30) - 1, vec![9])]),
        (33_000 << 16, sparse),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let [raw, image] = ["raw", "image"].map(|it| File::create(folder.path().join(it)).unwrap());
        let mut writer = Writer::new(&image, size).unwrap();
        let is_small = pieces.len() < 10;
        raw.set_len(size).unwrap();
        for (offset, bytes) in pieces {
            writer.write(offset, &bytes).unwrap();
            if is_small {
                raw.write_all_at(&bytes, offset).unwrap();
            }
        }
        writer.finish().unwrap();
        let compare = if is_small { "qemu-img compare -f raw -F qcow2 raw image" } else { "" };
        let script = format!("qemu-img check image; {compare}");
        let output = Command::new("sh").args(["-ec", &script]).current_dir(&folder).output();
        assert!(output.as_ref().unwrap().status.success(), "{size}: {output:?}");
    }
}
