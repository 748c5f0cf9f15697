//! Upstream's YAML configs, for training and as defaults for sampling.
//!
//! Every key is optional and defaults to the paper's scribble model. A key is either used, fixed at the one value
//! that detfill implements, or known to have no effect upstream; any other is refused, so a misspelling cannot pass.

mod keys;
#[cfg(test)]
mod tests;
mod yaml;

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Description;
use crate::data::Order;

pub use self::yaml::Settings;

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/configs");

/// A checked config. `docs/training.md` gives each field's key.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// What to call the run.
    pub name: String,
    /// The weights to sample with, or to start training from.
    pub model_path: Option<String>,
    /// The working size, hint and domain, where the config states them.
    pub description: Description,
    /// The sampler's steps, also for previews.
    pub sample_steps: usize,
    /// The share of LPIPS-alex in the loss.
    pub lpips_weight: f64,
    /// The U-Net of a model that is trained from scratch.
    pub network: Network,
    /// The pictures.
    pub data: Data,
    /// How long to train, and how often to save and look.
    pub training: Training,
    /// The optimiser.
    pub adam: Adam,
    /// The learning rate's course.
    pub schedule: Schedule,
    /// The moving average of the weights.
    pub ema: Ema,
}

/// The shape of a U-Net.
#[derive(Clone, Debug, PartialEq)]
pub struct Network {
    /// The width of the first level.
    pub channels: usize,
    /// Each level's width, as a multiple of the first.
    pub multipliers: Vec<usize>,
    /// Residual blocks a level.
    pub blocks: usize,
    /// Downsampling factors that would get attention. The levels must reach none of them.
    attention: Vec<usize>,
}

/// Where the pictures are and how they are drawn.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    /// A root of the split layout.
    pub split_root: Option<PathBuf>,
    /// A root of the flat layout.
    pub flat_root: Option<PathBuf>,
    /// The order of regions in sampling and previews.
    pub order: Order,
    /// Whether a training picture may keep the hints of all its regions.
    pub include_full_hint: bool,
    /// Whether half of the training pictures have their colour channels permuted.
    pub shuffle_colours: bool,
    /// A sample's time step lies `1000 u^skew` from the condition's end, for a uniform `u`.
    pub time_skew: f64,
    /// The share of samples whose time step is counted from the picture's end instead.
    pub time_mirror: f64,
    /// The share of training samples that keep the hints of their largest regions, as against random ones.
    pub largest_first: f64,
    /// If given, a picture is trained on at its own side, rounded down to a multiple of this, up to the working size.
    pub size_step: Option<u32>,
    /// Whether each epoch has an order of its own.
    pub shuffle: bool,
    /// Pictures in one rank's micro-batch.
    pub train_batch: usize,
    /// Pictures at a time in validation.
    pub validation_batch: usize,
    /// Pictures at a time in sampling, where the config states it.
    pub test_batch: Option<usize>,
    /// Megabytes of decoded pictures that each rank may keep.
    pub cache_mb: usize,
}

/// A run's length and rhythm. An interval counts epochs, may be a fraction, and is 0 for never.
#[derive(Clone, Debug, PartialEq)]
pub struct Training {
    /// The most passes over the pictures.
    pub epochs: u64,
    /// The most micro-batches of one rank.
    pub steps: u64,
    /// Micro-batches whose gradients are averaged for one update.
    pub accumulate: u64,
    /// Above 0, `x_t` is often built on the network's own estimate of the picture, from up to this many passes.
    pub rollout: u32,
    /// Between checkpoints.
    pub save_interval: f64,
    /// The longest time between checkpoints; 0 for no limit.
    pub save_minutes: f64,
    /// Between previews.
    pub preview_interval: f64,
    /// Between validations.
    pub validation_interval: f64,
}

/// The rule that turns gradients into updates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Optimizer {
    /// As in the paper.
    Adam,
    /// Muon in the hidden layers, and Adam in the first, the last, the norms and the biases.
    Muon,
}

/// The optimiser's settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Adam {
    /// Whether the hidden layers have another rule.
    pub kind: Optimizer,
    /// The highest learning rate.
    pub rate: f64,
    /// The decay of the gradient's mean.
    pub beta1: f64,
    /// The decay of its square.
    pub beta2: f64,
    /// What is added to the denominator. Upstream's 1e-8 acts on the sum of two micro-batches' gradients; ours acts
    /// on their mean, so half of it gives the same update.
    pub epsilon: f64,
    /// The longest gradient; a longer one is scaled down to it.
    pub clip_norm: Option<f64>,
}

/// How the learning rate falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    /// By a factor whenever the loss has stopped improving, as in the paper.
    Plateau,
    /// Along half a cosine wave over the run.
    Cosine,
}

/// The learning rate's course. Counts are in updates.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    /// How the rate falls.
    pub decay: Decay,
    /// The length of a linear rise at the start.
    pub warm_up: u64,
    /// The lowest rate that it falls to.
    pub floor: f64,
    /// What a plateau multiplies the rate by.
    pub factor: f64,
    /// How long the loss may fail to improve.
    pub patience: u64,
    /// The relative fall of the loss that counts as improving.
    pub threshold: f64,
    /// The pause in counting after each fall of the rate.
    pub cooldown: u64,
}

