//! FID and KID, which compare two sets of pictures as wholes.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nalgebra::{DMatrix, DVector};
use rayon::prelude::*;

use super::net::Store;
use super::net::inception::{self, FEATURES, Inception};
use super::{evaluator, resize, weights};
use crate::data::picture;
use crate::engine::{DeviceChoice, Engine};
use crate::fetch::Fetcher;
use crate::random::Key;

/// The rounds that KID averages.
const ROUNDS: u32 = 100;

/// The network that turns a set of pictures into a [`Cloud`].
pub struct SetScorer {
    network: Inception,
    resize: u32,
}

/// The features of a set of pictures: one column a picture.
#[derive(Clone, Debug)]
pub struct Cloud(DMatrix<f32>);

impl SetScorer {
    /// Loads Inception. `resize` is as for an [`super::Evaluator`].
    pub fn new(resize: u32, device: DeviceChoice, fetcher: &Fetcher) -> Result<Self> {
        evaluator::check_resize(resize)?;
        let store = Store::open(&weights::inception(fetcher)?, &[""])?;
        Ok(Self { network: Inception::new(&Engine::open_full_precision(device)?, &store)?, resize })
    }

    /// Reads and embeds pictures, telling `progress` how many each step has added.
    pub fn embed(&self, paths: &[PathBuf], mut progress: impl FnMut(usize)) -> Result<Cloud> {
        let input = |path: &PathBuf| Ok(inception::input(&resize::stretch(&picture::read_rgb(path)?, self.resize)));
        let mut values = Vec::with_capacity(FEATURES * paths.len());
        for paths in paths.chunks(self.network.batch()?) {
            values.extend(self.network.features(&paths.par_iter().map(input).collect::<Result<Vec<_>>>()?)?.concat());
            progress(paths.len());
        }
        Ok(Cloud(DMatrix::from_vec(FEATURES, paths.len(), values)))
    }
}

/// F with F F^T = `covariance` and as few columns as its rank, by Cholesky's method on the largest pivot first.
fn factor(covariance: &DMatrix<f64>) -> DMatrix<f64> {
    let (size, mut left) = (covariance.nrows(), covariance.diagonal());
    let (mut factor, negligible) = (DMatrix::zeros(size, size), left.max() * 1e-13);
    for rank in 0..size {
        let (pivot, variance) = left.argmax();
        if variance <= negligible {
            return factor.columns(0, rank).into();
        }
        let known = factor.columns(0, rank);
        let column = (covariance.column(pivot) - known * known.row(pivot).transpose()) / variance.sqrt();
        left -= column.component_mul(&column);
        factor.set_column(rank, &column);
    }
    factor
}

impl Cloud {
    /// The features of each picture.
    pub fn features(&self) -> impl Iterator<Item = &[f32]> {
        self.0.as_slice().chunks(self.0.nrows())
    }

    fn mean_and_covariance(&self) -> Result<(DVector<f64>, DMatrix<f64>)> {
        let (size, count) = self.0.shape();
        ensure!(count >= 2, "FID needs at least two pictures a side, not {count}");
        let mean = self.0.column_iter().map(|column| column.map(f64::from)).sum::<DVector<f64>>() / count as f64;
        let mut covariance = DMatrix::zeros(size, size);
        for first in (0..count).step_by(512) {
            let centred =
                DMatrix::from_fn(size, 512.min(count - first), |i, j| f64::from(self.0[(i, first + j)]) - mean[i]);
            covariance.gemm(1.0 / (count - 1) as f64, &centred, &centred.transpose(), 1.0);
        }
        Ok((mean, covariance))
    }

    /// The Fréchet distance between Gaussians fitted to the two sets.
    pub fn fid(&self, other: &Self) -> Result<f64> {
        let (few, many) = if self.0.ncols() <= other.0.ncols() { (self, other) } else { (other, self) };
        let (first, second) = rayon::join(|| few.mean_and_covariance(), || many.mean_and_covariance());
        let ((mean, covariance), (other_mean, other_covariance)) = (first?, second?);
        // With C1 = F F^T, the eigenvalues of C1 C2 that are not zero are those of the symmetric F^T C2 F.
        let root = factor(&covariance);
        let shared = match root.ncols() {
            0 => 0.0,
            _ => (root.transpose() * (&other_covariance * &root))
                .symmetric_eigenvalues()
                .map(|v| v.max(0.0).sqrt())
                .sum(),
        };
        let distance =
            (mean - other_mean).norm_squared() + covariance.trace() + other_covariance.trace() - 2.0 * shared;
        // The matrix products' last bits vary with the processor; f32, which torchmetrics returns too, hides them.
        Ok(f64::from(distance as f32))
    }

