//! Hint-AUC: the area under a metric's curve over the hint ratios.

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use super::{Metric, Scores};
use crate::data::Ratio;

/// The trapezoid integral of `means` over `ratios`, which must rise and lie in 0 to 1.
pub fn hint_auc(ratios: &[f64], means: &[f64]) -> Result<f64> {
    ensure!(ratios.len() == means.len(), "there are {} ratios but {} scores", ratios.len(), means.len());
    ensure!(ratios.len() >= 2, "Hint-AUC needs at least two hint ratios, found {ratios:?}");
    let rising = ratios.is_sorted_by(|a, b| a < b) && ratios.iter().all(|ratio| (0.0..=1.0).contains(ratio));
    ensure!(rising, "hint ratios must rise from 0 to 1 without repeats, found {ratios:?}");
    Ok(ratios.windows(2).zip(means.windows(2)).map(|(x, y)| (x[1] - x[0]) * (y[0] + y[1]) / 2.0).sum())
}

/// The mean scores of one colorizer at each hint ratio.
#[derive(Clone, Debug)]
pub struct Curve {
    /// Its name in a plot's legend; empty for none.
    pub label: String,
    /// The hint ratios, rising.
    pub ratios: Vec<f64>,
    /// For each ratio, the mean of each metric.
    pub means: Vec<Scores>,
}

impl Curve {
    /// The means of the metric at `index`, one for each ratio.
    pub fn of_metric(&self, index: usize) -> Vec<f64> {
        self.means.iter().map(|scores| scores[index]).collect()
    }

    /// The Hint-AUC of each metric.
    pub fn hint_auc(&self) -> Result<Scores> {
        let metrics = self.means.first().map_or(0, Vec::len);
        (0..metrics).map(|index| hint_auc(&self.ratios, &self.of_metric(index))).collect()
    }
}

/// What a reader needs to interpret a score, under hintauc's keys. Callers fill in what they know of the hints.
pub fn protocol(metrics: &[Metric], resize: u32, ratios: &[f64]) -> Map<String, Value> {
    let entries = [
        ("protocol", json!(super::grid::PROTOCOL)),
        ("paper_grid", json!(ratios == Ratio::PAPER_GRID.map(Ratio::value))),
        ("alphas", json!(ratios)),
        ("hint_selection", json!("the floor(regions * ratio) largest regions keep their hints")),
        ("aggregation", json!("trapezoid integral of the mean score over the hint ratio")),
        ("metric_resize", json!(resize)),
        ("metric_input", json!("RGB from 0 to 1, stretched to a square of side metric_resize")),
        ("metrics", json!(metrics)),
        ("backend", json!({"resize": "detfill", "resize_filter": "antialiased bilinear in f32", "ssim": "detfill"})),
        ("hint_type", Value::Null),
        ("hint_map_size", Value::Null),
        ("path_method", Value::Null),
        ("dot_method", Value::Null),
        ("versions", json!({"detfill": env!("CARGO_PKG_VERSION")})),
    ];
    entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_area_is_the_trapezoids() {
        let grid = Ratio::PAPER_GRID.map(Ratio::value);
        assert!((hint_auc(&grid, &grid.map(|ratio| 3.0 - 2.0 * ratio)).unwrap() - 2.0).abs() < 1e-12);
        assert_eq!(hint_auc(&[0.0, 0.25, 1.0], &[4.0, 0.0, 2.0]).unwrap(), 1.25);
        for bad in [&[0.5][..], &[0.0, 0.0], &[1.0, 0.0], &[0.0, 2.0], &[0.0, f64::NAN]] {
            assert!(hint_auc(bad, bad).is_err(), "{bad:?}");
        }
    }
}
