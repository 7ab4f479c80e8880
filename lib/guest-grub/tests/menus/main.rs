//! Which kernel the scripts start, for each kind of menu and each place where one may be.

mod emulator;

use emulator::{boot, boot_with, cd, ext4, nested, partitioned};
use guest_grub::Settings;

const GRUB: &str = "set timeout=0\nmenuentry a {\n linux /vmlinuz ro\n initrd /initrd\n}\n";
const LEGACY: &str = "timeout 0\ntitle a\nroot (hd0,0)\nkernel /vmlinuz ro\ninitrd /initrd\n";
const SYSLINUX: &str = "LABEL a\n KERNEL /vmlinuz\n APPEND ro initrd=/initrd\n";
const STARTED: &str = "sys:vmlinuz [ro] + sys:initrd";

fn system(path: &str, menu: &str) -> Vec<u8> {
    ext4("sys", "vmlinuz initrd old broken", &[(path, menu)])
}

fn installer() -> Vec<u8> {
    cd("vmlinuz initrd gone", &[("boot/grub/grub.cfg", GRUB)])
}

fn blank() -> Vec<u8> {
    vec![0; 1 << 20]
}

#[test]
fn every_place_that_pygrub_reads_is_searched() {
    let grub = "boot/grub/grub.cfg grub/grub.cfg boot/grub2/grub.cfg grub2/grub.cfg \
                EFI/redhat/grub.cfg";
    let syslinux = "boot/isolinux/isolinux.cfg boot/extlinux/extlinux.conf boot/extlinux.conf \
                    extlinux/extlinux.conf extlinux.conf boot/syslinux/syslinux.cfg";
    let legacy = "boot/grub/menu.lst boot/grub/grub.conf grub/menu.lst grub/grub.conf";
    for (paths, menu) in [(grub, GRUB), (syslinux, SYSLINUX), (legacy, LEGACY)] {
        for path in paths.split_whitespace() {
            assert_eq!(boot(&[system(path, menu)]), STARTED, "{path}");
        }
        let path = paths.split(' ').next().unwrap();
        assert_eq!(boot(&[system(path, &menu.replace('\n', "\r\n"))]), STARTED, "{path}");
        for table in ["dos", "gpt"] {
            let disk = partitioned(table, &[blank(), system(path, menu)]);
            assert_eq!(boot(&[disk]), STARTED, "{path} on {table}");
        }
    }
}

#[test]
fn the_first_disk_with_a_menu_boots() {
    for (path, menu) in [("grub/grub.cfg", GRUB), ("grub/menu.lst", LEGACY)] {
        assert_eq!(boot(&[system(path, menu), installer()]), STARTED);
        assert_eq!(boot(&[blank(), system(path, menu), installer()]), STARTED);
    }
    let from_cd = "cd:vmlinuz [ro] + cd:initrd";
    assert_eq!(boot(&[installer(), system("boot/grub/grub.cfg", GRUB)]), from_cd);
    assert_eq!(boot(&[blank(), installer()]), from_cd);
}

#[test]
fn the_first_partition_with_a_menu_boots() {
    let other = ext4("other", "vmlinuz initrd", &[("boot/grub/grub.cfg", GRUB)]);
    assert_eq!(boot(&[partitioned("dos", &[system("grub/menu.lst", LEGACY), other])]), STARTED);
}

#[test]
fn a_menus_devices_and_paths_are_taken_to_mean_its_own_disk() {
    for lines in [
        "set root='hd0,msdos1'\n linux /vmlinuz ro\n initrd /initrd",
        "set root=(hd0)\n linux16 /vmlinuz ro\n initrd16 /initrd",
        "set root=hd3,gpt9\n linuxefi /boot/vmlinuz ro\n initrdefi /boot/initrd",
        "linux (hd0,1)/vmlinuz ro\n initrd (hd0,1)/initrd",
        "search --no-floppy --label --set=root sys\n linux ($root)/vmlinuz ro\n initrd /initrd",
    ] {
        let menu = format!("set timeout=0\nmenuentry a {{\n {lines}\n}}\n");
        assert_eq!(boot(&[system("grub/grub.cfg", &menu), installer()]), STARTED, "{lines}");
    }
    let menu = LEGACY.replace("(hd0,0)", "(hd0,1)");
    let both = [system("grub/menu.lst", &menu), ext4("second", "vmlinuz initrd", &[])];
    let disks = [partitioned("dos", &both), installer()];
    assert_eq!(boot(&disks), "second:vmlinuz [ro] + second:initrd");
}

