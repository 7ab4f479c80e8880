//! `xoar audit` on an operator's own database, which is a real PostgreSQL on loopback.

use std::fs;
use std::path::Path;
use std::process::Command;

use audit_db::{Database, Kind, Login, Party, Record};
use lab_postgres::{Cluster, DATABASE, SUPERUSER, Temporary};
use manual::Runner;
use sha2::{Digest, Sha256};

const XOAR: &str = env!("CARGO_BIN_EXE_xoar");
const HOSTILE: &str = "\x1b]0;web\x07\nweb";

const CORE: &str = "the memory of a guest";

/// Two backends, and a guest that is linked to both and is captured.
fn history(guest: &str) -> Vec<Record> {
    let vm = |serial, class, name: &str| Some(Party { serial, domid: 1, class, name: name.into() });
    let (netback, guest, blkback) = (vm(1, 7, "netback"), vm(2, 0, guest), vm(3, 8, "blkback"));
    let events = [
        ("create", &netback, &None),
        ("create", &guest, &None),
        ("link", &guest, &netback),
        ("create", &blkback, &None),
        ("link", &guest, &blkback),
        ("move_out", &guest, &None),
        ("move_end", &guest, &None),
    ];
    let record = |(sequence, (kind, subject, object)): (u64, (_, &Option<_>, &Option<_>))| Record {
        boot: [1; 16],
        sequence,
        time_ns: 1_740_787_200_000_000_000,
        kind: Kind::from_name(kind).unwrap(),
        count: 1,
        actor: kind.starts_with("move").then(|| vm(4, 12, "mover")).flatten(),
        subject: subject.clone(),
        object: object.clone(),
        image_hash: if kind == "move_end" { Sha256::digest(CORE).into() } else { [0; 32] },
        detail: match kind {
            "move_out" => format!("capture {:032x}", 1),
            "move_end" => format!("capture {:032x} done", 1),
            _ => "0.1.0".into(),
        },
    };
    (1..).zip(events).map(record).collect()
}

/// Runs `command` with psql's variables and no others. Returns its success, and all that it said.
fn run_as(cluster: &Cluster, role: &str, database: &str, command: &mut Command) -> (bool, String) {
    let (port, files) = (cluster.port().unwrap().to_string(), cluster.credentials(role).unwrap());
    let programs = Path::new(XOAR).parent().unwrap().display();
    command.env_clear().env("PATH", format!("{programs}:/usr/bin:/bin"));
    command.envs([("PGHOST", "127.0.0.1"), ("PGPORT", &port), ("PGDATABASE", database)]);
    command.envs([("PGUSER", role), ("TZ", "Asia/Tokyo")]);
    command.envs(["PGSSLROOTCERT", "PGSSLCERT", "PGSSLKEY"].into_iter().zip(files));
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_manuals_examples_set_a_database_up_and_ask_it() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = Temporary(Cluster::new(&folder.path().join("own")));
    cluster.0.start().unwrap();
    let run = |role, line: &str| {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", line]).current_dir(folder.path());
        let (succeeded, said) = run_as(&cluster.0, role, DATABASE, &mut shell);
        assert!(succeeded, "{line}: {said}");
        said
    };
    let [set_up, questions @ ..] = &Runner::Database.examples()[..] else { panic!("no example") };

    // This server has no socket, and knows its superuser by a certificate.
    run(SUPERUSER, "dropdb --force audit");
    for line in set_up.commands() {
        let line = line.replace("sudo -u postgres ", "").replace(" --db-host /run/postgresql", "");
        assert!(
            !line.contains("sudo") && !line.contains("host /"),
            "{line} leaves the test's server"
        );
        run(SUPERUSER, &line);
    }
    cluster.0.connect("host-cloud1").unwrap().append("cloud1", &history("web"), false).unwrap();

    fs::write(folder.path().join("web.core"), CORE).unwrap();
    for line in questions.iter().flat_map(|example| example.commands()) {
        let said = run("alice", &line);
        let answer = match line.split_once('>') {
            Some((_, file)) => fs::read_to_string(folder.path().join(file.trim())).unwrap(),
            None => said,
        };
        let expected = if line.contains(" verify") { "7 records is intact" } else { "web" };
        assert!(answer.contains(expected) && answer.contains("cloud1"), "{line}: {answer}");
    }
}

