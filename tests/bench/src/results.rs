//! `out/bench/results.json`. New runs replace those of their row and side, and leave the others.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use workloads::{Better, Figure, Recorder, median};

use crate::cost::model::Breakdown;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Xoar,
    /// With a PVH dom0, or whatever else a row is compared with.
    Stock,
    StockPv,
}

impl Side {
    pub fn title(self) -> &'static str {
        match self {
            Self::Xoar => "Xoar",
            Self::Stock => "PVH dom0",
            Self::StockPv => "PV dom0",
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub name: String,
    pub unit: String,
    pub higher_is_better: bool,
    pub xoar: Vec<f64>,
    pub stock: Vec<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stock_pv: Vec<f64>,
    /// The piece of work that the counts are for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub counts_per: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub counts: BTreeMap<Side, Counts>,
    /// What each run of a `cost-` row is made of.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub breakdown: BTreeMap<Side, Vec<Breakdown>>,
}

impl Row {
    fn runs(&mut self, side: Side) -> &mut Vec<f64> {
        match side {
            Side::Xoar => &mut self.xoar,
            Side::Stock => &mut self.stock,
            Side::StockPv => &mut self.stock_pv,
        }
    }
}

pub type Counts = BTreeMap<String, f64>;

pub struct Results {
    rows: Vec<Row>,
    /// What has runs of this program.
    renewed: BTreeSet<(String, Side)>,
}

pub fn folder() -> PathBuf {
    system_harness::repository("out/bench")
}

fn saved_rows() -> Vec<Row> {
    let saved = fs::read(folder().join("results.json")).ok();
    saved.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default()
}

impl Results {
    pub fn open() -> Self {
        fs::create_dir_all(folder()).expect("creating out/bench");
        Self { rows: saved_rows(), renewed: BTreeSet::new() }
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// Prints and saves one figure's runs. `stock` is empty where stock Xen has no counterpart.
    pub fn record(&mut self, name: &str, unit: &str, better: Better, xoar: &[f64], stock: &[f64]) {
        let beside =
            if stock.is_empty() { String::new() } else { format!("; stock {:.2}", median(stock)) };
        println!("{name}: {:.2} {unit} (median of {}){beside}", median(xoar), xoar.len());
        self.edit(name, unit, better, |row| (row.xoar, row.stock) = (xoar.into(), stock.into()));
    }

    /// Prints and saves one more run.
    pub fn add(&mut self, side: Side, Figure { name, unit, better, value, .. }: Figure) {
        println!("{name} ({side:?}): {value:.2} {unit}");
        self.renew(&name, side);
        self.edit(&name, unit, better, |row| row.runs(side).push(value));
    }

    /// Prints and saves one more run of a cost, which is that of one `per`.
    pub fn add_cost(&mut self, side: Side, name: &str, per: &str, breakdown: Breakdown) {
        let (cost, unit) = (breakdown.host.cost(), format!("instructions/{per}"));
        println!("{name} ({side:?}): {cost:.0} {unit}");
        self.renew(name, side);
        self.edit(name, &unit, Better::Lower, |row| {
            row.runs(side).push(cost);
            row.breakdown.entry(side).or_default().push(breakdown);
        });
    }

    /// Forgets the runs that an earlier program made of a row and side.
    fn renew(&mut self, name: &str, side: Side) {
        if self.renewed.insert((name.into(), side))
            && let Some(row) = self.rows.iter_mut().find(|row| row.name == name)
        {
            row.runs(side).clear();
            row.breakdown.remove(&side);
        }
    }

    pub fn add_counts(&mut self, side: Side, figure: &Figure, per: &str, counts: Counts) {
        println!("{} ({side:?}), for each {per}: {counts:.1?}", figure.name);
        self.edit(&figure.name, figure.unit, figure.better, |row| {
            row.counts_per = per.into();
            row.counts.insert(side, counts);
        });
    }

    pub fn of(&mut self, side: Side) -> impl Recorder {
        OneSide(self, side)
    }

    fn edit(&mut self, name: &str, unit: &str, better: Better, change: impl FnOnce(&mut Row)) {
        let index = self.rows.iter().position(|row| row.name == name).unwrap_or_else(|| {
            self.rows.push(Row { name: name.into(), ..Row::default() });
            self.rows.len() - 1
        });
        let row = &mut self.rows[index];
        (row.unit, row.higher_is_better) = (unit.into(), better == Better::Higher);
        change(row);
        // Another benchmark may have saved rows of its own meanwhile.
        let lock = fs::File::open(folder()).expect("opening out/bench");
        lock.lock().expect("locking out/bench");
        let mut rows = saved_rows();
        match rows.iter_mut().find(|saved| saved.name == name) {
            Some(saved) => *saved = row.clone(),
            None => rows.push(row.clone()),
        }
        let text = serde_json::to_string_pretty(&rows).expect("JSON") + "\n";
        let draft = folder().join("results.new");
        let saved =
            fs::write(&draft, text).and_then(|()| fs::rename(&draft, draft.with_extension("json")));
        saved.expect("writing results.json");
    }
}

struct OneSide<'a>(&'a mut Results, Side);

impl Recorder for OneSide<'_> {
    fn record(&mut self, figure: Figure) {
        self.0.add(self.1, figure);
    }
}
