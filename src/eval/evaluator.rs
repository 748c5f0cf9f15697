//! Scores many predictions against each ground truth, in parallel and in bounded memory.

use std::cell::LazyCell;

use anyhow::{Result, ensure};
use image::RgbImage;
use rayon::prelude::*;

use super::resize::{self, Floats};
use super::{Metric, Scores, colour, pixel};
use crate::engine::DeviceChoice;
use crate::fetch::Fetcher;

/// A picture reduced to what an [`Evaluator`]'s metrics read.
#[derive(Clone, Debug)]
pub struct Prepared {
    floats: Floats,
    lab: Vec<[f32; 3]>,
}

impl Prepared {
    /// Without resizing, a prediction must have the size of its ground truth.
    pub(super) fn check_size(&self, truth: &Self) -> Result<()> {
        let [ours, theirs] = [self, truth].map(|picture| (picture.floats.width, picture.floats.height));
        let [shown, wanted] = [ours, theirs].map(|(width, height)| format!("{width} x {height}"));
        ensure!(ours == theirs, "it is {shown} and its ground truth {wanted}; score with --resize 256");
        Ok(())
    }
}

/// A ground truth and the predictions to score against it.
#[derive(Clone, Debug)]
pub struct Group {
    /// The ground truth.
    pub truth: Prepared,
    /// Any number of predictions.
    pub predictions: Vec<Prepared>,
}

/// A choice of metrics with their networks loaded.
pub struct Evaluator {
    metrics: Vec<Metric>,
    resize: u32,
}

impl Evaluator {
    /// Loads what `metrics` need. `resize` is the side that pictures are stretched to, or 0 to leave them as they are.
    pub fn new(metrics: &[Metric], resize: u32, _device: DeviceChoice, fetcher: &Fetcher) -> Result<Self> {
        ensure!(!metrics.iter().any(|metric| metric.needs_weights()), "the network metrics are not built yet");
        ensure!(resize <= 4096, "--resize is at most 4096");
        Self::fetch_weights(metrics, fetcher)?;
        Ok(Self { metrics: metrics.to_vec(), resize })
    }

    /// Downloads and checks the weights that `metrics` need, without loading them.
    pub fn fetch_weights(metrics: &[Metric], fetcher: &Fetcher) -> Result<()> {
        metrics.iter().try_for_each(|&metric| super::weights::of_metric(metric, fetcher).map(drop))
    }

    /// The metrics, in the order of their scores.
    pub fn metrics(&self) -> &[Metric] {
        &self.metrics
    }

    /// Reduces a picture to what the metrics read.
    pub fn prepare(&self, picture: &RgbImage) -> Result<Prepared> {
        let (width, height) = if self.resize == 0 { picture.dimensions() } else { (self.resize, self.resize) };
        let least = self.metrics.iter().map(|metric| match metric {
            Metric::Ssim => pixel::WINDOW,
            Metric::MsSsim => pixel::MULTI_SCALE_SIDE,
            _ => 1,
        });
        let least = least.max().unwrap_or(1);
        ensure!(width.min(height) as usize >= least, "the metrics need {least} pixels a side");
        let floats = resize::bilinear(picture, width as usize, height as usize);
        let lab = if self.metrics.contains(&Metric::Deltae) { colour::to_lab(&floats) } else { Vec::new() };
        Ok(Prepared { floats, lab })
    }

    /// Loads each item's group and passes its scores, one [`Scores`] a prediction, to `done`, in the items' order.
    /// Only a few groups are held at a time.
    pub fn score_each<T: Sync>(
        &self,
        items: &[T],
        load: impl Fn(&T) -> Result<Group> + Sync,
        mut done: impl FnMut(&T, Vec<Scores>) -> Result<()>,
    ) -> Result<()> {
        for items in items.chunks(64) {
            let score = |group: Group| group.predictions.iter().map(|x| self.pixel_scores(x, &group.truth)).collect();
            let scored: Vec<Result<_>> = items.par_iter().map(|item| load(item).map(score)).collect();
            items.iter().zip(scored).try_for_each(|(item, scores)| done(item, scores?))?;
        }
        Ok(())
    }

    fn pixel_scores(&self, prediction: &Prepared, truth: &Prepared) -> Scores {
        let (x, y) = (&prediction.floats, &truth.floats);
        let (mse, similarity) = (LazyCell::new(|| pixel::mse(x, y)), LazyCell::new(|| pixel::similarity(x, y)));
        let score = |metric: &Metric| match metric {
            Metric::Mse => *mse,
            Metric::Psnr => pixel::psnr(*mse),
            Metric::Mae => pixel::mae(x, y),
            Metric::Ssim => similarity.ssim,
            Metric::MsSsim => pixel::ms_ssim(x, y, *similarity),
            Metric::Deltae => colour::mean_difference(&prediction.lab, &truth.lab),
            _ => f64::NAN,
        };
        self.metrics.iter().map(score).collect()
    }
}
