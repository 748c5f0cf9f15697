//! The mathematics of training: the loss, its gradient, and the update.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::loader::Batch;
use super::schedule::Plateau;
use super::{muon, rollout};
use crate::config::{Config, Optimizer};
use crate::engine::{AdamStep, Engine};
use crate::eval::lpips;
use crate::launch::Collective;
use crate::model::{Architecture, UNet, Weights, training_pair};

/// The gradients that are sent to the other ranks together: enough to fill a link, few enough to start early.
const BUCKET: usize = 6 << 20;

/// How far a run has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub updates: u64,
    pub plateau: Plateau,
}

/// All that an update changes. The tensors are flat, in the order of [`Architecture::flatten`].
pub struct State {
    pub weights: Tensor,
    /// The exponential moving average of the weights.
    pub average: Tensor,
    /// Adam's running mean of the gradients, and that of their squares.
    pub mean: Tensor,
    pub mean_square: Tensor,
    pub counters: Counters,
}

impl State {
    /// The state before the first update.
    pub fn new(weights: Tensor, config: &Config) -> Result<Self> {
        let counters = Counters { updates: 0, plateau: Plateau::new(config.adam.rate) };
        Ok(Self {
            average: weights.copy()?,
            mean: weights.zeros_like()?,
            mean_square: weights.zeros_like()?,
            weights,
            counters,
        })
    }
}

/// A network in training.
pub struct Learner<'a> {
    pub state: State,
    /// The sum over the micro-batches since the last update.
    pub gradients: Tensor,
    config: &'a Config,
    network: UNet,
    averaged: UNet,
    lpips: Option<lpips::Loss>,
}

impl<'a> Learner<'a> {
    /// `state` is on the engine's device. Without `lpips` the loss is L1 alone.
    pub fn new(
        engine: &Engine,
        architecture: &Architecture,
        state: State,
        config: &'a Config,
        lpips: Option<lpips::Loss>,
    ) -> Result<Self> {
        let gradients = state.weights.zeros_like()?;
        let over = |weights| UNet::trainable(engine, architecture, weights, &gradients);
        Ok(Self { network: over(&state.weights)?, averaged: over(&state.average)?, state, config, gradients, lpips })
    }

    /// Whether the run's result is the average yet. Until then that is only an older copy of the weights.
    fn is_averaging(&self, updates: u64) -> bool {
        self.config.ema.enabled && updates * self.config.training.accumulate >= self.config.ema.start
    }

    /// The network that the run would deliver now.
    pub fn delivered(&self) -> &UNet {
        if self.is_averaging(self.state.counters.updates) { &self.averaged } else { &self.network }
    }

    /// Its weights.
    pub fn delivered_weights(&self) -> Result<Weights> {
        let State { weights, average, counters, .. } = &self.state;
        self.network.architecture().unflatten(if self.is_averaging(counters.updates) { average } else { weights })
    }

