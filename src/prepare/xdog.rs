//! Line art by an extended difference of Gaussians (Winnemöller et al. 2012), with upstream's thresholds.

use image::GrayImage;

use crate::random::Key;

/// Draws dark lines along a picture's edges. The two widths of blur are drawn from `key`.
pub fn line_art(grey: &GrayImage, key: Key) -> GrayImage {
    let mut draws = key.stream();
    let sigma = 0.35 + 0.1 * draws.uniform();
    xdog(grey, sigma, 2.0 + draws.uniform())
}

fn xdog(grey: &GrayImage, sigma: f64, k: f64) -> GrayImage {
    let mut lines = blur(grey, sigma);
    for (narrow, &wide) in lines.iter_mut().zip(blur(grey, k * sigma).iter()) {
        *narrow = match (f64::from(*narrow) - 0.95 * f64::from(wide)) / 255.0 {
            difference if difference > 0.0 => 254,
            -0.5..0.0 => 0,
            _ => 255,
        };
    }
    lines
}

/// OpenCV's 8-bit kernel in 256ths, each tap's rounding error being carried to the next.
fn taps(sigma: f64) -> Vec<u32> {
    let radius = (6.0 * sigma + 1.0).round_ties_even() as i32 / 2;
    let bell = |offset: i32| libm::exp(-0.5 * f64::from(offset * offset) / (sigma * sigma));
    let (total, mut error) = ((-radius..=radius).map(bell).sum::<f64>(), 0.0);
    let tap = |offset| {
        let exact = 256.0 * bell(offset) / total + error;
        error = exact - exact.round_ties_even();
        exact.round_ties_even() as u32
    };
    let side: Vec<u32> = (-radius..0).map(tap).collect();
    side.iter().copied().chain([256 - 2 * side.iter().sum::<u32>()]).chain(side.iter().rev().copied()).collect()
}

/// OpenCV's 8-bit Gaussian blur. Borders are mirrored without repeating the edge.
fn blur(grey: &GrayImage, sigma: f64) -> GrayImage {
    let (taps, width, height) = (taps(sigma), grey.width() as usize, grey.height() as usize);
    // The source of position `at` of a line that is padded by the kernel's radius.
    let mirror = |at: usize, length: usize| {
        let period = (2 * length - 2).max(1);
        let folded = at.abs_diff(taps.len() / 2) % period;
        folded.min(period - folded)
    };
    let columns: Vec<usize> = (0..width + taps.len() - 1).map(|at| mirror(at, width)).collect();
    let mut blurred = grey.clone();
    for (y, out) in blurred.chunks_mut(width).enumerate() {
        let (mut down, mut across) = (vec![0; width], vec![1 << 15; width]);
        for (offset, tap) in taps.iter().enumerate() {
            let row = &grey.as_raw()[mirror(y + offset, height) * width..];
            down.iter_mut().zip(row).for_each(|(sum, &value)| *sum += tap * u32::from(value));
        }
        let padded: Vec<u32> = columns.iter().map(|&x| down[x]).collect();
        for (offset, tap) in taps.iter().enumerate() {
            across.iter_mut().zip(&padded[offset..]).for_each(|(sum, value)| *sum += tap * value);
        }
        out.iter_mut().zip(across).for_each(|(out, sum): (_, u32)| *out = (sum >> 16) as u8);
    }
    blurred
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_blur_is_opencvs() {
        // grey = np.fromfunction(lambda y, x: (x * x * 7 + y * 31 + x * y) % 256, (23, 37)).astype("u1")
        // hashlib.sha256(cv2.GaussianBlur(grey, (0, 0), sigma)).hexdigest()[:16]
        let grey = GrayImage::from_fn(37, 23, |x, y| [(x * x * 7 + y * 31 + x * y) as u8].into());
        for (sigma, hash) in [
            (0.35, "89bdf91d95f9b6ff"),
            (0.44, "82e79727a06c7344"),
            (0.8, "81121c0f16de2bd8"),
            (1.33, "510fdfb832bc694a"),
        ] {
            assert_eq!(&crate::files::sha256(blur(&grey, sigma).as_raw())[..16], hash, "sigma {sigma}");
        }
    }

    #[test]
    fn a_line_runs_on_the_dark_side_of_an_edge() {
        let step = GrayImage::from_fn(8, 1, |x, _| [if x < 4 { 100 } else { 250 }].into());
        assert_eq!(xdog(&step, 0.4, 2.0).into_raw(), [254, 254, 254, 0, 254, 254, 254, 254]);
    }
}
