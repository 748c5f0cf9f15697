//! The pretrained networks behind the metrics, written in the engine's operators.
//!
//! Each reads its weights under the names of its makers' file, so no converted copy of them exists.

pub(super) mod cnn;
pub(super) mod embedding;
pub(super) mod inception;
pub(super) mod ops;
pub(super) mod perceptual;
#[cfg(test)]
pub(super) mod tests;
mod vit;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;

use self::embedding::{Adapter, Embedder};
use self::perceptual::{Dists, Lpips};
use super::{Metric, Prepared, weights};
use crate::checkpoint::{self, Tensors};
use crate::engine::Engine;
use crate::fetch::Fetcher;

/// The mean and deviation of each colour channel, for values from 0 to 1.
type Normalisation = [[f32; 3]; 2];
const IMAGENET: Normalisation = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

/// A metric that maps each picture to features, and compares those.
pub(super) trait Network: Send + Sync {
    /// How many pictures like this one to take at once.
    fn batch(&self, picture: &Prepared) -> Result<usize>;

    /// The features of pictures of one size. The first axis of each tensor counts the pictures.
    fn features(&self, pictures: &[&Prepared]) -> Result<Vec<Tensor>>;

    /// The score of one picture's features against another's.
    fn compare(&self, prediction: &[Tensor], truth: &[Tensor]) -> Result<f64>;
}

type Lookup = dyn Fn(&str, &[usize]) -> Result<Tensor> + Sync;

/// Weights by name. Each is asked for with its shape, so another network's file is refused.
pub(super) struct Store(Box<Lookup>);

impl Store {
    fn new(origin: String, tensors: Tensors) -> Self {
        Self(Box::new(move |name, shape| {
            let tensor =
                tensors.get(name).with_context(|| format!("{origin} has no tensor {name}; is it the right file?"))?;
            ensure!(tensor.dims() == shape, "{name} in {origin} has the shape {:?}, not {shape:?}", tensor.dims());
            Ok(tensor.clone())
        }))
    }

    /// The tensors of a file under the first of `prefixes` that has any.
    pub fn open(path: &Path, prefixes: &[&str]) -> Result<Self> {
        Ok(Self::new(path.display().to_string(), checkpoint::read(path, prefixes)?.tensors))
    }

    fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        (self.0)(name, shape)
    }

    /// A layer's `weight` of this shape, and its `bias`.
    pub fn layer(&self, name: &str, shape: &[usize]) -> Result<(Tensor, Tensor)> {
        Ok((self.get(&format!("{name}.weight"), shape)?, self.get(&format!("{name}.bias"), &shape[..1])?))
    }
}

/// Fetches and loads the network of `metric`, if it has one.
pub(super) fn load(metric: Metric, engine: &Engine, fetcher: &Fetcher) -> Result<Option<Box<dyn Network>>> {
    Ok(Some(match (metric, &weights::of_metric(metric, fetcher)?[..]) {
        (Metric::Lpips, [file]) => Box::new(Lpips::alex(engine, &perceptual::open_alexnet(file)?)?),
        (Metric::LpipsVgg, [file]) => Box::new(Lpips::vgg(engine, &Store::open(file, &["features."])?)?),
        (Metric::Dists, [file]) => Box::new(Dists::new(engine, &Store::open(file, &["features."])?)?),
        (Metric::Openclip, [file]) => Box::new(Embedder::openclip(engine, &Store::open(file, &["visual."])?)?),
        (Metric::Dino, [file]) => Box::new(Embedder::dino(engine, &Store::open(file, &[""])?)?),
        (Metric::Dreamsim, [backbones @ .., settings, adapter]) => {
            let backbone = |index: usize| Store::open(&backbones[index], &["state_dict.", ""]);
            Box::new(Embedder::dreamsim(engine, backbone, &Adapter::open(settings, adapter)?)?)
        }
        _ => return Ok(None),
    }))
}
