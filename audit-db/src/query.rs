//! An analyst's questions, put to the views and functions of `migrations/`.
//!
//! What the analyst types reaches the server only as parameters. A name that the log has never
//! seen is an error, so that a typing mistake cannot read as "nobody was exposed".

use serde_json::{Map, Value};

use crate::report::Report;
use crate::{Database, Error, Kind, schema};

const EXPOSURE: &str = "select host, boot, guest, serial, domid, owner, service, via,
    lower(period) as since, upper(period) as until, ended_by,
    extract(epoch from lower(period)) as _since, extract(epoch from upper(period)) as _until";
const EXPOSURE_ORDER: &str = "order by since, host, serial, service, via nulls first";
/// How many of the names that exist an error lists.
const MAX_SUGGESTIONS: usize = 20;

/// Times as they were typed.
#[derive(Clone, Copy)]
pub enum Window<'a> {
    /// Both ends belong to it, and a missing one is open.
    Between(Option<&'a str>, Option<&'a str>),
    At(&'a str),
}

impl Window<'_> {
    pub const ALWAYS: Self = Self::Between(None, None);
}

pub struct Analyst<'a> {
    database: &'a Database,
    zone: String,
    host: Option<&'a str>,
}

impl<'a> Analyst<'a> {
    /// Times are read and shown in `zone`: a name such as `Europe/Paris`, or an offset from UTC.
    /// With `host`, every question is about that host alone.
    pub fn new(database: &'a Database, zone: &str, host: Option<&'a str>) -> Result<Self, Error> {
        schema::check(database)?;
        // PostgreSQL would give "+02:00" and "UTC+2" POSIX's meaning, which is west of Greenwich.
        const SET_ZONE: &str = "
            select set_config('timezone', coalesce(
                (extract(epoch from (east || case when east ~ ':' then '' else ':00' end)::interval) / 3600)::float8::text,
                $1), false)
            from regexp_replace(substring($1 from '(?i)^(?:utc|gmt)?([+-]\\d\\d?(?::?\\d\\d)?)$'),
                                '^(.\\d\\d?)(\\d\\d)$', '\\1:\\2') east";
        database.query(SET_ZONE, &[Some(zone)]).map_err(|error| match error {
            Error::Refused(_) => Error::Question(format!(
                "{zone:?} is not a time zone; write UTC, Europe/Paris or +02:00"
            )),
            other => other,
        })?;
        let analyst = Self { database, zone: zone.into(), host };
        if let Some(host) = host {
            analyst.require(
                "host",
                host,
                "select from audit.hosts where host = $1",
                "select host from audit.hosts",
                &[],
            )?;
        }
        Ok(analyst)
    }

    /// The guests that depended on the service VM of that name at some time in `window`.
    pub fn exposed(
        &self,
        service: &str,
        window: Window,
        via_toolstacks: bool,
    ) -> Result<Report, Error> {
        const SERVICES: &str =
            "select subject_name from audit.log where kind = 'create' and subject_class <> 'guest'";
        let known =
            format!("{SERVICES} and subject_name = $1 and ($2::text is null or host = $2) limit 1");
        self.require("service VM", service, &known, SERVICES, &[self.host])?;
        let (from, to, when) = self.resolve(window)?;
        self.report(
            format!("Guests that depended on {service} {when}"),
            &["host", "guest", "serial", "domid", "owner", "via", "since", "until", "ended_by"],
            &format!(
                "{EXPOSURE} from audit.exposed($1, tstzrange($2::timestamptz, $3::timestamptz, '[]'), $4, $5::bool)
                 {EXPOSURE_ORDER}"
            ),
            &[Some(service), from.as_deref(), to.as_deref(), self.host, Some(&via_toolstacks.to_string())],
        )
    }

    /// The guests that depended on a service VM while it ran that version or image.
    pub fn version(
        &self,
        wanted: &str,
        service: Option<&str>,
        via_toolstacks: bool,
    ) -> Result<Report, Error> {
        self.require(
            "version or image",
            wanted,
            "select from audit.images_named($1, $2, $3) limit 1",
            "select format('%s of %s', detail, subject_name) from audit.log
             where kind in ('create', 'upgrade') and subject_class <> 'guest'",
            &[service, self.host],
        )?;
        self.report(
            format!(
                "Guests that depended on {} while it ran {wanted}",
                service.unwrap_or("a service VM")
            ),
            &[
                "host", "guest", "serial", "domid", "owner", "service", "via", "version", "since",
                "until", "ended_by",
            ],
            &format!(
                "{EXPOSURE}, version, encode(image_hash, 'hex') as image_hash
                 from audit.exposed_to_version($1, $2, $3, $4::bool) {EXPOSURE_ORDER}"
            ),
            &[Some(wanted), service, self.host, Some(&via_toolstacks.to_string())],
        )
    }

    /// Every VM that existed at a moment, with its state, image and links.
    pub fn at(&self, moment: &str) -> Result<Report, Error> {
        let moment = self.moment(moment, false)?;
        self.report(
            format!("The configuration at {moment}"),
            &["host", "name", "class", "serial", "domid", "owner", "state", "version", "linked_to"],
            "select host, boot, name, class, serial, domid, owner, state, version,
                 encode(image_hash, 'hex') as image_hash, linked_to
             from audit.configuration($1::timestamptz, $2) order by host, serial",
            &[Some(&moment), self.host],
        )
    }

