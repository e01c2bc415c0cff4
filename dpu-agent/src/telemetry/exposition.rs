//! Metrics in Prometheus's text format, held so that several agents' can be added up.

use prometheus::proto::{MetricFamily, MetricType};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// Of these gauges, the greatest counts.
const GREATEST: [&str; 3] =
    ["dpucoll_oldest_operation_seconds", "dpucoll_quota_usage_ratio", "dpucoll_build_info"];

#[derive(Clone, Serialize, Deserialize)]
struct Family {
    /// Its HELP and TYPE lines.
    heading: String,
    is_gauge: bool,
    /// Each by its name and labels, in the order that a histogram needs.
    samples: Vec<(String, f64)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Exposition(BTreeMap<String, Family>);

impl Exposition {
    pub fn of(families: &[MetricFamily]) -> Self {
        let family = |family: &MetricFamily| {
            let text = prometheus::TextEncoder::new()
                .encode_to_string(std::slice::from_ref(family))
                .ok()?;
            let (heading, lines): (Vec<_>, Vec<_>) =
                text.lines().partition(|line| line.starts_with('#'));
            let sample = |line: &str| {
                line.rsplit_once(' ')
                    .and_then(|(series, value)| Some((series.into(), value.parse().ok()?)))
            };
            let own = Family {
                heading: heading.join("\n"),
                is_gauge: family.get_field_type() == MetricType::GAUGE,
                samples: lines.into_iter().filter_map(sample).collect(),
            };
            Some((family.name().to_owned(), own))
        };
        Self(families.iter().filter_map(family).collect())
    }

    /// What remains of an agent that has ended.
    pub fn without_gauges(mut self) -> Self {
        self.0.retain(|_, family| !family.is_gauge);
        self
    }

    pub fn add(&mut self, other: Self) {
        for (name, mut family) in other.0 {
            let (samples, takes_greatest) =
                (std::mem::take(&mut family.samples), GREATEST.contains(&&*name));
            let own = &mut self.0.entry(name).or_insert(family).samples;
            for (series, value) in samples {
                match own.iter_mut().find(|(known, _)| *known == series) {
                    Some((_, total)) if takes_greatest => *total = total.max(value),
                    Some((_, total)) => *total += value,
                    None => own.push((series, value)),
                }
            }
        }
    }
}

impl fmt::Display for Exposition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for family in self.0.values() {
            writeln!(f, "{}", family.heading)?;
            family
                .samples
                .iter()
                .try_for_each(|(series, value)| writeln!(f, "{series} {value}"))?;
        }
        Ok(())
    }
}
