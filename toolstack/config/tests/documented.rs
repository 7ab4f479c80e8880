//! Every key and form in `xl.cfg(5)`, `xl-disk-configuration(5)`, `xl-network-configuration(5)`
//! and `xen-vbd-interface(7)`, as of Xen 4.17 and 4.20.

use xoar_config::{Disk, GuestType, Report, Source, Vif, check};

/// Keys that are read, or that no guest could notice. Each has a value that is not its default.
const SILENT: &str = "name='a' type='hvm' builder='hvm' vcpus=2 memory=64 on_poweroff='restart' \
    on_reboot='destroy' on_watchdog='restart' on_crash='preserve' firmware='rombios' boot='d' \
    disk=['a,,xvda'] vif=[''] xen_platform_pci=0 stdvga=1 vga='none' vnc=0 serial='none' usb=1 \
    usbdevice='tablet' bootloader_restrict=1 bootloader_user='a' dm_restrict=1 oos=0 \
    device_model_user='a' shadow_memory=9 vpt_align=0 vncunused=0 nographic=1";
/// Keys that only a PV or a PVH guest has.
const SILENT_IN_PVH: &str = "kernel='k' ramdisk='r' cmdline='a' root='a' extra='a' pvshim=1 \
    bootloader='pygrub' bootloader_args='--entry=1'";
const WARNED_OF: &str = "maxvcpus cpus cpus_soft cpu_weight cap maxmem vnuma on_soft_reset \
    pvshim_path pvshim_cmdline pvshim_extra uuid max_grant_frames max_maptrack_frames \
    max_grant_version nomigrate passthrough xend_suspend_evtchn_compat vmtrace_buf_kb vpmu vfb \
    channel rdm usbctrl pci_permissive pci_msitranslate pci_seize pci_power_mgmt \
    rdm_mem_boundary max_event_channels vdispl vsnd vkb e820_host hdtype hap pae acpi acpi_s3 \
    acpi_s4 acpi_laptop_slate apic nx hpet nestedhvm cpuid smbios ms_vm_genid tsc_mode localtime \
    rtc_timeoffset timer_mode mmio_hole viridian hvm_pirq videoram vnclisten vncdisplay vncpasswd \
    keymap sdl opengl spice spicehost spiceport spicetls_port spicedisable_ticketing spicepasswd \
    spiceagent_mouse spicevdagent spice_clipboard_sharing spiceusbredirection \
    spice_image_compression spice_streaming_video soundhw vkb_device usbversion vendor_device \
    device_model_version device_model_override stubdomain_kernel stubdomain_cmdline \
    stubdomain_ramdisk stubdomain_memory device_model_stubdomain_override gic_version vuart sve \
    nr_spis mca_caps msr_relaxed display xauthority vncviewer vif2 period slice latency extratime";
const REFUSED: &str = "pool seclabel init_seclabel driver_domain device_tree vtpm p9 pvcalls \
    usbdev pci gfx_passthru dtdev ioports iomem irqs tee virtio bios bios_path_override altp2m \
    altp2mhvm acpi_firmware smbios_firmware device_model_stubdomain_seclabel device_model_args \
    device_model_args_pv device_model_args_hvm llc_colors firmware_override";

fn report(lines: &str) -> Report {
    check(&Source::new("g.cfg", &format!("name='g'; type='hvm'\n{lines}")))
}

/// Whether it passes, and what is said of it.
fn verdict(lines: &str) -> (bool, Vec<String>) {
    let report = report(lines);
    (report.ok(), report.diagnostics.into_iter().map(|found| found.message).collect())
}

#[test]
fn every_key_is_read_or_named_with_its_severity() {
    for line in SILENT.split_whitespace() {
        assert_eq!(verdict(line), (true, vec![]), "{line}");
    }
    for line in SILENT_IN_PVH.split_whitespace() {
        let start = "type='pvh'; bootloader='pygrub'; disk=['a,,xvda']";
        assert_eq!(verdict(&format!("{start}; {line}")), (true, vec![]), "{line}");
    }
    for (keys, ok, end) in
        [(WARNED_OF, true, "has no effect"), (REFUSED, false, "is not supported")]
    {
        for key in keys.split_whitespace() {
            assert_eq!(verdict(&format!("{key}=77")), (ok, vec![format!("`{key}` {end}")]));
        }
    }
}

