//! The Inspector's reading of disks, against what e2fsprogs and sfdisk have done to them.

mod images;

use images::{Image, changes, findings, noise};

const KINDS: [&str; 4] =
    ["-t ext4 -b 4096", "-t ext4 -b 1024 -O ^64bit,^metadata_csum", "-t ext3", "-t ext2 -b 2048"];
const MIB: usize = 1 << 20;

#[test]
fn each_kind_of_change_is_listed_and_nothing_else() {
    for kind in KINDS {
        let old = Image::system(kind);
        let far = old.find(&noise(700_000, 3)[650_000..650_016]);
        for (new, expected) in [
            (old.edited("mkdir opt/new; write small opt/new/file"), "+/opt/new +/opt/new/file"),
            (
                old.edited("rm home/secret/key; rmdir home/secret"),
                "-/home/secret -/home/secret/key",
            ),
            (old.edited("rm opt/note; mkdir opt/note"), "-/opt/note +/opt/note"),
            (old.edited("rm bin; symlink bin usr/local/bun"), "~/bin"),
            (old.edited("sif opt/note mode 0104755; sif opt uid 70000"), "~/opt ~/opt/note"),
            (old.edited("sif opt/note mtime 20010101"), "~/opt/note"),
            (old.edited("ea_set opt/note security.capability x"), "~/opt/note"),
            (old.edited(&format!("ea_set opt user.long {}", "x".repeat(600))), "~/opt"),
            (old.edited("sif opt/note atime 20010101; sif opt mtime 20010101"), ""),
            // No inode shows this one.
            (old.with(far, b"other"), "~/opt/data"),
        ] {
            let report = old.compare(&new, &[]);
            assert_eq!(
                (changes(&report), findings(&report)),
                (expected.into(), "".into()),
                "{kind}"
            );
        }
    }
}

#[test]
fn a_large_folder_and_a_file_with_many_holes_are_read_whole() {
    let files = String::from_iter((0..600).map(|it| format!("write small opt/file-{it}; ")));
    let holes = String::from_iter((0..40).map(|it| format!("punch opt/data {0} {0}; ", 2 * it)));
    let old = Image::system(KINDS[0]).edited(&(files + &holes));
    let old = old.after("e2fsck -fyD image >/dev/null 2>&1; [ $? -le 1 ]", "");
    let last = old.find(&noise(700_000, 3)[699_000..699_016]);
    let new = old.edited("rm opt/file-333").with(last, b"other");
    assert_eq!(changes(&old.compare(&new, &[])), "~/opt/data -/opt/file-333");
}

#[test]
fn a_rule_covers_its_folder_by_whatever_way_a_change_gets_there() {
    let old = Image::system(KINDS[0])
        .edited("ln usr/local/bin/tool opt/alias; sif opt/alias links_count 2");
    for (rule, commands, expected) in [
        ("/usr/local/bin", "write small usr/local/share/x; mkdir usr/local/bin2", ""),
        ("/usr/local/bin", "write small usr/local/bin/x", "rule 0: /usr/local/bin/x"),
        ("/usr/local/bin", "sif opt/alias mode 0104755", "rule 0: /usr/local/bin/tool"),
        ("/bin", "rm usr/local/bin/tool", "rule 0: /usr/local/bin/tool"),
        ("/bin/tool", "rm bin; symlink bin /opt", "rule 0: /bin"),
        ("/srv/note", "symlink srv ../opt", "rule 0: /srv"),
        ("/mnt/opt", "ssv last_mounted /mnt; rm opt/note", "rule 0: /opt/note"),
        ("/var", "ssv last_mounted /var/lib; rm opt/note", "rule 0: /opt/note"),
        ("/", "sif / uid 7", "rule 0: /"),
    ] {
        assert_eq!(findings(&old.compare(&old.edited(commands), &[rule])), expected, "{commands}");
    }
}

