//! A run's settings, resolved and checked before any work.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::folder;
use super::loader::Samples;
use crate::checkpoint::{Description, Model};
use crate::config::{Config, Network, Settings};
use crate::data::{Item, Root, Split};
use crate::fetch::Fetcher;
use crate::files;
use crate::launch::Rank;
use crate::model::{Architecture, PAPER_SIZE, Weights};

/// Keys that do not decide the weights after a given update, or only through the length of the run.
const FREE_ON_RESUMING: &[&str] = &[
    "training.n_epochs",
    "training.n_steps",
    "training.save_interval",
    "training.save_minutes",
    "training.sample_interval",
    "training.validation_interval",
    "data.dataset_config.dataset_path",
    "data.dataset_config.scratch_root",
    "data.dataset_config.hint_order",
    "data.val.batch_size",
    "data.test.batch_size",
    "data.cache_mb",
    "model.model_name",
    "model.model_load_path",
    "model.BB.params.sample_step",
    "model.BB.params.UNetParams.attention_resolutions",
];

const INIT_KEY: &str = "--init (its SHA-256)";

/// What a run is told besides its config.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The data root; else the config's, else the built-in examples.
    pub data: Option<PathBuf>,
    /// The folder of the split lists, if it is not the root.
    pub lists: Option<PathBuf>,
    /// The run's folder; else `runs/train-<the config's name>`.
    pub out: Option<PathBuf>,
    /// The micro-batch to stop at, in place of the config's two limits.
    pub max_steps: Option<u64>,
    /// The model to start from, as [`Model::load`] names it; else the config's, else random weights.
    pub init: Option<String>,
    /// The seed of everything random.
    pub seed: u64,
}

/// A run that is ready to start or to resume.
pub struct Plan {
    /// The config, with its network and description as they will really be.
    pub config: Config,
    /// The run's folder.
    pub out: PathBuf,
    /// The U-Net.
    pub architecture: Architecture,
    /// The model to start from.
    pub init: Option<Model>,
    /// This process's place in the job.
    pub rank: Rank,
    pub(super) seed: u64,
    pub(super) training: Samples,
    pub(super) validation: Samples,
    max_steps: Option<u64>,
}

impl Plan {
    /// Resolves the settings, and checks this rank's share of the data's files.
    pub fn new(mut config: Config, options: Options, rank: Rank, fetcher: &Fetcher) -> Result<Self> {
        let Options { data, lists, out, max_steps, init, seed } = options;
        config.model_path = init.or(config.model_path);
        let out = out.unwrap_or_else(|| format!("runs/train-{}", config.name.replace(['/', '\\'], "-")).into());
        let init = config.model_path.as_deref().map(|name| start(name, &out, fetcher)).transpose()?;
        let architecture = match (&init, &config.network) {
            (Some(model), _) => model.architecture.clone(),
            (None, Network { channels, multipliers, blocks, .. }) => {
                Architecture::new(*channels, multipliers.clone(), *blocks)?
            }
        };
        config.network.channels = architecture.channels();
        config.network.multipliers = architecture.multipliers().into();
        config.network.blocks = architecture.blocks();
        let known = config.description.or(init.as_ref().map(|model| model.description).unwrap_or_default());
        let (size, hint, domain) =
            (known.size.unwrap_or(PAPER_SIZE), known.hint.unwrap_or_default(), known.domain.unwrap_or_default());
        config.description = Description { size: Some(size), hint: Some(hint), domain: Some(domain) };
        architecture.check_size(size as usize, size as usize).context("cannot use `image_size`")?;
        if let Some(step) = config.data.size_step {
            architecture.check_size(step as usize, step as usize).context("cannot use `size_step`")?;
        }

        if data.is_some() {
            (config.data.split_root, config.data.flat_root) = (data, None);
        }
        let root = match config.training_root() {
            Some(folder) => Root::open(folder, domain, lists.as_deref())?,
            None => {
                ensure!(lists.is_none(), "--lists needs a data root; give it with --data");
                Root::examples()?
            }
        };
        let samples = |split| {
            let samples = Samples::new(&root, split, hint, size, seed, &config.data)?;
            let share: Vec<_> = samples.items.iter().skip(rank.index).step_by(rank.count).cloned().collect();
            root.check(&share, &samples.sources, hint).map(|()| samples)
        };
        let (training, validation) = (samples(Split::Train)?, samples(Split::Valid)?);
        Ok(Self { config, out, architecture, init, rank, seed, training, validation, max_steps })
    }

