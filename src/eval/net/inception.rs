//! The Inception graph of 2015-12-05, whose pooled features FID and KID compare.

use anyhow::Result;
use candle_core::Tensor;

use super::Store;
use super::cnn::{self, Layer};
use super::ops::{Pool, Reduce};
use crate::engine::{Engine, Filter};
use crate::eval::resize::Floats;

const SIDE: usize = 299;
/// The length of a picture's features.
pub const FEATURES: usize = 2048;

/// A layer before its weights are read.
enum Plan {
    /// A name, the kernel's height and width, the output channels, and the stride unless padding keeps the size.
    Unit(&'static str, [usize; 2], usize, Option<usize>),
    Pool(Pool),
    Branches(Vec<Vec<Plan>>),
}

fn same(name: &'static str, kernel: [usize; 2], outputs: usize) -> Plan {
    Plan::Unit(name, kernel, outputs, None)
}

fn point(name: &'static str, outputs: usize) -> Plan {
    same(name, [1, 1], outputs)
}

fn unpadded(name: &'static str, stride: usize, outputs: usize) -> Plan {
    Plan::Unit(name, [3, 3], outputs, Some(stride))
}

fn pooled(reduce: Reduce, outputs: usize) -> Vec<Plan> {
    vec![Plan::Pool(Pool { reduce, size: 3, stride: 1, padding: 1 }), point("branch_pool", outputs)]
}

const HALVE: Plan = Plan::Pool(Pool::max(3));

/// The blocks, each with the prefix of its units' names.
fn plan() -> Vec<(&'static str, Plan)> {
    let double = |last| vec![point("branch3x3dbl_1", 64), same("branch3x3dbl_2", [3, 3], 96), last];
    let at_35 = |pool| {
        let five = vec![point("branch5x5_1", 48), same("branch5x5_2", [5, 5], 64)];
        vec![vec![point("branch1x1", 64)], five, double(same("branch3x3dbl_3", [3, 3], 96)), pooled(Reduce::Mean, pool)]
    };
    let to_17 = vec![vec![unpadded("branch3x3", 2, 384)], double(unpadded("branch3x3dbl_3", 2, 96)), vec![HALVE]];
    let (wide, tall) = (|name, outputs| same(name, [1, 7], outputs), |name, outputs| same(name, [7, 1], outputs));
    let at_17 = |c| {
        let once = vec![point("branch7x7_1", c), wide("branch7x7_2", c), tall("branch7x7_3", 192)];
        let mut twice = vec![point("branch7x7dbl_1", c), tall("branch7x7dbl_2", c), wide("branch7x7dbl_3", c)];
        twice.extend([tall("branch7x7dbl_4", c), wide("branch7x7dbl_5", 192)]);
        vec![vec![point("branch1x1", 192)], once, twice, pooled(Reduce::Mean, 192)]
    };
    let mut seven = vec![point("branch7x7x3_1", 192), wide("branch7x7x3_2", 192), tall("branch7x7x3_3", 192)];
    seven.push(unpadded("branch7x7x3_4", 2, 192));
    let to_8 = vec![vec![point("branch3x3_1", 192), unpadded("branch3x3_2", 2, 320)], seven, vec![HALVE]];
    let fork = |a, b| Plan::Branches(vec![vec![same(a, [1, 3], 384)], vec![same(b, [3, 1], 384)]]);
    let at_8 = |reduce| {
        let once = vec![point("branch3x3_1", 384), fork("branch3x3_2a", "branch3x3_2b")];
        let last = fork("branch3x3dbl_3a", "branch3x3dbl_3b");
        let twice = vec![point("branch3x3dbl_1", 448), same("branch3x3dbl_2", [3, 3], 384), last];
        vec![vec![point("branch1x1", 320)], once, twice, pooled(reduce, 192)]
    };
    let stem = [
        unpadded("Conv2d_1a_3x3", 2, 32),
        unpadded("Conv2d_2a_3x3", 1, 32),
        same("Conv2d_2b_3x3", [3, 3], 64),
        HALVE,
        point("Conv2d_3b_1x1", 80),
        unpadded("Conv2d_4a_3x3", 1, 192),
        HALVE,
    ];
    let mixed = [
        ("Mixed_5b.", at_35(32)),
        ("Mixed_5c.", at_35(64)),
        ("Mixed_5d.", at_35(64)),
        ("Mixed_6a.", to_17),
        ("Mixed_6b.", at_17(128)),
        ("Mixed_6c.", at_17(160)),
        ("Mixed_6d.", at_17(160)),
        ("Mixed_6e.", at_17(192)),
        ("Mixed_7a.", to_8),
        ("Mixed_7b.", at_8(Reduce::Mean)),
        // The graph has a maximum here, where the paper has a mean.
        ("Mixed_7c.", at_8(Reduce::Max)),
    ];
    stem.into_iter().map(|plan| ("", plan)).chain(mixed.map(|(name, plan)| (name, Plan::Branches(plan)))).collect()
}

/// Reads a layer that takes `channels`, which become those of its result. A batch norm is folded into its filter.
fn build(engine: &Engine, store: &Store, prefix: &str, plan: &Plan, channels: &mut usize) -> Result<Layer> {
    match *plan {
        Plan::Pool(pool) => Ok(Layer::Pool(pool)),
        Plan::Unit(name, [height, width], outputs, stride) => {
            let inputs = std::mem::replace(channels, outputs);
            let weight = store.get(&format!("{prefix}{name}.conv.weight"), &[outputs, inputs, height, width])?;
            let norm = |part: &str| store.get(&format!("{prefix}{name}.bn.{part}"), &[outputs]);
            let scale = (norm("weight")? / (norm("running_var")? + 1e-3)?.sqrt()?)?;
            let bias = (norm("bias")? - (norm("running_mean")? * &scale)?)?;
            let filter = Filter::new(weight.broadcast_mul(&scale.reshape(((), 1, 1, 1))?)?, bias)?;
            Ok(Layer::Conv(engine.pack(stride.map_or(filter.clone(), |stride| filter.with_window(stride, [0, 0])))?))
        }
        Plan::Branches(ref branches) => {
            let inputs = std::mem::take(channels);
            let branch = |plans: &Vec<Plan>| {
                let mut own = inputs;
                let layers = plans.iter().map(|plan| build(engine, store, prefix, plan, &mut own)).collect();
                *channels += own;
                layers
            };
            Ok(Layer::Branches(branches.iter().map(branch).collect::<Result<_>>()?))
        }
    }
}

/// The network's input: the picture cut down to whole levels, then stretched as TensorFlow 1 does, without the shift
/// of half a pixel.
pub fn input(picture: &Floats) -> Vec<f32> {
    let neighbours = |length: usize| {
        let place = move |output: usize| output as f32 * (length as f64 / SIDE as f64) as f32;
        (0..SIDE).map(place).map(move |at| (at as usize, (at as usize + 1).min(length - 1), at.fract()))
    };
    let level =
        |y: usize, x: usize, c: usize| f32::from((picture.values[(y * picture.width + x) * 3 + c] * 255.0) as u8);
    let blend = |low: f32, high: f32, share: f32| low + (high - low) * share;
    let mut values = Vec::with_capacity(3 * SIDE * SIDE);
    for (top, bottom, down) in neighbours(picture.height) {
        for (left, right, across) in neighbours(picture.width) {
            let row = |y: usize, c: usize| blend(level(y, left, c), level(y, right, c), across);
            values.extend([0, 1, 2].map(|c| (blend(row(top, c), row(bottom, c), down) - 128.0) / 128.0));
        }
    }
    values
}

/// The loaded network.
pub struct Inception {
    engine: Engine,
    layers: Vec<Layer>,
}

impl Inception {
    pub fn new(engine: &Engine, store: &Store) -> Result<Self> {
        let mut channels = 3;
        let layers = plan().into_iter().map(|(prefix, plan)| build(engine, store, prefix, &plan, &mut channels));
        Ok(Self { engine: engine.clone(), layers: layers.collect::<Result<_>>()? })
    }

    /// How many pictures to take at once.
    pub fn batch(&self) -> Result<usize> {
        Ok(self.engine.batch(32 * SIDE * SIDE)?.preferred.max(4))
    }

    /// The features of each of the `inputs`, which [`input`] makes.
    pub fn features(&self, inputs: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
        let pictures = Tensor::from_vec(inputs.concat(), (inputs.len(), SIDE, SIDE, 3), self.engine.device())?;
        let maps = cnn::run(&self.engine, &self.layers, &self.engine.adopt(&pictures)?)?.tensor()?;
        Ok(maps.flatten(1, 2)?.mean(1)?.to_vec2()?)
    }
}
