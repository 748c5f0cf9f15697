//! A back end held against the plain twins, on awkward shapes.
//!
//! The tests run this on every instruction set, and a GPU runs it when it is opened.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};

use super::plain::Plain;
use super::*;

/// One comparison with a twin.
#[derive(Debug)]
pub struct Agreement {
    /// The operator, its case, and which of its results.
    pub what: String,
    /// The relative L2 error.
    pub error: f64,
}

/// Which operators to compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those that sampling and scoring use.
    Forward,
    /// Those that only training uses.
    Backward,
}

/// A convolution to try. Channels are those of one or two inputs.
struct Case {
    size: [usize; 3],
    channels: &'static [usize],
    outputs: usize,
    kernel: [usize; 2],
    window: Option<(usize, [usize; 2])>,
    norm: bool,
    scale_shift: bool,
    silu: bool,
    resample: Resample,
    residual: Option<Resample>,
    activation: Activation,
}

const BARE: Case = Case {
    size: [2, 7, 9],
    channels: &[32],
    outputs: 32,
    kernel: [3, 3],
    window: None,
    norm: false,
    scale_shift: false,
    silu: false,
    resample: Resample::Same,
    residual: None,
    activation: Activation::Identity,
};
const BLOCK: Case = Case { norm: true, silu: true, ..BARE };

/// The U-Net's convolutions, which have gradients.
const TRAINED: [(&str, Case); 12] = [
    ("first layer", Case { channels: &[10], ..BARE }),
    ("last layer", Case { outputs: 5, ..BLOCK }),
    ("one pixel", Case { size: [1, 1, 1], channels: &[256], ..BLOCK }),
    ("groups across a seam", Case { channels: &[64, 32], size: [1, 13, 22], outputs: 64, ..BLOCK }),
    ("scale-shift", Case { scale_shift: true, residual: Some(Resample::Same), ..BLOCK }),
    ("halving", Case { size: [2, 6, 10], resample: Resample::Down, ..BLOCK }),
    ("doubling", Case { size: [2, 3, 5], resample: Resample::Up, ..BLOCK }),
    ("halved residual", Case { residual: Some(Resample::Down), ..BLOCK }),
    ("doubled residual", Case { size: [2, 6, 10], residual: Some(Resample::Up), ..BLOCK }),
    ("1x1 on two inputs", Case { kernel: [1, 1], channels: &[32, 64], ..BARE }),
    ("1x1 after a norm", Case { kernel: [1, 1], norm: true, outputs: 96, ..BARE }),
    ("linear", Case { size: [3, 1, 1], kernel: [1, 1], silu: true, outputs: 64, ..BARE }),
];

/// The metrics' convolutions.
const FROZEN: [(&str, Case); 6] = [
    ("3x3 on RGB", Case { channels: &[3], activation: Activation::Relu, ..BARE }),
    ("unpadded 3x3", Case { window: Some((1, [0, 0])), outputs: 80, ..BARE }),
    ("strided 11x11", Case { size: [1, 23, 30], channels: &[3], kernel: [11, 11], window: Some((4, [2, 2])), ..BARE }),
    ("1x7", Case { kernel: [1, 7], channels: &[48], outputs: 3, ..BARE }),
    ("GELU", Case { kernel: [1, 1], activation: Activation::Gelu, ..BARE }),
    ("QuickGELU", Case { kernel: [1, 1], activation: Activation::QuickGelu, residual: Some(Resample::Same), ..BARE }),
];

/// Pictures, height, width and heads.
const ATTENTION: [[usize; 4]; 3] = [[1, 1, 1, 1], [2, 5, 7, 2], [1, 1, 297, 1]];

type Results = Vec<(String, Tensor)>;

/// Compares `backend` with the twins on the CPU.
pub fn compare(backend: &dyn Backend, scope: Scope) -> Result<Vec<Agreement>> {
    let (ours, twins) = (Trial(backend).run(scope)?, Trial(&Plain(Device::Cpu)).run(scope)?);
    ensure!(ours.len() == twins.len(), "{} gave {} results for {}", backend.name(), ours.len(), twins.len());
    let compared = ours.into_iter().zip(twins);
    compared.map(|((what, ours), (_, twin))| Ok(Agreement { what, error: relative_error(&ours, &twin)? })).collect()
}

