//! A Toolstack's authority, as a folder.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, UNIX_EPOCH};

use xoar_api::Role;
use xoar_image::{Authority, Certificate};

#[test]
fn keys_are_kept_private_and_never_shared() {
    let [one, two] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let keys = |folder: &tempfile::TempDir, toolstack| {
        Authority::create(folder.path(), "host", toolstack).unwrap();
        let mode = folder.path().join(toolstack).metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o077, 0);
        ["ca.key", "server.key", "admin.key"].map(|name| {
            let file = folder.path().join(toolstack).join(name);
            assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
            fs::read(file).unwrap()
        })
    };
    let first = keys(&one, "a");
    assert_eq!(keys(&one, "a"), first);
    for other in [keys(&one, "b"), keys(&two, "a")] {
        assert!(other.iter().all(|key| !first.contains(key)));
    }
}

#[test]
fn a_name_has_one_valid_certificate_and_no_key_is_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::create(folder.path(), "host", "toolstack").unwrap();
    let to = |name| folder.path().join(name);
    let first = authority.issue("ci", Role::ReadOnly, &to("one")).unwrap();
    let refusal = |name, folder| authority.issue(name, Role::Admin, &to(folder)).unwrap_err();
    assert!(refusal("ci", "two").to_string().contains("exists"));
    assert!(refusal("../ci", "two").to_string().contains("cannot name"));
    assert!(refusal("other", "one").to_string().contains("not empty"));

    let second = authority.rotate(&first, Some(&to("two"))).unwrap();
    assert!(second.role == Role::ReadOnly && second.key_id != first.key_id);
    let listed = authority.certificates().unwrap();
    let listed = Vec::from_iter(listed.iter().map(|it| (it.name.as_str(), it.revoked)));
    assert_eq!(listed, [("admin", false), ("ci", false), ("ci", true)]);
}

#[test]
fn an_operator_stays_one_and_is_read_only_to_a_host_that_lacks_the_role() {
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::create(folder.path(), "host", "toolstack").unwrap();
    let first = authority.issue("fleet", Role::Operator, &folder.path().join("one")).unwrap();
    let renewed = authority.renew(&first, None).unwrap();
    let rotated = authority.rotate(&renewed, Some(&folder.path().join("two"))).unwrap();
    assert_eq!([first.role, renewed.role, rotated.role], [Role::Operator; 3]);
    let pem = fs::read(&rotated.file).unwrap();
    let (_, pem) = x509_parser::pem::parse_x509_pem(&pem).unwrap();
    let mark = xoar_api::READ_ONLY_NAME.as_bytes();
    assert!(pem.contents.windows(mark.len()).any(|bytes| bytes == mark));
}

#[test]
fn a_folder_that_has_been_through_windows_still_issues() {
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::create(folder.path(), "host", "toolstack").unwrap();
    for name in ["ca.pem", "ca.key", "admin.pem"] {
        let file = folder.path().join("toolstack").join(name);
        let text = fs::read_to_string(&file).unwrap().replace('\n', "\r\n");
        fs::write(file, format!("\u{feff}{text}")).unwrap();
    }
    authority.issue("ci", Role::Admin, &folder.path().join("ci")).unwrap();
}

#[test]
fn a_certificate_expires_and_is_renewed_for_the_same_key_unless_that_is_revoked() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Authority::create(folder.path(), "host", "toolstack").unwrap();
    let days_left = |it: &Certificate| {
        (it.expires_s.unwrap() + 3600 - UNIX_EPOCH.elapsed().unwrap().as_secs()) / 86_400
    };
    let [to, other] = ["ci", "other"].map(|name| folder.path().join(name));
    let brief = open().with_lifetime(Duration::from_secs(2 * 86_400)).unwrap();
    let first = brief.issue("ci", Role::ReadOnly, &to).unwrap();
    assert_eq!([&open().certificates().unwrap()[0], &first].map(days_left), [365, 2]);

    open().issue("other", Role::Admin, &other).unwrap();
    assert!(open().renew(&first, Some(&other)).unwrap_err().to_string().contains("is not ci's"));
    let second = open().renew(&first, Some(&to)).unwrap();
    assert_eq!((days_left(&second), second.role, &second.key_id), (365, first.role, &first.key_id));
    assert_eq!(fs::read(to.join("client.pem")).unwrap(), fs::read(&second.file).unwrap());

    // This is how the command notes a key that the host has reported.
    let revoked = folder.path().join("toolstack/revoked");
    fs::create_dir(&revoked).and_then(|()| fs::write(revoked.join(&first.key_id), "")).unwrap();
    let reported = open().certificates().unwrap().pop().unwrap();
    assert!(open().renew(&reported, None).unwrap_err().to_string().contains("ci is revoked"));
}
