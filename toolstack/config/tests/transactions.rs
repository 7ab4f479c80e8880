//! The keys of a transaction.

use xoar_config::transaction::Rule;
use xoar_config::{Guest, Source, check, with_local_files};

const START: &str = "name = 'g'\ntype = 'pvh'\nkernel = 'k'\ndisk = [ 'a,raw,xvda,rw' ]\n";

/// Returns the line and the text of the error in these further lines.
fn error(lines: &str) -> String {
    let report = check(&Source::new("g.cfg", &format!("{START}{lines}")));
    assert!(!report.ok(), "{lines}");
    let found = &report.diagnostics[0];
    format!("{}: {}; {}", found.line().unwrap_or(0), found.message, found.help)
}

#[test]
fn a_rule_reads_the_same_however_it_is_spaced() {
    for (written, meant) in [
        (" Write : //usr/local//bin/ ", "write:/usr/local/bin"),
        ("read:xvda:/my files/a:b", "read:xvda:/my files/a:b"),
        ("write:/", "write:/"),
    ] {
        assert_eq!(written.parse::<Rule>().unwrap().to_string(), meant);
    }
}

#[test]
fn a_mistyped_rule_is_an_error_with_its_line_and_cause() {
    for (rule, cause) in [
        ("wirte:/etc", "did you mean `write`"),
        ("exec:/etc", "use one of: read, write"),
        ("/etc", "does not start with read: or write:"),
        ("write /etc", "does not start with read: or write:"),
        ("write:etc/passwd", "does not start with a slash"),
        ("write:", "has no path"),
        ("", "has no path"),
        ("write:/etc/*", "no wildcard"),
        ("write:/etc/../bin", "no `..`"),
        ("write:/etc,read:/home", "two rules"),
        ("write:/etc /bin", "two rules"),
        ("write:/etc,", "stray character"),
        ("write:/ etc", "stray character"),
        ("write:xvdb:/etc", "has no disk xvdb"),
        ("write:root:/etc", "not a virtual disk's name"),
    ] {
        let said = error(&format!("transaction = 1\ntx_deny = [ 'read:/a',\n  '{rule}' ]"));
        assert!(said.starts_with("7: ") && said.contains(cause), "{rule}: {said}");
    }
}

#[test]
fn a_key_that_is_misspelt_or_would_have_no_effect_is_an_error() {
    for (lines, cause) in [
        ("transation = 1", "5: `transation` is misspelt"),
        ("transaction = 1\ntx_denied = [ 'read:/a' ]", "6: `tx_denied` is misspelt"),
        ("transaction = 1\ntx_scan = 'a'", "6: `tx_scan` is misspelt"),
        ("transaction = 1\ntx_end = 'aks'", "6: unknown tx_end `aks`"),
        ("transaction = 'yes'", "5: `yes` is not a number"),
        ("transaction = 1\ntx_check = 'absent.cfg'", "6: cannot read"),
        ("tx_deny = [ 'read:/a' ]", "5: this has no effect without a transaction"),
        ("transaction = 0\ntx_end = 'abort'", "6: this has no effect without a transaction"),
    ] {
        assert!(error(lines).starts_with(cause), "{lines}: {}", error(lines));
    }
}

#[test]
fn a_scanners_file_travels_in_the_config_and_its_errors_point_into_it() {
    let folder = tempfile::tempdir().unwrap();
    let read = |scanner: &str| {
        std::fs::write(folder.path().join("scan.cfg"), scanner).unwrap();
        let file = folder.path().join("g.cfg").display().to_string();
        let source = Source::new(&file, &format!("{START}transaction = 1; tx_check = 'scan.cfg'"));
        Guest::parse(&source, &with_local_files(&source, &[])?)
    };
    let guest = read("\u{feff}kernel = 'scan'\r\nmemory = 32").unwrap().value;
    assert_eq!(guest.runnable(), Ok(()));
    assert!(guest.transaction.unwrap().check.unwrap().contains("memory = 32"));
    for faulty in ["kernel = 'scan'\nmemory = '1G'", "kernel = 'scan'\ntx_check = 'scan.cfg'"] {
        let span = read(faulty).err().unwrap().span.unwrap();
        assert!(span.file().ends_with("scan.cfg") && span.line() == 2);
    }
    let unread = Source::new("api", &format!("{START}transaction = 1; tx_check = 'scan.cfg'"));
    assert!(Guest::parse(&unread, &[]).unwrap().value.runnable().is_err());
}
