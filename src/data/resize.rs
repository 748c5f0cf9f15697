//! The three resizing rules of the protocol, each equal to its original in every pixel. None keeps the aspect ratio.

use image::{ImageBuffer, Pixel};

type Picture<P> = ImageBuffer<P, Vec<u8>>;

/// Pillow's nearest rule, which reads near the centre of each output pixel.
pub fn nearest_centre<P: Pixel<Subpixel = u8>>(picture: &Picture<P>, width: u32, height: u32) -> Picture<P> {
    gather(picture, &centres(picture.width(), width), &centres(picture.height(), height))
}

/// OpenCV's nearest rule, which reads the top left corner of each output pixel.
pub fn nearest_corner<P: Pixel<Subpixel = u8>>(picture: &Picture<P>, width: u32, height: u32) -> Picture<P> {
    gather(picture, &corners(picture.width(), width), &corners(picture.height(), height))
}

/// OpenCV's 8-bit bilinear rule: two taps an axis in fixed point, without antialiasing.
pub fn linear<P: Pixel<Subpixel = u8>>(picture: &Picture<P>, width: u32, height: u32) -> Picture<P> {
    let channels = usize::from(P::CHANNEL_COUNT);
    let stride = picture.width() as usize * channels;
    let columns = taps(picture.width(), width, true);
    let mut output = Picture::<P>::new(width, height);
    let rows = output.chunks_exact_mut(columns.len().max(1) * channels);
    for (row, [(y0, v0), (y1, v1)]) in rows.zip(taps(picture.height(), height, false)) {
        let [upper, lower] = [y0, y1].map(|y| &picture.as_raw()[y * stride..][..stride]);
        for (pixel, &[(x0, w0), (x1, w1)]) in row.chunks_exact_mut(channels).zip(&columns) {
            for (c, sample) in pixel.iter_mut().enumerate() {
                let across = |line: &[u8]| {
                    (i32::from(line[x0 * channels + c]) * w0 + i32::from(line[x1 * channels + c]) * w1) >> 4
                };
                *sample = ((((v0 * across(upper)) >> 16) + ((v1 * across(lower)) >> 16) + 2) >> 2) as u8;
            }
        }
    }
    output
}

/// Pillow adds the step again and again; a product would round differently at most sizes.
fn centres(from: u32, to: u32) -> Vec<u32> {
    let step = f64::from(from) / f64::from(to);
    let positions = std::iter::successors(Some(step / 2.0), |x| Some(x + step));
    positions.take(to as usize).map(|x| (x as u32).min(from - 1)).collect()
}

/// OpenCV's step is the inverse of its scale, which is not always `from / to`.
fn opencv_step(from: u32, to: u32) -> f64 {
    1.0 / (f64::from(to) / f64::from(from))
}

fn corners(from: u32, to: u32) -> Vec<u32> {
    (0..to).map(|d| ((f64::from(d) * opencv_step(from, to)) as u32).min(from - 1)).collect()
}

/// Two (source, weight in 2048ths) for each output. Only along x does OpenCV give an edge pixel the whole weight.
fn taps(from: u32, to: u32, along_x: bool) -> Vec<[(usize, i32); 2]> {
    let last = i64::from(from) - 1;
    let tap = |d| {
        let position = ((f64::from(d) + 0.5) * opencv_step(from, to) - 0.5) as f32;
        let first = position.floor() as i64;
        let t = if along_x && !(0..last).contains(&first) { 0.0 } else { position - position.floor() };
        [(first, 1.0 - t), (first + 1, t)]
            .map(|(i, w)| (i.clamp(0, last) as usize, (w * 2048.0).round_ties_even() as i32))
    };
    (0..to).map(tap).collect()
}

fn gather<P: Pixel<Subpixel = u8>>(picture: &Picture<P>, columns: &[u32], rows: &[u32]) -> Picture<P> {
    let (width, height) = (columns.len() as u32, rows.len() as u32);
    Picture::from_fn(width, height, |x, y| *picture.get_pixel(columns[x as usize], rows[y as usize]))
}

#[cfg(test)]
mod tests {
    use image::{Rgb, RgbImage};

    use super::*;

    /// `scripts/picture_fixtures.py` records what Pillow and OpenCV make of the same pattern.
    #[test]
    fn each_rule_equals_its_original() {
        type Case = ([u32; 4], [String; 3]);
        let cases: Vec<Case> =
            serde_json::from_str(include_str!("../../tests/fixtures/pictures/resized.json")).unwrap();
        assert!(cases.len() > 10);
        for ([from_width, from_height, width, height], expected) in cases {
            let pattern = |x, y| Rgb([0, 1, 2].map(|c| (37 * x + 101 * y + 83 * c + x * y / 3) as u8));
            let picture = RgbImage::from_fn(from_width, from_height, pattern);
            let ours = [nearest_centre, nearest_corner, linear]
                .map(|rule| crate::files::sha256(rule(&picture, width, height).as_raw())[..12].to_owned());
            assert_eq!(ours, expected, "{from_width} x {from_height} to {width} x {height}");
        }
    }
}