#[test]
fn a_kernel_may_be_in_a_loop_device() {
    let menu = GRUB.replace("linux /", "loopback l /inner.img\n linux (l)/");
    let files = [("boot/grub/grub.cfg", &*menu), ("initrd", "content=initrd\n")];
    assert_eq!(boot(&[nested(&ext4("in", "vmlinuz", &[]), &files)]), "in:vmlinuz [ro] + initrd");
}

#[test]
fn a_menus_own_choice_is_followed() {
    let old = "menuentry old --id o {\n linux /old\n initrd /initrd\n}\n";
    let saved = |line: &str| format!("# GRUB Environment Block\n{line}\n{:#<900}", "");
    let started = "sys:old + sys:initrd";
    for menu in [
        format!("set default=1\n{GRUB}{old}"),
        format!("load_env\nset default=$saved_entry\n{GRUB}submenu more {{\n{old}}}\n"),
        format!("set fallback=1\n{}{old}", GRUB.replace("/vmlinuz", "/gone")),
        format!("set superusers=root\npassword root x\nset default=o\n{GRUB}{old}"),
        format!("{old}set timeout=-1\n"),
        "configfile $prefix/next.cfg\n".into(),
    ] {
        let (env, next) = (saved("saved_entry=more>o"), format!("set timeout=0\n{old}"));
        let files = [("grub/grub.cfg", &*menu), ("grub/grubenv", &env), ("grub/next.cfg", &next)];
        assert_eq!(boot(&[ext4("sys", "vmlinuz old initrd", &files)]), started, "{menu}");
    }
    let menu = format!(
        "default=1\npassword x\nhiddenmenu\n{LEGACY}title Bob's (old)\n\troot (hd0,0)\n\
         \tkernel --no-mem-option /old\n\tinitrd /initrd\n"
    );
    assert_eq!(boot(&[system("grub/grub.conf", &menu)]), started);
}

#[test]
fn the_newest_or_the_saved_bls_entry_boots() {
    let entry = |kernel: &str| {
        format!(
            "title Fedora Linux ({kernel}) 39 (Server Edition)\nversion {kernel}\n\
             linux /{kernel}\ninitrd /initrd $tuned_initrd\noptions $kernelopts a=\"b c\"\n\
             options quiet\ngrub_users $grub_users\ngrub_arg --unrestricted\n"
        )
    };
    let (nine, ten, rescue) = (entry("nine"), entry("ten"), entry("rescue"));
    let entries = [
        ("loader/entries/3f0c-6.9.12-200.fc39.x86_64.conf", &*nine),
        ("loader/entries/3f0c-6.10.3-100.fc39.x86_64.conf", &ten),
        ("loader/entries/3f0c-0-rescue.conf", &rescue),
    ];
    let menu = "set timeout=0\nload_env -f $config_directory/grubenv\nset default=$saved_entry\n\
                terminal_output serial\nset root='hd0,msdos1'\n\
                set default_kernelopts='root=/dev/a'\ninsmod blscfg\nblscfg\n";
    let with = |files: &[(&str, &str)]| {
        ext4("sys", "nine ten rescue initrd", &[&entries[..], files].concat())
    };
    for (saved, started) in [
        ("saved_entry=gone", "ten [root=/dev/a]"),
        ("saved_entry=3f0c-6.9.12-200.fc39.x86_64", "nine [root=/dev/a]"),
        ("saved_entry=2\nkernelopts=root=/dev/b ro", "rescue [root=/dev/b] [ro]"),
    ] {
        let env = format!("# GRUB Environment Block\n{saved}\n{:#<900}", "");
        let disk = with(&[("grub2/grub.cfg", menu), ("grub2/grubenv", &env)]);
        assert_eq!(boot(&[disk]), format!("sys:{started} [a=b c] [quiet] + sys:initrd"));
    }
    let efi = ext4("efi", "", &[("EFI/redhat/grub.cfg", menu)]);
    assert!(boot(&[partitioned("gpt", &[efi, with(&[])])]).starts_with("sys:ten [root=/dev/a]"));
    assert!(boot(&[with(&[])]).starts_with("sys:ten [a=b c]"));
}