/// `|a - b| / |b|`, or infinity where that is not a number.
pub fn relative_error(a: &Tensor, b: &Tensor) -> Result<f64> {
    let wide = |x: &Tensor| x.to_device(&Device::Cpu)?.to_dtype(DType::F64);
    let length = |x: Tensor| x.sqr()?.sum_all()?.to_scalar::<f64>().map(f64::sqrt);
    let error = length((wide(a)? - wide(b)?)?)? / length(wide(b)?)?.max(f64::MIN_POSITIVE);
    Ok(if error.is_nan() { f64::INFINITY } else { error })
}

/// Runs the cases on one back end, with operands that depend on their names alone.
struct Trial<'a>(&'a dyn Backend);

impl Trial<'_> {
    fn run(&self, scope: Scope) -> Result<Results> {
        let mut results = Vec::new();
        let frozen = FROZEN.iter().filter(|_| scope == Scope::Forward);
        for (name, case) in TRAINED.iter().chain(frozen) {
            results.extend(self.conv(case, scope)?.into_iter().map(|(part, x)| (format!("conv, {name}: {part}"), x)));
        }
        for [pictures, height, width, heads] in ATTENTION {
            let qkv = self.features("qkv", [pictures, height, width, 3 * heads * HEAD_WIDTH])?;
            let attended = self.0.attention(&qkv)?;
            let result = match scope {
                Scope::Forward => attended.output,
                Scope::Backward => {
                    self.0.attention_backward(&qkv, &attended, &self.features("d", attended.output.dims())?)?
                }
            };
            results.push((format!("attention over {height} x {width}"), result.tensor()?));
        }
        results.extend(if scope == Scope::Forward { self.walk()? } else { self.small_operators()? });
        Ok(results)
    }

    fn tensor(&self, name: &str, shape: impl Into<Shape>, spread: f64, mean: f64) -> Result<Tensor> {
        let shape = shape.into();
        let mut values = vec![0.0; shape.elem_count()];
        Key::new(1, name).fill_normal(&mut values);
        Ok(Tensor::from_vec(values, shape, &Device::Cpu)?.affine(spread, mean)?.to_device(self.0.device())?)
    }

    fn features(&self, name: &str, dims: [usize; 4]) -> Result<Features> {
        self.0.adopt(&self.tensor(name, &dims, 1.0, 0.3)?)
    }

    /// A weight whose gradient does not start at zero, so that overwriting it shows.
    fn parameter(&self, name: &str, dims: &[usize], spread: f64, mean: f64) -> Result<Parameter> {
        let gradient = Some(self.tensor("earlier gradient", dims, 0.5, 0.0)?);
        Ok(Parameter { value: self.tensor(name, dims, spread, mean)?, gradient })
    }

    fn op(&self, case: &Case) -> Result<Conv> {
        let ([pictures, height, width], channels) = (case.size, case.channels.iter().sum::<usize>());
        let [rows, columns] = case.kernel;
        let spread = ((channels * rows * columns) as f64).sqrt().recip();
        let weight = self.parameter("weight", &[case.outputs, channels, rows, columns], spread, 0.0)?;
        let mut filter = Filter::new(weight, self.parameter("bias", &[case.outputs], 0.3, 0.0)?)?.after(case.resample);
        if let Some((stride, padding)) = case.window {
            filter = filter.with_window(stride, padding);
        }
        let mut op = Conv { silu: case.silu, ..Conv::new(&filter, &[]).then(case.activation) };
        for &channels in case.channels {
            op.inputs.push(self.features(&format!("input {channels}"), [pictures, height, width, channels])?);
        }
        if case.norm {
            let gamma = self.parameter("gamma", &[channels], 0.2, 1.0)?;
            op = op.norm(&Norm { gamma, beta: self.parameter("beta", &[channels], 0.2, 0.0)? });
        }
        if case.scale_shift {
            op = op.scale_shift(&self.features("scale-shift", [pictures, 1, 1, 2 * channels])?);
        }
        if let Some(resample) = case.residual {
            let ([_, height, width, channels], (inverse, _)) = (op.output_dims(), resample.transposed());
            let dims = [pictures, inverse.side(height), inverse.side(width), channels];
            op = op.plus(&self.features("residual", dims)?, resample);
        }
        op.check()?;
        Ok(op)
    }

    fn conv(&self, case: &Case, scope: Scope) -> Result<Results> {
        let mut op = self.op(case)?;
        if scope == Scope::Forward {
            op.filter.packed = self.0.pack(&op.filter)?;
            return Ok(vec![("result".into(), self.0.conv(&op)?.tensor()?)]);
        }
        op.residual = None;
        let gradients = self.0.conv_backward(&op, &self.features("d", op.output_dims())?, true)?;
        let mut results = Vec::new();
        for (index, gradient) in gradients.inputs.iter().chain(&gradients.scale_shift).enumerate() {
            results.push((format!("gradient of operand {index}"), gradient.tensor()?));
        }
        let norm = op.norm.into_iter().flat_map(|norm| [("gamma", norm.gamma), ("beta", norm.beta)]);
        for (name, parameter) in [("weight", op.filter.weight), ("bias", op.filter.bias)].into_iter().chain(norm) {
            results.extend(parameter.gradient.map(|gradient| (format!("gradient of {name}"), gradient)));
        }
        Ok(results)
    }

    /// Four steps through two layers, the second of which normalises the first's result.
    fn walk(&self) -> Result<Results> {
        let first = self.op(&Case { channels: &[10], ..BARE })?.filter;
        let last = self.op(&Case { outputs: 5, ..BLOCK })?;
        let network = |x: &Features, embedding: &Features| {
            let inputs = vec![self.0.conv(&Conv::new(&first, &[x]))?];
            self.0.conv(&Conv { inputs, ..last.clone().scale_shift(embedding) })
        };
        let step = |time: u32| {
            let embedding = (0..64).map(|index| ((index * time) % 7) as f32 * 0.1 - 0.3).collect();
            WalkStep { time, embedding, keep: 0.6, trust: 0.1 * time as f32, anchor: -0.3, spread: 1.0 / time as f32 }
        };
        let keys = [Key::new(u64::MAX - 5, "a"), Key::new(u64::MAX - 5, "b")];
        let start = self.tensor("start", (2, 5, 7, 9), 1.0, 0.0)?;
        let walk = Walk { start: &start, keys: &keys, steps: &[5, 3, 2, 1].map(step), network: &network };
        Ok(vec![
            ("walk".into(), self.0.walk(&walk, &mut || ())?),
            ("noise".into(), self.0.noise(&[keys[0].at(9), keys[1].at(4)], (5, 7, 9))?),
        ])
    }

    fn small_operators(&self) -> Result<Results> {
        let (a, b) = (self.features("a", [2, 6, 10, 32])?, self.features("b", [2, 6, 10, 32])?);
        let flat = |name| self.tensor(name, 20_005, 1.0, 0.0);
        let (weights, gradients, mean, average) = (flat("weights")?, flat("d")?, flat("mean")?, flat("average")?);
        let mean_square = flat("square")?.sqr()?;
        let sum_of_squares = Tensor::new(self.0.sum_of_squares(&gradients)?, &Device::Cpu)?;
        self.0.adam(&AdamStep {
            weights: &weights,
            gradients: &gradients,
            mean: &mean,
            mean_square: &mean_square,
            average: Some((&average, 0.8)),
            gradient_scale: 0.5,
            rate: 2.0,
            betas: (0.9, 0.95),
            epsilon: 0.01,
            number: 3,
        })?;
        let results = [
            ("add", self.0.add(&a, &b)?.tensor()?),
            ("gradient of halving", self.0.resample_backward(Resample::Down, &a)?.tensor()?),
            ("gradient of doubling", self.0.resample_backward(Resample::Up, &a)?.tensor()?),
            ("sum of squares", sum_of_squares),
            ("Adam: weights", weights),
            ("Adam: gradients", gradients),
            ("Adam: mean", mean),
            ("Adam: mean square", mean_square),
            ("Adam: average", average),
        ];
        Ok(results.map(|(what, result)| (what.into(), result)).into())
    }
}
