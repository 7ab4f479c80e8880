//! An analyst's questions, put to the views and functions of `migrations/`.
//!
//! What the analyst types reaches the server only as parameters. A name that the log has never
//! seen is an error, so that a typing mistake cannot read as "nobody was exposed".

mod fleet;

use crate::report::{Layout, Report};
use crate::{Database, Error, Kind, schema, timeline};

const EXPOSURE: &str = "select host, boot, guest, serial, domid, owner, service, via,
    lower(period) as since, upper(period) as until, ended_by,
    extract(epoch from lower(period)) as _since, extract(epoch from upper(period)) as _until";
const EXPOSURE_ORDER: &str = "order by since, host, serial, service, via nulls first";

const SPAN: &str = "lower(period) as since, upper(period) as until,
    extract(epoch from lower(period)) as _since, extract(epoch from upper(period)) as _until";
const MOVE: &str =
    "select id, purpose, guest, class, owner, source_host, source_boot, source_serial,
    target_host, target_boot, target_serial, target_guest, outcome,
    encode(recipients_hash, 'hex') as recipients_hash, encode(core_hash, 'hex') as core_hash";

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

/// A guest, whose history goes through its moves to every host.
#[derive(Clone, Copy)]
pub struct Guest<'a> {
    pub name: &'a str,
    /// Its Toolstack, if others have guests of that name.
    pub owner: Option<&'a str>,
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
    /// With `host`, every question is about that host alone, or about a [`Guest`] that was there.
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
        self.records("Records".into(), window, [vm, None], kind, limit)
    }

    /// `serials` is a JSON array of the only subjects that are wanted, by `boot` and `serial`.
    fn records(
        &self,
        title: String,
        window: Window,
        [vm, serials]: [Option<&str>; 2],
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
            format!("{title} {words}"),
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
                         and ($7::json is null or r.subject_serial = any (array(
                             select serial from json_to_recordset($7::json) vm (boot uuid, serial bigint) where vm.boot = s.boot)))
                     order by r.sequence desc limit $6::bigint + 1
                 ) r
                 where ($3::text is null or u.host = $3)
                     and ($7::json is null or u.boot = any (array(select boot from json_to_recordset($7::json) vm (boot uuid))))
                     and u.period && tstzrange($1::timestamptz, $2::timestamptz, '[]')
                 order by time desc, host desc, position desc limit $6::bigint + 1
             ) r
             order by time desc, host desc, position desc",
            &[from.as_deref(), to.as_deref(), self.host, kind, vm, Some(&limit.to_string()), serials],
        )?;
        self.require_vm(vm.filter(|_| report.rows.is_empty()))?;
        if report.rows.len() > limit as usize {
            report.rows.pop();
            report.title += &format!(", only the newest {limit}");
        }
        report.rows.reverse();
        Ok(report)
    }

    /// The VMs that a guest has been at some time in `window`.
    pub fn lineage(&self, guest: Guest, window: Window) -> Result<Report, Error> {
        let when = self.resolve(window)?;
        self.everywhere().report(
            format!("The VMs of {} {}", self.describe(guest), when.words),
            &when,
            Layout::Lives,
            &["host", "guest", "serial", "domid", "owner", "came_by", "came_from", "since", "until", "ended_by"],
            &format!(
                "select host, boot, guest, serial, domid, owner, relation, came_by, came_from, ended_by, {SPAN}
                 from audit.lineage($1, $2, $3) where period && tstzrange($4::timestamptz, $5::timestamptz, '[]')
                 order by since, host, serial"
            ),
            &[Some(guest.name), self.host, guest.owner, when.from.as_deref(), when.to.as_deref()],
        )
    }

    /// The service VMs that those VMs depended on at some time in `window`.
    pub fn exposure_of(
        &self,
        guest: Guest,
        window: Window,
        via_toolstacks: bool,
    ) -> Result<Report, Error> {
        let when = self.resolve(window)?;
        let (from, to) = (when.from.as_deref(), when.to.as_deref());
        self.everywhere().report(
            format!("The service VMs of {} {}", self.describe(guest), when.words),
            &when,
            Layout::Services,
            &["host", "guest", "serial", "service", "via", "version", "since", "until", "ended_by"],
            &format!(
                "{EXPOSURE}, version, encode(image_hash, 'hex') as image_hash,
                     (select subject_class from audit.log r
                      where r.subject_name = e.service and r.host = e.host and r.boot = e.boot
                          and kind = 'create' and subject_class <> 'guest' limit 1) as service_class
                 from audit.exposure_of($1, tstzrange($2::timestamptz, $3::timestamptz, '[]'), $4, $5, $6::bool) e
                 {EXPOSURE_ORDER}"
            ),
            &[Some(guest.name), from, to, self.host, guest.owner, Some(&via_toolstacks.to_string())],
        )
    }

    /// The newest `limit` records about those VMs, oldest first.
    pub fn records_of(&self, guest: Guest, window: Window, limit: u32) -> Result<Report, Error> {
        const VMS: &str = "select json_agg(vm)::text from (select boot, serial from audit.lineage($1, $2, $3)) vm";
        let vms = self.database.texts(VMS, &[Some(guest.name), self.host, guest.owner])?.concat();
        let title = format!("Records of {}", self.describe(guest));
        self.everywhere().records(title, window, [None, Some(&vms)], None, limit)
    }

    /// The captures, saves, migrations and restores that touch `window`, of every VM or of one name.
    pub fn moves(&self, window: Window, vm: Option<&str>) -> Result<Report, Error> {
        let when = self.resolve(window)?;
        // The other end of a move may be in any host's gap.
        let mut report = self.everywhere().report(
            format!("Moves {}{}", vm.map(|vm| format!("of {vm} ")).unwrap_or_default(), when.words),
            &when,
            Layout::Moves,
            &[
                "purpose",
                "guest",
                "source_host",
                "target_host",
                "target_guest",
                "since",
                "until",
                "outcome",
                "id",
            ],
            &format!(
                "{MOVE}, {SPAN} from audit.moves
                 where period && tstzrange($1::timestamptz, $2::timestamptz, '[]')
                     and ($3::text is null or $3 in (source_host, target_host))
                     and ($4::text is null or $4 in (guest, target_guest))
                 order by since, id, target_host nulls first, target_serial"
            ),
            &[when.from.as_deref(), when.to.as_deref(), self.host, vm],
        )?;
        self.require_vm(vm.filter(|_| report.rows.is_empty()))?;
        report.host = self.host.map(String::from);
        Ok(report)
    }

    /// The capture that made the core with that SHA-256. It is an error if there is none.
    pub fn capture(&self, sha256: &str) -> Result<Report, Error> {
        let mut report = self.report(
            format!("The capture whose core has the SHA-256 {sha256}"),
            &self.resolve(Window::ALWAYS)?,
            Layout::Moves,
            &["source_host", "guest", "source_serial", "owner", "since", "until", "id"],
            &format!(
                "{MOVE}, {SPAN} from audit.capture_of($1)
                 where $2::text is null or source_host = $2 order by since"
            ),
            &[Some(sha256), self.host],
        )?;
        if let Some(host) = self.host.filter(|_| report.rows.is_empty()) {
            return Err(Error::Question(format!("that core was not captured on {host}")));
        }
        // No record that is missing could change this answer.
        report.gaps.clear();
        Ok(report)
    }

    fn everywhere(&self) -> Self {
        Self { database: self.database, zone: self.zone.clone(), host: None }
    }

    fn describe(&self, Guest { name, owner }: Guest) -> String {
        let owner = owner.map(|owner| format!(" of {owner}")).unwrap_or_default();
        let host = self.host.map(|host| format!(", which was on {host},")).unwrap_or_default();
        format!("{name}{owner}{host}")
    }

    fn require_vm(&self, vm: Option<&str>) -> Result<(), Error> {
        const REQUIRE_VM: &str = "
            select audit.unknown('VM', $1, $2, array(
                select subject_name from audit.log
                where kind = 'create' and subject_class not like 'mover-%' and ($2::text is null or host = $2)
                order by host_time desc limit 1000))::text
            where not exists (select from audit.log
                where $1 in (actor_name, subject_name, object_name) and ($2::text is null or host = $2))";
        match vm {
            Some(_) => self.database.query(REQUIRE_VM, &[vm, self.host]).map(drop),
            None => Ok(()),
        }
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
