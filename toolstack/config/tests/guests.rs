//! Guest files as people write and save them. `xl-configs/README.md` states the expected readings.

use std::path::{Path, PathBuf};

use proptest::prelude::*;
use serde_json::Value;
use xoar_config::{Action, Checked, Diagnostic, Disk, Guest, Source, Vif, check};

const RUNNABLE: &str = "name='g'\ntype='pvh'\nkernel='k'\nmemory=512\n";

fn samples() -> Vec<(PathBuf, Value)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/xl-configs");
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let with_reading = |path: PathBuf| {
        let reading = serde_json::from_slice(&std::fs::read(path.with_extension("json")).unwrap());
        (path, reading.unwrap())
    };
    let all: Vec<_> =
        paths.filter(|p| p.extension() == Some("cfg".as_ref())).map(with_reading).collect();
    assert_eq!(all.len(), 34);
    all
}

/// A reading may have more keys than are expected, and words its `why` freely.
fn includes(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => expected.iter().all(|(key, value)| {
            actual.get(key).is_some_and(|actual| key == "why" || includes(actual, value))
        }),
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len()
                && actual.iter().zip(expected).all(|(a, e)| includes(a, e))
        }
        _ => actual == expected,
    }
}

fn read(line: &str) -> Result<Checked<Guest>, Diagnostic> {
    Guest::parse(&Source::new("g.cfg", &format!("{RUNNABLE}{line}")), &[])
}

#[test]
fn every_sample_reads_as_stated_however_it_is_saved() {
    for (path, expected) in samples() {
        let bytes = std::fs::read(&path).unwrap();
        let text = Source::from_bytes("", &bytes).text().to_owned();
        let utf16 =
            |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
        let saved: [(&str, Vec<u8>); 9] = [
            ("as it is", bytes),
            ("CRLF", text.replace('\n', "\r\n").into()),
            ("CR", text.replace('\n', "\r").into()),
            ("BOM", format!("\u{feff}{text}").into()),
            ("UTF-16LE", utf16(&format!("\u{feff}{text}"), u16::to_le_bytes)),
            ("UTF-16BE", utf16(&format!("\u{feff}{text}"), u16::to_be_bytes)),
            ("blanks at both ends", text.replace('\n', " \t\n\t ").into()),
            ("tabs", text.replace(" = ", "\t=\t").into()),
            ("a last comment in Latin-1", [text.as_bytes(), b"\n# G\xe4ste"].concat()),
        ];
        for (how, bytes) in saved {
            let actual = check(&Source::from_bytes("g.cfg", &bytes)).json();
            assert!(includes(&actual, &expected), "{} {how}: {actual:#}", path.display());
        }
    }
}

