//! An answer laid out in lanes, with what the log knows of the VMs in it.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::axis::{Axis, Tick, Window};
use super::marks::{self, Event, Mark, SLOTS, Shape, Vm};
use crate::report::{Layout, Report, Row};
use crate::{Database, Error};

pub struct Chart {
    pub axis: Axis,
    pub ticks: Vec<Tick>,
    pub window: Window,
    pub groups: Vec<Group>,
    /// The marks that are no rows of the answer.
    pub events: Vec<Event>,
}

pub struct Group {
    pub heading: &'static str,
    pub lanes: Vec<Lane>,
    places: BTreeMap<(String, String), usize>,
}

#[derive(Default)]
pub struct Lane {
    pub name: String,
    pub note: String,
    pub bars: Vec<Bar>,
    /// By shape and slot.
    pub marks: BTreeMap<(Shape, u32), Mark>,
    vms: Vec<Vm>,
}

pub struct Bar {
    pub span: (f64, Option<f64>),
    pub style: Style,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Answer,
    /// A row of the answer that holds through another VM.
    Via,
    /// The life of a VM that the rows are about.
    Life,
}

impl Group {
    fn new(heading: &'static str) -> Self {
        Self { heading, lanes: Vec::new(), places: BTreeMap::new() }
    }

    fn lane(&mut self, name: String, note: String) -> &mut Lane {
        let place = self.places.entry((name.clone(), note.clone())).or_insert_with(|| {
            self.lanes.push(Lane { name, note, ..Lane::default() });
            self.lanes.len() - 1
        });
        &mut self.lanes[*place]
    }
}

impl Lane {
    fn add(&mut self, row: &Row, style: Style, vm: Option<Vm>) {
        let text = match (row.text("since"), row.text("until")) {
            (since, until) if until.is_empty() => format!("since {since}"),
            (since, until) => format!("{since} to {until}"),
        };
        self.bars.extend(row.span.map(|span| Bar { span, style, text }));
        self.vms.extend(vm);
    }

    fn mark(&mut self, mark: &Mark, axis: Axis) {
        let slot = (axis.percent(mark.at) / 100.0 * SLOTS) as u32;
        let place = self.marks.entry((mark.shape, slot));
        place.and_modify(|first| first.count += mark.count).or_insert_with(|| mark.clone());
    }
}

fn guest(row: &Row) -> Vm {
    Vm { boot: row.text("boot"), serial: row.text("serial").parse().ok(), name: None }
}

fn service(row: &Row) -> Vm {
    Vm { boot: row.text("boot"), serial: None, name: Some(row.text("service")) }
}

/// The fields that a row has, each after its word.
fn note(row: &Row, fields: &[(&str, &str)]) -> String {
    let values = fields.iter().map(|(word, field)| (word, row.text(field)));
    let parts = values.filter(|(_, value)| !value.is_empty());
    Vec::from_iter(parts.map(|(word, value)| format!("{word} {value}"))).join(", ")
}

fn style(row: &Row) -> Style {
    if row.text("via").is_empty() { Style::Answer } else { Style::Via }
}

/// The lives of the service VMs that the rows name.
fn service_lives(database: &Database, rows: &[Row]) -> Result<Group, Error> {
    const LIVES: &str = "
        select host, boot, name as service, lower(period) as since, upper(period) as until,
            extract(epoch from lower(period)) as _since, extract(epoch from upper(period)) as _until
        from (select distinct * from json_to_recordset($1::json) vm (boot uuid, name text)) wanted
        join audit.images using (boot, name) order by host, name, period";
    let wanted = json!(Vec::from_iter(rows.iter().map(service))).to_string();
    let mut group = Group::new("Service VMs");
    for row in database.rows::<Row>(LIVES, &[Some(&wanted)])? {
        let lane = group.lane(row.text("service"), note(&row, &[("on", "host")]));
        lane.add(&row, Style::Life, Some(service(&row)));
    }
    Ok(group)
}

fn guests(rows: &[Row]) -> Group {
    let mut group = Group::new("Guests");
    // What all rows have in common tells none apart.
    let varies = |field| rows.iter().any(|row| row.text(field) != rows[0].text(field));
    let mut fields = vec![("on", "host"), ("of", "owner"), ("with", "service"), ("via", "via")];
    fields.retain(|(_, field)| ["host", "via"].contains(field) || varies(*field));
    for row in rows {
        group.lane(row.text("guest"), note(row, &fields)).add(row, style(row), Some(guest(row)));
    }
    group
}

/// The lives of the guests that the rows name.
fn guest_lives(database: &Database, rows: &[Row]) -> Result<Group, Error> {
    const LIVES: &str = "
        select host, boot, serial, name as guest, lower(period) as since, upper(period) as until,
            extract(epoch from lower(period)) as _since, extract(epoch from upper(period)) as _until
        from (select distinct * from json_to_recordset($1::json) vm (boot uuid, serial bigint)) wanted
        join audit.vms using (boot, serial) order by period, host";
    let wanted = json!(Vec::from_iter(rows.iter().map(guest))).to_string();
    let mut group = Group::new("Guests");
    for row in database.rows::<Row>(LIVES, &[Some(&wanted)])? {
        let lane = group.lane(row.text("guest"), note(&row, &[("on", "host")]));
        lane.add(&row, Style::Life, Some(guest(&row)));
    }
    Ok(group)
}

