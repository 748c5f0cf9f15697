//! The options that `sample`, `hauc` and `export` share, and how their defaults are found.
//!
//! A flag comes before the config, the config before the model's own description, and that before the paper's value.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use detfill::checkpoint::{Description, Model};
use detfill::config::Config;
use detfill::data::{Domain, Hint, Order, Ratio, Root, Source, ratio};
use detfill::engine::Precision;
use detfill::launch::Devices;
use detfill::model::{Sampler, Sampling};
use detfill::run::{DetFill, Plan, Shard};

/// Which pictures, with which inputs.
#[derive(clap::Args)]
#[command(next_help_heading = "Data")]
pub struct DataOptions {
    /// A flat or split data root [default: the built-in examples]
    #[arg(long, value_name = "ROOT")]
    data: Option<PathBuf>,
    /// The kind of pictures in the root [default: the model's, else illust]
    #[arg(long)]
    domain: Option<Domain>,
    /// The folder that holds test.txt [default: the root]
    #[arg(long, value_name = "DIR")]
    lists: Option<PathBuf>,
    /// Line-art sources, by name or as 0, 1, 2 [default: those that the root has]
    #[arg(long, alias = "sketch_type", num_args = 1.., value_delimiter = ',')]
    pub source: Vec<Source>,
    /// The shape of the hints [default: the model's, else scribble]
    #[arg(long)]
    hint: Option<Hint>,
    /// The order in which regions gain hints: area, label or random:SEED [default: area]
    #[arg(long)]
    order: Option<Order>,
    /// The side of the working square, in pixels [default: the model's, else 256]
    #[arg(long, value_name = "N")]
    size: Option<u32>,
    /// Only the first N pictures, counted before sharding
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    /// An upstream YAML config, or a built-in one's name, to take defaults from
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl DataOptions {
    pub fn config(&self) -> Result<Option<Config>> {
        self.config.as_deref().map(|path| Config::load(path, &[])).transpose()
    }

    pub fn plan(&self, config: Option<&Config>, model: Description, ratios: Vec<Ratio>) -> Result<Plan> {
        let flags = Description { size: self.size, hint: self.hint, domain: self.domain };
        let Description { size, hint, domain } = flags.or(config.map_or(model, |config| config.description.or(model)));
        let root = match self.data.as_deref().or(config.and_then(Config::sampling_root)) {
            Some(folder) => Root::open(folder, domain.unwrap_or_default(), self.lists.as_deref())?,
            None => {
                let is_plain = self.lists.is_none() && self.domain != Some(Domain::Real);
                anyhow::ensure!(is_plain, "--lists and --domain describe a data root; name it with --data");
                Root::examples()?
            }
        };
        let plan = if self.source.is_empty() { Plan::paper(root) } else { Plan::on_sources(self.source.clone(), root) };
        let mut plan = Plan {
            ratios,
            hint: hint.unwrap_or_default(),
            order: self.order.or(config.map(|config| config.data.order)).unwrap_or_default(),
            size: size.unwrap_or(Plan::PAPER_SIZE),
            ..plan?
        };
        plan.items.truncate(self.limit.map_or(usize::MAX, NonZeroUsize::get));
        Ok(plan)
    }
}

/// The ratios of a whole curve.
#[derive(clap::Args)]
pub struct GridOptions {
    /// Hint ratios from 0 to 1 [default: the paper's grid]
    #[arg(long, alias = "sample_ratio", value_name = "R", num_args = 1.., allow_negative_numbers = true)]
    ratio: Vec<Ratio>,
    /// The ratios as a grid: `paper`, or a step such as 0.02
    #[arg(long, value_name = "STEP", conflicts_with = "ratio")]
    grid: Option<String>,
}

impl GridOptions {
    pub fn ratios(&self) -> Result<Vec<Ratio>> {
        if self.ratio.is_empty() {
            ratio::grid(self.grid.as_deref().unwrap_or("paper"))
        } else {
            Ok(self.ratio.clone())
        }
    }
}

/// Which model samples, how, and in how many processes.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct ModelOptions {
    /// mini (built in), a released name such as scribble, a .safetensors or .pth file, or hf://owner/repo/file
    /// [default: mini]
    #[arg(long, alias = "resume_model")]
    model: Option<String>,
    /// The update rule [default: paper; posterior below 200 steps without --config]
    #[arg(long)]
    sampler: Option<Sampler>,
    /// Passes of the network for each picture, 3 to 1000 [default: 200]
    #[arg(long, value_name = "N")]
    pub steps: Option<usize>,
    /// The seed of the noise
    #[arg(long, value_name = "N", default_value_t = crate::cli::SEED)]
    seed: u64,
    /// The number format inside the network
    #[arg(long, value_enum, default_value_t)]
    pub precision: Precision,
    /// Pictures at a time; it changes no pixel [default: what suits the device]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// Only every N-th picture, from the I-th on; I counts from 0
    #[arg(long, value_name = "I/N")]
    pub shard: Option<Shard>,
    /// Share the pictures among one process for each of these GPUs, such as 0,1,2,3
    #[arg(long, value_name = "LIST", conflicts_with = "device")]
    pub devices: Option<Devices>,
}

impl ModelOptions {
    pub fn sampling(&self, config: Option<&Config>) -> Result<Sampling> {
        let steps = self.steps.or(config.map(|config| config.sample_steps)).unwrap_or(DetFill::PAPER_STEPS);
        Sampling::new(self.sampler.or(config.map(|_| Sampler::Paper)), steps, self.seed)
    }

    pub fn load(&self, config: Option<&Config>) -> Result<Model> {
        let name = self.model.as_deref().or(config.and_then(|config| config.model_path.as_deref()));
        Model::load(name.unwrap_or(Model::BUILT_IN), &crate::cli::fetch::fetcher()?)
    }

    pub fn batch(&self, config: Option<&Config>) -> Option<usize> {
        self.batch.map(NonZeroUsize::get).or(config.and_then(|config| config.data.test_batch))
    }
}
