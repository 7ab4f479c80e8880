//! The queries of the paper's Figure 5 on 1 and on 10 million records from 1,000 hosts.
//!
//! One boot of 1,000 records goes in as a host sends it. PostgreSQL then copies its records and
//! periods to every host and to later days, so the copies' hash chains are not valid.

use std::time::Instant;

use audit_db::{Database, Kind, Party, Record};
use lab_postgres::{ANALYST, Cluster, SUPERUSER, Temporary};
use workloads::{Better, median};
use xen_abi::Class;

use crate::results::Results;

const RECORDS_PER_BOOT: usize = 1000;
/// 2025-03-01T00:00:00Z.
const EPOCH: u64 = 1_740_787_200;
const RUNS: usize = 21;
const SCAN_RUNS: usize = 3;

/// Each query, and the least that a scan of the log must do to answer it: one pass, with no join.
const QUERIES: [(&str, &str, &str); 2] = [
    (
        "exposed",
        "select guest from audit.exposed('netback', '[2025-03-01 06:00Z, 2025-03-01 12:00Z]', 'host500')",
        "select subject_name from audit.log where host = 'host500' and object_name = 'netback'
         and host_time <= '2025-03-01 12:00Z'",
    ),
    (
        "version",
        "select guest from audit.exposed_to_version('vulnerable', 'netback')",
        "select subject_name from audit.log where detail = 'vulnerable' and subject_name = 'netback'",
    ),
];

/// Copies the template to each host for the days `$1` to `$2`. Two boots run the vulnerable NetBack.
const COPIES: &str = "with copy as (
    select 'host' || h as name, md5(h || ' ' || day)::uuid as id, day, day * interval '1 day' as later,
        day = 0 and h % 500 = 0 as vulnerable
    from generate_series($1::int, $2::int) day, generate_series(1, 1000) h)";
const FILL: [&str; 7] = [
    "insert into audit.log
     select position + day * 1000, sequence, host_time + later, received, count, actor_serial,
         subject_serial, object_serial, actor_domid, subject_domid, object_domid, id, name, kind,
         actor_class, actor_name, subject_class, subject_name, object_class, object_name,
         case when vulnerable and detail = '1.0' and subject_name = 'netback' then 'vulnerable' else detail end,
         image_hash, hash
     from copy, lateral (select * from template_log where day >= 0 offset 0) r",
    "insert into audit.periods
     select id, sequence, subject, object, audit.span(lower(period) + later, upper(period) + later), kind, ended_by, last
     from copy, lateral (select * from template_periods where day >= 0 offset 0) p",
    "insert into audit.boots
     select id, name, 1 + day * 1000, started + later, last_sequence, last_heard + later, closed
     from copy, template_boots",
    "insert into audit.clocks
     select id, name, position + day * 1000, sequence, received, correction, started + later,
         latest + later, ceiling, measured, confirmed
     from copy, template_clocks",
    "insert into audit.corrections select id, 1, '0' from copy",
    "insert into audit.placements select id, '0', 'host' from copy",
    "insert into audit.hosts select name, name from copy where day = 0",
];

pub fn run(results: &mut Results) {
    let folder = tempfile::tempdir_in(system_harness::repository("out/bench")).expect("a folder");
    let cluster = Temporary(Cluster::new(folder.path()));
    cluster.0.start().expect("starting PostgreSQL");
    let connect = |role: &str| cluster.0.connect(role).expect("connecting");
    let host = connect(&cluster.0.add_host("template").expect("adding a host"));
    let (records, start) = (one_boot(), Instant::now());
    records.chunks(64).for_each(|batch| host.append("template", batch, false).expect("appending"));
    let rate = records.len() as f64 / start.elapsed().as_secs_f64();
    results.record("audit: records appended", "1/s", Better::Higher, &[rate], &[]);

    let owner = connect(SUPERUSER);
    let prepare = "set session_replication_role = replica; set jit = off;
        create temp table template_log as table audit.log;
        create temp table template_periods as table audit.periods;
        create temp table template_boots as table audit.boots;
        create temp table template_clocks as table audit.clocks;
        truncate audit.log, audit.periods, audit.boots, audit.clocks, audit.corrections, audit.placements;
        alter table audit.log set unlogged, set (autovacuum_enabled = off);
        alter table audit.periods set unlogged, set (autovacuum_enabled = off)";
    owner.execute(prepare).expect("keeping the template");
    for (size, days) in [("1M", ["0", "0"]), ("10M", ["1", "9"])] {
        for insert in FILL {
            owner.query(&format!("{COPIES} {insert}"), &days.map(Some)).expect("copying");
        }
        owner.execute("analyze").expect("analyze");
        measure(results, size, &connect(ANALYST), &connect(ANALYST));
    }
}