#[test]
fn every_key_of_a_disk_and_a_vif_is_read_or_named_with_its_severity() {
    let disk = |word: &str| verdict(&format!("disk=['a,raw,xvda,{word}']"));
    let vif = |word: &str| verdict(&format!("vif=['{word}']"));
    let each = |read: &dyn Fn(&str) -> (bool, Vec<String>), words: &str, ok, end: &str| {
        for word in words.split_whitespace() {
            let (passes, said) = read(word);
            let named = said.len() == usize::from(!end.is_empty())
                && said
                    .iter()
                    .all(|message| message.ends_with(end) && !message.contains("unknown"));
            assert!(passes == ok && named, "{word}: {said:?}");
        }
    };
    let silent = "access=ro access= cdrom devtype=cdrom devtype=disk backend=b backend=0 backend= \
                  backendtype=phy backendtype= script= direct-io-safe discard no-discard trusted no-colo \
                  specification=xen grant_usage=1";
    each(&disk, silent, true, "");
    each(&disk, "backendtype=qdisk backendtype=standalone", true, "has no effect");
    let refused = "script=s untrusted specification=virtio colo colo-host=a colo-port=1 \
                   colo-export=a active-disk=a hidden-disk=a";
    each(&disk, refused, false, "is not supported");

    let silent = "mac=00:16:3e:00:00:01 bridge=b type=ioemu type=vif model=e1000 backend=n \
                  backend=Domain-0 trusted mtu=1500 mtu=9000 rate=1Mb/s accel=a";
    each(&vif, silent, true, "");
    let warned_of = "gatewaydev=a netdev=a vifname=a devid=3";
    each(&vif, warned_of, true, "has no effect");
    let refused = "script=vif-route untrusted vlan=10 forwarddev=a colo_sock_mirror_ip=a";
    each(&vif, refused, false, "is not supported");
    assert_eq!("backend=Domain-0".parse::<Vif>().unwrap().backend, None);
}

#[test]
fn a_vdev_may_be_a_number_as_c_writes_it() {
    for (vdev, number) in [
        ("0x1", 1),
        ("0xCA00", 51712),
        ("0145000", 51712),
        ("51712", 51712),
        ("d0x1p02", 51730),
        ("d536p37", 1 << 28 | 536 << 8 | 37),
        ("xvdtq37", 1 << 28 | 536 << 8 | 37),
        ("2147483647", i32::MAX as u32),
    ] {
        assert_eq!(Disk::number_of(vdev), Ok(number), "{vdev}");
    }
    assert!(["", "0x", "09", "+1", "2147483648"].iter().all(|it| Disk::number_of(it).is_err()));
    assert_eq!(verdict("disk=['a,raw,xvda','b,raw,0xca00']").1, ["two disks are 0xca00"]);
}

#[test]
fn a_target_that_is_no_path_is_refused_by_name() {
    for (spec, protocol) in [
        ("vdev=xvda,target=rbd:pool/a", "rbd"),
        ("vdev=xvda,target=rbd:pool/a:id=admin:conf=/etc/ceph/ceph.conf", "rbd"),
        ("vdev=xvda,target=nbd+unix:///a?socket=/s", "nbd+unix"),
        ("vdev=xvda,target=iscsi://192.0.2.1/iqn.a/1", "iscsi"),
        ("rbd:pool/a,raw,xvda,rw", "rbd"),
        ("rbd:pool/a,xvda,w", "rbd"),
        ("gluster://192.0.2.1/v/a,qcow2,xvda", "gluster"),
    ] {
        let said = vec![format!("`target={protocol}:` is not supported")];
        assert_eq!(verdict(&format!("disk=['{spec}']")), (false, said));
        assert!(spec.parse::<Disk>().unwrap().runnable().is_err());
    }
    for (spec, target) in [
        ("/dev/disk/by-path/ip-192.0.2.1:3260,,xvda", "/dev/disk/by-path/ip-192.0.2.1:3260"),
        ("vdev=xvda,target=./a:b", "./a:b"),
        ("vdev=xvda,target=/a,", "/a"),
        (",raw,xvda,rw,target=/a,b", "/a,b"),
        ("tap2:tapdisk:aio:/a,ioemu:hdc:cdrom,r,devtype=cdrom", "/a"),
    ] {
        let disk: Disk = spec.parse().unwrap();
        assert_eq!((&*disk.target, disk.runnable()), (target, Ok(())));
    }
}

