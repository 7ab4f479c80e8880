//! An analyst's questions, put to the views and functions of `migrations/`.
//!
//! What the analyst types reaches the server only as parameters. A name that the log has never
//! seen is an error, so that a typing mistake cannot read as "nobody was exposed".

use crate::report::{Layout, Report};
use crate::{Database, Error, Kind, schema, timeline};

const EXPOSURE: &str = "select host, boot, guest, serial, domid, owner, service, via,
    lower(period) as since, upper(period) as until, ended_by,
    extract(epoch from lower(period)) as _since, extract(epoch from upper(period)) as _until";
const EXPOSURE_ORDER: &str = "order by since, host, serial, service, via nulls first";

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

/// A [`Window`] as it was understood.
struct When {
    /// In ISO 8601.
    from: Option<String>,
    to: Option<String>,
    words: String,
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
        const SET_ZONE: &str =
            "select set_config('timezone', audit.zone($1), false), set_config('jit', 'off', false)";
        database.query(SET_ZONE, &[Some(zone)]).map_err(|error| match error {
            Error::Refused(_) => Error::Question(format!(
                "{zone:?} is not a time zone; write UTC, Europe/Paris or +02:00"
            )),
            other => other,
        })?;
        database.query("select audit.require_host($1)::text", &[host])?;
        Ok(Self { database, zone: zone.into(), host })
    }

    /// The guests that depended on the service VM of that name at some time in `window`.
    pub fn exposed(
        &self,
        service: &str,
        window: Window,
        via_toolstacks: bool,
    ) -> Result<Report, Error> {
        let when = self.resolve(window)?;
        let When { from, to, words } = &when;
        self.report(
            format!("Guests that depended on {service} {words}"),
            &when,
            Layout::Exposure,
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
        self.report(
            format!(
                "Guests that depended on {} while it ran {wanted}",
                service.unwrap_or("a service VM")
            ),
            &self.resolve(Window::ALWAYS)?,
            Layout::Exposure,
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
        let when = self.resolve(Window::At(moment))?;
        self.report(
            format!("The configuration {}", when.words),
            &when,
            Layout::Records,
            &["host", "name", "class", "serial", "domid", "owner", "state", "version", "linked_to"],
            "select host, boot, name, class, serial, domid, owner, state, version,
                 encode(image_hash, 'hex') as image_hash, linked_to
             from audit.configuration($1::timestamptz, $2) order by host, serial",
            &[when.from.as_deref(), self.host],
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
        let when = self.resolve(window)?;
        let When { from, to, words } = &when;
        let mut report = self.report(
            format!("Records {words}"),
            &when,
            Layout::Records,
            &["host", "position", "time", "kind", "actor", "subject", "serial", "object", "detail", "count"],
            "select host, position, boot, sequence, time, host_time, received, kind, count,
                 actor_name as actor, actor_serial, subject_name as subject, subject_serial as serial,
                 subject_domid as domid, subject_class as class,
                 (select c.object_name from audit.log c
                  where c.boot = r.boot and c.subject_serial = r.subject_serial and c.kind = 'create' limit 1) as owner,
                 object_name as object, object_serial, detail, encode(image_hash, 'hex') as image_hash,
                 encode(hash, 'hex') as hash, extract(epoch from time) as _since, extract(epoch from time) as _until
             from (
                 select audit.plus(r.host_time, s.shift) as time, r.*
                 from audit.stretches s join audit.uptimes u using (boot), lateral (
                     select * from audit.log r
                     where r.boot = s.boot and r.sequence between s.first and s.last
                         and r.host_time between audit.plus(coalesce($1, '-infinity')::timestamptz, -s.shift)
                                             and audit.plus(coalesce($2, 'infinity')::timestamptz, -s.shift)
                         and ($4::text is null or kind = $4)
                         and ($5::text is null or $5 in (actor_name, subject_name, object_name))
                     order by r.sequence desc limit $6::bigint + 1
                 ) r
                 where ($3::text is null or u.host = $3)
                     and u.period && tstzrange($1::timestamptz, $2::timestamptz, '[]')
                 order by time desc, host desc, position desc limit $6::bigint + 1
             ) r
             order by time desc, host desc, position desc",
            &[from.as_deref(), to.as_deref(), self.host, kind, vm, Some(&limit.to_string())],
        )?;
        if let Some(vm) = vm.filter(|_| report.rows.is_empty()) {
            const REQUIRE_VM: &str = "
                select audit.unknown('VM', $1, $2, array(
                    select subject_name from audit.log
                    where kind = 'create' and ($2::text is null or host = $2)
                    order by host_time desc limit 1000))::text
                where not exists (select from audit.log
                    where $1 in (actor_name, subject_name, object_name) and ($2::text is null or host = $2))";
            self.database.query(REQUIRE_VM, &[Some(vm), self.host])?;
        }
        if report.rows.len() > limit as usize {
            report.rows.pop();
            report.title += &format!(", only the newest {limit}");
        }
        report.rows.reverse();
        Ok(report)
    }

    /// One of its answers as a page, with a timeline on which the log's other events are marked.
    pub fn html(&self, report: &Report) -> Result<String, Error> {
        timeline::page(self.database, report)
    }

    /// A typed time in ISO 8601. With `last`, a date alone is the end of that day.
    pub fn moment(&self, typed: &str, last: bool) -> Result<String, Error> {
        let parameters = [Some(typed), Some(if last { "true" } else { "false" })];
        Ok(self
            .database
            .texts("select to_json(audit.moment($1, $2::bool)) #>> '{}'", &parameters)?
            .concat())
    }

    fn resolve(&self, window: Window) -> Result<When, Error> {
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
        Ok(When { from, to, words })
    }

    fn report(
        &self,
        title: String,
        When { from, to, words }: &When,
        layout: Layout,
        columns: &'static [&'static str],
        query: &str,
        parameters: &[Option<&str>],
    ) -> Result<Report, Error> {
        let rows = self.database.rows(query, parameters)?;
        const GAPS: &str =
            "select audit.gaps_in(tstzrange($1::timestamptz, $2::timestamptz, '[]'), $3)";
        Ok(Report {
            title,
            zone: self.zone.clone(),
            columns,
            rows,
            gaps: self.database.texts(GAPS, &[from.as_deref(), to.as_deref(), self.host])?,
            window: [from.clone(), to.clone()],
            when: words.clone(),
            host: self.host.map(String::from),
            layout,
        })
    }
}
