//! LPIPS (Zhang et al. 2018, version 0.1) and DISTS (Ding et al. 2020), with their small learned heads built in.

use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::cnn::Stages;
use super::ops::{self, Pool, Reduce};
use super::{IMAGENET, Network, Normalisation, Store};
use crate::checkpoint::{self, Tensors, tensors_from_bytes};
use crate::engine::{Engine, Features};
use crate::eval::Prepared;

const ALEX_HEADS: &[u8] = include_bytes!("heads/lpips_alex.pth");
const VGG_HEADS: &[u8] = include_bytes!("heads/lpips_vgg.pth");
const DISTS_HEADS: &[u8] = include_bytes!("heads/dists.pth");

/// LPIPS's normalisation, which is for values from -1 to 1.
pub const SHIFT_AND_SCALE: Normalisation = [[-0.030, -0.088, -0.188], [0.458, 0.448, 0.450]];
/// The shortest side from which AlexNet's last layers still get a pixel.
pub const ALEXNET_SIDE: usize = 31;
/// The same for VGG16 with its maximum pools.
pub const VGG_SIDE: usize = 16;

/// AlexNet under torchvision's numbers, from torchvision's file or from the LPIPS inside a checkpoint of upstream's.
pub fn open_alexnet(path: &Path) -> Result<Store> {
    let tensors = checkpoint::read(path, &["features.", "model.loss_fn_alex.", "loss_fn_alex."])?.tensors;
    for (name, head) in tensors_from_bytes(ALEX_HEADS, "")? {
        let values = |tensor: &Tensor| tensor.flatten_all()?.to_vec1::<f32>();
        let is_official =
            tensors.get(&name).map(values).transpose()?.is_none_or(|found| values(&head).is_ok_and(|v| v == found));
        ensure!(is_official, "the LPIPS in {} is not the published one: its {name} differs", path.display());
    }
    let unsliced = |name: &str| Some(name.strip_prefix("net.slice")?.split_once('.')?.1.to_owned());
    let renamed: Tensors =
        tensors.into_iter().map(|(name, tensor)| (unsliced(&name).unwrap_or(name), tensor)).collect();
    Ok(Store::new(path.display().to_string(), renamed))
}

/// The pictures as N x H x W x 3, with `map` applied to each value and its channel.
fn import(engine: &Engine, pictures: &[&Prepared], map: impl Fn(f32, usize) -> f32) -> Result<Features> {
    let pixels = pictures.iter().flat_map(|picture| picture.floats.values.as_chunks::<3>().0);
    let values: Vec<[f32; 3]> = pixels.map(|pixel| [0, 1, 2].map(|c| map(pixel[c], c))).collect();
    let shape = (pictures.len(), pictures[0].floats.height, pictures[0].floats.width, 3);
    engine.adopt(&Tensor::from_vec(values.into_flattened(), shape, engine.device())?)
}

fn batch(engine: &Engine, picture: &Prepared) -> Result<usize> {
    // VGG16 keeps 122 values a pixel, and works on 128 more.
    Ok(engine.batch(250 * picture.floats.width * picture.floats.height)?.preferred)
}

/// LPIPS on either network.
pub struct Lpips {
    pub network: Stages,
    /// For each stage, the weight of each channel.
    pub heads: Vec<Tensor>,
}

impl Lpips {
    pub fn alex(engine: &Engine, store: &Store) -> Result<Self> {
        Self::new(Stages::alexnet(engine, store)?, ALEX_HEADS)
    }

    pub fn vgg(engine: &Engine, store: &Store) -> Result<Self> {
        Self::new(Stages::vgg16(engine, store, Pool::max(2))?, VGG_HEADS)
    }

    fn new(network: Stages, heads: &[u8]) -> Result<Self> {
        let heads =
            tensors_from_bytes(heads, "")?.into_values().map(|head| network.engine.upload(&head.flatten_all()?));
        Ok(Self { heads: heads.collect::<Result<_>>()?, network })
    }
}

impl Network for Lpips {
    fn batch(&self, picture: &Prepared) -> Result<usize> {
        batch(&self.network.engine, picture)
    }

    fn features(&self, pictures: &[&Prepared]) -> Result<Vec<Tensor>> {
        let [shift, scale] = SHIFT_AND_SCALE;
        self.network.taps(&import(&self.network.engine, pictures, |x, c| (2.0 * x - 1.0 - shift[c]) / scale[c])?)
    }

    fn compare(&self, prediction: &[Tensor], truth: &[Tensor]) -> Result<f64> {
        prediction.iter().zip(truth).zip(&self.heads).map(|((x, y), head)| ops::unit_distance(x, y, head)).sum()
    }
}

/// DISTS.
pub struct Dists {
    network: Stages,
    /// For each channel of the picture and then of the stages, the weights of its mean's and its structure's likeness.
    heads: Vec<(f64, f64)>,
}

impl Dists {
    pub fn new(engine: &Engine, store: &Store) -> Result<Self> {
        let heads = tensors_from_bytes(DISTS_HEADS, "")?;
        let values = |name: &str| heads[name].flatten_all()?.to_vec1::<f32>();
        let heads = values("alpha")?.into_iter().zip(values("beta")?).map(|(alpha, beta)| (alpha.into(), beta.into()));
        let pool = Pool { reduce: Reduce::Energy, size: 3, stride: 2, padding: 1 };
        Ok(Self { network: Stages::vgg16(engine, store, pool)?, heads: heads.collect() })
    }
}

impl Network for Dists {
    fn batch(&self, picture: &Prepared) -> Result<usize> {
        batch(&self.network.engine, picture)
    }

    fn features(&self, pictures: &[&Prepared]) -> Result<Vec<Tensor>> {
        let ([mean, deviation], engine) = (IMAGENET, &self.network.engine);
        let taps = self.network.taps(&import(engine, pictures, |x, c| (x - mean[c]) / deviation[c])?)?;
        Ok([vec![import(engine, pictures, |x, _| x)?.tensor()?], taps].concat())
    }

    fn compare(&self, prediction: &[Tensor], truth: &[Tensor]) -> Result<f64> {
        const C: f64 = 1e-6;
        let (mut heads, mut unlike) = (self.heads.iter(), 0.0);
        for (x, y) in prediction.iter().zip(truth) {
            let moments = ops::moments(x, y)?;
            for (channel, (alpha, beta)) in (0..moments[0].len()).zip(&mut heads) {
                let [x, y, squares, products] = [0, 1, 2, 3].map(|term| moments[term][channel]);
                let (variances, covariance) = (squares - (x * x + y * y), products - x * y);
                unlike += alpha * (1.0 - (2.0 * x * y + C) / (x * x + y * y + C));
                unlike += beta * (1.0 - (2.0 * covariance + C) / (variances + C));
            }
        }
        Ok(unlike / self.heads.iter().map(|(alpha, beta)| alpha + beta).sum::<f64>())
    }
}
