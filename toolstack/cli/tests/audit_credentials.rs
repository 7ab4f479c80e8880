//! A host's `audit` setting, tried against a real PostgreSQL on loopback, with certificates that
//! `openssl` and `xoar audit credentials` make.

use std::fs;
use std::process::Command;
use std::time::Duration;

use audit_db::shipper::Shipper;
use lab_postgres::{Cluster, SUPERUSER, Temporary};
use tempfile::TempDir;

/// A server whose authority is in `db/credentials`, and that admits the host `rack4`.
struct Desk {
    server: Temporary,
    /// Comes last, so that it is removed once the server has stopped.
    folder: TempDir,
}

impl Desk {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let desk = Self { server: Temporary(Cluster::new(&folder.path().join("db"))), folder };
        desk.ok("xoar audit credentials db/credentials --server 127.0.0.1 --host rack4");
        desk.server.0.start().unwrap();
        desk.server.0.add_host("rack4").unwrap();
        desk.ok("cp db/credentials/* .");
        desk
    }

    fn run(&self, script: &str) -> (bool, String) {
        let script = format!("set -e; xoar() {{ \"$0\" \"$@\"; }}; {script}");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_xoar")]).current_dir(&self.folder);
        shell.env("XOAR_PARTS", manual::repository("out/parts"));
        let output = shell.env("XOAR_HOME", self.folder.path()).output().unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    #[track_caller]
    fn ok(&self, script: &str) -> String {
        let (succeeded, said) = self.run(script);
        assert!(succeeded, "{script}: {said}");
        said
    }

    /// Writes a host whose `audit` setting works, but for one replacement in it.
    fn describe_host(&self, (right, wrong): (&str, &str)) {
        let port = self.server.0.port().unwrap();
        let audit = format!(
            "address=127.0.0.1:{port},database=audit,user=host-rack4,\
             ca=../ca.pem,certificate=../host-rack4.pem,key=../host-rack4.key"
        );
        let base = manual::repository("configs/hosts/public-cloud");
        let audit = audit.replace(right, wrong);
        fs::create_dir_all(self.folder.path().join("host")).unwrap();
        let text = format!("base = '{}'\nname = 'rack4'\naudit = '{audit}'\n", base.display());
        fs::write(self.folder.path().join("host/host.cfg"), text).unwrap();
    }
}

#[test]
fn check_and_image_try_the_credentials_and_name_the_fix() {
    let desk = Desk::new();
    desk.ok("sign() { openssl x509 -req -in own.csr -CA ca.pem -CAkey ca.key \"$@\"; }
        openssl req -new -key host-rack4.key -subj /CN=host-rack4 -out own.csr
        echo extendedKeyUsage=clientAuth >client; echo extendedKeyUsage=serverAuth >server
        sign -out v1.pem; sign -extfile client -out v3.pem; sign -extfile server -out server.pem
        sign -extfile client -days -1 -out expired.pem
        openssl pkey -in host-rack4.key -aes128 -passout pass:word -out locked.key
        { printf '\\357\\273\\277'; sed 's/$/\\r/' host-rack4.pem; } >windows.pem
        xoar audit credentials other --host rack4
        xoar audit credentials . --host rack5");

    for fine in ["host-rack4.pem", "v3.pem", "windows.pem"] {
        desk.describe_host(("host-rack4.pem", fine));
        assert_eq!(desk.ok("xoar check host"), "host: ok\n", "{fine}");
    }
    for (change, cause) in [
        (("host-rack4.pem", "v1.pem"), "-extfile"),
        (("host-rack4.pem", "server.pem"), "is not for clients"),
        (("host-rack4.pem", "expired.pem"), "expired on"),
        (("host-rack4.pem", "host-rack4.key"), "holds no PEM certificate"),
        (("host-rack4.key", "ca.pem"), "holds no PEM private key"),
        (("host-rack4.key", "ca.key"), "must be the key of certificate="),
        (("host-rack4.key", "locked.key"), "is encrypted"),
        (("host-rack4.key", "absent.key"), "No such file"),
        (("user=host-rack4", "user=rack4"), "has the common name \"host-rack4\""),
        (("../ca.pem", "../host-rack4.pem"), "holds no authority's certificate"),
        (("../ca.pem", "../other/ca.pem"), "from the authority in ca="),
        (("../host-rack4", "../other/host-rack4"), "ssl_ca_file"),
        (("database=", "server_name=audit.example,database="), "subjectAltName has audit.example"),
        (("database=audit", "database=adit"), "make the database adit"),
        (("host-rack4", "host-rack5"), "xoar audit init --host rack4=host-rack5"),
    ] {
        desk.describe_host(change);
        for command in ["xoar check host", "xoar image host -o host.iso"] {
            let (succeeded, said) = desk.run(command);
            assert!(!succeeded && said.contains(cause), "{command} with {change:?}: {said}");
        }
    }

    let owner = desk.server.0.connect(SUPERUSER).unwrap();
    assert_eq!(owner.texts("select count(*)::text from audit.log", &[]).unwrap(), ["0"]);
    desk.describe_host(("", ""));
    owner.execute("alter database audit connection limit 0").unwrap();
    assert!(desk.ok("xoar check host").contains("warning: the audit credentials were not tried"));
}

#[test]
fn a_server_with_an_expired_certificate_is_refused_whatever_time_it_claims() {
    let desk = Desk::new();
    let owner = desk.server.0.connect(SUPERUSER).unwrap();
    let login = desk.server.0.login("host-rack4").unwrap();
    desk.ok("openssl req -new -key 127.0.0.1.key -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1 -out own.csr
        printf '[ca]\\ndefault_ca=own\\n[own]\\ndatabase=index\\nserial=serial\\npolicy=any\\n' >ca.conf
        printf 'copy_extensions=copy\\ndefault_md=sha256\\n[any]\\ncommonName=supplied\\n' >>ca.conf
        : >index
        openssl ca -batch -notext -config ca.conf -cert ca.pem -keyfile ca.key -outdir . -rand_serial \\
            -startdate 20010101000000Z -enddate 20020101000000Z -in own.csr -out old.pem
        cat old.pem >db/server/server.pem");
    owner.execute("select pg_reload_conf()").unwrap();
    assert!((0..1000).any(|_| audit_db::Database::connect(&login).is_err()), "it did not reload");

    let outage = || {
        let mut shipper = Shipper::new("rack4", login.clone(), Duration::ZERO);
        shipper.database_time();
        shipper.outage().map(ToString::to_string)
    };
    assert!(outage().unwrap().contains("certificate expired"));
    let go_back = "alter function pg_catalog.clock_timestamp rename to real_clock_timestamp;
        create function pg_catalog.clock_timestamp() returns timestamptz
            return timestamptz '2001-06-01 00:00+00'";
    owner.execute(go_back).unwrap();
    assert!(outage().unwrap().contains("certificate expired"));
}
