//! Convolutional networks as lists of layers, and the two that LPIPS and DISTS read: AlexNet and VGG16.

use anyhow::Result;
use candle_core::Tensor;

use super::Store;
use super::ops::Pool;
use crate::engine::{Activation, Conv, Engine, Features, Filter};

/// One step of a network.
pub enum Layer {
    /// A convolution and its ReLU.
    Conv(Filter),
    /// A pooling.
    Pool(Pool),
    /// Chains that read the same input, with their results stacked along the channels.
    Branches(Vec<Vec<Layer>>),
}

/// Runs `layers` one after the other.
pub fn run(engine: &Engine, layers: &[Layer], input: &Features) -> Result<Features> {
    layers.iter().try_fold(input.clone(), |x, layer| match layer {
        Layer::Conv(filter) => engine.conv(&Conv::new(filter, &[&x]).then(Activation::Relu)),
        Layer::Pool(pool) => engine.adopt(&pool.apply(&x.tensor()?)?),
        Layer::Branches(branches) => {
            let results = branches.iter().map(|branch| run(engine, branch, &x)?.tensor());
            engine.adopt(&Tensor::cat(&results.collect::<Result<Vec<_>>>()?, 3)?)
        }
    })
}

/// A network whose result is read after each of its stages.
pub struct Stages {
    pub engine: Engine,
    pub stages: Vec<Vec<Layer>>,
}

/// AlexNet's convolutions: torchvision's index, and the weight's shape.
pub const ALEXNET: [(usize, [usize; 4]); 5] =
    [(0, [64, 3, 11, 11]), (3, [192, 64, 5, 5]), (6, [384, 192, 3, 3]), (8, [256, 384, 3, 3]), (10, [256, 256, 3, 3])];
/// The stride and padding of AlexNet's first convolution. The others keep the size.
pub const ALEXNET_WINDOW: (usize, usize) = (4, 2);

impl Stages {
    pub fn alexnet(engine: &Engine, store: &Store) -> Result<Self> {
        let stage = |(stage, (index, shape)): (usize, (usize, [usize; 4]))| {
            let (weight, bias) = store.layer(&index.to_string(), &shape)?;
            let (filter, (stride, padding)) = (Filter::new(weight, bias)?, ALEXNET_WINDOW);
            let filter = engine.pack(if stage == 0 { filter.with_window(stride, [padding; 2]) } else { filter })?;
            let pool = matches!(stage, 1 | 2).then_some(Layer::Pool(Pool::max(3)));
            Ok(pool.into_iter().chain([Layer::Conv(filter)]).collect())
        };
        Ok(Self { engine: engine.clone(), stages: ALEXNET.into_iter().enumerate().map(stage).collect::<Result<_>>()? })
    }

    /// VGG16 with `pool` between its stages.
    pub fn vgg16(engine: &Engine, store: &Store, pool: Pool) -> Result<Self> {
        let (mut stages, mut index, mut inputs) = (Vec::new(), 0, 3);
        for (convolutions, outputs) in [(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)] {
            let mut layers = Vec::from_iter((index > 0).then_some(Layer::Pool(pool)));
            for _ in 0..convolutions {
                let (weight, bias) = store.layer(&index.to_string(), &[outputs, inputs, 3, 3])?;
                layers.push(Layer::Conv(engine.pack(Filter::new(weight, bias)?)?));
                // torchvision counts each ReLU and each pool.
                (index, inputs) = (index + 2, outputs);
            }
            index += 1;
            stages.push(layers);
        }
        Ok(Self { engine: engine.clone(), stages })
    }

    /// The result of each stage, as N x H x W x C.
    pub fn taps(&self, input: &Features) -> Result<Vec<Tensor>> {
        let mut x = input.clone();
        let tap = |stage: &Vec<Layer>| {
            x = run(&self.engine, stage, &x)?;
            x.tensor()
        };
        self.stages.iter().map(tap).collect()
    }
}