#[test]
fn the_default_label_of_a_syslinux_menu_boots() {
    let first = "label first\n menu label First\n kernel /vmlinuz\n append initrd=/initrd\n";
    let started = "sys:boot/k [ro] + sys:boot/i";
    for menu in [
        format!("DEFAULT menu.c32\n{first}LABEL b\n MENU DEFAULT\n LINUX k\n INITRD i\n APPEND ro"),
        format!("default b\nappend ro initrd=i\n{first}label b\n kernel k\n"),
        format!("DEFAULT b\nTIMEOUT 1\n{first}INCLUDE more.cfg\n"),
        "LABEL b\n KERNEL mboot.c32\n APPEND xen.gz noreboot --- k ro --- i\n".into(),
        "LABEL b\n KERNEL mboot.c32\n APPEND k ro --- i\n".into(),
        format!(
            "DEFAULT b\nTIMEOUT 1\n{first}LABEL b\n MENU LABEL Bob's\n KERNEL k\n INITRD i\n \
             APPEND ro\nLABEL c\n MENU LABEL Eve's\n KERNEL /vmlinuz\n INITRD /initrd\n"
        ),
    ] {
        let more = "LABEL b\n KERNEL k\n APPEND initrd=i ro\n";
        let files = [("boot/extlinux.conf", &*menu), ("boot/more.cfg", more)];
        assert_eq!(boot(&[ext4("sys", "vmlinuz initrd boot/k boot/i", &files)]), started, "{menu}");
    }
}

#[test]
fn the_configs_choices_are_passed_on_as_text() {
    let menu = format!("{GRUB}menuentry \"Bob's\" {{\n linux /old\n initrd /initrd\n}}\n");
    let disks = [system("grub/grub.cfg", &menu)];
    let arguments = "a=\"b c\"\n ds=x;halt $root it's *";
    assert_eq!(
        boot_with(Settings { arguments, ..Settings::default() }, &disks),
        "sys:vmlinuz [ro] [a=b c] [ds=x;halt] [$root] [it's] [*] + sys:initrd"
    );
    let labels = format!("{SYSLINUX}LABEL b\n KERNEL old\n INITRD initrd\n");
    let labels = [system("extlinux.conf", &labels)];
    for (entry, disks) in [("1", &disks), ("Bob's", &disks), ("1", &labels), ("b", &labels)] {
        let settings = Settings { entry: Some(entry), ..Settings::default() };
        assert_eq!(boot_with(settings, disks), "sys:old + sys:initrd", "{entry}");
    }
    let (kernel, ramdisk) = (Some("old"), Some("/initrd"));
    let settings = Settings { kernel, ramdisk, entry: None, arguments: "rw" };
    assert_eq!(boot_with(settings, &disks), "sys:old [rw] + sys:initrd");
    assert!(boot_with(settings, &[blank()]).ends_with("no disk has the kernel /old"));
}

#[test]
fn a_system_that_cannot_boot_ends_with_the_cause_and_starts_no_installer() {
    let none = "xoar: cannot boot: no disk has a boot menu, such as /boot/grub/grub.cfg";
    assert_eq!(boot(&[blank()]), none);
    for (path, menu, cause) in [
        ("grub/grub.cfg", GRUB.replace("/vmlinuz", "/gone"), "the kernel /gone is missing"),
        ("grub/menu.lst", LEGACY.replace("/vmlinuz", "/gone"), "the kernel /gone is missing"),
        ("extlinux.conf", SYSLINUX.replace("/vmlinuz", "/gone"), "the kernel /gone is missing"),
        ("grub/grub.cfg", GRUB.replace("/initrd", "/gone"), "the initrd /gone is missing"),
        ("grub/grub.cfg", GRUB.replace("/vmlinuz", "/broken"), "/broken does not load"),
        ("grub/grub.cfg", GRUB.replace("linux /vmlinuz", "chainloader"), "type = \"hvm\""),
        ("grub/grub.cfg", GRUB.replace("linux /vmlinuz", "true"), "grub.cfg starts no kernel"),
        ("grub2/grub.cfg", "blscfg\n".into(), "grub.cfg starts no kernel"),
    ] {
        let last = boot(&[system(path, &menu), installer()]);
        assert!(last.starts_with("xoar: cannot boot: ") && last.ends_with(cause), "{last}");
    }
}
