//! The U-Net's size, and the names and shapes of the tensors that follow from it.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use serde::Serialize;

use super::STATE_CHANNELS;
use crate::engine::{GROUPS, HEAD_WIDTH, Resample};
use crate::random::Key;

/// A network's tensors under upstream's names, without `denoise_fn.`.
pub type Weights = BTreeMap<String, Tensor>;

/// The most pixels of a picture inside the network.
const MAX_PIXELS: usize = 2048 * 2048;
/// The most channels of a level, levels, and blocks of a level.
const MAX_SIZE: (usize, usize, usize) = (4096, 8, 16);

/// Width, multipliers and block count. The paper's are 96, (1, 4, 8) and 2.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Architecture {
    channels: usize,
    multipliers: Vec<usize>,
    blocks: usize,
}

/// One residual block.
pub(super) struct BlockPlan {
    pub name: String,
    pub inputs: usize,
    pub outputs: usize,
    pub resample: Resample,
}

/// The residual blocks in running order.
pub(super) struct Plan {
    pub encoder: Vec<BlockPlan>,
    pub middle: [BlockPlan; 2],
    pub decoder: Vec<BlockPlan>,
}

impl Architecture {
    /// Level `i` has `channels * multipliers[i]` channels and `blocks` blocks.
    pub fn new(channels: usize, multipliers: Vec<usize>, blocks: usize) -> Result<Self> {
        let (widest, levels, most_blocks) = MAX_SIZE;
        ensure!(
            channels > 0 && channels.is_multiple_of(GROUPS),
            "model_channels is {channels}; the norms need a multiple of {GROUPS}"
        );
        ensure!(
            (1..=levels).contains(&multipliers.len())
                && multipliers.iter().all(|m| (1..=widest / channels).contains(m)),
            "channel_mult is {multipliers:?}; use 1 to {levels} levels of {channels} to {widest} channels"
        );
        ensure!((1..=most_blocks).contains(&blocks), "num_res_blocks is {blocks}; use 1 to {most_blocks}");
        let architecture = Self { channels, multipliers, blocks };
        let middle = architecture.middle_channels();
        ensure!(
            middle.is_multiple_of(HEAD_WIDTH),
            "the last level has {middle} channels; attention needs a multiple of {HEAD_WIDTH}"
        );
        Ok(architecture)
    }

    /// Reads the architecture from the tensors, and refuses a tensor that is missing, extra or of another shape.
    pub fn of(weights: &Weights) -> Result<Self> {
        let outputs = |layer: String| weights.get(&format!("{layer}.weight")).and_then(|x| x.dims().first().copied());
        let channels = outputs("input_blocks.0.0".into())
            .filter(|&channels| channels > 0)
            .context("there is no tensor `input_blocks.0.0.weight`, so this is not a DetFill U-Net")?;
        let encoder: Vec<_> = (1..).map_while(|i| outputs(format!("input_blocks.{i}.0.in_layers.2"))).collect();
        // The decoder's first doubling follows its first level, which has one block more than the encoder's.
        let doubles = |i: &usize| outputs(format!("output_blocks.{i}.1.in_layers.2")).is_some();
        let blocks = (1..encoder.len()).find(doubles).unwrap_or(encoder.len());
        let multipliers = encoder.iter().step_by(blocks + 1).map(|width| width / channels).collect();
        let architecture = Self::new(channels, multipliers, blocks)?;
        let expected: BTreeMap<_, _> = architecture.tensors().into_iter().collect();
        for (name, shape) in &expected {
            let tensor = weights.get(name).with_context(|| format!("tensor `{name}` is missing for {architecture}"))?;
            ensure!(tensor.dims() == shape, "tensor `{name}` is {:?}, but {shape:?} for {architecture}", tensor.dims());
            ensure!(tensor.dtype().is_float(), "tensor `{name}` holds {:?}, not floats", tensor.dtype());
        }
        if let Some(name) = weights.keys().find(|name| !expected.contains_key(*name)) {
            bail!("tensor `{name}` is no part of a DetFill U-Net of {architecture}");
        }
        Ok(architecture)
    }

    /// The width that the multipliers multiply.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// Each level's multiplier.
    pub fn multipliers(&self) -> &[usize] {
        &self.multipliers
    }

    /// The encoder's blocks on each level.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// What a picture's sides must be multiples of.
    pub fn side_multiple(&self) -> usize {
        1 << (self.multipliers.len() - 1)
    }

