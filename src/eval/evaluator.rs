//! Scores many predictions against each ground truth, in parallel and in bounded memory.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::iter;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use rayon::prelude::*;

use super::net::{self, Network, embedding, perceptual};
use super::resize::{self, Floats};
use super::{Metric, Scores, colour, pixel, weights};
use crate::engine::{DeviceChoice, Engine};
use crate::fetch::Fetcher;

const LARGEST_RESIZE: u32 = 4096;
/// The most pixels for LPIPS and DISTS, for which VGG16 then takes about 6 GB.
const NETWORK_PIXELS: usize = 2048 * 2048;
/// About how much is prepared before it is scored and let go.
const HELD_BYTES: usize = 96 << 20;
const HELD_PICTURES: usize = 2048;

/// A picture reduced to what an [`Evaluator`]'s metrics read.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub(super) floats: Floats,
    lab: Vec<[f32; 3]>,
    /// The input of each metric that has its own way of resizing.
    pub(super) squares: BTreeMap<Metric, Vec<u8>>,
}

impl Prepared {
    /// Without resizing, a prediction must have the size of its ground truth.
    pub(super) fn check_size(&self, truth: &Self) -> Result<()> {
        let [shown, wanted] = [self, truth].map(|picture| format!("{} x {}", picture.size().0, picture.size().1));
        ensure!(shown == wanted, "it is {shown} and its ground truth {wanted}; score with --resize 256");
        Ok(())
    }

    fn size(&self) -> (usize, usize) {
        (self.floats.width, self.floats.height)
    }

    fn bytes(&self) -> usize {
        size_of_val(&self.floats.values[..])
            + size_of_val(&self.lab[..])
            + self.squares.values().map(Vec::len).sum::<usize>()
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
    /// Each network, with the place of its metric.
    networks: Vec<(usize, Box<dyn Network>)>,
}

pub(super) fn check_resize(resize: u32) -> Result<()> {
    ensure!(
        resize <= LARGEST_RESIZE,
        "--resize is at most {LARGEST_RESIZE}, not {resize}; 0 keeps pictures as they are"
    );
    Ok(())
}

/// Refuses a size that one of `metrics` cannot take.
fn check_size(metrics: &[Metric], width: usize, height: usize) -> Result<()> {
    for metric in metrics {
        let (least, most) = match metric {
            Metric::Ssim => (pixel::WINDOW, usize::MAX),
            Metric::MsSsim => (pixel::MULTI_SCALE_SIDE, usize::MAX),
            Metric::Lpips => (perceptual::ALEXNET_SIDE, NETWORK_PIXELS),
            Metric::LpipsVgg | Metric::Dists => (perceptual::VGG_SIDE, NETWORK_PIXELS),
            _ => continue,
        };
        ensure!(
            width.min(height) >= least,
            "{metric} needs {least} pixels a side, not {width} x {height}; see --resize"
        );
        ensure!(width * height <= most, "{metric} takes up to {most} pixels, not {width} x {height}; see --resize");
    }
    Ok(())
}

impl Evaluator {
    /// Loads what `metrics` need. `resize` is the side that pictures are stretched to, or 0 to leave them as they are.
    pub fn new(metrics: &[Metric], resize: u32, device: DeviceChoice, fetcher: &Fetcher) -> Result<Self> {
        ensure!(!metrics.is_empty(), "no metric is chosen");
        check_resize(resize)?;
        if resize > 0 {
            check_size(metrics, resize as usize, resize as usize)?;
        }
        let mut networks = Vec::new();
        if metrics.iter().any(|metric| metric.needs_weights()) {
            let engine = Engine::open_full_precision(device)?;
            for (place, &metric) in metrics.iter().enumerate() {
                let network = net::load(metric, &engine, fetcher).with_context(|| format!("cannot load {metric}"))?;
                networks.extend(network.map(|network| (place, network)));
            }
        }
        Ok(Self { metrics: metrics.to_vec(), resize, networks })
    }

    #[cfg(test)]
    pub(super) fn of_network(metric: Metric, resize: u32, network: impl Network + 'static) -> Self {
        Self { metrics: vec![metric], resize, networks: vec![(0, Box::new(network))] }
    }

    /// Downloads and checks the weights that `metrics` need, without loading them.
    pub fn fetch_weights(metrics: &[Metric], fetcher: &Fetcher) -> Result<()> {
        metrics.iter().try_for_each(|&metric| weights::of_metric(metric, fetcher).map(drop))
    }

    /// The metrics, in the order of their scores.
    pub fn metrics(&self) -> &[Metric] {
        &self.metrics
    }

    /// The side that pictures are stretched to, or 0.
    pub fn resize(&self) -> u32 {
        self.resize
    }

