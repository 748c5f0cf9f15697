//! Scores of picture files, and the JSON and CSV that they are reported in.

use std::path::Path;

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde_json::{Map, Value, json};

use super::pairing::{Paired, file_name};
use super::{Curve, Evaluator, Group, Metric, Scores};
use crate::data::{picture, ratio, text};
use crate::files::{self, Durability};

/// The scores of each prediction of each picture.
#[derive(Clone, Debug)]
pub struct Scored<'a> {
    metrics: &'a [Metric],
    pictures: &'a [Paired],
    /// By picture, then prediction, then metric.
    values: Vec<f64>,
}

impl Evaluator {
    /// Reads and scores `pictures`, which have equally many predictions, and calls `progress` after each.
    pub fn score_files<'a>(&'a self, pictures: &'a [Paired], mut progress: impl FnMut()) -> Result<Scored<'a>> {
        if self.metrics().iter().any(|metric| metric.needs_weights()) {
            // Networks take hours on a large set, so a damaged file must not wait for its turn to be found.
            let paths = pictures.par_iter().flat_map_iter(|pair| [&pair.truth].into_iter().chain(&pair.predictions));
            paths.map(|path| picture::verify(path)).find_first(Result::is_err).transpose()?;
        }
        let prepare = |path: &Path| {
            self.prepare(&picture::read_rgb(path)?).with_context(|| format!("cannot score {}", path.display()))
        };
        let load = |pair: &Paired| {
            let truth = prepare(&pair.truth)?;
            let predictions: Vec<_> = pair.predictions.par_iter().map(|path| prepare(path)).collect();
            let predictions = predictions.into_iter().zip(&pair.predictions).map(|(prediction, path)| {
                let prediction = prediction?;
                prediction.check_size(&truth).with_context(|| format!("cannot score {}", path.display()))?;
                Ok(prediction)
            });
            Ok(Group { predictions: predictions.collect::<Result<_>>()?, truth })
        };
        let mut values = Vec::new();
        self.score_each(pictures, load, |_, scores| {
            values.extend(scores.into_iter().flatten());
            progress();
            Ok(())
        })?;
        Ok(Scored { metrics: self.metrics(), pictures, values })
    }
}

impl Scored<'_> {
    /// For each position among a picture's predictions, the mean scores over the pictures.
    pub fn means(&self) -> Vec<Scores> {
        let (count, metrics) = (self.pictures.len(), self.metrics.len());
        let stride = self.values.len() / count.max(1);
        let mean = |column: usize| self.values[column..].iter().step_by(stride).sum::<f64>() / count as f64;
        (0..stride).step_by(metrics).map(|first| (first..first + metrics).map(mean).collect()).collect()
    }

    /// Writes one CSV row for each prediction. `ratios`, unless empty, are those of each picture's predictions.
    pub fn write_csv(&self, path: &Path, ratios: &[f64]) -> Result<()> {
        files::write_with(path, Durability::Renamed, |file| {
            let mut table = csv::Writer::from_writer(file);
            let names = ratios.first().map(|_| "ratio").into_iter().chain(["image_name", "gt_name"]);
            table.write_record(names.chain(self.metrics.iter().map(|metric| metric.name())))?;
            let rows = self.pictures.iter().flat_map(|pair| (0..pair.predictions.len()).map(move |at| (pair, at)));
            for ((pair, at), scores) in rows.zip(self.values.chunks(self.metrics.len())) {
                let names = [&pair.predictions[at], &pair.truth].map(|path| text::csv(&file_name(path)));
                let cells = ratios.get(at).map(|&ratio| ratio::spell(ratio)).into_iter().chain(names);
                table.write_record(cells.chain(scores.iter().map(f64::to_string)))?;
            }
            Ok(table.flush()?)
        })
    }
}

/// Scores under their metrics' names.
pub fn named(metrics: &[Metric], scores: &[f64]) -> Map<String, Value> {
    metrics.iter().zip(scores).map(|(metric, score)| (metric.to_string(), json!(score))).collect()
}

impl Curve {
    /// The curve under hintauc's keys: `alphas`, `n_images`, `per_alpha`, `hint_auc` and `protocol`.
    pub fn report(&self, metrics: &[Metric], pictures: usize, protocol: Map<String, Value>) -> Result<Value> {
        let points = self.ratios.iter().zip(&self.means);
        let per_alpha: Map<_, _> =
            points.map(|(ratio, means)| (format!("{ratio:?}"), named(metrics, means).into())).collect();
        Ok(json!({
            "alphas": self.ratios,
            "n_images": pictures,
            "per_alpha": per_alpha,
            "hint_auc": named(metrics, &self.hint_auc()?),
            "protocol": protocol,
        }))
    }
}
