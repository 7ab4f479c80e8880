//! A host's folder that a test can change, and what the host must keep through its updates.

use std::fs;
use std::path::{Path, PathBuf};

use system_harness::{Host, HostBuilder, Value, Xoar, noise, part, repository, wait_until};
use tempfile::TempDir;

const GUEST: &str = "name = 'hello'\ntype = 'pvh'\nmemory = 4\nkernel = 'hello'\n";

pub struct Site(TempDir);

impl Site {
    /// Is the default host without its QemuVM, which would add a third to each update.
    pub fn new() -> Self {
        Self::copy_of(&repository("configs/hosts/public-cloud"), |file| file != "qemu.cfg")
    }

    /// Has no Linux, so it is quick to send. Its Toolstack is a unikernel that serves no API.
    pub fn lifeless() -> Self {
        let is_needed = |file: &str| file.starts_with("xenstore") || file == "builder.cfg";
        let site = Self::copy_of(Self::new().0.path(), is_needed);
        let toolstack =
            "name = 'toolstack'\nclass = 'toolstack'\nimage = 'hello'\nmemory = 4\nserviceVM { }";
        site.with("host.cfg", "name = 'public-cloud'").with("toolstack.cfg", toolstack)
    }

    fn copy_of(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let name = file.file_name().into_string().unwrap();
            if is_wanted(&name) {
                fs::copy(file.path(), site.path(&name)).unwrap();
            }
        }
        site
    }

    /// Returns a copy with `line` at the end of `file`, where it overrides an earlier one.
    pub fn with(&self, file: &str, line: &str) -> Self {
        let site = Self::copy_of(self.0.path(), |_| true);
        let earlier = fs::read_to_string(site.path(file)).unwrap_or_default();
        fs::write(site.path(file), format!("{earlier}{line}\n")).unwrap();
        site
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn folder(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn lab(&self) -> HostBuilder {
        Host::lab(self.folder()).through_grub().volume("hello", part("bin/hello"))
    }
}

fn data() -> Vec<u8> {
    noise(1 << 20, 20)
}

pub fn store_guest_and_volume(host: &Xoar) {
    host.xoar(&["volume", "import", "data", &host.file("data.raw", data())]).ok();
    host.xoar(&["define", &host.file("hello.cfg", GUEST)]).ok();
}

#[track_caller]
pub fn assert_guest_and_volume_are_whole(host: &Xoar) {
    let copy = host.home().join("data.copy");
    host.xoar(&["volume", "export", "data", copy.to_str().unwrap()]).ok();
    assert!(fs::read(&copy).unwrap() == data());
    fs::remove_file(copy).unwrap();
    assert_eq!(host.json(&["list", "--stored"])[0]["config"], GUEST);
    host.xoar(&["start", "hello"]).ok();
    host.xoar(&["destroy", "hello"]).ok();
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no text")).into()
}

pub fn running_image(host: &Xoar) -> String {
    text(&host.json(&["info"])["image"]["name"])
}

/// Returns the name of the latest update and its state, or why it was given up.
pub fn latest_update(host: &Xoar) -> (String, String) {
    let latest = &host.json(&["host", "images"])[0];
    let reason = latest["given_up"].get("reason");
    (text(&latest["name"]), text(reason.unwrap_or(&latest["state"])))
}

/// Waits for records whose kind and detail end in each of `expected`, in that order.
#[track_caller]
pub fn await_records(host: &Xoar, expected: &[String]) {
    wait_until(&format!("the audit log to have {expected:?}"), || {
        let line = |row: &Value| format!("{} {}", text(&row["kind"]), text(&row["detail"]));
        let log = host.json(&["audit", "log"]);
        let mut lines = log.as_array().unwrap().iter().map(line);
        expected.iter().all(|wanted| lines.any(|line| line.ends_with(wanted)))
    });
}
