//! The Brownian bridge (Li et al. 2023): `x_t = (1 - m_t) x0 + m_t y + sqrt(2 m_t (1 - m_t)) z`.

use std::fmt;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{PAPER_STEPS, UNet};
use crate::engine::{Engine, Pass, Walk, WalkStep};
use crate::random::Key;

/// Time runs from 0, the picture, to 999, the condition.
pub const TIME_STEPS: u32 = 1000;

/// How far along the bridge time `t` is: linear from 0.001 to 0.999.
fn m(t: u32) -> f64 {
    0.001 + 0.998 * f64::from(t) / f64::from(TIME_STEPS - 1)
}

fn variance(t: u32) -> f64 {
    2.0 * m(t) * (1.0 - m(t))
}

/// The rule that takes the state from one time to an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Sampler {
    /// Upstream's rule, behind every published number. With few steps it turns the picture grey.
    Paper,
    /// The bridge's true posterior, which is good from about ten steps.
    Posterior,
    /// The same bridge without noise, so the seed has no effect. With few steps it has the best SSIM and LPIPS.
    Deterministic,
}

impl fmt::Display for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no sampler is hidden").get_name())
    }
}

/// All that decides a picture besides the network, the condition and the picture's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Sampling {
    sampler: Sampler,
    steps: usize,
    seed: u64,
}

impl Sampling {
    /// Without a `sampler`, takes `paper` from 200 steps up and `posterior` below.
    pub fn new(sampler: Option<Sampler>, steps: usize, seed: u64) -> Result<Self> {
        ensure!((3..=TIME_STEPS as usize).contains(&steps), "cannot sample in {steps} steps; use 3 to {TIME_STEPS}");
        let suited = if steps < PAPER_STEPS { Sampler::Posterior } else { Sampler::Paper };
        Ok(Self { sampler: sampler.unwrap_or(suited), steps, seed })
    }

    /// The update rule.
    pub fn sampler(&self) -> Sampler {
        self.sampler
    }

    /// The steps asked for.
    pub fn steps(&self) -> usize {
        self.steps
    }

    /// The seed of the noise.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The times at which the network runs, one pass each.
    pub fn times(&self) -> Vec<u32> {
        let (steps, last) = (self.steps as u32, TIME_STEPS - 1);
        if steps == TIME_STEPS {
            return (0..TIME_STEPS).rev().collect();
        }
        // In integers: in floating point one of the paper's 200 steps comes out one off.
        let mut times: Vec<_> = (0..steps - 2).map(|i| last * (steps - 2 - i) / (steps - 2)).chain([1, 0]).collect();
        times.dedup();
        times
    }

    /// The weights of `x_t`, the estimate of `x0`, the condition and fresh noise in `x_s`.
    fn update(&self, t: u32, s: u32) -> [f64; 4] {
        let keep = m(s) / m(t);
        let spread = (2.0 * m(s) * (1.0 - keep)).sqrt();
        match self.sampler {
            Sampler::Paper => [keep, (1.0 - keep) * ((1.0 - m(t)) / (1.0 - m(s))), 0.0, spread],
            Sampler::Posterior => [keep, 1.0 - keep, 0.0, spread],
            // As DDIM (Song et al. 2021): what `x_t` has beyond the bridge's mean is scaled to the next variance.
            Sampler::Deterministic => {
                let keep = (variance(s) / variance(t)).sqrt();
                [keep, 1.0 - m(s) - keep * (1.0 - m(t)), m(s) - keep * m(t), 0.0]
            }
        }
    }