fn services(rows: &[Row]) -> Group {
    let mut group = Group::new("Service VMs");
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_cached_key(|row| ["host", "via", "service"].map(|field| row.text(field)));
    for row in rows {
        // Each move has a Mover with a name of its own.
        let is_mover = row.text("service_class").starts_with("mover-");
        let name = if is_mover { "Movers".into() } else { row.text("service") };
        let lane = group.lane(name, note(row, &[("on", "host"), ("via", "via")]));
        lane.add(row, style(row), Some(service(row)));
    }
    group
}

fn moves(rows: &[Row]) -> Group {
    let mut group = Group::new("Moves");
    for row in rows {
        for (end, name) in [("source", "guest"), ("target", "target_guest")] {
            let [host, boot, serial] =
                ["host", "boot", "serial"].map(|field| row.text(&format!("{end}_{field}")));
            if host.is_empty() || end == "source" && row.text("purpose") == "restore" {
                continue;
            }
            let vm = match &*row.text("class") {
                "guest" => Vm { boot, serial: serial.parse().ok(), name: None },
                _ => Vm { boot, serial: None, name: Some(row.text(name)) },
            };
            group.lane(row.text(name), format!("on {host}")).add(row, Style::Answer, Some(vm));
        }
    }
    group
}

fn records(rows: &[Row], axis: Axis) -> Group {
    let mut group = Group::new("Records, by their subject");
    for row in rows {
        let Some((at, _)) = row.span else { continue };
        let [kind, object, detail] = ["kind", "object", "detail"].map(|field| row.text(field));
        let mark = Mark {
            shape: Shape::of_record(&kind, &detail),
            at,
            time: row.text("time"),
            text: format!("{kind} {object} {detail}").trim_end().into(),
            count: row.text("count").parse().unwrap_or(1),
        };
        let lane = match row.text("subject") {
            nobody if nobody.is_empty() => group.lane(row.text("host"), "the host".into()),
            subject => group.lane(subject, note(row, &[("on", "host")])),
        };
        lane.mark(&mark, axis);
    }
    group
}

/// The axis for the rows, and the window in seconds. There is none if no row has a time.
fn frame(database: &Database, report: &Report) -> Result<Option<(Axis, Window)>, Error> {
    #[derive(Deserialize)]
    struct Times {
        window: Window,
        heard: Option<f64>,
        now: f64,
    }
    let spans = report.rows.iter().filter_map(|row| row.span);
    let ends = spans.flat_map(|(since, until)| [since, until.unwrap_or(since)]);
    let Some((first, mut last)) = ends.clone().reduce(f64::min).zip(ends.reduce(f64::max)) else {
        return Ok(None);
    };
    let open = report.rows.iter().filter(|row| matches!(row.span, Some((_, None))));
    let open = Vec::from_iter(open.map(|row| row.text("boot")));
    let [from, to] = report.window.each_ref().map(Option::as_deref);
    let times = database.rows::<Times>(
        "select array[extract(epoch from $1::timestamptz), extract(epoch from $2::timestamptz)] as window,
             extract(epoch from max(last_heard)) as heard, extract(epoch from now()) as now
         from audit.uptimes where boot::text in (select json_array_elements_text($3::json))",
        &[from, to, Some(&json!(open).to_string())],
    )?;
    let Some(&Times { window, heard, now }) = times.first() else { return Ok(None) };
    // A period that goes on is drawn as far as its host was heard, or else through the window.
    last = last.max(heard.unwrap_or(last));
    if let [Some(from), to] = window
        && from >= last
        && !open.is_empty()
    {
        last = to.unwrap_or(now).max(from);
    }
    Ok(Some((Axis::new((first, last), window), window)))
}

impl Chart {
    pub fn of(database: &Database, report: &Report) -> Result<Option<Self>, Error> {
        let Some((axis, window)) = frame(database, report)? else { return Ok(None) };
        let rows = &report.rows[..];
        let mut groups = match report.layout {
            Layout::Exposure => vec![service_lives(database, rows)?, guests(rows)],
            Layout::Services => vec![guest_lives(database, rows)?, services(rows)],
            Layout::Lives => vec![guests(rows)],
            Layout::Moves => vec![moves(rows)],
            Layout::Records => vec![records(rows, axis)],
        };
        let mut lanes = Vec::from_iter(groups.iter_mut().flat_map(|group| &mut group.lanes));
        let mut places = BTreeMap::<Vm, Vec<usize>>::new();
        for (place, lane) in lanes.iter().enumerate() {
            lane.vms.iter().for_each(|vm| places.entry(vm.clone()).or_default().push(place));
        }
        places.values_mut().for_each(Vec::dedup);
        let events = marks::events(database, &Vec::from_iter(places.keys()), axis)?;
        for event in &events {
            let own = places.get(&event.vm).into_iter().flatten();
            own.for_each(|place| lanes[*place].mark(&event.mark, axis));
        }
        Ok(Some(Self { axis, ticks: axis.ticks(database)?, window, groups, events }))
    }
}
