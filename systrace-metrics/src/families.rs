//! The metrics of one scrape.

use std::collections::BTreeMap;

use anyhow::Result;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

const NAMESPACE: &str = "systrace";
const MAX_LABEL_CHARS: usize = 100;

/// The labels that say where a job runs. Prometheus gives a target the first three without `job_`.
pub const PLACE_LABELS: [&str; 4] = ["job_container", "job_namespace", "job_pod", "slurm_job"];

/// The values of [`PLACE_LABELS`], from the labels of a recording.
pub fn places(labels: &BTreeMap<String, String>) -> [&str; 4] {
    PLACE_LABELS.map(|name| labels.get(name.trim_start_matches("job_")).map_or("", |it| it))
}

/// Metrics whose names start with `systrace_`.
#[derive(Default)]
pub struct Families(Registry);

/// One metric, with a value for each set of labels.
pub enum Family {
    /// It goes up and down.
    Gauge(GaugeVec),
    /// It only goes up.
    Counter(CounterVec),
}

impl Families {
    /// Adds a metric that goes up and down.
    pub fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<Family> {
        let family = GaugeVec::new(Opts::new(name, help).namespace(NAMESPACE), labels)?;
        self.0.register(Box::new(family.clone()))?;
        Ok(Family::Gauge(family))
    }

    /// Adds a metric that only goes up.
    pub fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<Family> {
        let family = CounterVec::new(Opts::new(name, help).namespace(NAMESPACE), labels)?;
        self.0.register(Box::new(family.clone()))?;
        Ok(Family::Counter(family))
    }

    /// In Prometheus's text format.
    pub fn text(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.0.gather())?)
    }
}

impl Family {
    /// `labels` may be a job's own text. They are cut short, and lose their control characters.
    pub fn set(&self, labels: &[&str], value: f64) {
        let clean = |text: &&str| -> String {
            text.chars().filter(|it| !it.is_control()).take(MAX_LABEL_CHARS).collect()
        };
        let labels = Vec::from_iter(labels.iter().map(clean));
        match self {
            Self::Gauge(family) => family.with_label_values(&labels).set(value),
            Self::Counter(family) => family.with_label_values(&labels).inc_by(value),
        }
    }
}