    /// Where the pictures come from.
    pub fn root(&self) -> &Root {
        &self.training.root
    }

    /// The number of training pictures, and of validation pictures.
    pub fn pictures(&self) -> (usize, usize) {
        (self.training.items.len(), self.validation.items.len())
    }

    /// The pictures of all ranks that one update learns from.
    pub fn pictures_per_update(&self) -> u64 {
        self.config.training.accumulate * (self.config.data.train_batch * self.rank.count) as u64
    }

    /// The micro-batches of one rank at which this run stops. It is a whole number of updates.
    pub fn steps(&self) -> u64 {
        let accumulate = self.config.training.accumulate;
        self.max_steps.map_or(self.planned_updates(), |steps| steps.div_ceil(accumulate)).saturating_mul(accumulate)
    }

    /// The updates that the config asks for.
    pub(super) fn planned_updates(&self) -> u64 {
        let training = &self.config.training;
        let samples = training.epochs.saturating_mul(self.training.items.len() as u64);
        training.steps.div_ceil(training.accumulate).min(samples.div_ceil(self.pictures_per_update()))
    }

    /// The passes over the pictures that `updates` make.
    pub(super) fn epochs(&self, updates: u64) -> f64 {
        (updates * self.pictures_per_update()) as f64 / self.training.items.len() as f64
    }

    /// Roughly the bytes that one rank needs on its device in f32, and on its host for decoded pictures.
    pub fn memory(&self) -> (usize, usize) {
        let size = self.training.size as usize;
        let activations = self.architecture.activations(size, size).1 * self.config.data.train_batch;
        // Weights, gradients, Adam's two means, and the average.
        (4 * (5 * self.architecture.parameter_count() + activations), self.training.cache_bytes())
    }

    /// All that decides the weights. A run resumes only under the same.
    pub(super) fn recipe(&self) -> Settings {
        let mut recipe = self.config.settings();
        recipe.retain(|key, _| !FREE_ON_RESUMING.contains(&key.as_str()));
        let ids: Vec<_> = self.training.items.iter().map(Item::id).collect();
        let others = [
            ("--seed", json!(self.seed)),
            (INIT_KEY, json!(self.init.as_ref().map(|model| &model.sha256))),
            ("the number of ranks", json!(self.rank.count)),
            ("the line art's sources", json!(self.training.sources)),
            ("the number of training pictures", json!(ids.len())),
            ("the list of training pictures (its SHA-256)", json!(files::sha256(ids.join("\n")))),
        ];
        recipe.extend(others.map(|(key, value)| (key.to_owned(), value)));
        recipe
    }
}

/// The model that the run in `out` starts from, or started from.
///
/// Up to 0.2.0 the built-in model was another. A run that began from it has its own weights by now, and needs only
/// that model's hash and shape to resume.
fn start(name: &str, out: &Path, fetcher: &Fetcher) -> Result<Model> {
    const FORMER: &str = "6bee383be9e4d20a8e264a74f6fe6e58a4ec3e19856d14b744f858afa81a68d3";
    let model = Model::load(name, fetcher)?;
    if model.is_built_in() && folder::recipe(out).is_some_and(|recipe| recipe.get(INIT_KEY) == Some(&json!(FORMER))) {
        let architecture = Architecture::new(32, vec![1, 1, 2, 4], 1)?;
        return Ok(Model { sha256: FORMER.into(), architecture, weights: Weights::new(), ..model });
    }
    Ok(model)
}