    /// Walks from the conditions `y`, N x 5 x H x W, to the estimates of `x0`, which are returned on the CPU.
    ///
    /// A picture's noise depends on the seed, its id and the time alone, so the other pictures never change it.
    /// `on_pass` receives the number of pictures in each finished pass.
    pub fn sample(
        &self,
        network: &UNet,
        y: &Tensor,
        ids: &[impl AsRef<str>],
        on_pass: &mut dyn FnMut(usize),
    ) -> Result<Tensor> {
        network.check_state(y, ids.len())?;
        let (engine, times) = (network.engine(), self.times());
        let step = |(index, &time): (usize, &u32)| {
            // The last estimate is the result, unclipped.
            let weights = times.get(index + 1).map_or([0.0, 1.0, 0.0, 0.0], |&next| self.update(time, next));
            let [keep, trust, anchor, spread] = weights.map(|weight| weight as f32);
            WalkStep { time, embedding: network.embed(time), keep, trust, anchor, spread }
        };
        let steps: Vec<_> = times.iter().enumerate().map(step).collect();
        let keys: Vec<_> = ids.iter().map(|id| Key::new(self.seed, id.as_ref())).collect();
        let most = network.batch(y.dim(2)?, y.dim(3)?)?.most;
        let mut pieces = Vec::new();
        for (index, keys) in keys.chunks(most).enumerate() {
            let walk = Walk {
                start: &engine.upload(&y.narrow(0, index * most, keys.len())?)?,
                keys,
                steps: &steps,
                network: &|input, time| network.run(&mut Pass::forward_only(engine), input, time),
            };
            pieces.push(engine.walk(&walk, &mut || on_pass(keys.len()))?.to_device(&Device::Cpu)?);
        }
        Ok(Tensor::cat(&pieces, 0)?)
    }
}

/// The network's input `x_t` and the value `x_t - x0` that it must predict, on the engine's device.
///
/// `x0` and `y` are N x 5 x H x W; each picture has a time and a key for its noise.
pub fn training_pair(engine: &Engine, x0: &Tensor, y: &Tensor, t: &[u32], keys: &[Key]) -> Result<(Tensor, Tensor)> {
    let (x0, y) = (engine.upload(x0)?, engine.upload(y)?);
    let (_, channels, height, width) = x0.dims4()?;
    let each = |weight: fn(u32) -> f64| {
        let weights: Vec<_> = t.iter().map(|&t| weight(t) as f32).collect();
        Tensor::from_vec(weights, (t.len(), 1, 1, 1), engine.device())
    };
    let noise = engine.noise(keys, (channels, height, width))?.broadcast_mul(&each(|t| variance(t).sqrt())?)?;
    let target = ((y - &x0)?.broadcast_mul(&each(m)?)? + noise)?;
    Ok(((x0 + &target)?, target))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(steps: usize) -> Vec<u32> {
        Sampling::new(None, steps, 0).unwrap().times()
    }

    #[test]
    fn times_fall_from_the_condition_to_the_picture() {
        assert_eq!(times(3), [999, 1, 0]);
        assert_eq!(times(6), [999, 749, 499, 249, 1, 0]);
        assert_eq!(times(200)[..3], [999, 993, 988]);
        assert_eq!([200, 999, 1000].map(|steps| times(steps).len()), [200, 998, 1000]);
        assert!((3..=1000).all(|steps| times(steps).is_sorted_by(|a, b| a > b)));
        assert!([2, 1001].iter().all(|&steps| Sampling::new(None, steps, 0).is_err()));
    }

    #[test]
    fn the_samplers_for_few_steps_keep_the_bridges_mean_and_variance() {
        for sampler in [Sampler::Posterior, Sampler::Deterministic] {
            for (t, s) in [(999, 874), (500, 499), (124, 1)] {
                let [keep, trust, anchor, spread] = Sampling::new(Some(sampler), 10, 0).unwrap().update(t, s);
                assert!((keep * m(t) + anchor - m(s)).abs() < 1e-12);
                assert!((keep * (1.0 - m(t)) + trust - (1.0 - m(s))).abs() < 1e-12);
                assert!((keep * keep * variance(t) + spread * spread - variance(s)).abs() < 1e-12);
                assert_eq!(spread == 0.0, sampler == Sampler::Deterministic);
            }
        }
    }
}
