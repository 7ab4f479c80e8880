//! Follows `docs/installing.md` as a new operator would, by running that page's own commands.

mod desk;

use std::fs;

use desk::Desk;
use system_harness::{part, repository, soak, wait_until};

const LOGIN: [(&str, &str); 2] = [("login: ", "root"), ("Password: ", "operator")];

/// The page's blocks of commands, in order.
struct Page(std::vec::IntoIter<String>);

impl Page {
    fn open() -> Self {
        Self::of("docs/installing.md")
    }

    fn of(page: &str) -> Self {
        let mut blocks = manual::examples();
        blocks.retain(|block| block.page == page && block.language == "sh");
        blocks.retain(|block| block.runner() != Some(manual::Runner::Cloud));
        Self(Vec::from_iter(blocks.into_iter().map(|block| block.text)).into_iter())
    }

    #[track_caller]
    fn next(&mut self, start: &str) -> String {
        let block = self.0.next().expect("the page has ended");
        assert!(block.starts_with(start), "the page has changed at:\n{block}");
        block
    }
}

/// Steps 1 to 3, up to the stick. The package is unpacked, so that this machine stays as it is.
fn make_image(page: &mut Page) -> Desk {
    let desk = Desk::new();
    page.next("make deb");
    let install = page.next("sudo apt install ./");
    let package = install.split_whitespace().last().unwrap();
    let (source, root) = (repository(""), desk.root.path().display());
    desk.run(&format!("cd '{}'; dpkg-deb --extract {package} {root}", source.display())).ok();
    desk.run(&page.next("mkdir rack4")).ok();
    desk.run(&page.next("xoar image")).ok();
    page.next("sudo dd if=rack4.iso");
    desk
}

#[test]
fn a_guest_comes_back_with_its_data_after_a_power_cut() {
    let mut page = Page::open();
    let desk = make_image(&mut page);
    for file in
        ["man/man1/xoar.1.gz", "bash-completion/completions/xoar", "doc/xoar/docs/installing.md"]
    {
        assert!(desk.root.path().join("usr/share").join(file).metadata().unwrap().len() > 500);
    }
    let machine = desk.power_on("--uefi");
    assert!(desk.serial().contains("EFI RAM map"), "{}", desk.serial());
    assert!(desk.run("xoar volume list").fails().contains("the disk is blank"));
    // A blank disk may be one that has lost its revocations, so a colleague has to wait.
    let address = desk.address();
    desk.run(&format!("xoar credential issue ci ci && xoar context add ci {address} ci")).ok();
    assert!(desk.run("xoar --context ci volume init").fails().contains("ca.key"));
    desk.run(&page.next("xoar context add").replace("192.0.2.10:443", &address)).ok();
    desk.run("xoar --context ci list").ok();

    fs::copy(part("guest/debian.qcow2"), desk.home.join("debian.qcow2")).unwrap();
    desk.run(&page.next("xoar volume import")).ok();
    let console = page.next("xoar console");
    let write = ("# ", "cut -d. -f1 /etc/debian_version >/root/note && sync && echo saved$?");
    desk.converse(&console, &[LOGIN[0], LOGIN[1], write], "saved0");
    assert!(desk.run(&page.next("xoar autostart")).ok().contains("web"));
    assert_eq!(page.0.next(), None);
    // This host has no database. It also reads its records from before its disk was prepared.
    let exposed = desk.run("xoar audit exposed blkback");
    assert!(!exposed.stderr.contains("warning"), "{}", exposed.stderr);
    assert!(exposed.ok().contains(" web "));
    let mut updating = Page::of("docs/updating.md");
    desk.run(&updating.next("xoar host update")).ok();
    drop(machine);

    // From the other medium, to try that too.
    let _machine = desk.power_on("--uefi --cd");
    assert!(desk.run(&updating.next("xoar host images")).ok().contains("on_trial"));
    desk.run("xoar host images | grep -E 'disk +good +yes +yes'").ok();
    wait_until("the guest to start by itself", || desk.run("xoar domid web").status == 0);
    let read = ("# ", "echo Debian $(cat /root/note) is back");
    desk.converse(&console, &[LOGIN[0], LOGIN[1], read], "Debian 12 is back");
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn the_same_image_boots_with_a_bios() {
    let desk = make_image(&mut Page::open());
    for medium in soak(&["--cd"][..], &["--cd", ""]) {
        let _machine = desk.power_on(medium);
        assert!(desk.serial().contains("Xen-e820 RAM map"), "{}", desk.serial());
        desk.run("xoar volume init").ok();
    }
}