fn measure(results: &mut Results, size: &str, analyst: &Database, scanner: &Database) {
    let no_index = "set enable_indexscan = off; set enable_bitmapscan = off;
                    set max_parallel_workers_per_gather = 0; set jit = off";
    scanner.execute(no_index).expect("turning indexes off");
    for (name, query, scan) in QUERIES {
        let (rows, indexed) = time(analyst, query, RUNS);
        let (_, scanned) = time(scanner, scan, SCAN_RUNS);
        for (clock, (indexed, scanned)) in
            ["elapsed", "CPU"].iter().zip(indexed.iter().zip(&scanned))
        {
            for (what, runs) in [("query", indexed), ("scan", scanned)] {
                results.record(
                    &format!("audit: {name} {what}, {size} records, {clock}"),
                    "ms",
                    Better::Lower,
                    runs,
                    &[],
                );
            }
            println!(
                "  {rows} rows, {:.0} times faster than the scan",
                median(scanned) / median(indexed)
            );
        }
    }
}

/// The rows of the answer, and each run's elapsed time and server CPU time after one to warm up.
fn time(database: &Database, query: &str, runs: usize) -> (usize, [Vec<f64>; 2]) {
    let pid = database.texts("select pg_backend_pid()::text", &[]).expect("the pid").concat();
    let cpu_ms = || {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/schedstat")).expect("schedstat");
        stat.split(' ').next().and_then(|ns| ns.parse::<f64>().ok()).expect("nanoseconds") / 1e6
    };
    let ask = || database.query(query, &[]).expect("the query").len();
    let rows = ask();
    let run = |_| {
        let (cpu, start) = (cpu_ms(), Instant::now());
        ask();
        let elapsed = start.elapsed().as_secs_f64() * 1e3;
        // The kernel brings the figure up to date when the server goes to sleep.
        std::thread::sleep(std::time::Duration::from_millis(20));
        (elapsed, cpu_ms() - cpu)
    };
    let (elapsed, cpu) = (0..runs).map(run).unzip();
    (rows, [elapsed, cpu])
}

/// A day on which guests come and go, ten at a time, each with a NIC and a disk.
fn one_boot() -> Vec<Record> {
    let vm = |serial: u64, class: Class, name: &str| Party {
        serial,
        domid: serial as u16,
        class: class as u8,
        name: name.into(),
    };
    let classes = [
        Class::XenstoreState,
        Class::Console,
        Class::NetBack,
        Class::BlkBack,
        Class::Builder,
        Class::Toolstack,
    ];
    let services =
        Vec::from_iter((1..).zip(classes).map(|(serial, class)| vm(serial, class, class.name())));
    let (linked, builder, toolstack) = (&services[..4], &services[4], &services[5]);
    let guests =
        Vec::from_iter((10..110).map(|serial| vm(serial, Class::Guest, &format!("guest{serial}"))));

    let mut events = vec![("boot", None, None)];
    events.extend(
        services.iter().flat_map(|vm| [("create", Some(vm), None), ("unpause", Some(vm), None)]),
    );
    for (index, guest) in guests.iter().enumerate() {
        events.push(("create", Some(guest), Some(toolstack)));
        events.extend(linked.iter().map(|service| ("link", Some(guest), Some(service))));
        events.push(("unpause", Some(guest), None));
        if let Some(old) = index.checked_sub(10).map(|old| &guests[old]) {
            events.extend(linked.iter().map(|service| ("unlink", Some(old), Some(service))));
            events.push(("destroy", Some(old), Some(toolstack)));
        }
    }
    events.truncate(RECORDS_PER_BOOT - 1);
    events.push(("shutdown", None, None));

    let record =
        |(sequence, (kind, subject, object)): (u64, (_, Option<&Party>, Option<&Party>))| {
            let image = subject.filter(|vm| kind == "create" && vm.class != Class::Guest as u8);
            Record {
                boot: [1; 16],
                sequence,
                time_ns: (EPOCH + sequence * 86) * 1_000_000_000,
                kind: Kind::from_name(kind).expect("a kind"),
                count: 1,
                actor: Some(if kind == "create" { builder } else { toolstack }.clone()),
                subject: subject.cloned(),
                object: object.cloned(),
                image_hash: [image.map_or(0, |vm| vm.class); 32],
                detail: image.map_or("", |_| "1.0").into(),
            }
        };
    (1..).zip(events).map(record).collect()
}
