//! The U-Net of ADM (Dhariwal and Nichol 2021) as DetFill uses it. This one definition samples and trains, on every
//! device. It predicts `x_t - x0` from `x_t`, the condition `y` and the time step.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;

use super::architecture::BlockPlan;
use super::{Architecture, STATE_CHANNELS, Weights};
use crate::engine::{Batch, Conv, Engine, Features, Filter, Norm, Parameter, Pass, Resample};

/// The network, with its weights on an engine.
pub struct UNet {
    engine: Engine,
    architecture: Architecture,
    time: [Filter; 2],
    first: Filter,
    encoder: Vec<Block>,
    middle: (Block, Attention, Block),
    decoder: Vec<Block>,
    last_norm: Norm,
    last: Filter,
}

impl UNet {
    /// A network for sampling. The architecture is read from the tensors, which may have any float type.
    pub fn new(engine: &Engine, weights: &Weights) -> Result<Self> {
        Self::build(Architecture::of(weights)?, &Source { engine, weights, gradients: None })
    }

    /// A network for training, over two flat tensors in the order of [`Architecture::flatten`]. Each pass reads
    /// `weights` as they then are, and the way back adds to `gradients`.
    pub fn trainable(
        engine: &Engine,
        architecture: &Architecture,
        weights: &Tensor,
        gradients: &Tensor,
    ) -> Result<Self> {
        for flat in [weights, gradients] {
            engine.check_flat(flat, architecture.parameter_count())?;
        }
        let (weights, gradients) = (&architecture.unflatten(weights)?, &architecture.unflatten(gradients)?);
        Self::build(architecture.clone(), &Source { engine, weights, gradients: Some(gradients) })
    }

    fn build(architecture: Architecture, source: &Source) -> Result<Self> {
        let plan = architecture.plan();
        let block = |plan| Block::new(plan, source);
        Ok(Self {
            engine: source.engine.clone(),
            time: [source.filter("time_embed.0")?, source.filter("time_embed.2")?],
            first: source.filter("input_blocks.0.0")?,
            encoder: plan.encoder.iter().map(block).collect::<Result<_>>()?,
            middle: (block(&plan.middle[0])?, Attention::new("middle_block.1", source)?, block(&plan.middle[1])?),
            decoder: plan.decoder.iter().map(block).collect::<Result<_>>()?,
            last_norm: source.norm("out.0")?,
            last: source.filter("out.2")?,
            architecture,
        })
    }

    /// `input` is `x_t` stacked on `y`; `time` holds [`UNet::embed`] of each picture's step, or of one for all.
    pub(super) fn run(&self, pass: &mut Pass, input: &Features, time: &Features) -> Result<Features> {
        let time = pass.conv(Conv::new(&self.time[0], &[time]))?;
        let time = pass.conv(Conv::new(&self.time[1], &[&time]).silu())?;

        let mut h = pass.conv(Conv::new(&self.first, &[input]))?;
        let mut skips = vec![h.clone()];
        for block in &self.encoder {
            h = block.run(pass, &[&h], &time)?;
            skips.push(h.clone());
        }
        h = self.middle.0.run(pass, &[&h], &time)?;
        h = self.middle.1.run(pass, &h)?;
        h = self.middle.2.run(pass, &[&h], &time)?;
        for block in &self.decoder {
            h = match block.resample {
                Resample::Up => block.run(pass, &[&h], &time)?,
                _ => block.run(pass, &[&h, &skips.pop().context("a skip is missing")?], &time)?,
            };
        }
        pass.conv(Conv::new(&self.last, &[&h]).norm(&self.last_norm).silu())
    }

    /// Cosines, then sines, of `t * 10000^(-i / (C/2))`, rounded where PyTorch rounds.
    pub(super) fn embed(&self, t: u32) -> Vec<f32> {
        let half = self.architecture.channels() / 2;
        let rate = (-libm::log(1e4) / half as f64) as f32;
        let angles = (0..half).map(|i| t as f32 * libm::exp(f64::from(i as f32 * rate)) as f32);
        angles.clone().map(libm::cosf).chain(angles.map(libm::sinf)).collect()
    }

    /// One pass. `x_t`, `y` and the result are N x 5 x H x W, and `t` has each picture's step.
    pub fn forward(&self, x_t: &Tensor, y: &Tensor, t: &[u32]) -> Result<Tensor> {
        self.forward_in(&mut Pass::forward_only(&self.engine), x_t, y, t)
    }

    /// One pass of a [trainable](UNet::trainable) network, with the record that [`UNet::backward`] needs.
    pub fn forward_recorded(&self, x_t: &Tensor, y: &Tensor, t: &[u32]) -> Result<(Tensor, Pass)> {
        let mut pass = Pass::recording(&self.engine);
        Ok((self.forward_in(&mut pass, x_t, y, t)?, pass))
    }

