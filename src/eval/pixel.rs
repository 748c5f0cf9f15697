//! Errors and structural similarity of two pictures of one size.

use super::resize::Floats;
use crate::engine::vectorised;

/// The side of SSIM's window.
pub(super) const WINDOW: usize = 11;
/// The exponents of MS-SSIM's five scales.
const SCALES: [f64; 5] = [0.0448, 0.2856, 0.3001, 0.2363, 0.1333];
/// The shortest side whose smallest scale still holds a window.
pub(super) const MULTI_SCALE_SIDE: usize = WINDOW << (SCALES.len() - 1);

/// Sums in sixteen lanes, so that the order is the same on every instruction set.
#[inline(always)]
pub(super) fn sum_pairs(x: &[f32], y: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((x, x_rest), (y, y_rest)) = (x.as_chunks::<16>(), y.as_chunks::<16>());
    let mut lanes = [0f32; 16];
    for (x, y) in x.iter().zip(y) {
        for lane in 0..16 {
            lanes[lane] += term(x[lane], y[lane]);
        }
    }
    lanes.iter().sum::<f32>() + x_rest.iter().zip(y_rest).map(|(&x, &y)| term(x, y)).sum::<f32>()
}

fn mean_of(x: &Floats, y: &Floats, term: impl Fn(f32, f32) -> f32) -> f64 {
    x.rows().zip(y.rows()).map(|(x, y)| f64::from(sum_pairs(x, y, &term))).sum::<f64>() / x.values.len() as f64
}

pub(super) fn mse(x: &Floats, y: &Floats) -> f64 {
    mean_of(x, y, |x, y| (x - y) * (x - y))
}

pub(super) fn mae(x: &Floats, y: &Floats) -> f64 {
    mean_of(x, y, |x, y| (x - y).abs())
}

pub(super) fn psnr(mse: f64) -> f64 {
    -10.0 * libm::log10(mse + 1e-10)
}

/// The means of SSIM's map and of its contrast-structure factor, over the windows that lie wholly inside.
#[derive(Clone, Copy)]
pub(super) struct Similarity {
    pub ssim: f64,
    contrast: f64,
}

/// `out[i]` is the Gaussian mean of `rows[k][i]` over k.
#[inline(always)]
fn blur<'a>(out: &mut [f32], window: &[f32; WINDOW], row: impl Fn(usize) -> &'a [f32]) {
    let mut rows = [&[][..]; WINDOW];
    for (k, slot) in rows.iter_mut().enumerate() {
        *slot = &row(k)[..out.len()];
    }
    for (i, out) in out.iter_mut().enumerate() {
        let mut sum = 0.0;
        for k in 0..WINDOW {
            sum = rows[k][i].mul_add(window[k], sum);
        }
        *out = sum;
    }
}

/// Works on s = x + y - 1 and d = x - y, for which var x + var y = (var s + var d) / 2 and
/// 2 cov = (var s - var d) / 2. That takes four blurs instead of five, and f32 no longer cancels on flat colour.
pub(super) fn similarity(x: &Floats, y: &Floats) -> Similarity {
    const C1: f32 = 1e-4;
    const C2: f32 = 9e-4;
    let bell: [f64; WINDOW] = std::array::from_fn(|k| libm::exp(-(k as f64 - 5.0).powi(2) / 4.5));
    let window = bell.map(|weight| (weight / bell.iter().sum::<f64>()) as f32);
    let (wide, valid) = (3 * x.width, 3 * (x.width + 1 - WINDOW));
    let (ssim, contrast) = vectorised(
        #[inline(always)]
        || {
            // Each buffer holds s, d, s^2 and d^2 in turn. `recent` is a ring of the last rows, blurred across.
            let (mut terms, mut means) = (vec![0f32; 4 * wide], vec![0f32; 4 * valid]);
            let mut recent = vec![0f32; WINDOW * 4 * valid];
            let (mut contrasts, mut lights) = (vec![0f32; valid], vec![0f32; valid]);
            let mut sums = (0.0, 0.0);
            for (number, (x, y)) in x.rows().zip(y.rows()).enumerate() {
                let (plain, squares) = terms.split_at_mut(2 * wide);
                let (s, d) = plain.split_at_mut(wide);
                for ((s, d), (x, y)) in s.iter_mut().zip(d).zip(x.iter().zip(y)) {
                    (*s, *d) = (x + y - 1.0, x - y);
                }
                for (square, value) in squares.iter_mut().zip(plain) {
                    *square = *value * *value;
                }
                let slot = &mut recent[number % WINDOW * 4 * valid..][..4 * valid];
                for (out, term) in slot.chunks_exact_mut(valid).zip(terms.chunks_exact(wide)) {
                    blur(out, &window, |k| &term[3 * k..]);
                }
                if number + 1 < WINDOW {
                    continue;
                }
                blur(&mut means, &window, |k| &recent[(number + 1 + k) % WINDOW * 4 * valid..]);
                let [s, d, ss, dd] = [0, 1, 2, 3].map(|term| &means[term * valid..][..valid]);
                let (contrasts, lights) = (&mut contrasts[..valid], &mut lights[..valid]);
                for i in 0..valid {
                    let (var_s, var_d) = ((ss[i] - s[i] * s[i]).max(0.0), (dd[i] - d[i] * d[i]).max(0.0));
                    let (sum_squared, gap_squared) = ((s[i] + 1.0) * (s[i] + 1.0), d[i] * d[i]);
                    contrasts[i] = 1.0 - 2.0 * var_d / (var_s + var_d + 2.0 * C2);
                    lights[i] = 1.0 - 2.0 * gap_squared / (sum_squared + gap_squared + 2.0 * C1);
                }
                sums.0 += f64::from(sum_pairs(contrasts, lights, |contrast, light| contrast * light));
                sums.1 += f64::from(sum_pairs(contrasts, lights, |contrast, _| contrast));
            }
            sums
        },
    );
    let windows = (valid * (x.height + 1 - WINDOW)) as f64;
    Similarity { ssim: ssim / windows, contrast: contrast / windows }
}

