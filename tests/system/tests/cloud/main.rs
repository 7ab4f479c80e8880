//! Servers from one Debian image with the real cloud-init, which `build-image.sh` makes. Their
//! config is the one at the end of `docs/installing.md`.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use system_harness::{Host, Output, Xoar, part, wait_until};

/// An RSA key would take an emulated guest a minute.
const USER_DATA: &str = "#cloud-config\r\nssh_genkeytypes: [ed25519]\r\n\
    write_files: [{path: /boots, append: true, content: \"first: 'é' #1\\n\"}]\r\n";
const BOOT_TIME: Duration = Duration::from_secs(1200);
const SSH_FAILED: i32 = 255;
const IDENTITY: &str = "hostname; cat /sys/hypervisor/guest_type /boots";

/// Runs a script as the page's reader would, in a folder that is also the home.
fn shell(host: &Xoar, script: &str) -> Output {
    let path = format!("{}:{}", part("bin").display(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(host.home()).env("PATH", path);
    Output::of(shell.env("HOME", host.home()).env("XOAR_HOME", host.home()), b"")
}

/// Waits for sshd, and returns the command's output. The server's key is noted at the first login, and checked later.
fn ssh(host: &Xoar, (name, address): (&str, u8), command: &str) -> String {
    let local = host.xoar(&["lab", "expose", &format!("10.0.2.{address}:22")]).ok();
    let (ip, port) = local.split_once(':').unwrap();
    let options = format!(
        "-F none -i .ssh/id_ed25519 -o IdentitiesOnly=yes -o IdentityAgent=none -o BatchMode=yes \
         -o KexAlgorithms=curve25519-sha256 -o UserKnownHostsFile=known -o HostKeyAlias={name} \
         -o StrictHostKeyChecking=accept-new -o ConnectTimeout=60"
    );
    let (script, start) =
        (format!("ssh {options} -p {port} debian@{ip} '{command}'"), Instant::now());
    loop {
        let output = shell(host, &script);
        let is_refused = ["denied", "verification"].iter().any(|word| output.stderr.contains(word));
        if output.status != SSH_FAILED || is_refused || start.elapsed() > BOOT_TIME {
            return output.ok();
        }
        host.xoar(&["domid", name]).ok();
        std::thread::sleep(Duration::from_secs(10));
    }
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn three_servers_start_from_one_image_and_stay_who_they_are() {
    let host =
        Host::lab("tests/hosts/guests").volume("debian", part("guest/debian-cloud-disk")).boot();
    let [config, start, login] = &manual::Runner::Cloud.examples()[..] else {
        panic!("the page has changed")
    };
    shell(&host, "mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519").ok();
    host.file("data", USER_DATA);
    // The lab has the image already, and another network. Each server is another type of guest.
    let (_import, config) = config.text.split_once('\n').unwrap();
    let lab = format!("{config}\necho \"user_data = 'data'; memory = 256\" >>server.cfg");
    shell(&host, &lab.replace("192.0.2.53", "10.0.2.2").replace("192.0.2.1", "10.0.2.2")).ok();
    let types = [
        // Under UEFI, GRUB finds no room for Debian's kernel in 256 MiB.
        ("HVM", "type=hvm bootloader= firmware=uefi serial=none vga=none memory=384".to_owned()),
        ("PVH", "".to_owned()),
        (
            "PV",
            format!(
                "type=pv bootloader= kernel=vmlinuz ramdisk=initrd extra='{} {}'",
                system_harness::COMMAND_LINE,
                "root=/dev/xvda1 rw rdinit=/etc/switch-root.sh"
            ),
        ),
    ];
    assert!(login.text.starts_with("ssh debian@192.0.2.21 hostname"));
    for (n, (kind, settings)) in (1..).zip(types) {
        let script =
            start.text.replace("in 1 2 3", &format!("in {n}")).replace("192.0.2.", "10.0.2.");
        shell(&host, &script.replace("name=web$n", &format!("name=web$n {settings}"))).ok();
        let server = (&*format!("web{n}"), 20 + n);
        assert_eq!(ssh(&host, server, IDENTITY), format!("web{n}\n{kind}\nfirst: 'é' #1"));
        if kind == "HVM" {
            let entry = r"-c -d /dev/xvda -p 15 -L Mine -l /EFI/debian/grubx64.efi";
            let load =
                "sudo modprobe efivarfs; sudo mount -t efivarfs none /sys/firmware/efi/efivars";
            ssh(&host, server, &format!("{load}; sudo efibootmgr {entry}"));
        }
        ssh(&host, server, "sync");
        // The lab has one CPU.
        host.xoar(&["pause", server.0]).ok();
    }
    let known = std::fs::read_to_string(host.home().join("known")).unwrap();
    let keys = BTreeSet::from_iter(known.lines().map(|line| line.rsplit(' ').next()));
    assert_eq!(keys.len(), 3, "{known}");

    // It comes back with another address and another MAC, as the same instance.
    host.xoar(&["config-update", "web1", "vif=['ip=10.0.2.33,permit=ipv6,mac=00:16:3e:00:00:33']"])
        .ok();
    host.xoar(&["autostart", "web1"]).ok();
    let host = host.cut_power().boot();
    wait_until("autostart", || host.xoar(&["domid", "web1"]).status == 0);
    let report = ssh(&host, ("web1", 33), &format!("{IDENTITY}; efibootmgr"));
    assert!(report.starts_with("web1\nHVM\nfirst: 'é' #1\nBootCurrent: "), "{report}");
    let current = &report.split_once("BootCurrent: ").unwrap().1[..4];
    assert!(report.contains(&format!("Boot{current}* Mine")), "{report}");
    let seeds = host.xoar(&["volume", "list"]).ok().matches("cloud-seed").count();
    assert_eq!(seeds, 1, "the power cut has left a seed");
}