#[test]
fn each_distributions_grub_is_known() {
    let reading = |path: &str| report(&format!("type='pv'; disk=['a,,xvda']; kernel='{path}'"));
    for path in ["/usr/lib/grub2/x86_64-xen/grub.xen", "/usr/share/grub2/i386-xen_pvh/grub.xen_pvh"]
    {
        let json = reading(path).json();
        assert!(json["ok"] == true && json["bootloader"] == true && json["kernel"].is_null());
    }
    for path in ["/usr/lib/grub2/i386-xen/grub.xen", "/usr/lib/grub-xen/grub-i386-xen.bin"] {
        assert!(reading(path).diagnostics[0].message.contains("32-bit"));
    }
}

#[test]
fn pvshim_makes_a_pvh_config_a_pv_guest() {
    for (shim, kind) in [(0, GuestType::Pvh), (1, GuestType::Pv)] {
        let json = report(&format!("type='pvh'; kernel='k'; pvshim={shim}")).json();
        assert_eq!(
            (&json["type"], json["warnings"].to_string()),
            (&serde_json::json!(kind), "[]".into())
        );
    }
}

#[test]
fn pygrub_takes_its_kernel_and_its_options_from_the_config() {
    let start = "type='pv'; bootloader='pygrub'; disk=['a,,xvda']; root='/dev/xvda'";
    let reading = |line: &str| report(&format!("{start}; {line}")).json();
    let json = reading("kernel='/boot/k'; bootloader_args='-q --ramdisk /boot/r --entry=2'");
    assert_eq!(
        json["pygrub"].to_string(),
        r#"{"entry":"2","kernel":"/boot/k","ramdisk":"/boot/r"}"#
    );
    assert!(json["kernel"].is_null() && json["cmdline"] == "root=/dev/xvda", "{json}");
    assert_eq!(reading("bootloader_args=['--args=a b']")["cmdline"], "a b");
    assert_eq!(reading("bootloader_args='--offset=512'")["ok"], false);
}

#[test]
fn what_create_refuses_with_no_host_fails_the_check() {
    let long =
        format!("type='pvh'; bootloader='pygrub'; disk=['a,,d0']; extra='{}'", "a ".repeat(900));
    for (lines, said) in [
        ("type='pvh'", "`kernel` is not set"),
        ("type='pvh'; bootloader='pygrub'", "GRUB has no disk"),
        ("vcpus=129", "`vcpus` is out of range"),
        ("type='pv'; kernel='k'; vcpus=33", "`vcpus` is out of range"),
        ("memory=1048577", "`memory` is out of range"),
        ("memory=18", "`memory` is out of range"),
        ("disk=['a,,xvda,r','a,,xvdb']", "xvda and xvdb are both `a`"),
        ("vif=['mac=00:16:3e:00:00:01','mac=00:16:3e:00:00:01']", "two vifs on one bridge"),
        (&long, "the command line does not fit"),
        ("pci=['03:00.0']", "`pci` is not supported"),
    ] {
        let json = report(lines).json();
        assert!(json["ok"] == false && json["why"].as_str().unwrap().starts_with(said), "{json}");
    }
    assert!(report("vcpus=128; memory=19; disk=['a,,xvda,r','a,,xvdb,r']").ok());
    assert_eq!(report("\npci=['03:00.0']").json()["line"], 3);
}
