//! Draws the paper's Figures 9 to 13 from the results: means, with 95% confidence intervals.

use std::error::Error;
use std::path::Path;

use plotters::coord::Shift;
use plotters::prelude::*;

use crate::results::Row;

const FONT: &str = "sans-serif";
const COLOURS: [RGBColor; 6] = [
    RGBColor(0x99, 0x99, 0x99),
    RGBColor(0xcc, 0xcc, 0xcc),
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0xd5, 0x5e, 0x00),
];
const SIDES: [&str; 3] = ["Dom0 (PVH)", "Dom0 (PV)", "Xoar"];
/// Student's t for 95%, by degrees of freedom from 1. The last errs on the wide side for more.
const STUDENT: [f64; 10] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];

/// Groups of bars. Each group has the runs of each series, which may be none.
struct Panel<'a> {
    unit: &'a str,
    series: Vec<&'a str>,
    groups: Vec<(String, Vec<&'a [f64]>)>,
}

/// The mean, and half the width of its interval.
fn interval(runs: &[f64]) -> (f64, f64) {
    let count = runs.len() as f64;
    let mean = runs.iter().sum::<f64>() / count;
    let Some(freedom) = runs.len().checked_sub(2) else { return (mean, 0.0) };
    let variance = runs.iter().map(|run| (run - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (mean, STUDENT[freedom.min(STUDENT.len() - 1)] * (variance / count).sqrt())
}

pub fn draw(rows: &[Row], folder: &Path) {
    let find = |name: &str| rows.iter().find(|row| row.name == name);
    let xoar = |name: String| find(&name).map_or(&[][..], |row| &row.xoar);
    let named = |prefixes: &'static [&str]| {
        let groups =
            rows.iter().filter(|row| prefixes.iter().any(|prefix| row.name.starts_with(prefix)));
        let label = |row: &Row| row.name.split_once('-').unwrap_or_default().1.to_owned();
        groups.map(|row| (label(row), sides(row))).collect()
    };
    let compared = |unit, groups| Panel { unit, series: SIDES.into(), groups };
    let restarted = |unit, groups| {
        let restarts = ["Restarts, 10 s", "Restarts, 5 s", "Restarts, 1 s"];
        Panel { unit, series: [SIDES, restarts].concat(), groups }
    };
    let with_restarts = |label: &str, row: &str, detail: &str| {
        let mut runs = sides(find(&format!("{row}{detail}"))?);
        runs.extend([10, 5, 1].map(|seconds| xoar(format!("{row}-restart-{seconds}s{detail}"))));
        Some((label.to_owned(), runs))
    };
    let by_interval = (1..=10).filter_map(|seconds| {
        let fast = find(&format!("wget-restart-{seconds}s"))?;
        let slow = xoar(format!("{}-slow", fast.name));
        Some((format!("every {seconds} s"), vec![&fast.stock[..], slow, &fast.xoar]))
    });
    let series = vec!["No restarts", "Slow", "Fast"];
    let wget_restarts = Panel { unit: "MiB/s", series, groups: by_interval.collect() };
    let builds =
        [with_restarts("local", "kernel-build", ""), with_restarts("NFS", "kernel-build-nfs", "")];
    let apache = [
        ("requests/s", "throughput", ""),
        ("ms", "latency", "-latency"),
        ("KiB/s", "transfer rate", "-transfer"),
    ]
    .map(|(unit, label, detail)| {
        restarted(unit, Vec::from_iter(with_restarts(label, "ab", detail)))
    });

    for (number, title, panels) in [
        (
            9,
            "Postmark, files x transactions x subdirectories",
            vec![compared("transactions/s", named(&["postmark-"]))],
        ),
        (
            10,
            "wget, to /dev/null and to disk",
            vec![compared("MiB/s", named(&["wget-null", "wget-disk"]))],
        ),
        (11, "wget while NetBack restarts", vec![wget_restarts]),
        (
            12,
            "Compiling Linux (lower is better)",
            vec![restarted("s", builds.into_iter().flatten().collect())],
        ),
        (13, "Apache Benchmark", apache.into()),
    ] {
        if panels.iter().all(|panel| !panel.groups.is_empty()) {
            let file = folder.join(format!("figure-{number}.svg"));
            let drawn = figure(&file, &format!("Figure {number}: {title}"), &panels);
            drawn.unwrap_or_else(|error| panic!("cannot draw {}: {error}", file.display()));
        }
    }
}

fn sides(row: &Row) -> Vec<&[f64]> {
    vec![&row.stock, &row.stock_pv, &row.xoar]
}

fn figure(file: &Path, title: &str, panels: &[Panel]) -> Result<(), Box<dyn Error>> {
    let page = SVGBackend::new(file, (900, 480)).into_drawing_area();
    page.fill(&WHITE)?;
    let (legend, body) = page.titled(title, (FONT, 22))?.split_vertically(36);
    let shown = |index: &usize| panels[0].groups.iter().any(|(_, runs)| !runs[*index].is_empty());
    for (x, index) in (70..).step_by(135).zip((0..panels[0].series.len()).filter(shown)) {
        legend.draw(&Rectangle::new([(x, 14), (x + 14, 28)], COLOURS[index].filled()))?;
        legend.draw(&Text::new(panels[0].series[index], (x + 20, 16), (FONT, 16)))?;
    }
    for (area, panel) in body.split_evenly((1, panels.len())).iter().zip(panels) {
        bars(area, panel)?;
    }
    Ok(page.present()?)
}

fn bars(area: &DrawingArea<SVGBackend, Shift>, panel: &Panel) -> Result<(), Box<dyn Error>> {
    let mut bars = Vec::new();
    for (group, (_, runs)) in panel.groups.iter().enumerate() {
        let measured = Vec::from_iter(runs.iter().enumerate().filter(|(_, runs)| !runs.is_empty()));
        let width = 0.8 / measured.len() as f64;
        for (place, (series, runs)) in measured.into_iter().enumerate() {
            let left = group as f64 - 0.4 + place as f64 * width;
            bars.push((left, left + width, interval(runs), COLOURS[series]));
        }
    }
    let top = bars.iter().map(|(_, _, (mean, error), _)| mean + error).fold(1e-9, f64::max);
    let count = panel.groups.len();
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(30)
        .y_label_area_size(64)
        .build_cartesian_2d(-0.5..count as f64 - 0.5, 0.0..top * 1.05)?;
    // The axis has a mark at each whole number, and perhaps between them.
    let label = |x: &f64| {
        let group = panel.groups.get(x.round() as usize).filter(|_| (x - x.round()).abs() < 1e-6);
        group.map_or(String::new(), |(label, _)| label.clone())
    };
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().max_light_lines(0).label_style((FONT, 15)).y_desc(panel.unit);
    mesh.x_labels(count + 1).x_label_formatter(&label).draw()?;
    for (left, right, (mean, error), colour) in bars {
        chart.draw_series([Rectangle::new([(left, 0.0), (right, mean)], colour.filled())])?;
        let (low, high) = ((mean - error).max(0.0), mean + error);
        chart.draw_series([ErrorBar::new_vertical(
            (left + right) / 2.0,
            low,
            mean,
            high,
            BLACK,
            8,
        )])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_runs_have_students_interval_and_one_has_none() {
        let (mean, error) = interval(&[9.0, 10.0, 11.0]);
        assert!(mean == 10.0 && (error - 2.484).abs() < 1e-3);
        assert_eq!(interval(&[7.0]), (7.0, 0.0));
    }

    #[test]
    fn a_figure_is_drawn_when_it_has_rows() {
        let folder = tempfile::tempdir().unwrap();
        let row = Row { name: "postmark-5x<7".into(), xoar: vec![1.0, 2.0], ..Row::default() };
        draw(&[row], folder.path());
        let svg = std::fs::read_to_string(folder.path().join("figure-9.svg")).unwrap();
        assert!(svg.contains("5x&lt;7") && svg.contains("Xoar") && !svg.contains("Dom0"));
        assert!(!folder.path().join("figure-10.svg").exists());
    }
}
