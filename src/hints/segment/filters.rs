//! Samples as floats, Lab colours and the Gaussian blur, rounded as scikit-image and SciPy round them.

use std::array;

use image::RgbImage;
use rayon::prelude::*;

/// Three channels of one pixel.
pub type Colour = [f64; 3];

/// Up to here a kernel has under 128 taps, which NumPy totals in one block.
pub const MAX_SIGMA: f64 = 15.0;

/// A byte on the scale 0 to 1. Dividing by 255 would round differently.
pub fn unit(byte: u8) -> f64 {
    f64::from(byte) * (1.0 / 255.0)
}

/// The squared distance of two colours.
pub fn squared_distance(a: &Colour, b: &Colour) -> f64 {
    let [d0, d1, d2] = array::from_fn(|channel| a[channel] - b[channel]);
    d0 * d0 + d1 * d1 + d2 * d2
}

/// The picture in Lab, from samples scaled by `scale`. Blue is taken for red, because hintauc hands OpenCV's channel
/// order to a function that expects RGB.
pub fn swapped_lab(picture: &RgbImage, scale: impl Fn(u8) -> f64) -> Vec<Colour> {
    const XYZ: [(Colour, f64); 3] = [
        ([0.412453, 0.357580, 0.180423], 0.95047),
        ([0.212671, 0.715160, 0.072169], 1.0),
        ([0.019334, 0.119193, 0.950227], 1.08883),
    ];
    let linear: [f64; 256] = array::from_fn(|byte| match scale(byte as u8) {
        v if v > 0.04045 => libm::pow((v + 0.055) / 1.055, 2.4),
        v => v / 12.92,
    });
    let lab = |pixel: &[u8]| {
        let [r, g, b] = [2, 1, 0].map(|channel| linear[usize::from(pixel[channel])]);
        let [x, y, z] = XYZ.map(|(row, white)| match (r * row[0] + g * row[1] + b * row[2]) / white {
            t if t > 0.008856 => libm::cbrt(t),
            t => 7.787 * t + 16.0 / 116.0,
        });
        [116.0 * y - 16.0, 500.0 * (x - y), 200.0 * (y - z)]
    };
    picture.par_chunks_exact(3).map(lab).collect()
}

/// The centre tap of a Gaussian kernel and those on one side of it.
pub struct Gaussian(Vec<f64>);

impl Gaussian {
    pub fn new(sigma: f64) -> Self {
        let radius = (4.0 * sigma + 0.5) as i32;
        if radius == 0 {
            return Self(vec![1.0]);
        }
        let raw: Vec<f64> = (-radius..=radius).map(|j| libm::exp(-0.5 / (sigma * sigma) * f64::from(j * j))).collect();
        // NumPy adds whole groups of eight lane by lane, then the lanes in pairs, then what is left.
        let (groups, rest) = raw.as_chunks::<8>();
        let lane: [f64; 8] = array::from_fn(|lane| groups.iter().map(|group| group[lane]).sum());
        let paired = ((lane[0] + lane[1]) + (lane[2] + lane[3])) + ((lane[4] + lane[5]) + (lane[6] + lane[7]));
        let total = rest.iter().fold(paired, |total, tap| total + tap);
        Self(raw[radius as usize..].iter().map(|tap| tap / total).collect())
    }

    /// Filters along an axis of length 1, which changes the rounding alone.
    pub fn of_constant(&self, value: f64) -> f64 {
        self.0[1..].iter().rfold(value * self.0[0], |sum, tap| sum + (value + value) * tap)
    }

    /// Blurs down the columns, then along the rows, with mirrored borders. `sample` makes floats of `samples`.
    pub fn blur<T: Copy + Sync>(&self, samples: &[T], width: usize, sample: impl Fn(T) -> f64 + Sync) -> Vec<Colour> {
        let (length, radius) = (3 * width, self.0.len() - 1);
        let height = samples.len() / length;
        let mut blurred = vec![[0.0; 3]; width * height];
        let scratch = || vec![[0.0; 3]; width + 2 * radius];
        blurred.par_chunks_mut(width).enumerate().for_each_init(scratch, |padded, (y, out)| {
            let row = |offset| &samples[mirror(y as isize + offset, height) * length..][..length];
            self.filter(padded[radius..][..width].as_flattened_mut(), row, &sample);
            for x in (0..radius).chain(radius + width..padded.len()) {
                padded[x] = padded[radius + mirror(x as isize - radius as isize, width)];
            }
            let shifted = |offset| padded[radius.wrapping_add_signed(offset)..][..width].as_flattened();
            self.filter(out.as_flattened_mut(), shifted, |value| value);
        });
        blurred
    }

    /// Weighs the lines at each offset, the centre first and then from the outside in.
    fn filter<'a, T: Copy + 'a>(&self, out: &mut [f64], line: impl Fn(isize) -> &'a [T], sample: impl Fn(T) -> f64) {
        let centre = self.0[0];
        out.iter_mut().zip(line(0)).for_each(|(out, &value)| *out = sample(value) * centre);
        for (offset, &tap) in self.0.iter().enumerate().skip(1).rev() {
            let pairs = line(-(offset as isize)).iter().zip(line(offset as isize));
            out.iter_mut().zip(pairs).for_each(|(out, (&a, &b))| *out += (sample(a) + sample(b)) * tap);
        }
    }
}

/// Reflects an index into `0..length`, repeating the edge.
fn mirror(index: isize, length: usize) -> usize {
    let folded = index.rem_euclid(2 * length as isize) as usize;
    folded.min(2 * length - 1 - folded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_taps_are_scipys_to_the_last_bit() {
        // scipy.ndimage._filters._gaussian_kernel1d(sigma, 0, radius), with NumPy's AVX-512 code off
        let bits = |sigma| Gaussian::new(sigma).0.into_iter().map(f64::to_bits).collect::<Vec<_>>();
        assert_eq!(bits(0.5), [0x3fe92b965ef5aaee, 0x3fbb405b9842b206, 0x3f314aebe6a24088]);
        assert_eq!(
            bits(1.0),
            [0x3fd9884a307594fb, 0x3fcef8eb9ad499ba, 0x3faba4b99d1799ab, 0x3f722724cb7eb269, 0x3f218a9c4fd536c6]
        );
    }
}