    /// The mean and deviation of the kernel distance between seeded draws of `subset` pictures from each set. The
    /// default is 50, or the smaller set.
    pub fn kid(&self, other: &Self, subset: Option<usize>, seed: u64) -> Result<(f64, f64)> {
        let most = self.0.ncols().min(other.0.ncols());
        let count = subset.unwrap_or(most.clamp(2, 50));
        (2..=most).contains(&count).then_some(()).with_context(|| {
            format!("KID cannot draw {count} pictures: it needs two or more, and the smaller set has {most}")
        })?;
        let round = |round: u32| {
            let [x, y] = [(self, "kid first"), (other, "kid second")].map(|(cloud, name)| {
                let mut order: Vec<usize> = (0..cloud.0.ncols()).collect();
                Key::new(seed, name).at(round).stream().shuffle(&mut order);
                cloud.0.select_columns(&order[..count]).cast::<f64>()
            });
            let kernel = |a: &DMatrix<f64>, b: &DMatrix<f64>| {
                (a.transpose() * b).map(|dot: f64| (dot / a.nrows() as f64 + 1.0).powi(3))
            };
            let within: f64 = [kernel(&x, &x), kernel(&y, &y)].iter().map(|k| k.sum() - k.trace()).sum();
            within / (count * (count - 1)) as f64 - 2.0 * kernel(&x, &y).mean()
        };
        let rounds = DVector::from_vec((0..ROUNDS).into_par_iter().map(round).collect());
        Ok((f64::from(rounds.mean() as f32), f64::from(rounds.variance().sqrt() as f32)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cloud(name: &str, size: usize, count: usize) -> Cloud {
        let mut values = vec![0.0; size * count];
        Key::new(1, name).fill_normal(&mut values);
        Cloud(DMatrix::from_vec(size, count, values))
    }

    #[test]
    fn fid_agrees_with_the_singular_values_of_the_centred_features() {
        for (first, second) in [(2, 3), (9, 5), (600, 7), (40, 1100)] {
            let clouds = [cloud("a", 12, first), cloud("b", 12, second)];
            let [(mean, x), (other_mean, y)] = clouds.each_ref().map(|Cloud(features)| {
                let (features, scale) = (features.clone().cast::<f64>(), (features.ncols() as f64 - 1.0).sqrt());
                let mean = features.column_mean();
                (mean.clone(), features.map_with_location(|i, _, value| (value - mean[i]) / scale))
            });
            let shared = (x.transpose() * &y).singular_values().sum();
            let expected = (mean - other_mean).norm_squared() + x.norm_squared() + y.norm_squared() - 2.0 * shared;
            assert!((clouds[0].fid(&clouds[1]).unwrap() / expected - 1.0).abs() < 1e-6, "{first} and {second}");
            assert!(clouds[0].fid(&clouds[0]).unwrap().abs() < 1e-9);
        }
        let flat = |level| Cloud(DMatrix::repeat(4, 3, level));
        assert_eq!(flat(1.0).fid(&flat(3.0)).unwrap(), 16.0);
        assert!(cloud("a", 4, 1).fid(&flat(1.0)).is_err());
    }

    #[test]
    fn kid_follows_its_formula_and_its_seed() {
        // Within the sets the kernel is 1 and 27; between them it is 1, 1, 8 and 27.
        let [x, y] = [[0.0, 1.0], [1.0, 2.0]].map(|values| Cloud(DMatrix::from_row_slice(1, 2, &values)));
        assert_eq!(x.kid(&y, None, 0).unwrap(), (1.0 + 27.0 - 2.0 * 37.0 / 4.0, 0.0));
        let kid = |subset, seed| cloud("a", 8, 70).kid(&cloud("b", 8, 60), subset, seed);
        assert_eq!(kid(None, 1).unwrap(), kid(Some(50), 1).unwrap());
        assert_ne!(kid(None, 1).unwrap(), kid(None, 2).unwrap());
        assert!(kid(Some(61), 1).is_err() && kid(Some(1), 1).is_err());
    }
}
