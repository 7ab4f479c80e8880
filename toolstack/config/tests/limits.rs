//! The limits of `docs/limits.md` on a config.

use xoar_config::{Guest, Source, check};

fn with(lines: &str) -> Source {
    Source::new("large.cfg", &format!("name = 'a'\nkernel = 'k'\n{lines}"))
}

#[test]
fn a_file_that_is_too_large_or_too_deep_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(256 << 10).unwrap();
    assert!(Source::read(file.path()).is_ok());
    file.as_file().set_len(1 << 40).unwrap();
    assert!(Source::read(file.path()).unwrap_err().message.contains("larger than 256 KiB"));

    let nested = |depth| with(&format!("x = {}{}", "[".repeat(depth), "]".repeat(depth)));
    assert!(check(&nested(16)).ok());
    assert!(check(&nested(100_000)).diagnostics[0].message.contains("more than 16 deep"));
}

/// The last two clash. Finding that would mean comparing each disk with every other.
#[test]
fn disks_beyond_the_limit_are_refused_for_their_number_alone() {
    let disks = String::from_iter((0..20).chain([19]).map(|n| format!("'v,raw,d{n}p0,r',")));
    let guest = Guest::parse(&with(&format!("disk = [{disks}]")), &[]).unwrap().value;
    assert_eq!(guest.runnable().unwrap_err().message, "too many devices");
}

#[test]
fn a_guest_has_sixteen_vifs_and_a_command_line_that_fits() {
    let runs = |line: String| Guest::parse(&with(&line), &[]).unwrap().value.runnable().is_ok();
    let vifs = |count| runs(format!("vif = [{}]", "'',".repeat(count)));
    assert_eq!([16, 17].map(vifs), [true, false]);
    for (kind, longest) in [("pvh", 2047), ("pv", 1023)] {
        let line = |bytes| runs(format!("type = '{kind}'; extra = '{}'", "x".repeat(bytes)));
        assert_eq!([longest, longest + 1].map(line), [true, false], "{kind}");
    }
}

#[test]
fn warnings_beyond_a_hundred_are_counted() {
    let keys = String::from_iter((0..250).map(|number| format!("k{number} = 1\n")));
    let warnings = check(&with(&keys)).diagnostics;
    assert_eq!(warnings.len(), 101);
    assert_eq!(warnings[99].line(), Some(102));
    assert_eq!(warnings[100].message, "150 more warnings are not shown");
}
