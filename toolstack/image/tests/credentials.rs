//! A Toolstack's authority, as a folder.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use xoar_api::Role;
use xoar_image::Authority;

#[test]
fn keys_are_kept_private_and_never_shared() {
    let [one, two] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let keys = |folder: &tempfile::TempDir, toolstack| {
        Authority::create(folder.path(), "host", toolstack).unwrap();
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
