//! Checks each host's chain. The hashes are computed here, because a superuser can rewrite
//! anything in the database. One who also rewrites every later hash is caught only by a [`Head`]
//! that was kept elsewhere.

use std::collections::BTreeMap;

use ring::digest;
use serde::{Deserialize, Serialize};
use tokio_postgres::Row;

use crate::{Database, Error, schema};

/// The fields that `audit.append` hashes, in its order.
const RECORDS: &str = "
    declare records no scroll cursor for
    select position, boot::text, sequence, kind, hash, array[
        host, boot::text, sequence::text, extract(epoch from host_time)::text, kind, count::text,
        actor_serial::text, actor_domid::text, actor_class, actor_name,
        subject_serial::text, subject_domid::text, subject_class, subject_name,
        object_serial::text, object_domid::text, object_class, object_name,
        detail, encode(image_hash, 'hex'), position::text, extract(epoch from received)::text],
        subject_class is not distinct from 'guest'
    from audit.log where host = $1 order by position";

/// The boots of a host for which the tables that queries read differ from the log.
const MISDERIVED: &str = "
    with logged as (
        select boot, host, min(position), (array_agg(host_time order by position))[1], max(sequence),
            max(host_time),
            (array_agg(kind order by position desc) filter (where kind = 'shutdown' or audit.reopens(r)))[1]
                is not distinct from 'shutdown'
        from audit.log r where host = $1 group by boot, host
    ), kept as (select * from audit.boots where host = $1)
    select boot::text from ((table logged except table kept) union (table kept except table logged)) differing
    union
    select boot::text from logged b where exists (
        with replayed as (select * from audit.replay(b.boot)),
            stored as (select * from audit.periods where boot = b.boot)
        (table replayed except all table stored) union all (table stored except all table replayed))
    or exists (
        with replayed as (select * from audit.replay_corrections(b.boot)),
            stored as (select * from audit.corrections where boot = b.boot)
        (table replayed except table stored) union all (table stored except table replayed))
    or exists (
        with replayed as (select * from audit.replay_gaps(b.boot)),
            stored as (select * from audit.gaps where boot = b.boot)
        (table replayed except table stored) union all (table stored except table replayed))
    union
    select boot::text from (
        with replayed as (
            select c.* from logged b,
                lateral (select * from audit.ticks(b.boot) order by sequence desc limit 1) c),
            stored as (select * from audit.clocks where host = $1)
        (table replayed except table stored) union all (table stored except table replayed)) differing
    union
    select boot::text from (select * from audit.place($1) except table audit.placements) differing";

/// The latest record of a chain, whose hash stands for all before it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub host: String,
    pub position: i64,
    pub hash: String,
}

/// Why a log cannot be relied on. A position counts a host's records from 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(tag = "problem", rename_all = "snake_case")]
pub enum Problem {
    #[error("record {position} was changed")]
    Changed { position: i64 },
    #[error("record {position} was removed")]
    Removed { position: i64 },
    #[error(
        "record {position} is not the one that was written there: records were reordered or inserted"
    )]
    Reordered { position: i64 },
    #[error(
        "the chain was rewritten at or before record {position}: its hash is not the one that was kept"
    )]
    Rewritten { position: i64 },
    #[error("sequence numbers {first} to {last} of boot {boot} never arrived")]
    NeverArrived { boot: String, first: i64, last: i64 },
    #[error("the times or periods of boot {boot} are not those that its records give")]
    Periods { boot: String },
}

impl Problem {
    /// Whether the database was changed, rather than sent too little.
    pub fn is_tampering(&self) -> bool {
        !matches!(self, Self::NeverArrived { .. })
    }
}

#[derive(Debug, Serialize)]
pub struct Boot {
    pub boot: String,
    pub last_sequence: i64,
    /// Without a shutdown record the host still runs, or lost power and perhaps its last records.
    pub complete: bool,
}

#[derive(Debug, Serialize)]
pub struct Chain {
    /// The last record that is sound.
    #[serde(flatten)]
    pub head: Head,
    /// In the order in which they ran, unless records were tampered with.
    pub boots: Vec<Boot>,
    /// Checking ends at the first record that was tampered with.
    pub problems: Vec<Problem>,
}

/// Checks one host or all, also against heads that were `kept` from earlier checks.
pub fn verify(database: &Database, host: Option<&str>, kept: &[Head]) -> Result<Vec<Chain>, Error> {
    schema::check(database)?;
    database.transaction("isolation level repeatable read read only", || {
        database.execute("set local search_path = pg_catalog; set local jit = off")?;
        let mut heads: BTreeMap<String, Vec<Head>> = BTreeMap::new();
        for row in
            database.query("select host, position, encode(hash, 'hex') from audit.hosts", &[])?
        {
            let head =
                Head { host: row.try_get(0)?, position: row.try_get(1)?, hash: row.try_get(2)? };
            heads.entry(head.host.clone()).or_default().push(head);
        }
        kept.iter().for_each(|head| heads.entry(head.host.clone()).or_default().push(head.clone()));
        const HOSTS: &str = "select host from audit.boots union select host from audit.log";
        let hosts = if host.is_none() { database.texts(HOSTS, &[])? } else { Vec::new() };
        for host in hosts {
            heads.entry(host).or_default();
        }
        heads.retain(|name, _| host.is_none_or(|host| host == name));
        if let Some(unknown) = host.filter(|_| heads.is_empty()) {
            return Err(Error::Question(format!("the audit log has no host {unknown:?}")));
        }
        heads.iter().map(|(host, heads)| check_host(database, host, heads)).collect()
    })
}