    fn forward_in(&self, pass: &mut Pass, x_t: &Tensor, y: &Tensor, t: &[u32]) -> Result<Tensor> {
        self.check_state(y, t.len())?;
        let time: Vec<_> = t.iter().flat_map(|&t| self.embed(t)).collect();
        let time = Tensor::from_vec(time, (t.len(), 1, 1, ()), self.engine.device())?;
        self.engine.export(&self.run(pass, &self.engine.import(&[x_t, y])?, &self.engine.adopt(&time)?)?)
    }

    /// Adds to the gradients, given that of the loss with respect to the pass's result.
    ///
    /// They finish from the end of the flat tensor to its start. `finished` receives each range as it is done, so that
    /// it can be exchanged with other processes while the rest is computed.
    pub fn backward(
        &self,
        pass: Pass,
        d_output: &Tensor,
        finished: &mut dyn FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let total = self.architecture.parameter_count();
        let mut end = total;
        pass.backward(self.engine.import(&[d_output])?, &mut |done| {
            finished(total - done..std::mem::replace(&mut end, total - done))
        })
    }

    pub(super) fn check_state(&self, state: &Tensor, pictures: usize) -> Result<()> {
        let (found, channels, height, width) = state.dims4()?;
        ensure!(
            found == pictures && found > 0 && channels == STATE_CHANNELS,
            "the network takes {pictures} x {STATE_CHANNELS} x H x W here, not {:?}",
            state.dims()
        );
        self.architecture.check_size(height, width)
    }

    /// How many pictures of this size to sample at once.
    pub fn batch(&self, height: usize, width: usize) -> Result<Batch> {
        self.engine.batch(self.architecture.activations(height, width).0)
    }

    /// Its width, multipliers and block count.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The engine that it runs on.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}

/// A residual block whose second norm is scaled and shifted by the time.
struct Block {
    first_norm: Norm,
    first: Filter,
    time: Filter,
    skip: Option<Filter>,
    second_norm: Norm,
    second: Filter,
    resample: Resample,
}

impl Block {
    fn new(&BlockPlan { ref name, inputs, outputs, resample }: &BlockPlan, source: &Source) -> Result<Self> {
        Ok(Self {
            first_norm: source.norm(&format!("{name}.in_layers.0"))?,
            first: source.filter_after(resample, &format!("{name}.in_layers.2"))?,
            time: source.filter(&format!("{name}.emb_layers.1"))?,
            skip: (inputs != outputs).then(|| source.filter(&format!("{name}.skip_connection"))).transpose()?,
            second_norm: source.norm(&format!("{name}.out_layers.0"))?,
            second: source.filter(&format!("{name}.out_layers.3"))?,
            resample,
        })
    }

    fn run(&self, pass: &mut Pass, x: &[&Features], time: &Features) -> Result<Features> {
        let h = pass.conv(Conv::new(&self.first, x).norm(&self.first_norm).silu())?;
        let scale_shift = pass.conv(Conv::new(&self.time, &[time]).silu())?;
        let skip = match &self.skip {
            Some(filter) => pass.conv(Conv::new(filter, x))?,
            None => x[0].clone(),
        };
        let second = Conv::new(&self.second, &[&h]).norm(&self.second_norm).scale_shift(&scale_shift).silu();
        pass.conv(second.plus(&skip, self.resample))
    }
}

/// Self-attention among all pixels of the smallest level.
struct Attention {
    norm: Norm,
    qkv: Filter,
    project: Filter,
}

impl Attention {
    fn new(name: &str, source: &Source) -> Result<Self> {
        Ok(Self {
            norm: source.norm(&format!("{name}.norm"))?,
            qkv: source.filter(&format!("{name}.qkv"))?,
            project: source.filter(&format!("{name}.proj_out"))?,
        })
    }

    fn run(&self, pass: &mut Pass, x: &Features) -> Result<Features> {
        let qkv = pass.conv(Conv::new(&self.qkv, &[x]).norm(&self.norm))?;
        let mixed = pass.attention(&qkv)?;
        pass.conv(Conv::new(&self.project, &[&mixed]).plus(x, Resample::Same))
    }
}

/// Hands out layers by name, from tensors whose names and shapes have been checked.
struct Source<'a> {
    engine: &'a Engine,
    weights: &'a Weights,
    gradients: Option<&'a Weights>,
}

impl Source<'_> {
    fn parameter(&self, name: String) -> Result<Parameter> {
        let gradient = self.gradients.map(|gradients| gradients[&name].clone());
        Ok(Parameter { value: self.engine.upload(&self.weights[&name])?, gradient })
    }

    fn norm(&self, name: &str) -> Result<Norm> {
        Ok(Norm { gamma: self.parameter(format!("{name}.weight"))?, beta: self.parameter(format!("{name}.bias"))? })
    }

    fn filter(&self, name: &str) -> Result<Filter> {
        self.filter_after(Resample::Same, name)
    }

    fn filter_after(&self, resample: Resample, name: &str) -> Result<Filter> {
        let (weight, bias) = (self.parameter(format!("{name}.weight"))?, self.parameter(format!("{name}.bias"))?);
        let filter = Filter::new(weight, bias)?.after(resample);
        if self.gradients.is_some() { Ok(filter) } else { self.engine.pack(filter) }
    }
}
