//! `private`, and the config of a private application.

use xoar_config::{Application, Guest, Source, check, with_local_files};

const KEYS: &str = "class = 'private'\nimage = 'key-agent'\nfiles = ['/keys/host=web-host-key']\n\
                    routes = ['disk:/keys/*=private', 'ui:*=private']\n";

/// Reads a guest whose file is beside `keys.cfg`.
fn guest(lines: &str, keys: &str) -> Result<Guest, xoar_config::Diagnostic> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("keys.cfg"), keys).unwrap();
    let name = folder.path().join("web.cfg").display().to_string();
    let source = Source::new(&name, &format!("name='web'; kernel='k'; {lines}"));
    Ok(Guest::parse(&source, &with_local_files(&source, &[])?)?.value)
}

#[test]
fn an_application_is_called_after_its_file_and_travels_as_text() {
    let web = guest("private=['keys.cfg']", KEYS).unwrap();
    assert_eq!(web.private[0].vm_name("web"), "private/web/keys");
    let volumes = Vec::from_iter(web.other_volumes().map(|(_, path)| path));
    assert_eq!(volumes, ["k", "key-agent", "web-host-key"]);
    assert_eq!(guest(&format!("private={}", web.private_setting()), "").unwrap(), web);
    let saved = format!("\u{feff}{}", KEYS.replace('\n', "\r\n").replace("t=w", "t = w"));
    assert_eq!(guest("private='keys.cfg'", &saved).unwrap(), web);
    assert!(check(&Source::new("keys.cfg", KEYS)).ok());
}

#[test]
fn a_slip_in_an_applications_config_is_an_error_at_its_line() {
    for (line, message) in [
        ("routes = []", "no route covers /keys/host"),
        ("routes = ['disk:/key/*=private']", "no route covers /keys/host"),
        ("routes += ['disk:/keys/*=guest']", "two routes"),
        ("routes += ['disk:/a*=guest']", "wildcard"),
        ("route = ['ui:*=guest']", "misspelt"),
        ("files += ['/keys//host=other']", "one place"),
        ("files += ['/keys/other']", "PATH=VOLUME"),
        ("files += ['/keys/other=etc/key']", "is a path"),
        ("image = 'bin/key-agent'", "is a path"),
        ("vif = ['']", "unknown key"),
        ("memory = 2", "memory"),
        ("name = 'a/b'", "cannot be"),
    ] {
        let error =
            Application::parse(&Source::new("keys.cfg", &format!("{KEYS}{line}"))).unwrap_err();
        assert!(error.message.contains(message), "{line}: {}", error.message);
        assert_eq!(error.line(), Some(if message.contains("covers") { 3 } else { 5 }), "{line}");
    }
}

#[test]
fn a_guest_whose_applications_could_not_run_is_refused() {
    let refusal = |lines: &str| match guest(lines, KEYS) {
        Ok(guest) => guest.runnable().unwrap_err().message,
        Err(error) => error.message,
    };
    for (lines, message) in [
        ("private=['keys.cfg', 'keys.cfg']".into(), "two private applications"),
        ("privat=['keys.cfg']".into(), "misspelt"),
        ("routes=['ui:*=private']".into(), "out of place"),
        ("private=['absent.cfg']".into(), "cannot read"),
        (KEYS.into(), "cannot run by itself"),
        (format!("private='keys.cfg'; name='{}'", "n".repeat(51)), "too long"),
    ] {
        assert!(refusal(&lines).contains(message), "{lines}: {}", refusal(&lines));
    }
    let on_host =
        Guest::parse(&Source::new("config", "name='a'; kernel='k'; private='keys.cfg'"), &[]);
    assert!(
        on_host.unwrap().value.runnable().unwrap_err().help.contains("the host reads no files")
    );
}
