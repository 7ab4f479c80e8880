//! Kernels, good and bad, for the host's disk.

use std::process::Command;

use system_harness::part;

pub const PACKERS: [(&str, &str); 4] =
    [("gzip", "gzip"), ("xz", "xz"), ("zstd", "zstd -q"), ("lz4", "lz4 -l")];

/// By the names of their volumes.
pub fn all() -> Vec<(&'static str, Vec<u8>)> {
    let tiny = part("bin/ending-probe");
    let shell = |script: String| {
        let output = Command::new("sh").args(["-c", &script, "sh"]).arg(&tiny).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        output.stdout
    };
    let (elf, linux) =
        (std::fs::read(&tiny).unwrap(), std::fs::read(part("guest/vmlinuz")).unwrap());
    // The physical address of the second segment: the first one's, or the last there is.
    let moved = |address: &[u8]| [&elf[..144], address, &elf[152..]].concat();
    let mut kernels = vec![
        ("text", b"This is no kernel.\n".repeat(100)),
        ("half-elf", elf[..elf.len() / 2].to_vec()),
        ("overlapping", moved(&elf[88..96])),
        ("wrapping", moved(&[0xff; 8])),
        ("half-linux", linux[..1 << 20].to_vec()),
        ("endless", shell(r#"(cat "$1"; head -c 1G /dev/zero) | zstd -q -1"#.into())),
    ];
    kernels.extend(PACKERS.map(|(name, packer)| (name, shell(format!(r#"{packer} <"$1""#)))));
    kernels
}
