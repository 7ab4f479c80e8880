//! A report as one HTML page that loads nothing and runs nothing. All its text is escaped.

use crate::report::{Report, Row, visible};

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<style>
:root { color-scheme: light dark; font: 14px system-ui, sans-serif }
h1 { font-size: 1.3rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .3rem .6rem; text-align: left; white-space: nowrap; border-bottom: 1px solid #8884 }
.lane { width: 100%; min-width: 20rem }
.bar { height: 1rem; min-width: 3px; border-radius: 2px; background: #d9480f }
.via { opacity: .5 }
.open { background: linear-gradient(to right, #d9480f 85%, transparent) }
</style>
"#;
/// How far a period that goes on reaches past the last event, as a share of the time shown.
const OVERHANG: f64 = 0.1;

fn escape(text: &str) -> String {
    let text = visible(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace('"', "&quot;").replace('\'', "&#39;")
}

impl Report {
    pub fn html(&self) -> String {
        let spans = self.rows.iter().filter_map(|row| row.span);
        let times = || spans.clone().flat_map(|(since, until)| [since, until.unwrap_or(since)]);
        let axis = times().reduce(f64::min).zip(times().reduce(f64::max));
        let axis = axis.map(|(first, last)| (first, (last - first).max(1e-3) * (1.0 + OVERHANG)));

        let title = escape(&self.title);
        let mut page = format!("{HEAD}<title>{title}</title>\n<h1>{title}</h1>\n");
        page += &format!("<p>Rows: {}. Times are in {}.", self.rows.len(), escape(&self.zone));
        if let Some((_, length)) = axis {
            page += &format!(
                " The timeline starts with the first row and is {length:.1} s wide. A bar that fades \
                 has not ended; a pale one is exposure through another VM."
            );
        }
        for gap in &self.gaps {
            page += &format!("\n<p><strong>Warning:</strong> {}.", escape(gap));
        }
        // The bars come after the columns that name the row, so that both are in view.
        let (names, details) = self.columns.split_at(2);
        let cells = |tag: &str, text: &dyn Fn(&str) -> String, lane: Option<String>| {
            let cells = |columns: &[&str]| -> String {
                columns.iter().map(|column| format!("<{tag}>{}", escape(&text(column)))).collect()
            };
            let lane = lane.map(|lane| format!("<{tag} class=\"lane\">{lane}")).unwrap_or_default();
            format!("<tr>{}{lane}{}\n", cells(names), cells(details))
        };
        page += "\n<table>\n";
        page += &cells("th", &|column| column.replace('_', " "), axis.map(|_| "timeline".into()));
        for row in &self.rows {
            page += &cells("td", &|column| row.text(column), axis.map(|axis| bar(row, axis)));
        }
        page + "</table>\n</html>\n"
    }
}

fn bar(row: &Row, (start, length): (f64, f64)) -> String {
    let Some((since, until)) = row.span else { return String::new() };
    let percent = |time: f64| (time - start) / length * 100.0;
    let (left, right) = (percent(since), until.map_or(100.0, percent));
    let open = if until.is_none() { " open" } else { "" };
    let via = if row.text("via").is_empty() { "" } else { " via" };
    format!(
        "<div class=\"bar{open}{via}\" style=\"margin-left:{left:.2}%;width:{:.2}%\"></div>",
        right - left
    )
}
