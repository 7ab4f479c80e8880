//! `manifest=`, `allow` and `gate`.

use xoar_config::{Guest, Source};

const VIF: &str = "vif = ['manifest=build']";

fn read(lines: &str) -> Result<Guest, (usize, String)> {
    let source = Source::new("g.cfg", &format!("name='g'; kernel='k'\n{lines}"));
    let checked = Guest::parse(&source, &[]);
    let checked =
        checked.map_err(|it| (it.line().unwrap(), format!("{}; {}", it.message, it.help)))?;
    assert!(checked.warnings.is_empty(), "{lines}");
    Ok(checked.value)
}

#[test]
fn each_vif_gets_the_rules_of_its_manifest_however_they_are_spaced() {
    let guest = read(
        "vif = ['manifest=a', 'manifest = b', 'manifest=a', 'manifest=none']\r\n\
         allow = [' a :udp:any:53', 'b: tcp : X.test : 1',\r\n\t'a:in:icmp:any']",
    );
    let rules = guest.unwrap().vifs.into_iter().map(|vif| vif.manifest.unwrap().rules.to_string());
    let both = "in:icmp:any udp:any:53";
    assert_eq!(Vec::from_iter(rules), [both, "tcp:x.test:1", both, ""]);
}

#[test]
fn a_slip_is_an_error_with_its_line_and_cause() {
    for (lines, line, cause) in [
        (
            format!("{VIF}\nallow = ['build: icmp:any',\n'build: tcp:10.0.0.0/2:22']"),
            4,
            "network of /2",
        ),
        (format!("{VIF}\nallow = ['build: tcp:example.org']"), 3, "has no port"),
        (format!("{VIF}\nallow = ['biuld: icmp:any']"), 3, "did you mean `build`"),
        (format!("{VIF}\nallow = ['tcp:any:22']"), 3, "write 'build: tcp:any:22'"),
        (format!("{VIF}\nallow = ['build']"), 3, "no protocol and peer"),
        (format!("{VIF}\nallow = 'build: icmp:any'"), 3, "not a list"),
        (format!("{VIF}\nalow = ['build: icmp:any']"), 3, "misspelt"),
        (format!("{VIF}\ngate = 'dsn=10.0.0.1'"), 3, "unknown key `dsn`"),
        (format!("{VIF}\ngate = 'gateway=10.0.0.1'"), 3, "needs netmask="),
        ("vif = ['']\nallow = ['build: icmp:any']".into(), 3, "reaches everything"),
        ("vif = ['manifets=build']".into(), 2, "misspelt"),
        ("vif = ['bridge=xenbr0 manifest=build']".into(), 2, "cannot be a bridge's name"),
        ("vif = ['manifest']".into(), 2, "write manifest=NAME"),
        ("vif = ['manifest=']".into(), 2, "cannot be a manifest's name"),
        ("vif = ['manifest=in']".into(), 2, "direction"),
        ("vif = ['']\nmanifest = 'build'".into(), 3, "out of place"),
        ("vif = ['bridge=xenbr0',\n'manifest=build']".into(), 2, "is not confined"),
        ("vif = ['manifest=a',\n'manifest=a']; allow = ['a: tcp:b.test:1']".into(), 3, "one Gate"),
    ] {
        let (found, error) = read(&lines).expect_err(&lines);
        assert!(found == line && error.contains(cause), "{lines}: {found}: {error}");
    }
}

#[test]
fn a_gate_takes_the_guests_static_network_unless_it_has_its_own() {
    let own = "hostname='g'; vif=['ip=10.0.0.9,permit=none']; netmask=24; gateway='10.0.0.1'; dns=['::1', '10.0.0.2']";
    let words = |lines: &str| read(lines).unwrap().gate_network().words("+").join(" ");
    assert_eq!(words(own), "netmask=24 gateway=10.0.0.1 dns=10.0.0.2");
    assert_eq!(words(&format!("{own}; gate='dns=10.0.0.3 10.0.0.4'")), "dns=10.0.0.3+10.0.0.4");
}
