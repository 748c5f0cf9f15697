//! What a run asks of a model, and DetFill's answer.

use anyhow::{Context, Result};
use candle_core::Tensor;
use image::RgbImage;
use serde_json::{Map, Value};

use super::Plan;
use crate::checkpoint::Model;
use crate::data::{Inputs, to_picture};
use crate::engine::{DeviceChoice, Engine, Precision};
use crate::model::{Sampler, Sampling, UNet};

/// One picture to colour.
#[derive(Clone, Debug)]
pub struct Drawing {
    /// The picture's id, to derive random numbers from. It is the same for every source and ratio.
    pub id: String,
    /// Its line art and hints.
    pub inputs: Inputs,
}

/// What a run records of its colorizer.
#[derive(Clone, Debug)]
pub struct Identity {
    /// What a table row calls it.
    pub name: String,
    /// All that decides its pixels. A folder with results refuses other values.
    pub settings: Map<String, Value>,
    /// How it departs from the paper's protocol, for the note under a row.
    pub departures: Vec<String>,
}

impl Identity {
    /// A colorizer that is told from others by its name alone.
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), settings: Map::new(), departures: Vec::new() }.with("model", name)
    }

    /// Adds or replaces a setting.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }
}

/// A model that colours line art from hints. It never sees the original, nor the regions.
pub trait Colorizer {
    /// Its name and settings.
    fn identity(&self) -> Identity;

    /// The most drawings that it wants at a time.
    fn batch(&self) -> usize {
        1
    }

    /// One picture, of any size, for each drawing. A slow model may tell `progress` the share that is done, from 0 to 1.
    fn colorize(&mut self, drawings: &[Drawing], progress: &mut dyn FnMut(f64)) -> Result<Vec<RgbImage>>;
}

/// A DetFill model on a device, with its sampler.
pub struct DetFill {
    network: UNet,
    sampling: Sampling,
    identity: Identity,
    batch: usize,
}

impl DetFill {
    /// The steps behind the paper's numbers.
    pub const PAPER_STEPS: usize = crate::model::PAPER_STEPS;

    /// Puts `model` on a device, for the pictures of `plan`. It takes `batch` of them at a time if the device has
    /// room, and by default as many as suit the device.
    pub fn new(
        model: Model,
        sampling: Sampling,
        (device, precision): (DeviceChoice, Precision),
        plan: &Plan,
        batch: Option<usize>,
    ) -> Result<Self> {
        let engine = Engine::open(device, precision)?;
        let network =
            UNet::new(&engine, &model.weights).with_context(|| format!("cannot use the model {}", model.name))?;
        let size = plan.size as usize;
        network.architecture().check_size(size, size)?;
        let room = network.batch(size, size)?;

        let (sampler, steps) = (sampling.sampler(), sampling.steps());
        // The hash stands for the model, so that its file may be moved or renamed.
        let mut identity = Identity::new(&model.name)
            .with("model", format!("sha256:{}", model.sha256))
            .with("sampler", sampler.to_string())
            .with("steps", steps)
            .with("seed", sampling.seed())
            .with("precision", precision.to_string())
            .with("backend", if engine.device().is_cpu() { "cpu" } else { "cuda" });
        let departures = [
            model.is_built_in().then(|| "the small demonstration model".into()),
            ((sampler, steps) != (Sampler::Paper, Self::PAPER_STEPS)).then(|| format!("{steps} {sampler} steps")),
            (precision != Precision::Exact).then(|| format!("{precision} precision")),
            model
                .description
                .hint
                .filter(|&hint| hint != plan.hint)
                .map(|hint| format!("{} hints for a {hint} model", plan.hint)),
        ];
        identity.departures.extend(departures.into_iter().flatten());
        Ok(Self { network, sampling, identity, batch: batch.map_or(room.preferred, |batch| batch.min(room.most)) })
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> &Engine {
        self.network.engine()
    }
}

impl Colorizer for DetFill {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn batch(&self) -> usize {
        self.batch
    }

    fn colorize(&mut self, drawings: &[Drawing], progress: &mut dyn FnMut(f64)) -> Result<Vec<RgbImage>> {
        let conditions = drawings.iter().map(|drawing| drawing.inputs.condition()).collect::<Result<Vec<_>>>()?;
        let ids: Vec<&str> = drawings.iter().map(|drawing| drawing.id.as_str()).collect();
        let (mut done, passes) = (0, self.sampling.times().len() * drawings.len());
        let states = self.sampling.sample(&self.network, &Tensor::stack(&conditions, 0)?, &ids, &mut |pictures| {
            done += pictures;
            progress(done as f64 / passes as f64);
        })?;
        (0..drawings.len()).map(|index| to_picture(&states.get(index)?)).collect()
    }
}
