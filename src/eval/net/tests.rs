//! Each network against its Python package, on seeded weights. `scripts/metric_parity.py --record` writes the values.

use std::path::PathBuf;
use std::sync::LazyLock;

use candle_core::Device;
use image::RgbImage;
use serde_json::Value;

use super::cnn::ALEXNET;
use super::inception::{self, Inception};
use super::*;
use crate::checkpoint::{Metadata, NumberFormat};
use crate::data::picture::read_rgb;
use crate::engine::{DeviceChoice, relative_error};
use crate::eval::lpips::Loss;
use crate::eval::{Evaluator, Group, resize};
use crate::files::sha256;

static RECORDED: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_slice(&std::fs::read(fixture("recorded.json")).unwrap()).unwrap());

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/metrics").join(name)
}

fn picture(name: &str) -> RgbImage {
    read_rgb(&fixture(name)).unwrap()
}

/// The GPU, where there is one.
fn engine() -> Engine {
    Engine::open_full_precision(DeviceChoice::Auto).unwrap()
}

fn scaled_noise(name: &str, shape: &[usize], scale: f32, offset: f32) -> Tensor {
    let mut crc = flate2::Crc::new();
    crc.update(name.as_bytes());
    let mix = |x: u32, factor: u32| x.wrapping_mul(factor) ^ (x.wrapping_mul(factor) >> 15);
    let seed = crc.sum();
    let bits = |index: u32| mix(mix(mix(index.wrapping_add(seed), 0x9e37_79b1), 0x2c1b_3c6d), 0x297a_2d39) >> 8;
    let values =
        (0..shape.iter().product::<usize>() as u32).map(|i| (bits(i) as f32 / 8_388_608.0 - 1.0) * scale + offset);
    Tensor::from_vec(values.collect(), shape, &Device::Cpu).unwrap()
}

/// Uniform in [-1, 1), as `noise` in `scripts/metric_peers.py`.
pub fn noise(name: &str, shape: &[usize]) -> Tensor {
    scaled_noise(name, shape, 1.0, 0.0)
}

/// As `seeded` in `scripts/metric_peers.py`.
fn seeded(salt: impl ToString) -> Store {
    let salt = salt.to_string();
    Store(Box::new(move |name, shape| {
        let (scale, offset) = match shape {
            _ if !["weight", "running_var", "lambda1"].iter().any(|end| name.ends_with(end)) => (0.25, 0.0),
            [_] => (0.25, 1.0),
            _ => ((6.0 / shape[1..].iter().product::<usize>() as f64).sqrt() as f32, 0.0),
        };
        Ok(scaled_noise(&format!("{salt}{name}"), shape, scale, offset))
    }))
}

/// Checks every `step`-th of `values`, divided by `scale`, against the recorded ones.
fn assert_sampled(values: &[f32], step: usize, scale: f32, recorded: &Value) {
    let expected: Vec<f32> = serde_json::from_value(recorded.clone()).unwrap();
    let found = values.iter().step_by(step).map(|value| value / scale).collect();
    let [found, expected] = [found, expected].map(|values| Tensor::new(values, &Device::Cpu).unwrap());
    let error = relative_error(&found, &expected).unwrap();
    assert!(error < 1e-5, "the relative error is {error}");
}

fn assert_embedding(name: &str, vector: &[f32]) {
    assert_sampled(vector, 32, vector.iter().map(|v| v * v).sum::<f32>().sqrt(), &RECORDED["embeddings"][name]);
}

fn assert_recorded(metric: Metric, network: Result<impl Network + 'static>) {
    let evaluator = Evaluator::of_network(metric, 72, network.unwrap());
    let [guess, truth] = ["guess.png", "truth.png"].map(|name| evaluator.prepare(&picture(name)).unwrap());
    let load = |_: &()| Ok(Group { truth: truth.clone(), predictions: vec![guess.clone()] });
    let mut score = f64::NAN;
    let keep = |_: &(), scores: Vec<Vec<f64>>| {
        score = scores[0][0];
        Ok(())
    };
    evaluator.score_each(&[()], load, keep).unwrap();
    let expected = RECORDED["scores"][metric.name()].as_f64().unwrap();
    assert!((score - expected).abs() < 1e-6, "{metric} is {score}, not {expected}");
    if truth.squares.contains_key(&metric) {
        assert_embedding(metric.name(), &evaluator.embed(metric, &truth).unwrap());
    }
}

#[test]
fn the_networks_inputs_equal_the_packages_in_every_bit() {
    let (whole, recorded) = (picture("truth.png"), RECORDED["inputs"].as_object().unwrap());
    assert_eq!(recorded.len(), 5);
    for (size, hashes) in recorded {
        let (width, height) = size.split_once(' ').unwrap();
        let picture = RgbImage::from_fn(width.parse().unwrap(), height.parse().unwrap(), |x, y| whole[(x, y)]);
        let floats = resize::stretch(&picture, 256).values;
        assert_eq!(sha256(bytemuck::cast_slice::<f32, u8>(&floats))[..16], hashes["stretch"], "{size}");
        for metric in [Metric::Openclip, Metric::Dino, Metric::Dreamsim] {
            assert_eq!(
                sha256(embedding::square(metric, &picture).unwrap())[..16],
                hashes[metric.name()],
                "{metric} {size}"
            );
        }
    }
}

