//! Service VM files and host folders: the ready ones, and the mistakes that people make in them.

use std::path::{Path, PathBuf};

use xoar_config::{Class, Diagnostic, Host};

fn ready(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../configs/hosts").join(name)
}

/// The default host with one more file, or with `text` added to one of its own.
fn with(file: &str, text: &str) -> Result<Host, Diagnostic> {
    let folder = tempfile::tempdir().unwrap();
    let base = format!("\nbase = {:?}\n", ready("public-cloud"));
    std::fs::write(folder.path().join("host.cfg"), &base).unwrap();
    let tail = if file == "host.cfg" { &base } else { "" };
    std::fs::write(folder.path().join(file), format!("{text}{tail}")).unwrap();
    Host::read(folder.path()).map(|host| host.value)
}

/// A VM of the administrator's own, with `entries` from line 3 on.
fn own_vm(entries: &str) -> Result<Host, Diagnostic> {
    with("own.cfg", &format!("name='own'; image='./own'; memory=8\nserviceVM {{\n{entries}\n}}"))
}

#[track_caller]
fn refused(result: Result<Host, Diagnostic>, place: &str, fix: &str) -> String {
    let shown = result.expect_err(fix).to_string();
    assert!(shown.contains(place) && shown.contains(fix), "{shown}");
    shown
}

#[test]
fn the_ready_hosts_read_without_a_warning() {
    for name in ["public-cloud", "partitioned"] {
        assert!(Host::read(ready(name)).unwrap().warnings.is_empty());
    }
}

#[test]
fn the_default_host_gives_its_service_vms_at_most_256_mib_and_its_nic_vm_36_more() {
    let host = Host::read(ready("public-cloud")).unwrap().value;
    assert_eq!(*host.service("netback-nic").unwrap().memory_mib, 36);
    assert!(host.services.iter().map(|vm| *vm.memory_mib).sum::<u32>() <= 256 + 36);
}

/// Each folder is whole by itself, so that it can be copied.
#[test]
fn the_ready_hosts_give_each_class_the_same_memory() {
    let [cloud, partitioned] = ["public-cloud", "partitioned"].map(|name| Host::read(ready(name)));
    let (cloud, partitioned) = (cloud.unwrap().value, partitioned.unwrap().value);
    for vm in partitioned.services.iter().chain(&partitioned.qemu) {
        let twin = cloud.services.iter().chain(&cloud.qemu).find(|other| other.class == vm.class);
        assert_eq!(*vm.memory_mib, *twin.unwrap().memory_mib, "{}", *vm.name);
    }
}

#[test]
fn a_fifth_device_and_a_ninth_toolstack_are_refused() {
    let devices = |count| own_vm(&"assign_pci_class('network')\n".repeat(count));
    devices(4).unwrap();
    refused(devices(5), "own.cfg:7", "at most 4 devices");

    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text| std::fs::write(folder.path().join(name), text).unwrap();
    write("host.cfg", format!("base = {:?}", ready("public-cloud")));
    for total in 2..=9 {
        let file = format!("name='t{total}'; image='toolstack'; memory=112; serviceVM {{}}");
        write(&format!("t{total}.cfg"), file);
        let error = Host::read(folder.path()).err().map(|error| error.message);
        assert_eq!(error.as_deref(), (total == 9).then_some("a host has at most 8 Toolstacks"));
    }
}

#[test]
fn an_exception_for_a_device_takes_addresses_as_lspci_prints_them() {
    let host = with("host.cfg", "allow_shared_group = ['0001:3B:1f.7', ' 02:00.0']").unwrap();
    let addresses: Vec<_> = host.allow_shared_group.iter().map(ToString::to_string).collect();
    assert_eq!(addresses, ["0001:3b:1f.7", "0000:02:00.0"]);
    assert!(host.allow_reserved_memory.is_empty());
    for wrong in ["netback", "02:00", "02:20.0", "02:00.8", "100:00.0", "0:0:02:00.0"] {
        let host = with("host.cfg", &format!("allow_reserved_memory = ['{wrong}']"));
        refused(host, "host.cfg:1", "is not a PCI address");
    }
}

