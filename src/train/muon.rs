//! Muon (Jordan et al. 2024): a layer moves along its momentum with all singular values made about equal.
//!
//! It takes Adam's place in the hidden layers only, and uses Adam's running mean as its momentum.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rayon::prelude::*;

use crate::engine::{AdamStep, Engine, GROUPS};
use crate::model::Architecture;

/// Each round maps a singular value `s` to `a s + b s^3 + c s^5`. Five take 0.003 to 1 into about 0.7 to 1.2.
const QUINTIC: [f64; 3] = [3.4445, -4.7750, 2.0315];
const ROUNDS: usize = 5;
/// The root mean square of an update at a rate of 1. It is about Adam's, so one rate suits both (Liu et al. 2025).
const SIZE: f64 = 0.2;

/// Does what `step` does, but with Muon's update for every matrix that has at least [`GROUPS`] inputs and outputs.
pub fn update(engine: &Engine, architecture: &Architecture, step: &AdamStep) -> Result<()> {
    let mut end = 0;
    let place = |(_, shape): (String, Vec<usize>)| {
        let start = end;
        end += shape.iter().product::<usize>();
        let is_hidden = matches!(shape[..], [outputs, inputs, ..] if outputs.min(inputs) >= GROUPS);
        (start, end - start, is_hidden.then_some(shape[0]))
    };
    let places: Vec<_> = architecture.tensors().into_iter().map(place).collect();

    let change = |&(start, length, rows): &(usize, usize, Option<usize>)| {
        let Some(rows) = rows else { return Ok(None) };
        let [mean, gradient] = [step.mean, step.gradients].map(|flat| flat.narrow(0, start, length));
        // Nesterov's momentum: the mean as it will be after taking in this gradient twice.
        let kept = step.betas.0 * step.betas.0;
        let momentum = ((mean? * kept)? + (gradient? * (step.gradient_scale * (1.0 - kept)))?)?;
        let size = step.rate * SIZE * (rows.max(length / rows) as f64).sqrt();
        anyhow::Ok(Some((orthogonalise(&momentum.reshape((rows, ()))?)? * size)?.flatten_all()?))
    };
    let changes = match engine.device().is_cpu() {
        true => places.par_iter().map(change).collect::<Result<Vec<_>>>()?,
        false => places.iter().map(change).collect::<Result<Vec<_>>>()?,
    };

    for ((start, length, _), change) in places.into_iter().zip(changes) {
        let part = |flat: &Tensor| flat.narrow(0, start, length);
        let (weights, average) = (part(step.weights)?, step.average.map(|(flat, _)| part(flat)).transpose()?);
        if let Some(change) = &change {
            weights.slice_set(&(&weights - change)?, 0, 0)?;
        }
        // At a rate of 0, Adam still keeps the means and the average, and clears the gradient.
        engine.adam(&AdamStep {
            weights: &weights,
            gradients: &part(step.gradients)?,
            mean: &part(step.mean)?,
            mean_square: &part(step.mean_square)?,
            average: average.as_ref().zip(step.average.map(|(_, decay)| decay)),
            rate: if change.is_some() { 0.0 } else { step.rate },
            ..*step
        })?;
    }
    Ok(())
}