#[test]
fn a_journal_is_replayed_unless_its_checksums_are_wrong() {
    for (kind, open) in [(KINDS[0], "jo -c -v 3"), (KINDS[1], "jo")] {
        let old = Image::system(kind);
        let size = if kind == KINDS[0] { 4096 } else { 1024 };
        let block = old.find(&noise(9, 2)) / size;
        let logged = old.edited(&format!("{open}; jw -b {block} large; jc"));
        assert_eq!(logged.find(&noise(9, 2)) / size, block, "the block itself is as it was");
        assert_eq!(findings(&old.compare(&logged, &["/home"])), "rule 0: /home/secret/key");

        let revoked = old.edited(&format!("{open}; jw -b {block} large; jw -r {block}; jc"));
        let unfinished = old.edited(&format!("{open}; jw -b {block} -c large; jc"));
        for same in [revoked, unfinished].map(|new| old.compare(&new, &[])) {
            assert_eq!(changes(&same) + &findings(&same), "", "{kind}");
        }
        if kind == KINDS[0] {
            let differs =
                |(_, (old, new)): &(_, (&[u8], &[u8]))| old != new && new[..16] == noise(16, 3);
            let mut blocks = old.0.chunks(size).zip(logged.0.chunks(size)).enumerate();
            let forged = logged.with(blocks.find(differs).unwrap().0 * size, &noise(9, 2));
            assert!(findings(&old.compare(&forged, &[])).contains("a wrong checksum"));
        }
    }
}

/// Makes a disk with a system at 2 MiB, and a partition of noise at 15 MiB.
fn partitioned(table: &str) -> Image {
    let disk = Image(vec![0; 18 * MIB]).after("sfdisk --quiet --no-reread image", table);
    disk.with(2 * MIB, &Image::system(KINDS[0]).0).with(15 * MIB, &noise(MIB, 4))
}

#[test]
fn a_change_outside_the_filesystems_is_a_finding() {
    for (table, system, other) in [
        ("label: gpt\nstart=2M, size=12M\nstart=15M, size=1M\n", 1, 2),
        ("label: dos\nstart=1M, size=16M, type=5\nstart=2M, size=12M\nstart=15M, size=1M\n", 5, 6),
    ] {
        let old = partitioned(table);
        let inner = Image(old.0[2 * MIB..14 * MIB].into()).edited("rm opt/note");
        let report = old.compare(&old.with(2 * MIB, &inner.0), &[]);
        assert_eq!((changes(&report), findings(&report)), ("-/opt/note".into(), "".into()));
        assert_eq!(report.changes[0].partition, system);

        for offset in [0, 447, 600, MIB + 447, 2 * MIB + 5, 14 * MIB, 18 * MIB - 1] {
            let new = old.with(offset, &[!old.0[offset]]);
            assert_eq!(findings(&old.compare(&new, &[])), format!("outside at {offset}"));
        }
        let unread = findings(&old.compare(&old.with(15 * MIB + 9000, b"other"), &[]));
        assert_eq!(unread, format!("partition {other}: it has no ext2, ext3 or ext4 filesystem"));

        let swap = old.with(15 * MIB + 4086, b"SWAPSPACE2");
        assert_eq!(findings(&swap.compare(&swap.with(15 * MIB + 9000, b"other"), &[])), "");
    }
}

#[test]
fn what_the_inspector_cannot_understand_is_a_finding() {
    let old = Image::system(KINDS[0]);
    for (new, expected) in [
        (old.with(1080, b"no"), "no ext2, ext3 or ext4"),
        (old.edited("feature inline_data"), "the feature inline_data"),
        (old.edited("ln usr usr/local/loop"), "a folder with two names"),
        (old.edited("clri opt/note"), "a name for a deleted file"),
        (old.with(old.find(b"note"), b"data"), "two files of one name"),
        (old.edited("sif opt/data block[5] 99999999"), "a block beyond its end"),
    ] {
        let found = findings(&old.compare(&new, &[]));
        assert!(found.contains(expected), "{expected}: {found}");
    }
}

#[test]
fn a_secrets_blocks_are_found_and_no_others() {
    for kind in KINDS {
        let disk = Image::system(kind);
        let report = disk.locate(&["/nothing", "/home/secret", "/opt/data"]);
        assert_eq!((&report.found[..], findings(&report)), (&[1, 2][..], "".into()));
        let rule = |bytes: &[u8]| {
            let offset = disk.find(bytes) as u64;
            report.places.iter().find(|(range, _)| range.contains(&offset)).map(|it| it.1)
        };
        let data = noise(700_000, 3);
        assert_eq!(
            [&noise(9, 2)[..], &data[..16], &data[699_000..699_016]].map(rule),
            [1, 2, 2].map(Some)
        );
        assert_eq!([&noise(9, 1)[..], b"lost+found"].map(rule), [None, None]);
    }
    let report =
        partitioned("label: gpt\nstart=2M, size=12M\nstart=15M, size=1M\n").locate(&["/home"]);
    assert!(report.places[0].0.start > 2 << 20 && report.unread == [2]);
}