    /// Refuses a picture size that the levels do not divide, or that is past the limit.
    pub fn check_size(&self, height: usize, width: usize) -> Result<()> {
        let multiple = self.side_multiple();
        if let Some(side) = [height, width].into_iter().find(|side| *side == 0 || !side.is_multiple_of(multiple)) {
            let below = (side / multiple).max(1) * multiple;
            bail!("size {side} does not suit this model's levels; use a multiple of {multiple}, such as {below}");
        }
        ensure!(
            height.saturating_mul(width) <= MAX_PIXELS,
            "size {width} x {height} is past the network's limit of 2048 x 2048 pixels"
        );
        Ok(())
    }

    /// The number of weights.
    pub fn parameter_count(&self) -> usize {
        self.tensors().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// About how many activations one picture keeps alive while sampling, and while training.
    pub fn activations(&self, height: usize, width: usize) -> (usize, usize) {
        let plan = self.plan();
        let mut pixels = height * width;
        let (mut skips, mut largest, mut all) = (pixels * self.channels, 0, 0);
        for (index, block) in plan.blocks().enumerate() {
            let input = pixels * block.inputs;
            pixels = block.resample.side(block.resample.side(pixels));
            let output = pixels * block.outputs;
            skips += if index < plan.encoder.len() { output } else { 0 };
            largest = largest.max(input + 3 * output);
            all += 2 * output;
        }
        (skips + largest, all + 2 * largest)
    }

    /// The name and shape of every tensor, in the order in which a pass uses them.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (plan, channels, middle) = (self.plan(), self.channels, self.middle_channels());
        let time = 4 * channels;
        let mut tensors = Vec::new();
        let mut layer = |name: &str, shape: &[usize]| {
            tensors.push((format!("{name}.weight"), shape.to_vec()));
            tensors.push((format!("{name}.bias"), vec![shape[0]]));
        };
        layer("time_embed.0", &[time, channels]);
        layer("time_embed.2", &[time, time]);
        layer("input_blocks.0.0", &[channels, 2 * STATE_CHANNELS, 3, 3]);
        for &BlockPlan { ref name, inputs, outputs, .. } in plan.blocks() {
            if *name == plan.middle[1].name {
                layer("middle_block.1.norm", &[middle]);
                layer("middle_block.1.qkv", &[3 * middle, middle, 1]);
                layer("middle_block.1.proj_out", &[middle, middle, 1]);
            }
            layer(&format!("{name}.in_layers.0"), &[inputs]);
            layer(&format!("{name}.in_layers.2"), &[outputs, inputs, 3, 3]);
            layer(&format!("{name}.emb_layers.1"), &[2 * outputs, time]);
            if inputs != outputs {
                layer(&format!("{name}.skip_connection"), &[outputs, inputs, 1, 1]);
            }
            layer(&format!("{name}.out_layers.0"), &[outputs]);
            layer(&format!("{name}.out_layers.3"), &[outputs, outputs, 3, 3]);
        }
        let last = channels * self.multipliers[0];
        layer("out.0", &[last]);
        layer("out.2", &[STATE_CHANNELS, last, 3, 3]);
        tensors
    }

    /// Weights as upstream starts them: normal with SD 0.02 in convolutions and linear layers; uniform within
    /// `1 / sqrt(fan-in)` in biases and the attention projections; 1 and 0 in norms.
    pub fn initial_weights(&self, seed: u64) -> Result<Weights> {
        let mut weights = Weights::new();
        for layer in self.tensors().chunks(2) {
            let (rank, fan_in) = (layer[0].1.len(), layer[0].1[1..].iter().product::<usize>() as f64);
            for (is_bias, (name, shape)) in [false, true].into_iter().zip(layer) {
                let (key, mut values) = (Key::new(seed, name), vec![0.0; shape.iter().product()]);
                match (rank, is_bias) {
                    (1, _) => values.fill(if is_bias { 0.0 } else { 1.0 }),
                    (3, _) | (_, true) => {
                        let mut stream = key.stream();
                        values.fill_with(|| ((2.0 * stream.uniform() - 1.0) / fan_in.sqrt()) as f32);
                    }
                    _ => {
                        key.fill_normal(&mut values);
                        values.iter_mut().for_each(|value| *value *= 0.02);
                    }
                }
                weights.insert(name.clone(), Tensor::from_vec(values, shape.as_slice(), &Device::Cpu)?);
            }
        }
        Ok(weights)
    }