fn check_host(database: &Database, host: &str, heads: &[Head]) -> Result<Chain, Error> {
    let head = Head { host: host.into(), position: 0, hash: String::new() };
    let mut chain = Chain { head, boots: Vec::new(), problems: Vec::new() };
    database.query(RECORDS, &[Some(host)])?;
    let tampering = follow(database, &mut chain, heads)?;
    database.execute("close records")?;
    match tampering {
        Some(problem) => chain.problems.push(problem),
        None => {
            let boots = database.texts(MISDERIVED, &[Some(host)])?;
            chain.problems.extend(boots.into_iter().map(|boot| Problem::Periods { boot }));
            const ORDER: &str = "select boot::text from audit.uptimes where host = $1
                                 order by lower(period), upper(period)";
            let order = database.texts(ORDER, &[Some(host)])?;
            chain.boots.sort_by_cached_key(|boot| order.iter().position(|it| *it == boot.boot));
        }
    }
    Ok(chain)
}

/// A row of [`RECORDS`], without the fields that are hashed.
struct Stored<'a> {
    position: i64,
    boot: &'a str,
    sequence: i64,
    kind: &'a str,
    hash: &'a [u8],
    about_guest: bool,
}

impl<'a> Stored<'a> {
    fn read(row: &'a Row) -> Result<Self, Error> {
        Ok(Self {
            position: row.try_get(0)?,
            boot: row.try_get(1)?,
            sequence: row.try_get(2)?,
            kind: row.try_get(3)?,
            hash: row.try_get(4)?,
            about_guest: row.try_get(6)?,
        })
    }
}

/// Advances `chain` over the open cursor, up to the first sign of tampering.
fn follow(
    database: &Database,
    chain: &mut Chain,
    heads: &[Head],
) -> Result<Option<Problem>, Error> {
    let mut previous = Vec::new();
    loop {
        let rows = database.query("fetch 5000 from records", &[])?;
        for row in &rows {
            let position = chain.head.position + 1;
            let Ok(Stored { position: found, boot, sequence, kind, hash, about_guest }) =
                Stored::read(row)
            else {
                return Ok(Some(Problem::Changed { position }));
            };
            let known = chain.boots.iter().rposition(|known| known.boot == boot);
            let expected =
                known.map_or(0, |known| chain.boots[known].last_sequence).saturating_add(1);
            if found > position {
                return Ok(Some(Problem::Removed { position }));
            }
            if found < position || link(&previous, &row.try_get::<_, Vec<_>>(5)?) != hash {
                let in_place = found == position && sequence == expected;
                return Ok(Some(if in_place {
                    Problem::Changed { position }
                } else {
                    Problem::Reordered { position }
                }));
            }
            let text = hex::encode(hash);
            if heads
                .iter()
                .any(|head| head.position == position && !head.hash.eq_ignore_ascii_case(&text))
            {
                return Ok(Some(Problem::Rewritten { position }));
            }

            if sequence > expected {
                chain.problems.push(Problem::NeverArrived {
                    boot: boot.into(),
                    first: expected,
                    last: sequence - 1,
                });
            }
            let known = known.unwrap_or_else(|| {
                chain.boots.push(Boot { boot: boot.into(), last_sequence: 0, complete: false });
                chain.boots.len() - 1
            });
            chain.boots[known].last_sequence = sequence;
            // A host can live on after its closing record, if its Toolstack fails before the power-off.
            if kind == "shutdown" || about_guest && matches!(kind, "create" | "link") {
                chain.boots[known].complete = kind == "shutdown";
            }
            (chain.head.position, chain.head.hash, previous) = (position, text, hash.to_vec());
        }
        if rows.is_empty() {
            let position = chain.head.position + 1;
            return Ok(heads
                .iter()
                .any(|head| head.position >= position)
                .then_some(Problem::Removed { position }));
        }
    }
}

/// SHA-256 of the previous hash and each field, after its length as 32 bits, or -1 for a null.
fn link(previous: &[u8], fields: &[Option<&str>]) -> Vec<u8> {
    let mut hash = digest::Context::new(&digest::SHA256);
    hash.update(previous);
    for field in fields {
        hash.update(&field.map_or(-1, |text| text.len() as i32).to_be_bytes());
        hash.update(field.unwrap_or_default().as_bytes());
    }
    hash.finish().as_ref().to_vec()
}