    /// Reduces a picture to what the metrics read.
    pub fn prepare(&self, picture: &RgbImage) -> Result<Prepared> {
        ensure!(!picture.is_empty(), "the picture has no pixels");
        if self.resize == 0 {
            check_size(&self.metrics, picture.width() as usize, picture.height() as usize)?;
        }
        let square = |&metric: &Metric| Some((metric, embedding::square(metric, picture)?));
        let squares: BTreeMap<_, _> = self.metrics.iter().filter_map(square).collect();
        let is_stretched = squares.len() < self.metrics.len();
        let floats = if is_stretched { resize::stretch(picture, self.resize) } else { Floats::default() };
        let lab = if self.metrics.contains(&Metric::Deltae) { colour::to_lab(&floats) } else { Vec::new() };
        Ok(Prepared { floats, lab, squares })
    }

    /// The vector that `openclip`, `dino` or `dreamsim` compares, if that is one of the metrics.
    pub fn embed(&self, metric: Metric, picture: &Prepared) -> Result<Vec<f32>> {
        let network = self.networks.iter().find(|(place, _)| self.metrics[*place] == metric);
        let network = network.filter(|_| picture.squares.contains_key(&metric));
        let (_, network) = network.with_context(|| format!("{metric} is not an embedding of this evaluator"))?;
        Ok(network.features(&[picture])?[0].flatten_all()?.to_vec1()?)
    }

    /// Loads each item's group and passes its scores, one [`Scores`] a prediction, to `done`, in the items' order.
    /// Only a few groups are held at a time.
    pub fn score_each<T: Sync>(
        &self,
        mut items: &[T],
        load: impl Fn(&T) -> Result<Group> + Sync,
        mut done: impl FnMut(&T, Vec<Scores>) -> Result<()>,
    ) -> Result<()> {
        // How many groups fit is learnt from those before.
        let mut fitting = 1;
        while let Some(now) = items.split_off(..fitting.min(items.len())).filter(|now| !now.is_empty()) {
            let start = |item: &T| -> Result<_> {
                let group = load(item)?;
                let scores = group.predictions.par_iter().map(|prediction| self.pixel_scores(prediction, &group.truth));
                let fitting = (HELD_BYTES / group.truth.bytes()).min(HELD_PICTURES) / (1 + group.predictions.len());
                Ok((scores.collect::<Result<Vec<_>>>()?, fitting, (!self.networks.is_empty()).then_some(group)))
            };
            let started: Vec<_> = now.par_iter().map(start).collect();
            let (mut scores, fits, groups): (Vec<_>, Vec<_>, Vec<_>) = started.into_iter().collect::<Result<_>>()?;
            let groups: Vec<Group> = groups.into_iter().flatten().collect();
            for (place, network) in &self.networks {
                for (scores, score) in scores.iter_mut().flatten().zip(network_scores(&**network, &groups)?) {
                    ensure!(score.is_finite(), "{} came out as {score}; check its weights", self.metrics[*place]);
                    scores[*place] = score;
                }
            }
            now.iter().zip(scores).try_for_each(|(item, scores)| done(item, scores))?;
            fitting = fits.into_iter().min().unwrap_or(1).max(1);
        }
        Ok(())
    }

    /// The scores that need no network, with the others' places left open.
    fn pixel_scores(&self, prediction: &Prepared, truth: &Prepared) -> Result<Scores> {
        prediction.check_size(truth).context("cannot score a prediction")?;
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
        Ok(self.metrics.iter().map(score).collect())
    }
}

/// The score of every prediction of `groups`, in order. Batches run across groups, each ground truth ahead of its
/// predictions, so only one batch's features and one ground truth's are ever held.
fn network_scores(network: &dyn Network, groups: &[Group]) -> Result<Vec<f64>> {
    let wanted = groups.iter().filter(|group| !group.predictions.is_empty());
    let queue = wanted.flat_map(|group| iter::once(&group.truth).chain(&group.predictions).enumerate());
    let (queue, mut truth, mut scores) = (queue.collect::<Vec<_>>(), Vec::new(), Vec::new());
    for alike in queue.chunk_by(|(_, a), (_, b)| a.size() == b.size()) {
        for batch in alike.chunks(network.batch(alike[0].1)?) {
            let features = network.features(&batch.iter().map(|(_, picture)| *picture).collect::<Vec<_>>())?;
            for (index, (place, _)) in batch.iter().enumerate() {
                let own = features.iter().map(|tensor| tensor.narrow(0, index, 1)).collect::<Result<Vec<_>, _>>()?;
                match place {
                    0 => truth = own,
                    _ => scores.push(network.compare(&own, &truth)?),
                }
            }
        }
    }
    Ok(scores)
}
