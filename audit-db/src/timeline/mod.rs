//! A report as one HTML page that loads nothing and runs nothing. All its text is escaped, and only
//! numbers go into its styles.

mod axis;
mod chart;
mod marks;

use std::collections::{BTreeMap, BTreeSet};

use chart::{Bar, Chart, Lane, Style};
use marks::{Event, Mark, Shape};

use crate::report::{Report, visible};
use crate::{Database, Error};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
"#;
/// A cell with more characters than a time may take several lines.
const LONG: usize = 36;

fn escape(text: &str) -> String {
    let text = visible(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace('"', "&quot;").replace('\'', "&#39;")
}

/// `database` must be in the zone of the report.
pub fn page(database: &Database, report: &Report) -> Result<String, Error> {
    let (title, style) = (escape(&report.title), include_str!("page.css"));
    let mut page =
        format!("{HEAD}<style>\n{style}</style>\n<title>{title}</title>\n<h1>{title}</h1>\n<dl>\n");
    let now = database.texts("select to_json(date_trunc('second', now())) #>> '{}'", &[])?.concat();
    let facts = [
        ("Window", &*report.when),
        ("Hosts", report.host.as_deref().unwrap_or("all")),
        ("Times", &format!("in {}, by the database's clock", report.zone)),
        ("Asked", &now),
    ];
    for (term, fact) in facts {
        page += &format!("<dt>{term}<dd>{}\n", escape(fact));
    }
    page += "</dl>\n";
    for gap in &report.gaps {
        page += &format!("<p class=\"warning\"><strong>Warning:</strong> {}.\n", escape(gap));
    }
    let chart = Chart::of(database, report)?;
    page.extend(chart.as_ref().map(timeline));
    let count = report.rows.len();
    page += &format!("<h2>Answer: {count} row{}</h2>\n", if count == 1 { "" } else { "s" });
    let rows = report.rows.iter().map(|row| report.columns.iter().map(|it| row.text(it)).collect());
    page += &list(report.columns, rows.collect());
    if let Some(Chart { events, .. }) = chart.filter(|chart| !chart.events.is_empty()) {
        page += "<h2>Marks</h2>\n";
        page += &list(&["time", "host", "VM", "event"], summary(&events));
    }
    Ok(page + "</html>\n")
}

fn list(columns: &[&str], rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        return "<p>The log has nothing that matches.\n".into();
    }
    let heading =
        |name: &&str| format!("<th>{}{}", name[..1].to_uppercase(), name[1..].replace('_', " "));
    let cell = |text: &String| {
        let class = if text.chars().count() > LONG { " class=\"long\"" } else { "" };
        format!("<td{class}>{}", escape(text))
    };
    let head = String::from_iter(columns.iter().map(heading));
    let rows = rows.iter().map(|row| format!("<tr>{}\n", String::from_iter(row.iter().map(cell))));
    let rows = String::from_iter(rows);
    format!("<div class=\"list\"><table>\n<thead><tr>{head}\n<tbody>\n{rows}</table></div>\n")
}

/// A row for each event, since paper shows no tooltips. A VM's restarts have one between them.
fn summary(events: &[Event]) -> Vec<Vec<String>> {
    let mut restarts = BTreeMap::<_, u64>::new();
    for event in events.iter().filter(|event| event.mark.shape == Shape::Restart) {
        *restarts.entry((&event.host, &event.subject)).or_default() += event.mark.count;
    }
    let rows = events.iter().filter_map(|Event { host, subject, mark, .. }| {
        let text = match mark.shape {
            Shape::Restart => match restarts.remove(&(host, subject))? {
                1 => "restarted once".into(),
                count => format!("restarted {count} times from here to the end of the axis"),
            },
            _ => mark.text.clone(),
        };
        Some(vec![mark.time.clone(), host.clone(), subject.clone(), text])
    });
    rows.collect()
}

fn timeline(chart: &Chart) -> String {
    let mut html = format!(
        "<h2>Timeline</h2>\n<table class=\"chart\" style=\"--grid:{}\">\n<thead><tr><th><th>",
        grid(chart)
    );
    for tick in &chart.ticks {
        let (left, label) = (chart.axis.percent(tick.at), escape(&tick.label));
        let above = escape(tick.above.as_deref().unwrap_or_default());
        html += &format!(
            "<span class=\"tick\" style=\"left:{left:.2}%\"><small>{above}</small>{label}</span>"
        );
    }
    for group in chart.groups.iter().filter(|group| !group.lanes.is_empty()) {
        html += &format!("\n<tbody><tr><th>{}<td class=\"lane\">\n", group.heading);
        for Lane { name, note, bars, marks, .. } in &group.lanes {
            html += &format!(
                "<tr><td>{} <small>{}</small><td class=\"lane\">",
                escape(name),
                escape(note)
            );
            html.extend(bars.iter().map(|it| bar(chart, it)));
            html.extend(stack(marks).map(|(it, level)| mark(chart, it, level)));
            html += "\n";
        }
    }
    html + "</table>\n" + &legend(chart)
}

