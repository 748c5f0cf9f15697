//! Ten updates against PyTorch's. `scripts/record_training.py` writes the record, and has each function's twin.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{Device, Tensor};
use serde::Deserialize;

use super::learner::{Learner, State};
use super::loader::Batch;
use crate::checkpoint::{self, Metadata, NumberFormat};
use crate::config::Config;
use crate::engine::{DeviceChoice, Engine, Precision};
use crate::eval::lpips;
use crate::fetch::Fetcher;
use crate::model::tests::{assert_near_sketch, seeded};
use crate::model::{Architecture, Weights};
use crate::random::Key;

const SIZE: usize = 32;
const BATCH: usize = 2;

/// For each tensor, its length and then its products with random vectors.
type Sketch = BTreeMap<String, Vec<f64>>;

#[derive(Deserialize)]
struct Record {
    gradients: Sketch,
    losses: Vec<f64>,
    rates: Vec<f64>,
    /// The change since the start.
    weights: Sketch,
    average: Sketch,
}

fn seeded_lpips(engine: &Engine) -> lpips::Loss {
    let shapes = [(0, 64, 3, 11), (3, 192, 64, 5), (6, 384, 192, 3), (8, 256, 384, 3), (10, 256, 256, 3)];
    let layers = shapes.into_iter().flat_map(|(layer, outputs, inputs, side)| {
        [
            (format!("features.{layer}.weight"), vec![outputs, inputs, side, side]),
            (format!("features.{layer}.bias"), vec![outputs]),
        ]
    });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("alexnet.safetensors");
    checkpoint::write(&path, &layers.map(seeded).collect(), &Metadata::new(), NumberFormat::F32).unwrap();
    lpips::Loss::new(engine, &Fetcher::offline(folder.path()), Some(&path)).unwrap()
}

fn batch(step: usize) -> Batch {
    let bytes = (0..8 * BATCH * SIZE * SIZE).map(|index| (index * index / 7 + index / 3 + 31 * step) as u8);
    let numbers = (step * BATCH) as u32..((step + 1) * BATCH) as u32;
    Batch {
        planes: Tensor::from_vec(bytes.collect(), (8, BATCH, SIZE, SIZE), &Device::Cpu).unwrap(),
        times: numbers.clone().map(|number| number * 383 % 1000).collect(),
        noise: numbers.map(|number| Key::new(0, "noise").at(number)).collect(),
    }
}

fn assert_near(what: &str, tensors: &Weights, sketch: &Sketch, bound: f64) {
    assert_near_sketch(what, tensors, &Vec::from_iter(sketch.values().cloned()), bound);
}

#[test]
fn ten_updates_with_lpips_end_where_pytorchs_do() {
    let record: Record = serde_json::from_str(include_str!("../../tests/fixtures/train/ten_updates.json")).unwrap();
    let changes = [
        // PyTorch adds up two micro-batches, as upstream does, and clips their sum at 2.
        "model.BB.optimizer.clip_grad_norm=1",
        "model.BB.lr_scheduler={patience: 1, threshold: 0.1, cooldown: 1, min_lr: 2e-5}",
        "model.EMA={ema_decay: 0.7, update_ema_interval: 2, start_ema_step: 12}",
    ];
    let config = Config::load(Path::new("scribble_illust"), &changes.map(String::from)).unwrap();
    let engine = Engine::open(DeviceChoice::Cpu, Precision::Exact).unwrap();
    let architecture = Architecture::new(64, vec![1, 1], 1).unwrap();
    let start = architecture.flatten(&architecture.tensors().into_iter().map(seeded).collect(), &Device::Cpu).unwrap();
    let state = State::new(start.copy().unwrap(), &config).unwrap();
    let mut learner = Learner::new(&engine, &architecture, state, &config, Some(seeded_lpips(&engine))).unwrap();
    let total = |terms: Tensor| terms.to_vec1::<f32>().map(|terms| f64::from(terms[0] + 0.1 * terms[1])).unwrap();
    let unlearned = total(learner.evaluate(&batch(0)).unwrap());

    for (update, (&expected_loss, &expected_rate)) in record.losses.iter().zip(&record.rates).enumerate() {
        let losses = [0, 1].map(|step| total(learner.accumulate(&batch(2 * update + step), None).unwrap()));
        if update == 0 {
            assert!((losses[0] - unlearned).abs() < 1e-6);
            assert_near("gradients", &architecture.unflatten(&learner.gradients).unwrap(), &record.gradients, 1e-4);
        }
        let loss = (losses[0] + losses[1]) / 2.0;
        assert!((loss / expected_loss - 1.0).abs() < 1e-5, "update {update}: loss {loss}, not {expected_loss}");
        assert_eq!(learner.update(loss, 1, 10).unwrap(), expected_rate);
    }
    let change = |flat: &Tensor| architecture.unflatten(&(flat - &start).unwrap()).unwrap();
    // The error is relative to each tensor's change. Adam turns the rounding in a gradient that is truly zero, as that of
    // the keys' bias is, into a step, which puts that tensor at 2e-3.
    assert_near("weights", &change(&learner.state.weights), &record.weights, 5e-3);
    assert_near("average", &change(&learner.state.average), &record.average, 5e-3);
}