/// The exponential moving average, which is the model that a run delivers.
#[derive(Clone, Debug, PartialEq)]
pub struct Ema {
    /// If not, the weights themselves are delivered.
    pub enabled: bool,
    /// The share of the old average that each refresh keeps.
    pub decay: f64,
    /// Updates between refreshes.
    pub interval: u64,
    /// Before this micro-batch, the average is a plain copy.
    pub start: u64,
}

impl Default for Config {
    /// The paper's recipe.
    fn default() -> Self {
        Self {
            name: "detfill".into(),
            model_path: None,
            description: Description::default(),
            sample_steps: crate::model::PAPER_STEPS,
            lpips_weight: 0.1,
            network: Network { channels: 96, multipliers: vec![1, 4, 8], blocks: 2, attention: Vec::new() },
            data: Data {
                split_root: None,
                flat_root: None,
                order: Order::Area,
                include_full_hint: false,
                shuffle_colours: false,
                time_skew: 1.0,
                time_mirror: 0.0,
                largest_first: 0.0,
                size_step: None,
                shuffle: true,
                train_batch: 1,
                validation_batch: 1,
                test_batch: None,
                cache_mb: 4096,
            },
            training: Training {
                epochs: 200,
                steps: 400_000,
                accumulate: 2,
                rollout: 0,
                save_interval: 10.0,
                save_minutes: 30.0,
                preview_interval: 1.0,
                validation_interval: 1000.0,
            },
            adam: Adam { kind: Optimizer::Adam, rate: 1e-4, beta1: 0.9, beta2: 0.999, epsilon: 5e-9, clip_norm: None },
            schedule: Schedule {
                decay: Decay::Plateau,
                warm_up: 0,
                floor: 5e-7,
                factor: 0.5,
                patience: 3000,
                threshold: 1e-4,
                cooldown: 3000,
            },
            ema: Ema { enabled: true, decay: 0.995, interval: 8, start: 30_000 },
        }
    }
}

impl Config {
    /// Reads a YAML file, or else the built-in config of that name, then applies `changes` of the form `KEY=VALUE`.
    pub fn load(file_or_name: &Path, changes: &[String]) -> Result<Self> {
        let shown = file_or_name.display();
        let settings = match BUILT_IN.get_file(file_or_name.with_extension("yaml")) {
            Some(file) if !file_or_name.is_file() && file_or_name.extension().is_none() => yaml::read(file.contents()),
            _ if file_or_name.exists() => File::open(file_or_name).map_err(Into::into).and_then(yaml::read),
            _ => bail!("there is no config {shown}; give a YAML file or one of {}", Self::built_in_names().join(", ")),
        };
        let mut config =
            Self { name: file_or_name.file_stem().unwrap_or_default().to_string_lossy().into(), ..Self::default() };
        settings
            .and_then(|settings| config.apply(settings))
            .with_context(|| format!("cannot use the config {shown}"))?;
        for change in changes {
            yaml::assignment(change)
                .and_then(|change| config.apply(change))
                .with_context(|| format!("cannot --set {change}"))?;
        }
        config.check().with_context(|| format!("cannot use the config {shown}"))?;
        Ok(config)
    }

    /// The names of the configs inside the program.
    pub fn built_in_names() -> Vec<&'static str> {
        let configs = BUILT_IN.files().filter_map(|file| file.path().to_str()?.strip_suffix(".yaml"));
        configs.collect()
    }

    /// The root to train on: the split one if there are both.
    pub fn training_root(&self) -> Option<&Path> {
        real(&self.data.split_root).or(real(&self.data.flat_root))
    }

    /// The root to sample from: the flat one if there are both.
    pub fn sampling_root(&self) -> Option<&Path> {
        real(&self.data.flat_root).or(real(&self.data.split_root))
    }

    /// The config as YAML that [`Config::load`] reads back.
    pub fn to_yaml(&self) -> Result<String> {
        yaml::write(&self.settings())
    }

    /// The rules that concern more than one key.
    fn check(&self) -> Result<()> {
        let levels = self.network.multipliers.len();
        let reached = |factor: &&usize| factor.is_power_of_two() && (factor.ilog2() as usize) < levels;
        if let Some(factor) = self.network.attention.iter().find(reached) {
            bail!(
                "`attention_resolutions` has {factor}, which {levels} levels reach, but detfill has attention in the \
                 middle only; remove that key"
            );
        }
        ensure!(
            self.data.size_step.is_none() || self.data.train_batch.max(self.data.validation_batch) == 1,
            "`size_step` gives pictures different sizes, so `batch_size` must be 1; raise `accumulate_grad_batches`"
        );
        let (floor, rate) = (self.schedule.floor, self.adam.rate);
        ensure!(self.schedule.decay == Decay::Plateau || floor <= rate, "`min_lr` ({floor}) is above `lr` ({rate})");
        Ok(())
    }
}

/// Upstream's configs come with roots under `/path/to`, which stand for none.
fn real(root: &Option<PathBuf>) -> Option<&Path> {
    root.as_deref().filter(|root| !root.starts_with("/path/to") && !root.as_os_str().is_empty())
}