/// The background of every lane: the window's ends, the ticks' lines, and the window.
fn grid(Chart { axis, ticks, window, .. }: &Chart) -> String {
    let line = |time: f64, colour: &str, width: u8| {
        let left = axis.percent(time);
        format!("linear-gradient(var(--{colour}) 0 0) {left:.2}% 0/{width}px 100% no-repeat")
    };
    let edges = window.iter().flatten().filter(|edge| axis.has(**edge));
    let mut layers = Vec::from_iter(edges.map(|edge| line(*edge, "edge", 2)));
    layers.extend(ticks.iter().map(|tick| line(tick.at, "rule", 1)));
    if *window != [None; 2] {
        let from = axis.percent(window[0].unwrap_or(axis.start));
        let to = axis.percent(window[1].unwrap_or(axis.end));
        layers.push(format!(
            "linear-gradient(to right,#0000 {from:.2}%,var(--window) 0 {to:.2}%,#0000 0)"
        ));
    }
    layers.join(",")
}

fn bar(Chart { axis, .. }: &Chart, Bar { span: (since, until), style, text }: &Bar) -> String {
    if *since > axis.end || until.is_some_and(|until| until < axis.start) {
        return String::new();
    }
    let classes = [
        ("bar", *style != Style::Life),
        ("life", *style == Style::Life),
        ("open", until.is_none()),
        ("via", *style == Style::Via),
        ("before", *since < axis.start),
        ("after", until.is_some_and(|until| until > axis.end)),
    ];
    let classes = Vec::from_iter(classes.iter().filter(|it| it.1).map(|it| it.0)).join(" ");
    let left = axis.percent(*since);
    let width = axis.percent(until.unwrap_or(axis.end)) - left;
    let text = escape(text);
    format!(
        "<div class=\"{classes}\" style=\"left:{left:.2}%;width:{width:.2}%\" title=\"{text}\"></div>"
    )
}

fn sign(shape: Shape, attributes: &str) -> String {
    let class = if shape == Shape::Restart { "mark restart" } else { "mark" };
    format!("<i class=\"{class}\"{attributes}>{}</i>", shape.look().0)
}

/// Gives signs of different shapes that would cover each other different levels. A lesser one that
/// is in another's way is left out.
fn stack(marks: &BTreeMap<(Shape, u32), Mark>) -> impl Iterator<Item = (&Mark, usize)> {
    let near = |slot: u32| {
        let signs =
            marks.keys().filter(move |it| it.0 != Shape::Restart && it.1.abs_diff(slot) <= 2);
        BTreeSet::from_iter(signs.map(|it| it.0))
    };
    marks.iter().filter_map(move |(&(shape, slot), mark)| {
        let level = near(slot).range(..shape).count();
        (level == 0 || shape < Shape::Start).then_some((mark, level))
    })
}

fn mark(chart: &Chart, Mark { shape, at, time, text, count }: &Mark, level: usize) -> String {
    let shift = ["", ";margin-top:-.65rem", ";margin-top:.65rem"][level % 3];
    let more = if *count > 1 { format!(", {count} in all here") } else { String::new() };
    let (left, text) = (chart.axis.percent(*at), escape(&format!("{time} {text}{more}")));
    sign(*shape, &format!(" style=\"left:{left:.2}%{shift}\" title=\"{text}\""))
}

/// Explains what this chart has, and no more.
fn legend(chart: &Chart) -> String {
    let Chart { axis, window, groups, .. } = chart;
    let lanes = || groups.iter().flat_map(|group| &group.lanes);
    let any = |test: &dyn Fn(&Bar) -> bool| lanes().flat_map(|lane| &lane.bars).any(test);
    let window_words = match window.iter().flatten().all(|edge| axis.has(*edge)) {
        true => "the window that was asked about",
        false => "the window that was asked about, which goes beyond the axis",
    };
    let is_cut = |bar: &Bar| bar.span.0 < axis.start || bar.span.1.is_some_and(|it| it > axis.end);
    let swatches = [
        ("window", window_words, window[0] != window[1]),
        (
            "window instant",
            "the moment that was asked about",
            window[0].is_some() && window[0] == window[1],
        ),
        ("bar", "a row of the answer", any(&|bar| bar.style == Style::Answer)),
        ("bar via", "through another VM", any(&|bar| bar.style == Style::Via)),
        ("life", "the VM existed", any(&|bar| bar.style == Style::Life)),
        ("bar open", "has not ended", any(&|bar| bar.span.1.is_none())),
        ("bar before after", "goes beyond the axis", any(&is_cut)),
    ];
    let swatches = swatches.iter().filter(|it| it.2);
    let swatches = swatches.map(|(class, words, _)| (format!("<i class=\"{class}\"></i>"), *words));
    let shapes =
        BTreeSet::from_iter(lanes().flat_map(|lane| lane.marks.values()).map(|it| it.shape));
    let entries = swatches.chain(shapes.into_iter().map(|shape| (sign(shape, ""), shape.look().1)));
    let entries =
        String::from_iter(entries.map(|(sign, words)| format!("<span>{sign}{words}</span>")));
    format!("<p class=\"legend\">{entries}\n")
}