/// The 2 x 2 means, without an odd last row or column.
fn halve(picture: &Floats) -> Floats {
    let (width, height) = (picture.width / 2, picture.height / 2);
    let mut values = Vec::with_capacity(3 * width * height);
    for pair in picture.values.chunks_exact(6 * picture.width) {
        let (upper, lower) = pair.split_at(3 * picture.width);
        for (a, b) in upper.as_chunks::<6>().0.iter().zip(lower.as_chunks::<6>().0) {
            values.extend([0, 1, 2].map(|c| (a[c] + a[c + 3] + b[c] + b[c + 3]) / 4.0));
        }
    }
    Floats { width, height, values }
}

/// MS-SSIM, given the similarity at full size.
pub(super) fn ms_ssim(x: &Floats, y: &Floats, full: Similarity) -> f64 {
    let mut factors = vec![full.contrast];
    let (mut x, mut y) = (halve(x), halve(y));
    while factors.len() + 1 < SCALES.len() {
        factors.push(similarity(&x, &y).contrast);
        (x, y) = (halve(&x), halve(&y));
    }
    factors.push(similarity(&x, &y).ssim);
    factors.iter().zip(SCALES).map(|(factor, exponent)| libm::pow(factor.max(0.0), exponent)).product()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The textbook formula in f64, one window at a time.
    fn plain_ssim(x: &Floats, y: &Floats) -> f64 {
        let offsets: Vec<_> = (0..WINDOW * WINDOW).map(|k| (k / WINDOW, k % WINDOW)).collect();
        let bell = |&(i, j): &(usize, usize)| (-((i as f64 - 5.0).powi(2) + (j as f64 - 5.0).powi(2)) / 4.5).exp();
        let total: f64 = offsets.iter().map(bell).sum();
        let corners = (0..=x.height - WINDOW).flat_map(|top| (0..3 * (x.width + 1 - WINDOW)).map(move |i| (top, i)));
        let map = corners.map(|(top, left)| {
            let mean = |term: fn(f64, f64) -> f64| -> f64 {
                let weighted = offsets.iter().map(|offset| {
                    let at = (top + offset.0) * 3 * x.width + left + 3 * offset.1;
                    bell(offset) * term(x.values[at].into(), y.values[at].into())
                });
                weighted.sum::<f64>() / total
            };
            let (mx, my) = (mean(|x, _| x), mean(|_, y| y));
            let (variances, cov) = (mean(|x, y| x * x + y * y) - mx * mx - my * my, mean(|x, y| x * y) - mx * my);
            (2.0 * cov + 9e-4) / (variances + 9e-4) * (2.0 * mx * my + 1e-4) / (mx * mx + my * my + 1e-4)
        });
        let map: Vec<f64> = map.collect();
        map.iter().sum::<f64>() / map.len() as f64
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn ssim_is_within_1e_5_of_the_textbook_formula(
            (width, height) in (11usize..20, 11usize..16),
            levels in [0f32..0.5, 0f32..0.5],
            texture in prop_oneof![Just(0f32), 0f32..0.5],
            noise in prop::collection::vec(0f32..1.0, 2000),
        ) {
            let [x, y] = [0, 1].map(|side| {
                let values = noise[side * 1000..][..3 * width * height].iter().map(|n| levels[side] + texture * n);
                Floats { width, height, values: values.collect() }
            });
            prop_assert!((similarity(&x, &y).ssim - plain_ssim(&x, &y)).abs() < 1e-5);
            prop_assert_eq!(similarity(&x, &x).ssim, 1.0);
        }
    }
}