#[test]
fn an_operator_sets_up_asks_and_verifies_their_own_database() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = Temporary(Cluster::new(&folder.path().join("own")));
    cluster.0.start().unwrap();
    cluster.0.connect(SUPERUSER).unwrap().execute("create database forensics").unwrap();
    let connect = |role| {
        Database::connect(&Login { database: "forensics".into(), ..cluster.0.login(role).unwrap() })
            .unwrap()
    };
    let xoar = |role: &str, line: &str| {
        let mut command = Command::new(XOAR);
        command.arg("audit").args(line.split(' ')).current_dir(folder.path());
        run_as(&cluster.0, role, "forensics", &mut command)
    };
    let expect = |role, line, success, text: &str| {
        let (succeeded, said) = xoar(role, line);
        assert!(succeeded == success && said.contains(text), "xoar audit {line}: {said}");
        said
    };

    expect(SUPERUSER, "log", false, "run `xoar audit init`");
    expect(SUPERUSER, "init --host rack4 --analyst alice", true, "rack4 writes as host-rack4");
    connect("host-rack4").append("rack4", &history(HOSTILE)[..3], false).unwrap();

    let table = expect("alice", "exposed netback --from 2025-03-01", true, "(times in Asia/Tokyo)");
    assert!(table.contains(r"\u{1b}]0;web\u{7}\nweb") && !table.contains('\x1b'), "{table}");
    assert!(table.contains("2025-03-01T09:00:00+09:00"), "{table}");
    expect("alice", "exposed netback --to 2025-02-28 --json", true, "[]");
    expect("alice", "at 2025-03-01 09:00", true, "netback");
    expect("alice", "exposed netback --from soon", false, "is not a time");
    expect("alice", "log --vm wbe", false, "has no VM \"wbe\"");
    expect("alice", "version 0.1.0 --service netbak", false, "has no service VM \"netbak\"");
    for (zone, shown) in [("UTC+2", "02-28T22:00:00-02:00"), ("JST-9", "03-01T09:00:00+09:00")] {
        let line = format!("TZ={zone} xoar audit exposed netback");
        let mut shell = Command::new("/bin/sh");
        let (_, said) = run_as(&cluster.0, "alice", "forensics", shell.args(["-c", &line]));
        assert!(said.contains(shown), "{line}: {said}");
    }
    expect("alice", "init --host rogue", false, "permission denied");
    fs::write(folder.path().join("cut.core"), &CORE[1..]).unwrap();
    expect("alice", "core cut.core", false, "The file was changed or cut short");
    expect("alice", "core absent.core", false, "cannot read absent.core");
    expect("alice", "guest wbe --services", false, "has no guest \"wbe\"");

    expect("alice", "verify --against heads.json", false, "there is no file heads.json");
    expect("alice", "verify --save heads.json", true, "is incomplete");
    let heads = folder.path().join("heads.json");
    let saved = format!("\u{feff}{}", fs::read_to_string(&heads).unwrap().replace('\n', "\r\n"));
    fs::write(&heads, &saved).unwrap();
    expect("alice", "verify --against heads.json", true, "the chain of 3 records is intact");
    let erase = "set session_replication_role = replica; delete from audit.log where position = 3;
                 update audit.hosts set position = 2, hash = (select hash from audit.log where position = 2)";
    connect(SUPERUSER).execute(erase).unwrap();
    expect("alice", "verify --against heads.json --save heads.json", false, "record 3 was removed");
    assert_eq!(fs::read_to_string(&heads).unwrap(), saved);
}
