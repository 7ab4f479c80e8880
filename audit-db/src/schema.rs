//! Installs and upgrades the schema, and admits hosts and analysts. Run by the database's owner.

use crate::{Database, Error};

/// In order. One that has been released never changes.
const MIGRATIONS: [&str; 7] = [
    include_str!("../migrations/0001-log.sql"),
    include_str!("../migrations/0002-periods.sql"),
    include_str!("../migrations/0003-queries.sql"),
    include_str!("../migrations/0004-clocks.sql"),
    include_str!("../migrations/0005-questions.sql"),
    include_str!("../migrations/0006-moves.sql"),
    include_str!("../migrations/0007-fleet.sql"),
];
/// The schema that this code reads and writes.
pub const VERSION: usize = MIGRATIONS.len();
/// PostgreSQL would silently cut a longer role name.
const MAX_ROLE: usize = 63;

/// Applies the missing migrations, all or none. Returns how many those were. It acts as whoever
/// installed the schema, whose rights the triggers have and whose new tables analysts may read.
pub fn migrate(database: &Database) -> Result<usize, Error> {
    database.transaction("", || {
        database.execute(
            "select pg_advisory_xact_lock(hashtext('audit.migrations'));
             create schema if not exists audit;
             create table if not exists audit.migrations (
                 version integer primary key, applied timestamptz not null default now());
             select set_config('role', pg_get_userbyid(relowner), true)
                 from pg_class where oid = 'audit.migrations'::regclass",
        )?;
        let installed = installed(database)?;
        let missing = MIGRATIONS.get(installed..).ok_or(Error::NewerSchema(installed, VERSION))?;
        for (version, migration) in (installed + 1..).zip(missing) {
            database.execute(migration)?;
            database.execute(&format!("insert into audit.migrations values ({version})"))?;
        }
        Ok(missing.len())
    })
}

fn installed(database: &Database) -> Result<usize, Error> {
    Ok(database.query("select from audit.migrations", &[])?.len())
}

/// Refuses a database whose schema is not [`VERSION`].
pub fn check(database: &Database) -> Result<(), Error> {
    const READABLE: &str =
        "select from pg_namespace where nspname = 'audit' and has_schema_privilege(oid, 'usage')";
    if database.query(READABLE, &[])?.is_empty() {
        return Err(Error::NoSchema);
    }
    match installed(database)? {
        VERSION => Ok(()),
        older @ ..VERSION => Err(Error::OlderSchema(older, VERSION)),
        newer => Err(Error::NewerSchema(newer, VERSION)),
    }
}

/// The role that a host gets unless another is chosen.
pub fn host_role(host: &str) -> String {
    format!("host-{host}")
}

/// Lets `role`, which is made if it is missing, append the records of `host` and do nothing else.
pub fn add_host(database: &Database, host: &str, role: &str) -> Result<(), Error> {
    database.transaction("", || {
        add_login(database, role, "xoar_host")?;
        const ADD: &str = "insert into audit.hosts (host, role) values ($1, $2)
                           on conflict (host) do update set role = excluded.role";
        database.query(ADD, &[Some(host), Some(role)]).map(drop)
    })
}

/// Lets `role`, which is made if it is missing, read everything and change nothing.
pub fn add_analyst(database: &Database, role: &str) -> Result<(), Error> {
    add_login(database, role, "xoar_analyst")
}

fn add_login(database: &Database, role: &str, member_of: &str) -> Result<(), Error> {
    if !(1..=MAX_ROLE).contains(&role.len()) {
        return Err(Error::Question(format!(
            "a role's name has 1 to {MAX_ROLE} bytes, and {role:?} does not"
        )));
    }
    database
        .query("call audit.add_login($1::name, $2::name)", &[Some(role), Some(member_of)])
        .map(drop)
}
