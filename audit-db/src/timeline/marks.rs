//! What happened to a VM at one moment, as a timeline marks it.

use serde::Deserialize;

use super::axis::Axis;
use crate::{Database, Error};

/// Marks of one shape that are closer than this part of the axis become one.
pub const SLOTS: f64 = 200.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    Restart,
    Upgrade,
    Departure,
    Arrival,
    Save,
    Capture,
    /// A move that failed, or was cut off.
    Failure,
    /// From here on, a shape gives way to those before it.
    Start,
    Record,
}

impl Shape {
    /// The shape of a record of that kind and detail.
    pub fn of_record(kind: &str, detail: &str) -> Self {
        match kind {
            "restarts" => Self::Restart,
            "boot" | "create" => Self::Start,
            "upgrade" => Self::Upgrade,
            "move_out" if detail.starts_with("capture ") => Self::Capture,
            "move_out" if detail.starts_with("save ") => Self::Save,
            "move_out" => Self::Departure,
            "move_in" => Self::Arrival,
            "move_end" if detail.ends_with(" failed") => Self::Failure,
            _ => Self::Record,
        }
    }

    /// Its sign, and its words in the legend.
    pub fn look(self) -> (&'static str, &'static str) {
        match self {
            Self::Restart => ("", "restarts, at the time of their record"),
            Self::Start => ("●", "start"),
            Self::Upgrade => ("▲", "upgrade"),
            Self::Departure => ("►", "migration away"),
            Self::Arrival => ("▼", "arrival by migration or restore"),
            Self::Save => ("■", "save"),
            Self::Capture => ("◆", "capture"),
            Self::Failure => ("✕", "a move that did not succeed"),
            Self::Record => ("•", "another record"),
        }
    }
}

#[derive(Clone, Deserialize)]
pub struct Mark {
    pub shape: Shape,
    pub at: f64,
    /// In ISO 8601.
    pub time: String,
    pub text: String,
    pub count: u64,
}

/// A guest is known by its serial number, and a service VM by its name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, serde::Serialize)]
pub struct Vm {
    pub boot: String,
    pub serial: Option<u64>,
    pub name: Option<String>,
}

#[derive(Deserialize)]
pub struct Event {
    pub host: String,
    pub subject: String,
    #[serde(flatten)]
    pub vm: Vm,
    #[serde(flatten)]
    pub mark: Mark,
}

const OF_SERVICES: &str = "
    select host, boot, null::bigint as serial, subject_name as name, subject_name as subject,
        case kind when 'restarts' then 'restart' when 'create' then 'start' else kind end as shape,
        min(time) as time, sum(count) as count,
        case kind when 'restarts' then 'restarted' when 'create' then rtrim('started ' || detail)
                  else 'now runs ' || detail end as text
    from (
        select r.*, audit.plus(r.host_time, s.shift) as time
        from audit.stretches s join audit.log r on r.boot = s.boot and r.sequence between s.first and s.last
        where s.boot in (select boot from wanted) and r.kind in ('restarts', 'create', 'upgrade')
            and r.subject_class <> 'guest' and r.subject_class not like 'mover-%'
            and (r.boot, r.subject_name) in (select boot, name from wanted)
    ) r
    where time between to_timestamp($2::float8) and to_timestamp($3::float8)
    group by host, boot, subject_name, kind, detail, case kind
        when 'restarts' then width_bucket(date_part('epoch', time), $2::float8, $3::float8, $4::integer) else sequence end";

/// Each end of a move, at the time that its Mover began. A restore is no event at its source.
const OF_MOVES: &str = "
    select h.host, h.boot, case h.class when 'guest' then h.serial end, case when h.class <> 'guest' then h.name end, h.name,
        case when m.outcome <> 'done' then 'failure' when h.kind = 'move_in' then 'arrival'
             when h.purpose = 'migrate' then 'departure' else h.purpose end,
        lower(h.period), 1,
        concat(case h.purpose when 'migrate' then 'migration' else h.purpose end,
            case h.kind when 'move_in' then ' from ' || nullif(concat_ws(' on ', nullif(m.guest, h.name), m.source_host), '')
                        else ' to ' || m.target_host end,
            ', ', coalesce(m.outcome, 'not ended'), ', id ', h.id, ', SHA-256 ' || encode(m.core_hash, 'hex'))
    from audit.move_halves h, lateral (
        select * from audit.moves m where m.id = h.id and m.purpose = h.purpose and case h.kind
            when 'move_in' then (m.target_boot, m.target_serial) = (h.boot, h.serial)
            else (m.source_boot, m.source_serial) = (h.boot, h.serial) end
        offset 0
    ) m
    where h.boot in (select boot from wanted)
        and lower(h.period) between to_timestamp($2::float8) and to_timestamp($3::float8)
        and ((h.boot, h.serial) in (select boot, serial from wanted)
             or h.class <> 'guest' and (h.boot, h.name) in (select boot, name from wanted))";

/// What happened to `vms` within the axis, oldest first.
pub fn events(database: &Database, vms: &[&Vm], axis: Axis) -> Result<Vec<Event>, Error> {
    let vms = serde_json::json!(vms).to_string();
    database.rows(
        &format!(
            "with wanted as (select * from json_to_recordset($1::json) vm (boot uuid, serial bigint, name text))
             select *, extract(epoch from time) as at
             from ({OF_SERVICES} union all {OF_MOVES}) event order by time, host, subject"
        ),
        &[&*vms, &axis.start.to_string(), &axis.end.to_string(), &SLOTS.to_string()].map(Some),
    )
}