    /// Adds a micro-batch's gradient, and returns its L1 and LPIPS terms, still on the device.
    ///
    /// Given a `collective`, it also sums the gradients over the ranks, each bucket as soon as it is finished.
    pub fn accumulate(&self, batch: &Batch, mut collective: Option<&mut (dyn Collective + '_)>) -> Result<Tensor> {
        let (x_t, y, target) = self.pair(&self.network, batch)?;
        let (output, pass) = self.network.forward_recorded(&x_t, &y, &batch.times)?;
        let (terms, d_output) = self.loss(&output, &target)?;
        let mut unsent = self.gradients.elem_count();
        let bucket = BUCKET.min(unsent / 4);
        self.network.backward(pass, &d_output, &mut |finished| match &mut collective {
            Some(collective) if unsent - finished.start >= bucket || (finished.start == 0 && unsent > 0) => {
                let end = std::mem::replace(&mut unsent, finished.start);
                collective.start_sum(&self.gradients.narrow(0, finished.start, end - finished.start)?)
            }
            _ => Ok(()),
        })?;
        if let Some(collective) = collective {
            ensure!(unsent == 0, "the backward pass left {unsent} gradients unreported");
            collective.finish()?;
        }
        Ok(terms)
    }

    /// The L1 and LPIPS terms of the delivered network on a batch.
    pub fn evaluate(&self, batch: &Batch) -> Result<Tensor> {
        let (x_t, y, target) = self.pair(self.delivered(), batch)?;
        let output = self.delivered().forward(&x_t, &y, &batch.times)?;
        let distance = self.lpips.as_ref().map(|lpips| lpips.value(&colour(&output)?, &colour(&target)?));
        terms(&(&output - &target)?, distance.transpose()?)
    }

    /// The network's two inputs, and what it should make of them.
    fn pair(&self, network: &UNet, batch: &Batch) -> Result<(Tensor, Tensor, Tensor)> {
        let engine = network.engine();
        let (x0, y) = batch.ends(engine.device())?;
        let (x_t, target) = match self.config.training.rollout {
            0 => training_pair(engine, &x0, &y, &batch.times, &batch.noise)?,
            passes => rollout::pair(network, &x0, &y, &batch.times, &batch.noise, passes)?,
        };
        Ok((x_t, y, target))
    }

    /// The two terms, and the gradient of `L1 + weight LPIPS` with respect to `output`.
    fn loss(&self, output: &Tensor, target: &Tensor) -> Result<(Tensor, Tensor)> {
        let difference = (output - target)?;
        let d_l1 = (difference.sign()? / difference.elem_count() as f64)?;
        let Some(lpips) = &self.lpips else { return Ok((terms(&difference, None)?, d_l1)) };
        let (distance, d_colour) = lpips.value_and_gradient(&colour(output)?, &colour(target)?)?;
        let d_lpips = (d_colour * self.config.lpips_weight)?.pad_with_zeros(1, 2, 0)?;
        Ok((terms(&difference, Some(distance))?, (d_l1 + d_lpips)?))
    }

    /// One update with the mean gradient of the micro-batches of `ranks` ranks, whose mean loss was `loss`.
    /// Returns the rate that it used.
    pub fn update(&mut self, loss: f64, ranks: usize, planned_updates: u64) -> Result<f64> {
        let (Config { adam, schedule, ema, .. }, engine) = (self.config, self.network.engine());
        let State { weights, average, mean, mean_square, counters } = &self.state;
        let (rate, number) = (counters.plateau.rate(schedule, counters.updates, planned_updates), counters.updates + 1);
        let mut gradient_scale = 1.0 / (ranks as u64 * self.config.training.accumulate) as f64;
        if let Some(most) = adam.clip_norm {
            let norm = gradient_scale * engine.sum_of_squares(&self.gradients)?.sqrt();
            gradient_scale *= (most / (norm + 1e-6)).min(1.0);
        }
        let decay = if self.is_averaging(number) { ema.decay } else { 0.0 };
        let step = AdamStep {
            weights,
            gradients: &self.gradients,
            mean,
            mean_square,
            average: (ema.enabled && number.is_multiple_of(ema.interval)).then_some((average, decay)),
            gradient_scale,
            rate,
            betas: (adam.beta1, adam.beta2),
            epsilon: adam.epsilon,
            number,
        };
        match adam.kind {
            Optimizer::Adam => engine.adam(&step)?,
            Optimizer::Muon => muon::update(engine, self.network.architecture(), &step)?,
        }
        self.state.counters.updates = number;
        self.state.counters.plateau.observe(schedule, loss);
        Ok(rate)
    }

    /// Whether the state is fit to be saved. A finite loss does not prove that its gradient was finite.
    pub fn is_finite(&self) -> Result<bool> {
        let squares = |values| self.network.engine().sum_of_squares(values);
        Ok((squares(&self.state.weights)? + squares(&self.state.mean_square)?).is_finite())
    }
}

/// The colour channels of a state, which are what LPIPS sees.
fn colour(state: &Tensor) -> Result<Tensor> {
    Ok(state.narrow(1, 2, 3)?.contiguous()?)
}

/// The loss's two terms: the mean absolute `difference`, and the LPIPS `distance` or 0.
fn terms(difference: &Tensor, distance: Option<Tensor>) -> Result<Tensor> {
    // A mean of rows' means keeps f32 sums short, and a GPU busy.
    let l1 = difference.abs()?.mean(3)?.mean_all()?;
    let distance = distance.map_or_else(|| l1.zeros_like(), Ok)?;
    Ok(Tensor::stack(&[l1, distance], 0)?)
}
