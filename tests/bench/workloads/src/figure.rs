//! The figures that workloads give, and who takes them.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Better {
    Lower,
    Higher,
}

/// One run of one row of the results.
#[derive(Debug)]
pub struct Figure {
    pub name: String,
    pub unit: &'static str,
    pub better: Better,
    pub value: f64,
    /// How much was done since the last figure that has this, and of what.
    pub work: Option<(f64, &'static str)>,
}

impl Figure {
    pub fn rate(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { name: name.into(), unit, better: Better::Higher, value, work: None }
    }

    pub fn cost(name: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self { better: Better::Lower, ..Self::rate(name, value, unit) }
    }

    pub(crate) fn doing(self, amount: f64, of: &'static str) -> Self {
        Self { work: Some((amount, of)), ..self }
    }
}

/// Takes the figures, and is told when the measured part of a workload runs.
pub trait Recorder {
    fn record(&mut self, figure: Figure);

    fn measuring(&mut self, _on: bool) {}
}

impl Recorder for Vec<Figure> {
    fn record(&mut self, figure: Figure) {
        self.push(figure);
    }
}

/// The first word after `label` in a program's report.
#[track_caller]
pub fn number_after(report: &str, label: &str) -> f64 {
    let word = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {label:?} in:\n{report}"))
}

pub fn median(runs: &[f64]) -> f64 {
    let mut runs = runs.to_vec();
    runs.sort_by(f64::total_cmp);
    (runs[(runs.len() - 1) / 2] + runs[runs.len() / 2]) / 2.0
}