#[test]
fn an_unknown_hypercall_is_an_error() {
    refused(own_vm("permit_hypercall('sysctl.physinf')"), "own.cfg:3", "\"sysctl.physinfo\"");
    refused(own_vm("permit_hypercall('availheap')"), "own.cfg:3", "\"sysctl.availheap\"");
}

#[test]
fn a_device_given_twice_shows_both_lines() {
    let twice = own_vm("assign_pci_device(0, 0, 17)\nassign_pci_device(0, 0, 0x11, 0)");
    let shown = refused(twice, "own.cfg:4", "remove one of the two lines");
    assert!(shown.contains("own.cfg:3"), "{shown}");
}

#[test]
fn a_delegation_to_nobody_is_an_error() {
    refused(own_vm("allow_delegation('tolstack')"), "own.cfg:3", "did you mean `toolstack`?");
    refused(own_vm("allow_delegation('netback')"), "own.cfg:3", "use one of: toolstack");
}

#[test]
fn nothing_in_a_block_is_ignored() {
    for (entry, fix) in [
        ("restart_polcy [timer, '1s']", "did you mean `restart_policy`?"),
        ("allow_delegations('toolstack')", "did you mean `allow_delegation`?"),
        ("restart_policy [timr, '1s']", "did you mean `timer`?"),
        ("restart_policy [timer]", "[timer, \"10s\"]"),
        ("restart_policy [timer, 10]", "a number and ms, s"),
        ("restart_policy [timer, '0s']", "a number and ms, s"),
        ("restart_policy [event, 'watchdgo=1s']", "watchdog=100ms"),
        ("restart_policy [event]; restart_policy [event]", "keep one"),
        ("restart_policy = [event]", "restart_policy [timer"),
        ("assign_pci_device(0, 3)", "DOMAIN, BUS, SLOT"),
        ("assign_pci_device(0, 0, 32)", "not a PCI slot"),
        ("assign_pci_device(0, 010, 0)", "not a PCI bus"),
        ("assign_pci_class('gpu')", "network, storage"),
        ("permit_hypercall('mca', 'dm_op')", "one entry for each"),
        ("serve('nobody')", "no other service VM"),
        ("serve('builder')", "images of your own"),
    ] {
        refused(own_vm(entry), "own.cfg:3", fix);
    }
}

#[test]
fn the_papers_block_reads_as_printed() {
    let host = own_vm(
        "assign_pci_device (0, 0, 3)  # domain, bus, slot\npermit_hypercall (\"sysctl.physinfo\")\n\
         allow_delegation (toolstack)\nrestart_policy [timer, \"1.5s\", \"mode=slow\"]",
    );
    let host = host.unwrap();
    let vm = host.service("own").unwrap();
    assert_eq!(
        (vm.class, vm.devices[0].to_string()),
        (Class::Custom, "assign_pci_device(0, 0, 3)".into())
    );
    assert_eq!(vm.restart.as_ref().unwrap().milliseconds, 1500);
    assert!(vm.is_delegated_to("toolstack") && *vm.permits[0] == "sysctl.physinfo");
}

#[test]
fn restart_policies_must_fit_together() {
    refused(with("xenstore-logic.cfg", "serviceVM { }"), "xenstore-logic.cfg", "[event");
    let restarted = "serviceVM { restart_policy [timer, '1s'] }";
    refused(with("xenstore-state.cfg", restarted), "xenstore-state.cfg:1", "remove the restart");
    let second =
        "name='bb'; image='blkback'; memory=64; serviceVM { allow_delegation('toolstack') }";
    refused(with("bb.cfg", second), "bb.cfg:1", "give `bb` a restart_policy");
}