/// The Newton-Schulz rounds, done on the small `x x^T` and applied to `x` once.
fn orthogonalise(x: &Tensor) -> Result<Tensor> {
    let (rows, columns) = x.dims2()?;
    if rows > columns {
        return Ok(orthogonalise(&x.t()?)?.t()?);
    }
    let ([a, b, c], identity) = (QUINTIC, Tensor::eye(rows, DType::F32, x.device())?);
    let gram = x.matmul(&x.t()?)?;
    let squares = ((&gram * &identity)?.sum_all()? + 1e-30)?;
    let (mut gram, mut product) = (gram.broadcast_div(&squares)?, identity.broadcast_div(&squares.sqrt()?)?);
    for _ in 0..ROUNDS {
        let factor = (((&identity * a)? + (&gram * b)?)? + (gram.matmul(&gram)? * c)?)?;
        (gram, product) = (factor.matmul(&gram)?.matmul(&factor)?, factor.matmul(&product)?);
    }
    Ok(product.matmul(x)?)
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use nalgebra::DMatrix;

    use super::*;
    use crate::random::Key;

    fn normal(name: &str, length: usize) -> Tensor {
        let mut values = vec![0.0; length];
        Key::new(1, name).fill_normal(&mut values);
        Tensor::new(values, &Device::Cpu).unwrap()
    }

    /// The rounds applied to each singular value, in f64.
    fn by_svd(x: &Tensor) -> DMatrix<f64> {
        let (x, [a, b, c]) = (matrix(x), QUINTIC);
        let mut svd = x.normalize().svd(true, true);
        for _ in 0..ROUNDS {
            svd.singular_values.apply(|s| *s = a * *s + b * s.powi(3) + c * s.powi(5));
        }
        svd.recompose().unwrap()
    }

    fn matrix(x: &Tensor) -> DMatrix<f64> {
        let rows = x.to_vec2::<f32>().unwrap();
        DMatrix::from_fn(rows.len(), rows[0].len(), |i, j| rows[i][j].into())
    }

    #[test]
    fn the_rounds_act_on_the_singular_values_alone() {
        for (rows, rank, columns, bound) in [(32, 32, 288, 1e-3), (96, 96, 64, 1e-3), (64, 1, 128, 2e-2)] {
            let [left, right] =
                [rows, columns].map(|side| normal(&side.to_string(), side * rank).reshape((side, rank)));
            let x = (left.unwrap().matmul(&right.unwrap().t().unwrap()).unwrap() * 1e-6).unwrap();
            let error = (matrix(&orthogonalise(&x).unwrap()) - by_svd(&x)).norm() / by_svd(&x).norm();
            assert!(error < bound, "{rows} x {columns}: {error}");
        }
        let zeros = Tensor::zeros((32, 32), DType::F32, &Device::Cpu).unwrap();
        assert_eq!(matrix(&orthogonalise(&zeros).unwrap()).norm(), 0.0);
    }

    #[test]
    fn only_the_hidden_matrices_depart_from_adam() {
        let (architecture, engine) = (Architecture::new(32, vec![2], 1).unwrap(), Engine::plain(Device::Cpu));
        let start = |name| normal(name, architecture.parameter_count());
        let after = |is_muon: bool| {
            let [weights, gradients, mean, average] = ["weights", "gradients", "mean", "average"].map(start);
            let step = AdamStep {
                weights: &weights,
                gradients: &gradients,
                mean: &mean,
                mean_square: &start("square").sqr().unwrap(),
                average: Some((&average, 0.0)),
                gradient_scale: 0.5,
                rate: 2.0,
                betas: (0.9, 0.99),
                epsilon: 1e-8,
                number: 3,
            };
            if is_muon { update(&engine, &architecture, &step) } else { engine.adam(&step) }.unwrap();
            let values = |flat: &Tensor| flat.to_vec1::<f32>().unwrap();
            assert!(values(&average) == values(&weights) && values(&gradients).iter().all(|&value| value == 0.0));
            ((start("weights") - weights).unwrap(), values(&mean))
        };
        let ((muon, muon_mean), (adam, adam_mean)) = (after(true), after(false));
        assert!(muon_mean == adam_mean);
        let layer = |flat: &Tensor, name: &str| {
            let tensor = &architecture.unflatten(flat).unwrap()[name];
            tensor.reshape((tensor.dims()[0], ())).unwrap()
        };
        for name in ["input_blocks.0.0.weight", "middle_block.0.in_layers.2.bias", "out.0.weight", "out.2.weight"] {
            assert!(matrix(&layer(&muon, name)) == matrix(&layer(&adam, name)), "{name}");
        }
        let (name, momentum) = ("middle_block.0.in_layers.2.weight", start("mean") * 0.81);
        let expected =
            by_svd(&layer(&(momentum.unwrap() + start("gradients") * 0.095).unwrap(), name)) * 2.0 * 0.2 * 24.0;
        assert!((matrix(&layer(&muon, name)) - &expected).norm() < 1e-3 * expected.norm());
    }
}
