//! A U-Net of random weights on random pictures, to compare engines by and to time them.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use candle_core::{Device, Shape, Tensor};
use detfill::engine::{AdamStep, Agreement, Engine, relative_error};
use detfill::model::{Architecture, STATE_CHANNELS, Sampling, UNet, Weights};
use detfill::random::Key;

/// Each timing runs for about this many seconds, so that a GPU settles at the clock rate of a long job.
const SECONDS: f64 = 1.5;

pub struct Subject {
    architecture: Architecture,
    weights: Weights,
    x: Tensor,
    y: Tensor,
    times: Vec<u32>,
}

/// A pass's result, and the flat gradient of the weights.
pub struct Derivative {
    output: Tensor,
    gradients: Tensor,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, batches of {} at {} px", self.architecture, self.times.len(), self.x.dims()[2])
    }
}

fn normal(name: &str, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let mut values = vec![0.0; shape.elem_count()];
    Key::new(1, name).fill_normal(&mut values);
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}

fn agreement(what: &str, found: &Tensor, expected: &Tensor) -> Result<Agreement> {
    Ok(Agreement { what: what.into(), error: relative_error(found, expected)? })
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

impl Subject {
    /// Unlike a network before training, it has no layer of zeros, which would hide the layers before it.
    pub fn new(architecture: Architecture, size: usize, batch: usize) -> Result<Self> {
        architecture.check_size(size, size)?;
        let mut weights = Weights::new();
        for (name, shape) in architecture.tensors() {
            let (spread, mean) = match &shape[1..] {
                [] => (0.1, if name.ends_with(".weight") { 1.0 } else { 0.0 }),
                inputs => ((inputs.iter().product::<usize>() as f64).sqrt().recip(), 0.0),
            };
            let values = normal(&name, shape)?.affine(spread, mean)?;
            weights.insert(name, values);
        }
        let [x, y] = ["x", "y"].map(|name| normal(name, (batch, STATE_CHANNELS, size, size)));
        let times = (1..=batch as u32).map(|index| index * 389 % 1000).collect();
        Ok(Self { architecture, weights, x: x?, y: y?, times })
    }

    /// The network, its flat weights and their gradients.
    fn trainable(&self, engine: &Engine) -> Result<(UNet, Tensor, Tensor)> {
        let weights = self.architecture.flatten(&self.weights, engine.device())?;
        let gradients = weights.zeros_like()?;
        Ok((UNet::trainable(engine, &self.architecture, &weights, &gradients)?, weights, gradients))
    }

    pub fn differentiate(&self, engine: &Engine) -> Result<Derivative> {
        let (network, _, gradients) = self.trainable(engine)?;
        let (output, pass) = network.forward_recorded(&self.x, &self.y, &self.times)?;
        network.backward(pass, &normal("gradient", output.shape())?, &mut |_| Ok(()))?;
        Ok(Derivative { output, gradients: gradients.to_device(&Device::Cpu)? })
    }

    /// The errors of a pass and of each layer's gradient.
    pub fn compare(&self, engine: &Engine, plain: &Derivative) -> Result<Vec<Agreement>> {
        let ours = self.differentiate(engine)?;
        let mut agreements = vec![agreement("result", &ours.output, &plain.output)?];
        let [ours, plain] = [&ours, plain].map(|side| self.architecture.unflatten(&side.gradients));
        let (ours, plain) = (ours?, plain?);
        for layer in ours.keys().filter_map(|name| name.strip_suffix(".weight")) {
            // A bias before a norm can have a true gradient of zero, so it is measured together with its weights.
            let joined = |side: &Weights| {
                let [weight, bias] = ["weight", "bias"].map(|part| side[&format!("{layer}.{part}")].flatten_all());
                Tensor::cat(&[weight?, bias?], 0)
            };
            agreements.push(agreement(&format!("gradient of {layer}"), &joined(&ours)?, &joined(&plain)?)?);
        }
        Ok(agreements)
    }

    fn ids(&self) -> Vec<String> {
        (0..self.times.len()).map(|index| index.to_string()).collect()
    }

    /// The differences between results that must have the same bits.
    pub fn repeat(&self, engine: &Engine) -> Result<Vec<Agreement>> {
        let (network, ids, last) = (UNet::new(engine, &self.weights)?, self.ids(), self.times.len() - 1);
        let sample = |y: &Tensor, ids: &[String]| Sampling::new(None, 3, 1)?.sample(&network, y, ids, &mut |_| ());
        let (batch, alone) = (sample(&self.y, &ids)?, sample(&self.y.narrow(0, last, 1)?, &ids[last..])?);
        Ok(vec![
            agreement("a batch sampled twice", &sample(&self.y, &ids)?, &batch)?,
            agreement("a picture alone and in its batch", &alone, &batch.narrow(0, last, 1)?)?,
            agreement(
                "a gradient taken twice",
                &self.differentiate(engine)?.gradients,
                &self.differentiate(engine)?.gradients,
            )?,
        ])
    }

    /// The seconds of one step of sampling the batch, with its share of the walk's setting up.
    pub fn time_pass(&self, engine: &Engine) -> Result<f64> {
        let network = UNet::new(engine, &self.weights)?;
        let time = |steps| {
            let (sampling, start) = (Sampling::new(None, steps, 1)?, Instant::now());
            sampling.sample(&network, &self.y, &self.ids(), &mut |_| ())?;
            anyhow::Ok(start.elapsed().as_secs_f64() / steps as f64)
        };
        time(3)?;
        time(((2.0 * SECONDS / time(3)?) as usize).clamp(3, 200))
    }

    /// The median seconds of a pass, the way back from an L1 loss, and an Adam update.
    pub fn time_training(&self, engine: &Engine) -> Result<f64> {
        let (network, weights, gradients) = self.trainable(engine)?;
        let (x, y) = (engine.upload(&self.x)?, engine.upload(&self.y)?);
        let (mean, mean_square, mut seconds) = (weights.zeros_like()?, weights.zeros_like()?, Vec::new());
        while seconds.len() < 4 || seconds[1..].iter().sum::<f64>() < SECONDS {
            let start = Instant::now();
            let (output, pass) = network.forward_recorded(&x, &y, &self.times)?;
            network.backward(pass, &((output - &y)?.sign()? / y.elem_count() as f64)?, &mut |_| Ok(()))?;
            engine.adam(&AdamStep {
                weights: &weights,
                gradients: &gradients,
                mean: &mean,
                mean_square: &mean_square,
                average: None,
                gradient_scale: 1.0,
                rate: 1e-4,
                betas: (0.9, 0.999),
                epsilon: 1e-8,
                number: seconds.len() as u64 + 1,
            })?;
            engine.device().synchronize()?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        Ok(median(seconds.split_off(1)))
    }
}