    /// The newest `limit` records that match, oldest first.
    pub fn log(
        &self,
        window: Window,
        vm: Option<&str>,
        kind: Option<&str>,
        limit: u32,
    ) -> Result<Report, Error> {
        if let Some(unknown) = kind.filter(|kind| Kind::from_name(kind).is_none()) {
            let kinds = Kind::names().collect::<Vec<_>>().join(", ");
            return Err(Error::Question(format!(
                "{unknown:?} is no kind of record; there are {kinds}"
            )));
        }
        let (from, to, when) = self.resolve(window)?;
        let mut report = self.report(
            format!("Records {when}"),
            &["host", "position", "time", "kind", "actor", "subject", "serial", "object", "detail", "count"],
            "select host, position, boot, sequence, host_time as time, received, kind, count,
                 actor_name as actor, actor_serial, subject_name as subject, subject_serial as serial,
                 subject_domid as domid, subject_class as class,
                 (select c.object_name from audit.log c
                  where c.boot = r.boot and c.subject_serial = r.subject_serial and c.kind = 'create' limit 1) as owner,
                 object_name as object, object_serial, detail, encode(image_hash, 'hex') as image_hash,
                 encode(hash, 'hex') as hash, extract(epoch from host_time) as _since, extract(epoch from host_time) as _until
             from audit.log r
             where host_time between coalesce($1, '-infinity')::timestamptz and coalesce($2, 'infinity')::timestamptz
                 and ($3::text is null or host = $3) and ($4::text is null or kind = $4)
                 and ($5::text is null or $5 in (actor_name, subject_name, object_name))
             order by host_time desc, host desc, position desc limit $6::bigint + 1",
            &[from.as_deref(), to.as_deref(), self.host, kind, vm, Some(&limit.to_string())],
        )?;
        if report.rows.len() > limit as usize {
            report.rows.pop();
            report.title += &format!(", only the newest {limit}");
        }
        report.rows.reverse();
        Ok(report)
    }

    /// A typed time in ISO 8601. With `last`, a date alone is the end of that day.
    pub fn moment(&self, typed: &str, last: bool) -> Result<String, Error> {
        let parameters = [Some(typed), Some(if last { "true" } else { "false" })];
        Ok(self
            .database
            .texts("select to_json(audit.moment($1, $2::bool)) #>> '{}'", &parameters)?
            .concat())
    }

    /// Both ends in ISO 8601, and the period in words.
    fn resolve(&self, window: Window) -> Result<(Option<String>, Option<String>, String), Error> {
        // One transaction has one `now`.
        let (from, to) = self.database.transaction("", || {
            let end =
                |typed: Option<&str>, last| typed.map(|typed| self.moment(typed, last)).transpose();
            match window {
                Window::Between(from, to) => Ok((end(from, false)?, end(to, true)?)),
                Window::At(typed) => end(Some(typed), false).map(|at| (at.clone(), at)),
            }
        })?;
        let words = match (&from, &to) {
            (None, None) => "at any time".into(),
            (Some(from), None) => format!("from {from} on"),
            (None, Some(to)) => format!("up to {to}"),
            (Some(from), Some(to)) if from == to => format!("at {from}"),
            (Some(from), Some(to)) => {
                const ORDERED: &str = "select where $1::timestamptz < $2::timestamptz";
                if self.database.query(ORDERED, &[Some(from), Some(to)])?.is_empty() {
                    return Err(Error::Question(format!("--from {from} is after --to {to}")));
                }
                format!("from {from} to {to}")
            }
        };
        Ok((from, to, words))
    }

    /// Fails unless `test` finds a row for `name` and `more`, and then lists what `all` finds.
    fn require(
        &self,
        what: &str,
        name: &str,
        test: &str,
        all: &str,
        more: &[Option<&str>],
    ) -> Result<(), Error> {
        if !self.database.query(test, &[&[Some(name)], more].concat())?.is_empty() {
            return Ok(());
        }
        let list =
            format!("select distinct * from ({all}) known order by 1 limit {MAX_SUGGESTIONS}");
        let known =
            Some(self.database.texts(&list, &[])?.join(", ")).filter(|known| !known.is_empty());
        let place = self
            .host
            .filter(|_| !more.is_empty())
            .map(|host| format!(" on {host}"))
            .unwrap_or_default();
        let known = known.as_deref().unwrap_or("none yet");
        Err(Error::Question(format!("the audit log has no {what} {name:?}{place}; it has {known}")))
    }

    fn report(
        &self,
        title: String,
        columns: &'static [&'static str],
        query: &str,
        parameters: &[Option<&str>],
    ) -> Result<Report, Error> {
        let rows = self
            .database
            .texts(&format!("select to_json(answer)::text from ({query}) answer"), parameters)?;
        let rows =
            rows.iter().map(|row| serde_json::from_str::<Map<String, Value>>(row).map(Into::into));
        let rows =
            rows.collect::<Result<_, _>>().map_err(|error| Error::Lost(error.to_string()))?;
        Ok(Report { title, zone: self.zone.clone(), columns, rows })
    }
}
