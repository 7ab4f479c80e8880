//! The table of the `cost-` rows: how well each repeats, and which domains it is spent in.

use std::fmt::Write;

use super::model::Breakdown;
use crate::goals::short;
use crate::results::{Row, Side};

/// The most that a row's dearest run may cost above its cheapest, in percent.
const TOLERANCE: f64 = 3.0;
/// Domains with a smaller share, in percent, are only in `results.json`.
const SMALLEST_SHARE: f64 = 0.5;

/// A Markdown table with a line for each row and side, which shows its median run.
pub fn report(rows: &[Row]) -> String {
    let mut table = String::new();
    for Row { name, breakdown, .. } in rows {
        for (side, runs) in breakdown {
            let Some(median) = Breakdown::median(runs) else { continue };
            let Breakdown { host, wall_seconds, .. } = median;
            let [cost, exits, wall] = [host.cost(), host.exits, wall_seconds * 1000.0].map(short);
            // The other rows are compared with other work on the same host.
            let is_baseline = !name.starts_with("cost-") && *side != Side::Xoar;
            let side = if is_baseline { "Its baseline" } else { side.title() };
            let (spread, shares) = (spread(runs), shares(median));
            let _ = writeln!(
                table,
                "| `{name}` | {side} | {cost} | {spread} | {exits} | {wall} | {shares} |"
            );
        }
    }
    if table.is_empty() {
        return table;
    }
    let head = "| Row | Side | Cost | Spread | Exits | Wall time, ms | Shares of the cost |";
    format!("\n{head}\n{}|\n{table}", "|---".repeat(7))
}

fn spread(runs: &[Breakdown]) -> String {
    let costs = || runs.iter().map(|run| run.host.cost());
    let percent = 100.0 * (costs().fold(0.0, f64::max) / costs().fold(f64::MAX, f64::min) - 1.0);
    match runs.len() {
        1 => "one run".into(),
        count if percent > TOLERANCE => format!("**{percent:.1}%** in {count} runs"),
        count => format!("{percent:.1}% in {count} runs"),
    }
}

fn shares(Breakdown { host, domains, .. }: &Breakdown) -> String {
    let shares = domains.iter().map(|(name, usage)| (name, 100.0 * usage.cost() / host.cost()));
    let mut shares = Vec::from_iter(shares.filter(|(_, share)| *share >= SMALLEST_SHARE));
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    Vec::from_iter(shares.iter().map(|(name, share)| format!("{name} {share:.0}%"))).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cost::model::Usage;

    fn table(instructions: &[f64]) -> String {
        let run = |&instructions: &f64| {
            let guest = Usage { instructions: 2000.0, exits: 1.0 };
            let netback = Usage { instructions: instructions - 2010.0, exits: 1.0 };
            let domains = [("guest".into(), guest), ("netback".into(), netback)].into();
            Breakdown::new(Usage { instructions, exits: 2.0 }, 0.25, domains)
        };
        let breakdown = [(Side::Xoar, instructions.iter().map(run).collect())].into();
        report(&[Row { name: "cost-ab".into(), breakdown, ..Row::default() }])
    }

    #[test]
    fn a_line_shows_the_median_run_and_its_largest_domains_first() {
        let line =
            "| `cost-ab` | Xoar | 10100 | 2.0% in 3 runs | 2.00 | 250 | netback 70%, guest 30% |";
        assert_eq!(table(&[8200.0, 8000.0, 8100.0]).lines().last(), Some(line));
    }

    #[test]
    fn a_row_that_does_not_repeat_is_marked_and_one_run_claims_nothing() {
        assert!(table(&[8000.0, 8310.0]).contains("| **3.1%** in 2 runs |"));
        assert!(table(&[8000.0]).contains("| one run |"));
    }
}
