//! The CIEDE2000 colour difference, with scikit-image's constants.

use super::resize::Floats;
use crate::engine::vectorised;

type Lab = [f32; 3];

/// `x^(-1/N)` for x above 0, to 1e-9. Newton's steps from a guess at the exponent vectorise, where `powf` does not.
#[inline(always)]
fn inverse_root<const N: i32>(x: f32) -> f64 {
    // A float's bits are about linear in its logarithm, and closest to that when counted from here instead of from 1.
    const ORIGIN: i32 = 0x3f7a_3bea;
    let mut root = f64::from(f32::from_bits((ORIGIN + (ORIGIN - x.to_bits() as i32) / N) as u32));
    for _ in 0..4 {
        let mut product = f64::from(x);
        for _ in 0..N {
            product *= root;
        }
        root += root * (1.0 - product) * (1.0 / f64::from(N));
    }
    root
}

/// sRGB to CIELAB under D65. The rounded constants are part of the metric: they leave greys a trace of chroma.
pub(super) fn to_lab(picture: &Floats) -> Vec<Lab> {
    const XYZ: [([f32; 3], f32); 3] = [
        ([0.412453, 0.357580, 0.180423], 0.95047),
        ([0.212671, 0.715160, 0.072169], 1.0),
        ([0.019334, 0.119193, 0.950227], 1.08883),
    ];
    let mut colours = picture.values.as_chunks::<3>().0.to_vec();
    vectorised(
        #[inline(always)]
        || {
            for v in colours.as_flattened_mut() {
                let lifted = (*v + 0.055) / 1.055;
                let power = f64::from(lifted) * inverse_root::<5>(lifted);
                *v = if *v > 0.04045 { (power * power * power) as f32 } else { *v / 12.92 };
            }
            for colour in &mut colours {
                let [r, g, b] = *colour;
                *colour = XYZ.map(|(row, white)| (row[0] * r + row[1] * g + row[2] * b) / white);
            }
            for t in colours.as_flattened_mut() {
                let root = inverse_root::<3>(t.max(0.008));
                *t = if *t > 0.008856 { (f64::from(*t) * root * root) as f32 } else { 7.787 * *t + 16.0 / 116.0 };
            }
        },
    );
    colours.into_iter().map(|[x, y, z]| [116.0 * y - 16.0, 500.0 * (x - y), 200.0 * (y - z)]).collect()
}

/// Hues are kept as unit vectors, which leaves one arc tangent of the formula's nine angle functions.
fn difference([l1, a1, b1]: Lab, [l2, a2, b2]: Lab) -> f32 {
    let length = |x: f32, y: f32| (x * x + y * y).sqrt();
    let saturation = |chroma: f32| {
        let seventh = (chroma * chroma * chroma) * (chroma * chroma * chroma) * chroma;
        (seventh / (seventh + 6_103_515_625.0)).sqrt()
    };
    let stretch = 1.5 - saturation((length(a1, b1) + length(a2, b2)) / 2.0) / 2.0;
    let (a1, a2) = (a1 * stretch, a2 * stretch);
    let (c1, c2) = (length(a1, b1), length(a2, b2));
    let (chroma, off_grey) = ((c1 + c2) / 2.0, (l1 + l2) / 2.0 - 50.0);
    let l = (l2 - l1) / (1.0 + 0.015 * off_grey * off_grey / (20.0 + off_grey * off_grey).sqrt());
    let c = (c2 - c1) / (1.0 + 0.045 * chroma);
    if c1 * c2 == 0.0 {
        return length(l, c);
    }
    let ((x1, y1), (x2, y2)) = ((a1 / c1, b1 / c1), (a2 / c2, b2 / c2));
    // The chord between the hues is 2 sin(dh / 2), and the mean hue is their sum or, more precisely when they are far
    // apart, the chord's normal.
    let chord = length(x2 - x1, y2 - y1).copysign(x1 * y2 - y1 * x2);
    let (x, y, scale) = match chord.abs() < 1.0 {
        true => (x1 + x2, y1 + y2, length(x1 + x2, y1 + y2)),
        false => (y2 - y1, x1 - x2, chord),
    };
    let h1 = (x / scale, y / scale);
    let turn = |(cos, sin): (f32, f32)| (cos * h1.0 - sin * h1.1, sin * h1.0 + cos * h1.1);
    let (h2, h3, h4) = (turn(h1), turn(turn(h1)), turn(turn(turn(h1))));
    // 1 - 0.17 cos(h - 30) + 0.24 cos 2h + 0.32 cos(3h + 6) - 0.20 cos(4h - 63), in degrees.
    let t = 1.0 - 0.17 * (0.8660254 * h1.0 + 0.5 * h1.1) + 0.24 * h2.0 + 0.32 * (0.9945219 * h3.0 - 0.10452846 * h3.1)
        - 0.20 * (0.4539905 * h4.0 + 0.8910065 * h4.1);
    let h = (c1 * c2).sqrt() * chord / (1.0 + 0.015 * chroma * t);
    // The rotation term is a bell around 275 degrees, and below 1e-6 in the upper half of the circle.
    let rotation = match h1.1 < 0.0 {
        true => {
            let from_blue = (libm::atan2f(h1.1, h1.0).to_degrees() + 85.0) / 25.0;
            2.0 * saturation(chroma) * libm::sinf(60f32.to_radians() * libm::expf(-from_blue * from_blue))
        }
        false => 0.0,
    };
    (l * l + c * c + h * h - rotation * c * h).max(0.0).sqrt()
}

/// The mean CIEDE2000 difference.
pub(super) fn mean_difference(x: &[Lab], y: &[Lab]) -> f64 {
    x.iter().zip(y).map(|(&x, &y)| f64::from(difference(x, y))).sum::<f64>() / x.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roots_are_within_1e_9_of_the_librarys() {
        for x in (80..11_000).map(|step| step as f32 * 1e-4) {
            for (root, n) in [(inverse_root::<3>(x), 3.0), (inverse_root::<5>(x), 5.0)] {
                assert!((root * f64::from(x).powf(1.0 / n) - 1.0).abs() < 1e-9, "{x} {n}");
            }
        }
    }

    /// Pairs from Sharma, Wu and Dalal (2005), table 1: blue, a grey, nearly opposite hues, and large differences.
    #[test]
    fn the_published_pairs_agree_in_both_orders() {
        let pairs = [
            ([50.0, 2.6772, -79.7751], [50.0, 0.0, -82.7485], 2.0425),
            ([50.0, -1.3802, -84.2814], [50.0, 0.0, -82.7485], 1.0000),
            ([50.0, 0.0, 0.0], [50.0, -1.0, 2.0], 2.3669),
            ([50.0, 2.49, -0.001], [50.0, -2.49, 0.0009], 7.1792),
            ([50.0, 2.49, -0.001], [50.0, -2.49, 0.0011], 7.2195),
            ([50.0, 2.5, 0.0], [73.0, 25.0, -18.0], 27.1492),
            ([50.0, 2.5, 0.0], [56.0, -27.0, -3.0], 31.9030),
            ([60.2574, -34.0099, 36.2677], [60.4626, -34.1751, 39.4387], 1.2644),
        ];
        for (first, second, expected) in pairs {
            for found in [difference(first, second), difference(second, first)] {
                assert!((found - expected).abs() < 1e-4, "{first:?} {second:?}: {found}, not {expected}");
            }
        }
    }
}
