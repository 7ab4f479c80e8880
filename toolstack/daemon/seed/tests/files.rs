//! What other programs read in a seed: blkid and mtools its file system, and PyYAML, as in
//! cloud-init, its files.

use std::process::Command;

use cloud_seed::Instance;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use xoar_config::{Guest, Source};

const TO_JSON: &str = "import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)";

struct Seed(NamedTempFile);

impl Seed {
    fn of(settings: &str) -> Self {
        let source = Source::new("g.cfg", &format!("name='g'; kernel='k'; {settings}"));
        let guest = Guest::parse(&source, &[]).unwrap().value;
        guest.runnable().unwrap();
        let vifs = guest.vifs.iter().map(|vif| (vif.mac.unwrap(), &vif.ip[..])).collect();
        let (root, cloud) =
            (guest.disks.first().map(|it| &*it.target), &guest.cloud.clone().unwrap());
        let content = Instance { name: &guest.name, root, cloud, vifs }.seed().unwrap();
        assert_eq!(cloud_seed::secrets(&content).unwrap(), cloud.secrets);
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        Self(file)
    }

    fn run(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-c", script]).arg(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Debian's Python is the one that has PyYAML.
    fn yaml(&self, file: &str) -> Value {
        let json = self.run(&format!("mtype -i $0 ::{file} | /usr/bin/python3 -c '{TO_JSON}'"));
        serde_json::from_str(&json).unwrap()
    }
}

#[test]
fn a_seed_is_what_nocloud_looks_for() {
    let seed = Seed::of("hostname='web.example.org'");
    assert_eq!(seed.run("/sbin/blkid -p -o value -s LABEL -s TYPE $0"), "CIDATA\nvfat\n");
    assert_eq!(seed.run("mdir -b -i $0"), "::/meta-data\n::/user-data\n::/vendor-data\n");
    assert_eq!(seed.yaml("meta-data")["local-hostname"], "web.example.org");
}

#[test]
fn text_stays_text() {
    let key = "ssh-rsa AAAA a: b #c \"d\" \\e {f} *g é \u{2028}h \u{ffff} \u{1f511}\t!!null";
    let user_data = "#!/bin/sh\necho 'é' \"$1\" \\\n";
    let [keys, data] = [key, user_data].map(xoar_config::quoted);
    let seed =
        Seed::of(&format!("hostname='no'; instance_id='1e3'; ssh_keys={keys}; user_data={data}"));
    let expected = json!({ "instance-id": "1e3", "local-hostname": "no", "public-keys": [key] });
    assert_eq!(seed.yaml("meta-data"), expected);
    assert_eq!(seed.run("mtype -i $0 ::user-data"), user_data);
}

#[test]
fn the_largest_config_fits() {
    let keys = vec![format!("ssh-a AAAA {}", "é".repeat(500)); 32];
    let (keys, data) = (xoar_config::quoted_list(&keys), "#".repeat(64 << 10));
    let seed = Seed::of(&format!("ssh_keys={keys}; user_data='{data}'"));
    assert_eq!(seed.run("mtype -i $0 ::user-data"), data);
}

#[test]
fn the_instance_is_its_disk_whatever_the_guest_is_called() {
    let meta_data = |name: &str, disk: &str| {
        Seed::of(&format!("user_data='#'; name='{name}'; disk=['{disk},,xvda']")).yaml("meta-data")
    };
    let (first, renamed, clone) =
        (meta_data("a", "one"), meta_data("_b_c.é", "one"), meta_data("a", "two"));
    assert_eq!(first["instance-id"], renamed["instance-id"]);
    assert_ne!(first["instance-id"], clone["instance-id"]);
    assert_eq!([&first["local-hostname"], &renamed["local-hostname"]], ["a", "b-c"]);
}

#[test]
fn each_gateway_goes_to_the_vif_that_reaches_it() {
    let seed = Seed::of(
        "hostname='a'; netmask='255.255.255.0'; gateway=['10.0.2.2', 'fe80::1']; dns='10.0.2.3'
         vif=['mac=00:16:3e:00:00:01', 'mac=00:16:3e:00:00:02,ip=10.0.3.5 10.0.2.5 fd00::5']",
    );
    let network = seed.yaml("network-config");
    let (first, second) = (&network["config"][0], &network["config"][1]);
    assert_eq!(first["subnets"], json!([{ "type": "dhcp" }]));
    assert_eq!(second["mac_address"], "00:16:3e:00:00:02");
    let column = |key: &str| Value::from_iter((0..3).map(|at| second["subnets"][at][key].clone()));
    assert_eq!(column("address"), json!(["10.0.3.5/24", "10.0.2.5/24", "fd00::5/64"]));
    assert_eq!(column("gateway"), json!([null, "10.0.2.2", "fe80::1"]));
}
