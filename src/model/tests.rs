//! The network and the samplers against PyTorch in f64. `scripts/record_unet.py` writes the record.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};

use super::*;
use crate::engine::{DeviceChoice, Engine, Precision, relative_error};
use crate::random::Key;

/// Standard normal values that `peer.bridge.noise` can make too.
pub(crate) fn normal(key: Key, shape: &[usize]) -> Tensor {
    let mut values = vec![0.0; shape.iter().product()];
    key.fill_normal(&mut values);
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

/// Weights none of which is zero, and which keep activations near 1.
pub(crate) fn seeded((name, shape): (String, Vec<usize>)) -> (String, Tensor) {
    let (scale, offset) = match shape[1..] {
        [] => (0.1, f64::from(name.ends_with("weight"))),
        ref inputs => (1.0 / (inputs.iter().product::<usize>() as f64).sqrt(), 0.0),
    };
    let weights = normal(Key::new(0, &name), &shape).affine(scale, offset).unwrap();
    (name, weights)
}

/// Requires each tensor's relative L2 error to be below `bound`, as estimated from its recorded length and products
/// with random vectors. Where the true tensor is zero, the error is taken against a hundredth of the longest.
pub(crate) fn assert_near_sketch(what: &str, tensors: &Weights, sketch: &[Vec<f64>], bound: f64) {
    assert_eq!(tensors.len(), sketch.len());
    let longest = sketch.iter().map(|recorded| recorded[0]).fold(0.0, f64::max);
    for ((name, tensor), recorded) in tensors.iter().zip(sketch) {
        let flat = |tensor: &Tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        let (values, mut squares) = (flat(tensor), 0.0);
        for (probe, expected) in (0..).zip(&recorded[1..]) {
            let probe = flat(&normal(Key::new(1, name).at(probe), tensor.dims()));
            let product: f64 = values.iter().zip(probe).map(|(&value, z)| f64::from(value) * f64::from(z)).sum();
            squares += (product - expected).powi(2);
        }
        let length = if recorded[0] < 1e-9 * longest { 0.01 * longest } else { recorded[0] };
        let error = (squares / (recorded.len() - 1) as f64).sqrt() / length;
        assert!(error < bound, "{what} of {name}: {error:e}");
    }
}

const TIMES: [u32; 2] = [7, 850];

struct Case {
    name: &'static str,
    architecture: Architecture,
    weights: Weights,
    x_t: Tensor,
    y: Tensor,
    d_output: Tensor,
    record: HashMap<String, Tensor>,
}

impl Case {
    fn all() -> [Self; 2] {
        [("paper", 32, vec![1, 4, 8], 2, [12, 20]), ("odd", 64, vec![1, 3], 1, [18, 14])].map(
            |(name, channels, multipliers, blocks, [height, width])| {
                let architecture = Architecture::new(channels, multipliers, blocks).unwrap();
                let weights = architecture.tensors().into_iter().map(seeded).collect();
                let [x_t, y, d_output] =
                    ["x_t", "y", "d_output"].map(|name| normal(Key::new(0, name), &[2, 5, height, width]));
                let record = include_bytes!("../../tests/fixtures/unet.safetensors");
                let record = candle_core::safetensors::load_buffer(record, &Device::Cpu).unwrap();
                Self { name, architecture, weights, x_t, y, d_output, record }
            },
        )
    }

    fn recorded(&self, what: &str) -> &Tensor {
        &self.record[&format!("{}.{what}", self.name)]
    }

    fn assert_near(&self, what: &str, found: &Tensor, bound: f64) {
        let error = relative_error(found, self.recorded(what)).unwrap();
        assert!(error < bound, "{what} of case `{}`: {error:e}", self.name);
    }
}

fn cpu(precision: Precision) -> Engine {
    Engine::open(DeviceChoice::Cpu, precision).unwrap()
}

#[test]
fn a_pass_matches_pytorch() {
    for case in Case::all() {
        for (engine, bound) in
            [(Engine::plain(Device::Cpu), 2e-5), (cpu(Precision::Exact), 2e-5), (cpu(Precision::Fast), 2e-3)]
        {
            let output = UNet::new(&engine, &case.weights).unwrap().forward(&case.x_t, &case.y, &TIMES).unwrap();
            case.assert_near("output", &output, bound);
        }
    }
}

#[test]
fn both_samplers_match_pytorch() {
    for case in Case::all() {
        let network = UNet::new(&cpu(Precision::Exact), &case.weights).unwrap();
        for sampler in [Sampler::Paper, Sampler::Posterior] {
            let sampling = Sampling::new(Some(sampler), 5, 1234).unwrap();
            let picture = sampling.sample(&network, &case.y.narrow(0, 0, 1).unwrap(), &["a"], &mut |_| ()).unwrap();
            case.assert_near(&sampler.to_string(), &picture, 1e-4);
        }
    }
}

#[test]
fn every_gradient_matches_pytorch_and_is_final_when_reported() {
    // PyTorch's own bf16 autocast is off by 2e-2 on a typical tensor here; `scripts/record_unet.py` prints that.
    let bounds = [(Precision::Exact, 2e-5, 1e-4), (Precision::Fast, 2e-3, 1e-2)];
    for (case, (precision, output_bound, bound)) in Case::all().iter().flat_map(|case| bounds.map(|row| (case, row))) {
        let (engine, architecture) = (cpu(precision), &case.architecture);
        let weights = architecture.flatten(&case.weights, &Device::Cpu).unwrap();
        let (gradients, reported) = (weights.zeros_like().unwrap(), weights.zeros_like().unwrap());
        let network = UNet::trainable(&engine, architecture, &weights, &gradients).unwrap();
        let (output, pass) = network.forward_recorded(&case.x_t, &case.y, &TIMES).unwrap();
        case.assert_near("output", &output, output_bound);
        let mut copy = |range: std::ops::Range<usize>| {
            Ok(reported.slice_set(&gradients.narrow(0, range.start, range.len())?, 0, range.start)?)
        };
        network.backward(pass, &case.d_output, &mut copy).unwrap();
        let sketch = case.recorded("gradients").to_dtype(DType::F64).unwrap().to_vec2().unwrap();
        assert_near_sketch("gradient", &architecture.unflatten(&reported).unwrap(), &sketch, bound);
    }
}

#[test]
fn batch_and_threads_change_no_bit() {
    let [_, case] = Case::all();
    // Large enough for several tasks a picture.
    let (y, sampling) = (normal(Key::new(0, "y"), &[3, 5, 52, 44]), Sampling::new(None, 3, 9).unwrap());
    for precision in [Precision::Exact, Precision::Fast] {
        let network = UNet::new(&cpu(precision), &case.weights).unwrap();
        let last = |threads: usize, ids: &[&str]| {
            let (pool, y) =
                (rayon::ThreadPoolBuilder::new().num_threads(threads).build(), y.narrow(0, 3 - ids.len(), ids.len()));
            let pictures = pool.unwrap().install(|| sampling.sample(&network, &y.unwrap(), ids, &mut |_| ())).unwrap();
            pictures.get(ids.len() - 1).unwrap().to_vec3::<f32>().unwrap()
        };
        assert!(last(1, &["c"]) == last(2, &["a", "b", "c"]) && last(1, &["c"]) == last(17, &["b", "c"]));
    }
}