    /// All weights in one new flat f32 tensor on `device`, in the order of [`Architecture::tensors`].
    pub fn flatten(&self, weights: &Weights, device: &Device) -> Result<Tensor> {
        let found = Self::of(weights)?;
        ensure!(found == *self, "the weights have {found}, but the network has {self}");
        let parts = self.tensors().into_iter().map(|(name, _)| weights[&name].flatten_all()?.to_dtype(DType::F32));
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?.to_device(device)?)
    }

    /// The reverse of [`Architecture::flatten`]. The tensors share the memory of `flat`, and change with it.
    pub fn unflatten(&self, flat: &Tensor) -> Result<Weights> {
        ensure!(flat.dims() == [self.parameter_count()], "{:?} weights do not fit {self}", flat.dims());
        let (mut weights, mut start) = (Weights::new(), 0);
        for (name, shape) in self.tensors() {
            let length = shape.iter().product();
            weights.insert(name, flat.narrow(0, start, length)?.reshape(shape)?);
            start += length;
        }
        Ok(weights)
    }

    fn middle_channels(&self) -> usize {
        self.channels * self.multipliers[self.multipliers.len() - 1]
    }

    pub(super) fn plan(&self) -> Plan {
        let mut running = self.channels;
        let mut block = |name: String, skip: usize, outputs: usize, resample: Resample| {
            let inputs = std::mem::replace(&mut running, outputs) + skip;
            BlockPlan { name, inputs, outputs, resample }
        };
        let widths: Vec<_> = self.multipliers.iter().map(|multiplier| multiplier * self.channels).collect();
        let (mut encoder, mut skips) = (Vec::new(), vec![self.channels]);
        for (level, &width) in widths.iter().enumerate() {
            let halving = (level + 1 < widths.len()).then_some(Resample::Down);
            for resample in std::iter::repeat_n(Resample::Same, self.blocks).chain(halving) {
                encoder.push(block(format!("input_blocks.{}.0", skips.len()), 0, width, resample));
                skips.push(width);
            }
        }
        let middle = [0, 2].map(|i| block(format!("middle_block.{i}"), 0, self.middle_channels(), Resample::Same));
        let mut decoder = Vec::new();
        for (index, &skip) in skips.iter().rev().enumerate() {
            let level = widths.len() - 1 - index / (self.blocks + 1);
            decoder.push(block(format!("output_blocks.{index}.0"), skip, widths[level], Resample::Same));
            if level > 0 && index % (self.blocks + 1) == self.blocks {
                decoder.push(block(format!("output_blocks.{index}.1"), 0, widths[level], Resample::Up));
            }
        }
        Plan { encoder, middle, decoder }
    }
}

impl Plan {
    fn blocks(&self) -> impl Iterator<Item = &BlockPlan> {
        self.encoder.iter().chain(&self.middle).chain(&self.decoder)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} channels, multipliers {:?}, {} a level",
            self.channels,
            self.multipliers,
            match self.blocks {
                1 => "1 block".into(),
                blocks => format!("{blocks} blocks"),
            }
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_widths_have_their_published_sizes() {
        for (channels, count) in [(96, 133_395_941), (64, 59_310_405), (32, 14_845_093)] {
            assert_eq!(Architecture::new(channels, vec![1, 4, 8], 2).unwrap().parameter_count(), count);
        }
    }

    #[test]
    fn the_architecture_is_read_back_from_its_tensors() {
        for (multipliers, blocks) in [(vec![2], 3), (vec![1, 1, 2], 1), (vec![2, 2], 2), (vec![1, 3, 2], 2)] {
            let architecture = Architecture::new(32, multipliers, blocks).unwrap();
            assert_eq!(Architecture::of(&architecture.initial_weights(0).unwrap()).unwrap(), architecture);
        }
    }

    #[test]
    fn a_wrong_tensor_is_named() {
        let good = Architecture::new(32, vec![1, 2], 1).unwrap().initial_weights(0).unwrap();
        let other = good["out.2.bias"].clone();
        for (name, tensor) in [("out.0.bias", None), ("out.0.weight", Some(&other)), ("extra.bias", Some(&other))] {
            let mut weights = good.clone();
            weights.remove(name);
            weights.extend(tensor.map(|tensor| (name.into(), tensor.clone())));
            assert!(Architecture::of(&weights).unwrap_err().to_string().contains(name));
        }
    }

    #[test]
    fn initial_weights_have_upstreams_spreads() {
        let weights = Architecture::new(64, vec![1, 2], 1).unwrap().initial_weights(5).unwrap();
        let uniform = |fan_in: f32| (3.0 * fan_in).sqrt().recip();
        for (name, expected) in [
            ("middle_block.0.in_layers.2.weight", 0.02),
            ("time_embed.2.weight", 0.02),
            ("time_embed.2.bias", uniform(256.0)),
            ("middle_block.1.qkv.weight", uniform(128.0)),
            ("out.0.weight", 1.0),
            ("out.0.bias", 0.0),
        ] {
            let rms = weights[name].sqr().unwrap().mean_all().unwrap().to_scalar::<f32>().unwrap().sqrt();
            assert!((rms - expected).abs() <= 0.1 * expected, "{name}: {rms}");
        }
    }
}
