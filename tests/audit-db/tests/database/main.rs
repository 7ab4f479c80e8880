//! The audit log against a real PostgreSQL, over TLS on loopback.

mod clocks;
mod fleet;
mod formats;
mod history;
mod integrity;
mod keeping;
mod moves;
mod queries;
mod shipping;
mod spool;
mod timeline;
mod times;

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};

use audit_db::{Database, Login, schema};
use lab_postgres::{ANALYST, Cluster, SUPERUSER, Temporary};
use tempfile::TempDir;

struct Server {
    running: Temporary,
    /// Comes last, so that it is removed once the server has stopped.
    _folder: TempDir,
}

impl Server {
    fn cluster(&self) -> &Cluster {
        &self.running.0
    }
}

/// A database of one test's own. Tests that overlap share a server, and the last one stops it.
struct Log {
    server: Arc<Server>,
    name: String,
}

impl Log {
    /// With the schema, and the hosts `alpha` and `beta`.
    fn new() -> Self {
        let log = Self::blank();
        let owner = log.superuser();
        assert_eq!(schema::migrate(&owner).unwrap(), schema::VERSION);
        for host in ["alpha", "beta"] {
            schema::add_host(&owner, host, &schema::host_role(host)).unwrap();
        }
        log
    }

    /// With schema 3 and no host.
    fn released() -> Self {
        let log = Self::blank();
        let owner = log.superuser();
        let start = "create schema audit;
            create table audit.migrations (
                version integer primary key, applied timestamptz not null default now());
            insert into audit.migrations values (1), (2), (3)";
        owner.execute(start).unwrap();
        formats::RELEASED.iter().for_each(|(migration, _)| owner.execute(migration).unwrap());
        log
    }

    /// Stops this database's clock, by which records arrive, at a time.
    fn set_clock(owner: &Database, time: &str) {
        const STOP: &str = "do $$ begin
            if to_regproc('real_clock_timestamp') is null then
                alter function pg_catalog.clock_timestamp rename to real_clock_timestamp;
            end if; end $$;
            create or replace function pg_catalog.clock_timestamp() returns timestamptz";
        owner.execute(&format!("{STOP} return timestamptz '{time}'")).unwrap();
    }

    fn blank() -> Self {
        static SHARED: Mutex<Weak<Server>> = Mutex::new(Weak::new());
        static DATABASES: AtomicU32 = AtomicU32::new(0);
        let mut shared = SHARED.lock().unwrap();
        let server = shared.upgrade().unwrap_or_else(|| {
            let folder = tempfile::Builder::new().prefix("it's a \"test\" ").tempdir().unwrap();
            let server = Server {
                running: Temporary(Cluster::new(&folder.path().join("audit"))),
                _folder: folder,
            };
            server.cluster().start().unwrap();
            // No test crashes the server, and each makes a database.
            let owner = server.cluster().connect(SUPERUSER).unwrap();
            owner.execute("alter system set fsync = off").unwrap();
            owner.execute("select pg_reload_conf()").unwrap();
            for host in ["alpha", "beta"] {
                server.cluster().tls(&server.cluster().add_host(host).unwrap()).unwrap();
            }
            server.cluster().tls(ANALYST).unwrap();
            Arc::new(server)
        });
        *shared = Arc::downgrade(&server);
        let name = format!("test{}", DATABASES.fetch_add(1, Ordering::Relaxed));
        server
            .cluster()
            .connect(SUPERUSER)
            .unwrap()
            .execute(&format!("create database {name}"))
            .unwrap();
        Self { server, name }
    }

    fn login(&self, role: &str) -> Login {
        Login { database: self.name.clone(), ..self.server.cluster().login(role).unwrap() }
    }

    fn connect(&self, role: &str) -> Database {
        Database::connect(&self.login(role)).unwrap()
    }

    fn superuser(&self) -> Database {
        self.connect(SUPERUSER)
    }

    fn analyst(&self) -> Database {
        self.connect(ANALYST)
    }

    fn host(&self, host: &str) -> Database {
        self.connect(&schema::host_role(host))
    }

    fn ship(&self, host: &str, boot: &history::Boot) {
        self.host(host).append(host, &boot.records, false).unwrap();
    }
}