#[test]
fn lpips_and_dists_are_their_packages() {
    assert_recorded(Metric::Lpips, Lpips::alex(&engine(), &seeded("")));
    assert_recorded(Metric::LpipsVgg, Lpips::vgg(&engine(), &seeded("")));
    assert_recorded(Metric::Dists, Dists::new(&engine(), &seeded("")));
}

#[test]
fn the_five_transformers_are_their_packages() {
    assert_recorded(Metric::Openclip, Embedder::openclip(&engine(), &seeded("")));
    assert_recorded(Metric::Dino, Embedder::dino(&engine(), &seeded("")));
    let adapter = Adapter { store: seeded(""), rank: 4, alpha: 0.5 };
    assert_recorded(Metric::Dreamsim, Embedder::dreamsim(&engine(), |index| Ok(seeded(index)), &adapter));
}

#[test]
fn inception_is_torch_fidelitys() {
    let input = inception::input(&resize::stretch(&picture("truth.png"), 256));
    assert_embedding("inception", &Inception::new(&engine(), &seeded("")).unwrap().features(&[input]).unwrap()[0]);
}

#[test]
fn a_score_does_not_depend_on_the_pictures_around_it() {
    let evaluator = Evaluator::of_network(Metric::Lpips, 0, Lpips::alex(&engine(), &seeded("")).unwrap());
    let whole = picture("guess.png");
    let cut = |side: u32, left: u32| evaluator.prepare(&RgbImage::from_fn(side, 40, |x, y| whole[(x + left, y)]));
    // A width, and how many predictions.
    let items = [(31, 2), (31, 0), (31, 5), (50, 1), (31, 3)];
    let scores = |items: &[(u32, u32)]| {
        let load = |&(side, count): &(u32, u32)| {
            Ok(Group {
                truth: cut(side, count)?,
                predictions: (0..count).map(|i| cut(side, 9 * i)).collect::<Result<_>>()?,
            })
        };
        let mut all = Vec::new();
        let keep = |_: &_, scores| {
            all.push(scores);
            Ok(())
        };
        evaluator.score_each(items, load, keep).unwrap();
        all
    };
    assert_eq!(scores(&items), items.chunks(1).flat_map(scores).collect::<Vec<_>>());
    assert!(scores(&items).iter().map(Vec::len).eq([2, 0, 5, 1, 3]));
    assert!(cut(30, 0).unwrap_err().to_string().contains("31 pixels a side"));
}

#[test]
fn the_loss_and_its_gradient_are_pytorchs_with_weights_out_of_a_checkpoint() -> Result<()> {
    let (folder, mut tensors) = (tempfile::tempdir()?, Tensors::new());
    let path = folder.path().join("checkpoint");
    for (slice, (index, shape)) in (1..).zip(ALEXNET) {
        let (weight, bias) = seeded("").layer(&index.to_string(), &shape)?;
        let name = |part| format!("model.loss_fn_alex.net.slice{slice}.{index}.{part}");
        tensors.extend([(name("weight"), weight), (name("bias"), bias)]);
    }
    checkpoint::write(&path, &tensors, &Metadata::new(), NumberFormat::F32)?;
    let open = || Loss::new(&engine(), &Fetcher::offline(folder.path()), Some(&path));
    let loss = open()?;

    let [prediction, target] = ["prediction", "target"].map(|name| noise(name, &[2, 3, 45, 70]));
    let flat = Tensor::full(0.5f32, (2, 3, 45, 30), &Device::Cpu)?;
    let prediction = Tensor::cat(&[flat, prediction.narrow(3, 30, 40)?], 3)?;
    let (value, gradient) = loss.value_and_gradient(&prediction, &target)?;
    assert!((f64::from(value.to_scalar::<f32>()?) - RECORDED["loss"].as_f64().unwrap()).abs() < 1e-6);
    assert_eq!(loss.value(&prediction, &target)?.to_scalar::<f32>()?, value.to_scalar::<f32>()?);
    assert_eq!(gradient.dims(), prediction.dims());
    assert_sampled(&gradient.flatten_all()?.to_vec1()?, 101, 1.0, &RECORDED["gradient"]);

    tensors.insert("model.loss_fn_alex.lin0.model.1.weight".into(), noise("trained", &[1, 64, 1, 1]));
    checkpoint::write(&path, &tensors, &Metadata::new(), NumberFormat::F32)?;
    assert!(perceptual::open_alexnet(&path).is_err_and(|error| error.to_string().contains("not the published one")));
    assert!(open().is_err_and(|error| error.to_string().contains("alexnet-owt")));
    Ok(())
}
