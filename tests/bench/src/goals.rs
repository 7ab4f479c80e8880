//! What each row is to reach, and the table of where it stands.

use std::fmt::Write;

use workloads::median;

use crate::results::Row;

/// The bounds are for Xoar's median over the baseline's, except in `Under`.
#[derive(Clone, Copy)]
enum Goal {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
    /// The ratio is this close to 1.
    Within(f64),
}
use Goal::*;

/// The paper loses 8% with a restart every 10 s and 58% with one every second.
const GOALS: &[(&str, Goal)] = &[
    ("cost-wget-null", AtMost(0.8)),
    ("cost-wget-disk", AtMost(0.8)),
    ("cost-ab", AtMost(0.9)),
    ("cost-postmark", AtMost(1.0)),
    ("cost-kernel-build", AtMost(1.0)),
    ("cost-kernel-build-nfs", AtMost(1.0)),
    ("cost-create-linux-first", AtMost(0.5)),
    ("cost-create-linux", AtMost(1.0 / 3.0)),
    ("pool-import", AtMost(1.0 / 0.7)),
    ("pool-export", AtMost(1.0 / 0.7)),
    ("pool-thin-first-write", AtMost(1.0 / 0.9)),
    ("pool-thin-write", AtMost(1.0 / 0.9)),
    ("pool-thin-read", AtMost(1.0 / 0.9)),
    ("pool-thin-random-write", AtMost(1.0 / 0.9)),
    ("pool-thin-random-read", AtMost(1.0 / 0.9)),
    ("pool-beside-import", AtLeast(0.5)),
    ("pool-beside-export", AtLeast(0.5)),
    ("pool-beside-snapshot", AtLeast(0.5)),
    ("pool-beside-clone", AtLeast(0.5)),
    ("pool-beside-backup", AtLeast(0.5)),
    ("pool-beside-recover", AtLeast(0.5)),
    ("pool-beside-reserve", AtLeast(0.5)),
    ("pool-beside-delete", AtLeast(0.5)),
    ("pool-snapshot-4g", AtMost(2.0)),
    ("manifest-address", AtMost(1.0 / 0.97)),
    ("manifest-name", AtMost(1.0 / 0.8)),
    ("private-ssh-copy", AtMost(1.06)),
    ("tx-postmark", AtMost(1.0 / 0.9)),
    ("tx-postmark-used", AtMost(1.0 / 0.9)),
    ("migrate-downtime", AtMost(1.0)),
    ("migrate-to-save", AtMost(0.1)),
    ("spare", AtMost(1.0 / 20.0)),
    ("spare-instructions", AtMost(1.0 / 20.0)),
    ("postmark", AtLeast(0.98)),
    ("wget-null", AtLeast(0.99)),
    ("wget-disk", AtLeast(1.0)),
    ("ab", AtLeast(0.98)),
    ("kernel-build", AtMost(1.01)),
    ("kernel-build-nfs", AtMost(1.01)),
    ("rollback-wget-cost", AtMost(1.0 / 0.95)),
    ("rollback-wget", AtLeast(0.95)),
    ("rollback-wget-gap", Under(20.0)),
    ("wget-restart-10s", AtLeast(0.92)),
    ("wget-restart-10s-slow", AtLeast(0.92)),
    ("wget-restart-5s", AtLeast(0.42)),
    ("wget-restart-5s-slow", AtLeast(0.42)),
    ("wget-restart-1s", AtLeast(0.42)),
    ("wget-restart-1s-slow", AtLeast(0.42)),
    ("ab-restart-10s", AtLeast(0.92)),
    ("ab-restart-10s-slow", AtLeast(0.92)),
    ("ab-restart-5s", AtLeast(0.42)),
    ("ab-restart-5s-slow", AtLeast(0.42)),
    ("ab-restart-1s", AtLeast(0.42)),
    ("ab-restart-1s-slow", AtLeast(0.42)),
    ("create-linux", AtMost(1.0 / 3.0)),
    ("create-linux-first", AtMost(0.5)),
    ("create-unikernel", AtMost(0.2)),
    ("create-100th", AtMost(1.2)),
    ("xenstore-read", AtMost(2.0)),
    ("host-boot", AtMost(1.0)),
    ("memory", Under(256.0)),
    ("share-cap", Within(0.1)),
    ("share-rate", Within(0.1)),
    ("share-xenstore-io", AtLeast(0.4)),
    ("share-xenstore-wget", AtLeast(0.4)),
    ("share-disk-io", AtLeast(0.4)),
    ("share-disk-wget", AtLeast(0.4)),
    ("share-packets-io", AtLeast(0.4)),
    ("share-packets-wget", AtLeast(0.4)),
    ("share-console-io", AtLeast(0.4)),
    ("share-console-wget", AtLeast(0.4)),
];

/// A Markdown table of the rows that have a goal and both sides.
pub fn report(rows: &[Row]) -> String {
    let mut table = String::new();
    for &(name, goal) in GOALS {
        let whole = |row: &&Row| row.name == name && !row.xoar.is_empty() && !row.stock.is_empty();
        let Some(row) = rows.iter().find(whole) else { continue };
        let (xoar, stock) = (median(&row.xoar), median(&row.stock));
        let ratio = xoar / stock;
        let (met, goal) = match goal {
            AtLeast(bound) => (ratio >= bound, format!("at least {bound:.2}")),
            AtMost(bound) => (ratio <= bound, format!("at most {bound:.2}")),
            Within(bound) => ((ratio - 1.0).abs() <= bound, format!("within {bound:.2} of 1")),
            Under(bound) => (xoar < bound, format!("under {bound} {}", row.unit)),
        };
        let pv = if row.stock_pv.is_empty() { String::new() } else { short(median(&row.stock_pv)) };
        let [xoar, stock] = [xoar, stock].map(short);
        let (unit, met) = (&row.unit, if met { "yes" } else { "**no**" });
        let _ = writeln!(
            table,
            "| `{name}` | {unit} | {xoar} | {stock} | {pv} | {ratio:.2} | {goal} | {met} |"
        );
    }
    if table.is_empty() {
        return table;
    }
    let head = "| Row | Unit | Xoar | Stock | PV dom0 | Xoar / stock | Goal | Met |";
    format!("\n{head}\n{}|\n{table}", "|---".repeat(8))
}

/// With three significant digits, or all of a whole number's.
pub fn short(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_goal_is_met_on_its_own_side_only() {
        let met = |name: &str, xoar: f64| {
            let row =
                Row { name: name.into(), xoar: vec![xoar], stock: vec![100.0], ..Row::default() };
            report(&[row]).contains("| yes |")
        };
        assert!(met("postmark", 98.0) && !met("postmark", 97.0));
        assert!(met("xenstore-read", 200.0) && !met("xenstore-read", 201.0));
        assert!(met("memory", 255.0) && !met("memory", 256.0));
        assert!(met("share-cap", 91.0) && !met("share-cap", 89.0) && !met("share-cap", 111.0));
    }
}