#[test]
fn mistakes_in_host_cfg_are_errors() {
    for (line, fix) in [
        ("adit='address=192.0.2.5:5432'", "`audit`"),
        ("audit='address=192.0.2.5:5432'", "add database="),
        ("toolstack='admin'", "use one of: toolstack"),
        ("bridge+=['name=xenbr0,uplink=no']", "two bridges"),
        ("bridge+=['name=b']", "add vlan="),
        ("bridge+=['name=b,vlan=4095']", "1 to 4094"),
        ("management=['address=192.0.2.1']", "192.0.2.10/24"),
        ("management=['address=192.0.2.1/24,gateway=192.0.3.1']", "outside"),
        ("management=['bridge=xenbr1,address=10.0.2.15/24']", "did you mean `xenbr0`?"),
        ("management=['bridge=xenbr0,address=dhcp,gateway=10.0.2.1']", "remove gateway="),
        ("xen_extra='flask=permissive'", "Xoar's to set"),
        ("xen_extra='a; reboot'", "boot loader"),
    ] {
        refused(with("host.cfg", line), "host.cfg:1", fix);
    }
}

#[test]
fn xoar_s_own_vm_is_first_in_its_class() {
    let host =
        with("a.cfg", "name='a'; class='console'; image='./a'; memory=8; serviceVM {}").unwrap();
    let consoles: Vec<&str> = host.of_class(Class::Console).map(|vm| vm.name.as_str()).collect();
    assert_eq!(consoles, ["console", "a"]);
}

#[test]
fn a_circle_of_bases_ends() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("host.cfg"), "base = '.'").unwrap();
    refused(Host::read(folder.path()).map(|host| host.value), "host.cfg:1", "circle");
}

#[test]
fn debug_keys_and_shared_groups_are_off_until_the_host_names_them() {
    let plain = with("host.cfg", "").unwrap();
    assert!(!plain.debug_keys && plain.shared_groups.is_empty());
    let open = with("host.cfg", "debug_keys = 1; shared_groups = ['blue', 'red']").unwrap();
    assert!(open.debug_keys && open.shared_groups == ["blue", "red"]);
    refused(with("host.cfg", "shared_groups = ['a flask=off']"), "host.cfg:1", "letters");
    let nine = format!("shared_groups = {:?}", ["tag"; 9]);
    refused(with("host.cfg", &nine), "host.cfg:1", "at most 8");
}

#[test]
fn a_toolstack_has_a_disk_quota_and_a_blkback_may_overcommit() {
    let toolstack = |line: &str| with("toolstack.cfg", line);
    for line in ["disk_quota = '2 GiB'", "disk_quota = 2048"] {
        let host = toolstack(line).unwrap();
        assert!(host.services.iter().any(|vm| vm.disk_quota == Some(2 << 30)), "{line}");
    }
    refused(toolstack("disk_quota = 'half'"), "toolstack.cfg:1", "is no size");
    refused(toolstack("disk_quota = 5"), "toolstack.cfg:1", "is below 32M");
    refused(toolstack("overcommit = 1"), "toolstack.cfg:1", "only a BlkBack");
    refused(with("blkback.cfg", "disk_quota = '2G'"), "blkback.cfg:1", "only a Toolstack");
    assert!(with("blkback.cfg", "overcommit = 1").unwrap().services.iter().any(|vm| vm.overcommit));
}

#[test]
fn only_a_driver_vm_has_several_vcpus() {
    assert!(with("blkback.cfg", "vcpus = 16").unwrap().services.iter().any(|vm| vm.vcpus == 16));
    refused(with("netback.cfg", "vcpus = 17"), "netback.cfg:1", "at most 16");
    refused(with("toolstack.cfg", "vcpus = 2"), "toolstack.cfg:1", "only a NetBack or a BlkBack");
}

#[test]
fn a_cpu_baseline_is_what_its_entries_have_in_common() {
    let [a, b] =
        ["0000000f-000000ff-00000001-00000003-00000007", " 00000003-000000F0-00000001-00000002"];
    let host = with("host.cfg", &format!("cpu_baseline = ['{a}', '{b}']")).unwrap();
    assert_eq!(host.cpu_baseline, Some(vec![3, 0xf0, 1, 2]));
    refused(with("host.cfg", "cpu_baseline = ['avx']"), "host.cfg:1", "from `xoar info`");
}
