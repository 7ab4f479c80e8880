//! `out/bench/results.json`. A new figure replaces the one of its name and leaves the others.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

pub struct Results {
    file: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Better {
    Lower,
    Higher,
}

impl Results {
    pub fn open() -> Self {
        let folder = system_tests::repository("out/bench");
        fs::create_dir_all(&folder).expect("creating out/bench");
        Self { file: folder.join("results.json") }
    }

    /// Prints and saves one figure's runs. `stock` is empty where stock Xen has no counterpart.
    pub fn record(&mut self, name: &str, unit: &str, better: Better, xoar: &[f64], stock: &[f64]) {
        let beside =
            if stock.is_empty() { String::new() } else { format!("; stock {:.2}", median(stock)) };
        println!("{name}: {:.2} {unit} (median of {}){beside}", median(xoar), xoar.len());

        let saved = fs::read(&self.file).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let mut all: Vec<Value> = saved.unwrap_or_default();
        all.retain(|figure| figure["name"] != name);
        let higher = better == Better::Higher;
        all.push(json!({"name": name, "unit": unit, "higher_is_better": higher, "xoar": xoar, "stock": stock}));
        fs::write(&self.file, format!("{:#}\n", Value::from(all))).expect("writing results.json");
    }
}

pub fn median(runs: &[f64]) -> f64 {
    let mut runs = runs.to_vec();
    runs.sort_by(f64::total_cmp);
    (runs[(runs.len() - 1) / 2] + runs[runs.len() / 2]) / 2.0
}