#[test]
fn each_mistake_has_its_line_cause_and_fix() {
    for (line, expected) in [
        ("memory='2G'", "write memory = 2048"),
        ("memory=512M", "write memory = 512"),
        ("memory=0800", "write 800"),
        ("memory+=256", "does not add numbers"),
        ("memory=99999999999", "whole number"),
        ("memory=-1", "whole number"),
        ("maxmem=256", "`maxmem` is below `memory`"),
        ("vcpus=0", "1 or more"),
        ("name=''", "cannot be a guest's name"),
        ("name='7'", "domain id"),
        ("name='a b/c'", "leave out spaces"),
        ("type='p'", "pv, pvh, hvm"),
        ("name=web", "write \"web\""),
        ("name=Гость", "is not quoted"),
        ("vif=\"['']\"", "remove the outer quotes"),
        ("vif=('a','b')", "use [ and ]"),
        ("vif=['a' % name]", "Python"),
        ("import os", "Python"),
        ("name=\u{201c}web\u{201d}", "curly quote (U+201C)"),
        ("name=\"web\u{201d}", "curly quote (U+201D)"),
        ("name\u{a0}= 'web'", "no-break space"),
        ("extra='\\q'", "unknown escape"),
        ("disk='a,raw,xvda,w'", "write disk = [ 'a,raw,xvda,w' ]"),
        ("disk=[['a,raw,xvda,w']]", "remove the brackets"),
        ("disk=['a,raw,xvda,w'", "never closed"),
        ("disk=['a,raw,banana,w']", "such as xvda"),
        ("disk=['a,raw,xvda','b,raw,d0']", "two disks are d0"),
        ("disk=['a,raw,xvda','b,raw,hda']", "two disks are hda"),
        ("disk=['target=a,vdev=xvda']", "put it last"),
        ("disk=['a,raw,xvda,w,acess=r']", "did you mean `access`?"),
        ("vif=['mac=00:16:3e:00:01']", "six octets"),
        ("vif=['mac=00:16:3e:00:01:02:03']", "six octets"),
        ("vif=['mac=01:16:3e:00:01:02']", "multicast"),
        ("vif=['ip=192.0.2.300']", "not a valid ip"),
        ("vif=['constraint_group=']", "cannot be a constraint group"),
        ("vif=['constraint_group=a,constraint_group=b']", "given twice"),
        ("serviceVM { }", "xoar image"),
    ] {
        let error = read(line).expect_err(line);
        assert_eq!(error.line(), Some(5), "{error}");
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_misspelt_or_misplaced_protection_is_an_error() {
    for line in [
        "vif=['constraint_grup=blue']",
        "vif=['constraint-group=blue']",
        "vif=['ConstraintGroup=blue']",
        "vif=['constrain_groups=blue']",
        "vif=['constraint=blue']",
        "vif=['constraint_group:blue']",
        "vif=['bridge=br0', constraint_group=blue]",
        "disk=['a,raw,xvda,w,contraint_group=blue']",
        "disk=['a,raw,xvda,w,constraint_group blue']",
        "disk=['vdev=xvda,target=a,constraint_gruop=blue']",
        "constraint_group='blue'",
        "restart_polcy=['timer','1s']",
        "restart_policy [timer, '1s']",
        "servicevm { }",
        "serviceVm=[]",
    ] {
        let error = read(line).expect_err(line);
        assert_eq!(error.line(), Some(5));
        let named = ["constraint_group", "restart_policy", "serviceVM"];
        assert!(named.iter().any(|name| error.help.contains(name)), "{error}");
    }
}

#[test]
fn a_missing_key_points_at_its_misspelling() {
    let error = Guest::parse(&Source::new("g.cfg", "memory=1\nNAME='g'"), &[]).unwrap_err();
    assert_eq!((error.line(), &*error.help), (Some(2), "write `name` for `NAME`"));
}

#[test]
fn odd_settings_are_warned_of() {
    for (line, expected) in [
        ("memory=0512", "`memory` is 330"),
        ("vcups=2", "the nearest known key is `vcpus`"),
        ("vif=['brigde=br0']", "the nearest known key is `bridge`"),
        ("vif=['bridge=br0','constraint_group=blue']", "a tag covers only its own string"),
        ("cmdline='a'; extra='b'", "`cmdline` overrides this"),
        ("viridian=1", "`viridian` has no effect"),
        ("netmask=24", "it is for cloud-init"),
        ("hostname='a'; netmask=24; vif=['']", "add ip=ADDRESS"),
        ("type='hvm'; kernel=''; bios='ovmf'; boot='dc'", "UEFI follows its boot entries"),
        ("type='hvm'; kernel=''; bios='ovmf'; boot='nc'", "UEFI cannot boot from the network"),
        ("cpus='nodes:1'", "knows no NUMA nodes"),
        ("vnc=1", "`vnc = \"1\"` has no effect"),
        ("type='hvm'; kernel=''; boot='cdn'; vncpasswd='x'", "`vncpasswd` has no effect"),
        ("on_crash='soft-reset'", "is a full restart"),
        ("disk=['a,vhd,xvda']", "qemu-img convert"),
        ("disk=['a,qcow2,xvda,backendtype=qdisk']", "`backendtype` has no effect"),
        ("disk=[',hdc:cdrom,r']", "it is left out"),
        ("disk=['phy:,hdc:cdrom,r']", "it is left out"),
        ("disk=[',,hdc,cdrom']", "it is left out"),
        ("disk=[',raw,hdc:cdrom,r']", "it is left out"),
        ("vif=['model=virtio']", "`model=virtio` has no effect"),
        ("vif=['vifname=web0']", "`vifname` has no effect"),
    ] {
        let Checked { value, warnings } = read(line).unwrap();
        assert!(warnings.len() == 1 && warnings[0].to_string().contains(expected), "{warnings:?}");
        assert_eq!(value.runnable(), Ok(()));
    }
}

#[test]
fn what_a_host_cannot_do_is_refused_by_name() {
    for (line, name) in [
        ("bootloader='/usr/bin/xenpvnetboot'", "`bootloader = "),
        ("type='hvm'; kernel=''; boot='xc'", "`boot = \"xc\"`"),
        ("bios='ovmf'", "`bios = \"ovmf\"`"),
        ("type='hvm'; kernel=''; usbdevice='host:1.2'", "`usbdevice = "),
        ("type='hvm'; kernel='bzImage'", "`kernel`"),
        ("firmware='pvgrub64'; kernel='/boot/vmlinuz'", "`kernel`"),
        ("pci=['03:00.0']", "`pci`"),
        ("disk=['drbd:r0,xvda,w']", "`script`"),
        ("vif=['script=vif-route']", "`script`"),
        ("vif=['untrusted=1']", "`untrusted`"),
    ] {
        let Checked { value, warnings } = read(line).unwrap();
        let refusal = value.runnable().expect_err(line);
        assert!(refusal.message.contains(name), "{refusal}");
        assert_eq!((warnings[0].line(), &warnings[0].message), (Some(5), &refusal.message));
    }
    let defaults = "pci=[]; acpi=1; vnc=0; maxmem=512; vif=['script=vif-bridge']";
    assert_eq!(read(defaults).unwrap().value.runnable(), Ok(()));
}

#[test]
fn a_sample_runs_unedited_unless_it_needs_a_script_or_hardware() {
    let mut refused = Vec::new();
    for (path, _) in samples().into_iter().filter(|(_, reading)| reading["name"].is_string()) {
        let guest = Guest::parse(&Source::read(&path).unwrap(), &[]).unwrap().value;
        refused
            .extend(guest.runnable().err().map(|why| format!("{}: {}", guest.name, why.message)));
    }
    refused.sort();
    let expected = [("ivy-work", "script"), ("juniper-net", "pci"), ("quince", "script")];
    assert_eq!(refused, expected.map(|(name, key)| format!("{name}: `{key}` is not supported")));
}

#[test]
fn what_is_passed_over_leaves_the_nearest_thing() {
    let guest = read("on_crash='soft-reset'; disk=['a,,xvda', ',hdc:cdrom,r']").unwrap().value;
    assert_eq!((guest.on_crash, guest.disks.len()), (Action::Restart, 1));
    assert!(",hdc:cdrom,r".parse::<Disk>().is_err());
}

#[test]
fn pygrub_and_its_kin_boot_from_the_guests_disk() {
    for line in [
        "kernel=''; bootloader='/usr/lib/xen-4.17/bin/pygrub'",
        "kernel=''; type='pv'; firmware='pvgrub64'",
        "kernel='/usr/lib/grub-xen/grub-i386-xen_pvh.bin'",
    ] {
        let guest = read(&format!("disk=['a,,xvda']; {line}")).unwrap().value;
        assert_eq!((guest.bootloader, &guest.kernel, guest.runnable()), (true, &None, Ok(())));
    }
}

#[test]
fn an_old_hvm_file_runs_unedited() {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/xl-configs/13-xend-hvm-cdrom.cfg");
    let Checked { value, warnings } = Guest::parse(&Source::read(file).unwrap(), &[]).unwrap();
    assert_eq!((value.runnable(), warnings.len()), (Ok(()), 0));
    let pc = serde_json::to_value(value.pc).unwrap();
    assert_eq!(
        (pc["boot"].to_string(), &pc["tablet"]),
        (r#"["cdrom","disk"]"#.into(), &true.into())
    );
}

#[test]
fn the_manual_lists_every_setting_that_is_not_carried_out() {
    let manual = include_str!("../../../docs/configuration.md");
    let (warned_of, refusals) = manual.split_once("### Settings that are refused").unwrap();
    for (key, refused) in xoar_config::unsupported_settings() {
        assert!(if refused { refusals } else { warned_of }.contains(&format!("`{key}`")), "{key}");
    }
}

#[test]
fn specs_keep_their_tags_and_lose_their_blanks() {
    let disk: Disk =
        " vdev = xvda , target = /a/b, c.img , constraint_group = blue ".parse().unwrap();
    assert_eq!((&*disk.target, disk.constraint_group.as_deref()), ("/a/b, c.img", Some("blue")));
    let disk: Disk = "file:/a.qcow2,xvda,w".parse().unwrap();
    assert_eq!(disk.runnable(), Ok(()));
    let vif: Vif = " bridge = br0 , mac = 0:16:3E:0:0:1 ".parse().unwrap();
    assert_eq!(vif.mac.unwrap().to_string(), "00:16:3e:00:00:01");
    assert_eq!(vif.bridge.as_deref(), Some("br0"));
}

#[test]
fn disks_have_xen_s_device_numbers() {
    let numbers = [("xvda", 51712), ("xvdb2", 51730), ("d1p2", 51730), ("xvdq", 1 << 28 | 16 << 8)];
    for (vdev, number) in numbers.into_iter().chain([("hdc", 5632), ("hdb1", 833), ("sdb", 2064)]) {
        assert_eq!(Disk::number_of(vdev), Ok(number), "{vdev}");
    }
}

#[test]
fn overrides_need_no_quotes() {
    let overrides = ["name=web", "memory=64;vcpus=2", "extra=a \"b\"", "extra+=' c'", "vif=['']"];
    let source = Source::new("g.cfg", RUNNABLE);
    let guest = Guest::parse(&source, &overrides.map(String::from)).unwrap().value;
    assert_eq!((&*guest.name, guest.memory(), guest.vcpu_count()), ("web", 64, 2));
    assert_eq!((guest.cmdline.as_deref(), guest.vifs.len()), (Some("a \"b\" c"), 1));
}

#[test]
fn a_quoted_line_cannot_steer_the_terminal() {
    let error = read("type='\x1b]0;x\x07\\033[2J'").unwrap_err().to_string();
    assert!(!error.contains(|c: char| c.is_control() && c != '\n'), "{error:?}");
}

proptest! {
    #[test]
    fn no_damage_to_a_file_causes_a_panic(
        sample in 0..34_usize,
        edits in prop::collection::vec((any::<prop::sample::Index>(), "[\\[\\]'\"\\\\,=:;#{(+\n0é会\u{301}\t]{0,3}"), 1..6),
    ) {
        let mut bytes = std::fs::read(&samples()[sample].0).unwrap();
        for (place, text) in edits {
            let at = place.index(bytes.len());
            bytes.splice(at..=at, text.bytes());
        }
        for diagnostic in check(&Source::from_bytes("g.cfg", &bytes)).diagnostics {
            prop_assert!(diagnostic.to_string().contains("help: "));
        }
    }
}
