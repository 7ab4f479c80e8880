//! The keys for cloud-init, with their files and their secrecy, and those of a guest's clock.

use std::fs;

use xoar_config::{Guest, Source, add_override, check, hide_secrets, with_local_files};

const KEY: &str = "ssh-ed25519 AAAAC3Nz me@desk";
const START: &str = "name='g'; type='hvm'\n";

/// Reads a config as the command does, in a folder with those files.
fn read(lines: &str, overrides: &[&str], files: &[(&str, &[u8])]) -> Result<Guest, String> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let source =
        Source::new(folder.path().join("g.cfg").to_str().unwrap(), &format!("{START}{lines}"));
    let overrides = Vec::from_iter(overrides.iter().map(|text| text.to_string()));
    let overrides = with_local_files(&source, &overrides).map_err(|error| error.message)?;
    // The Toolstack has none of the files.
    drop(folder);
    let guest = Guest::parse(&source, &overrides).map_err(|error| error.message)?.value;
    guest.runnable().map(|()| guest).map_err(|refusal| refusal.message)
}

#[test]
fn files_are_read_beside_the_config_however_they_were_saved() {
    let keys = format!("\u{feff}# ours\r\n{KEY}\r\n\r\nno-pty {KEY} 2");
    let files = [("keys", keys.as_bytes()), ("data", b"\xef\xbb\xbf#cloud-config\r\na: \"b\\\"")];
    let guest =
        read("ssh_keys=['keys']; user_data='data'", &[&format!("ssh_keys+=['{KEY} 3']")], &files);
    let secrets = guest.unwrap().cloud.unwrap().secrets;
    assert_eq!(secrets.ssh_keys, [KEY.into(), format!("no-pty {KEY} 2"), format!("{KEY} 3")]);
    assert_eq!(secrets.user_data.unwrap(), "#cloud-config\na: \"b\\\"\n");
    assert_eq!(read("user_data='absent'", &["user_data="], &[]).unwrap().cloud, None);
}

#[test]
fn a_toolstack_opens_no_file() {
    for line in
        ["user_data='/etc/passwd'", "ssh_keys=['/etc/passwd']", "timezone='UTC'; localtime=1"]
    {
        assert!(Guest::parse(&Source::new("config", &format!("{START}{line}")), &[]).is_err());
    }
}

#[test]
fn bad_settings_are_named_and_no_secret_is_quoted() {
    let large = vec![b'#'; 65 << 10];
    let files = [
        ("id", &b"-----BEGIN OPENSSH PRIVATE KEY-----\nsesame\n"[..]),
        ("notes", b"ssh-rsa AAAA\nsesame\n"),
        ("packed", b"\x1f\x8b\x08\0sesame"),
        ("large", &large),
    ];
    for (line, said) in [
        ("ssh_keys='id'", "a private key"),
        ("ssh_keys='notes'", "line 2 of this is no public SSH key"),
        ("ssh_keys=['absent']", "cannot read"),
        ("user_data='packed'", "is not text"),
        ("user_data='large'", "larger than 64 KiB"),
        ("hostname='a_b'", "cannot be a host name"),
        ("instance_id='../a'", "cannot be an instance id"),
        ("hostname='a'; gateway='10.0.0.1'", "needs `netmask`"),
        ("hostname='a'; netmask='255.0.255.0'", "no netmask"),
        (
            "hostname='a'; netmask=24; gateway='10.0.1.1'; vif=['ip=10.0.0.5']",
            "in the network of no",
        ),
        ("disk=['a,,xvda,base=a']", "a base and a target that differ"),
        ("uuid='7'", "no UUID"),
        ("localtime=1; timezone='Mars/Olympus'", "no time zone"),
        ("viridian=['freq']", "needs `base`"),
        ("viridian=['bass']", "unknown group"),
        ("bios='ovmf'; firmware='bios'", "contradicts"),
        ("bios='ovmf'; memory=127", "`memory` is out of range"),
        ("bios='ovmf'; bios_path_override='/OVMF_CODE.secboot.fd'", "is not supported"),
    ] {
        let message = read(line, &[], &files).unwrap_err();
        assert!(message.contains(said) && !message.contains("sesame"), "{line}: {message}");
    }
    let report = check(&Source::new("g.cfg", &format!("{START}user_data='packages: [a]\\n'")));
    assert!(report.ok() && report.diagnostics[0].message.contains("will pass over"));
}

#[test]
fn secrets_are_hidden_and_the_rest_stays() {
    let mut config =
        format!("memory=9 # é\r\nuser_data='#a'; ssh_keys=[\n'{KEY}',\n]\nuser_data+='b'");
    let mut overrides =
        ["user_data=#c; d", "vcpus=2", "vcpus=3; ssh_keys+=['e']"].map(String::from);
    hide_secrets(&mut config, &mut overrides);
    let hidden = |text: &str| text.replace('?', "\"(hidden)\"");
    assert_eq!(config, hidden("memory=9 # é\nuser_data=?; ssh_keys=?\nuser_data+=?"));
    assert_eq!(overrides, ["user_data=?", "vcpus=2", "vcpus=3; ssh_keys+=?"].map(hidden));
}

#[test]
fn an_override_drops_only_what_it_replaces() {
    let mut all = ["a=1", "a+='2'", "b=1", "a=1; b=2"].map(String::from).to_vec();
    ["b+='3'", "a=4"].into_iter().for_each(|text| add_override(&mut all, text));
    assert_eq!(all, ["b=1", "a=1; b=2", "b+='3'", "a=4"]);
}

#[test]
fn a_local_clock_follows_summer_time() {
    let clock =
        read("localtime=1; timezone='Europe/Berlin'; rtc_timeoffset=-5", &[], &[]).unwrap().clock;
    let (january, july) = (1_767_225_600, 1_782_864_000);
    assert_eq!([january, july].map(|time| clock.offset_at(time)), [3595, 7195]);
}

#[test]
fn viridian_has_the_flags_that_xl_gives_it() {
    let flags =
        |value: &str| read(&format!("viridian={value}"), &[], &[]).unwrap().pc.unwrap().viridian;
    let values = [
        "0",
        "1",
        "['all']",
        "['base']",
        "['base', 'freq', 'stimer']",
        "['defaults', '!crash_ctl']",
    ];
    assert_eq!(values.map(flags), [0, 0x1865, 0x1ffd, 3, 0x185, 0x1825]);
}
