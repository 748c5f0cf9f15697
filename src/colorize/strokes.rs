//! From an artist's strokes to the hint maps that the models were trained on.

use anyhow::{Result, ensure};
use image::{GrayImage, Luma, Rgb, RgbImage, Rgba, RgbaImage};

use super::cells;
use super::lines::{Lines, WALL};
use crate::data::{Hint, picture};
use crate::hints::{Hints, Options, PathMethod};

/// Paint that is fainter than this is the halo of a soft brush, unless the whole layer is as faint.
const FAINT: u8 = 32;

/// The strokes alone, on a clear ground. `file` is such a layer already, or the drawing with colour painted on it.
pub fn layer(file: RgbaImage, lines: &Lines) -> Result<RgbaImage> {
    let ((width, height), (wide, high)) = (file.dimensions(), lines.drawing().dimensions());
    let is_clear = file.as_chunks::<4>().0.iter().any(|pixel| pixel[3] == 0);
    // A layer that was scaled has its sides rounded, each by up to a pixel.
    let [width, height, wide, high] = [width, height, wide, high].map(u64::from);
    let is_scaled = is_clear && (width * high).abs_diff(height * wide) < (width + height).max(wide + high);
    let same_size = (width, height) == (wide, high);
    ensure!(
        same_size || is_scaled,
        "it is {width} x {height} and the drawing is {wide} x {high}; export the strokes at the size of the whole canvas"
    );
    if same_size && let Some(strokes) = painted_on(&file, lines, is_clear) {
        return Ok(strokes);
    }
    ensure!(
        is_clear,
        "it has no transparency, and is not the drawing with colour painted on it; export the strokes' layer alone as \
         a PNG with a transparent background"
    );
    Ok(file)
}

/// Where `file` differs from the drawing, if it shows most of the drawing's lines and leaves some paper bare.
fn painted_on(file: &RgbaImage, lines: &Lines, is_clear: bool) -> Option<RgbaImage> {
    // Paint is what has changed in hue, or in tone by more than JPEG's ripples do. The greater the change, the purer.
    let change = |seen: [u8; 3], drawn: &[u8; 3]| {
        let [r, g, b] = [0, 1, 2].map(|channel| i16::from(seen[channel]) - i16::from(drawn[channel]));
        let (low, high) = (r.min(g).min(b), r.max(g).max(b));
        if high - low > 20 || high.max(-low) > 48 { high.max(-low).max(FAINT.into()) as u8 } else { 0 }
    };
    let pixels = || file.as_chunks::<4>().0.iter().zip(lines.drawing().as_chunks().0).zip(lines.ink().iter());
    let (mut inked, mut shown) = (0u64, 0u64);
    for ((seen, drawn), _) in pixels().filter(|(_, ink)| **ink >= WALL) {
        inked += 1;
        shown += u64::from(
            seen[3] > 0
                && (0..3).all(|channel| seen[channel].abs_diff(drawn[channel]) <= 48 + (255 - seen[3]).min(200)),
        );
    }
    if 2 * shown < inked || (is_clear && inked == 0) {
        return None;
    }
    let (flat, mut strokes) = (picture::to_rgb(file.clone().into()), file.clone());
    for ((out, &[r, g, b]), ((_, drawn), &ink)) in
        strokes.as_chunks_mut().0.iter_mut().zip(flat.as_chunks().0).zip(pixels())
    {
        *out = [r, g, b, if ink >= WALL { 0 } else { change([r, g, b], drawn) }];
    }
    let bare = strokes.pixels().zip(lines.ink().iter()).filter(|(paint, ink)| paint[3] == 0 && **ink < WALL).count();
    (bare > 0).then_some(strokes)
}

/// The mask and colours of the hint map. A cell with any paint in it is a hint, in the colour that most of it has.
pub fn hints(strokes: &RgbaImage, hint: Hint) -> Result<(GrayImage, RgbImage)> {
    let options = Options { path_method: PathMethod::Geodesic, ..Options::default() };
    let least = strokes.pixels().map(|pixel| pixel[3]).max().unwrap_or(0).clamp(1, FAINT);
    let cells = cells::shrink(strokes, options.size, |rows| {
        let paint = || rows.iter().flat_map(|row| row.as_chunks::<4>().0).filter(|pixel| pixel[3] >= least);
        let weight = |pixel: &[u8; 4]| u64::from(pixel[3]).pow(2);
        let total: u64 = paint().map(weight).sum();
        if total == 0 {
            return Rgba([0; 4]);
        }
        let mean = [0, 1, 2].map(|at| paint().map(|pixel| weight(pixel) * u64::from(pixel[at])).sum::<u64>() / total);
        // The mean itself would turn red beside blue into purple.
        let nearest = paint().min_by_key(|pixel| (0..3).map(|at| mean[at].abs_diff(pixel[at].into())).sum::<u64>());
        nearest.map_or(Rgba([0; 4]), |&[r, g, b, _]| Rgba([r, g, b, 255]))
    });
    let size = options.size;
    let colour = RgbImage::from_fn(size, size, |x, y| Rgb([0, 1, 2].map(|at| cells[(x, y)][at])));
    let mut mask = GrayImage::from_fn(size, size, |x, y| Luma([cells[(x, y)][3]]));
    if hint == Hint::Dot {
        // Each stroke of one colour is a region, and keeps that region's dot.
        let regions =
            RgbImage::from_fn(size, size, |x, y| Rgb(colour[(x, y)].0.map(|it| it / 16 + mask[(x, y)][0] / 2)));
        let dots = Hints::with_regions(&colour, &regions, &options)?;
        mask.iter_mut().zip(dots.mask(hint).iter()).for_each(|(mask, dot)| *mask &= dot);
    }
    Ok((mask, colour))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drawing() -> RgbImage {
        RgbImage::from_fn(640, 1280, |x, _| Rgb([if x / 4 == 80 { 0 } else { 255 }; 3]))
    }

    /// A one-pixel dot, a black stroke, and a cell with more blue than red.
    fn paint(mut ground: RgbaImage) -> RgbaImage {
        ground[(15, 25)] = Rgba([250, 200, 10, 255]);
        (100..130).for_each(|x| ground[(x, 70)] = Rgba([0, 0, 0, 255]));
        (600..610).for_each(|x| ground[(x, 0)] = Rgba(if x < 603 { [255, 0, 0, 255] } else { [0, 0, 255, 255] }));
        ground
    }

    fn marks(file: RgbaImage, hint: Hint) -> Vec<(u32, u32, [u8; 3])> {
        let (mask, colour) = hints(&layer(file, &Lines::new(drawing())).unwrap(), hint).unwrap();
        colour.enumerate_pixels().filter(|&(x, y, _)| mask[(x, y)][0] == 255).map(|(x, y, rgb)| (x, y, rgb.0)).collect()
    }

    #[test]
    fn a_layer_and_a_painted_drawing_give_the_same_hints() {
        let (blue, yellow, black) = ((60, 0, [0, 0, 255]), (1, 1, [250, 200, 10]), |x| (x, 3, [0; 3]));
        let on_white = image::DynamicImage::from(drawing()).into_rgba8();
        for ground in [RgbaImage::new(640, 1280), on_white, Lines::new(drawing()).layer()] {
            assert_eq!(marks(paint(ground.clone()), Hint::Scribble), [blue, yellow, black(10), black(11), black(12)]);
            assert_eq!(marks(paint(ground), Hint::Dot), [blue, yellow, black(11)]);
        }
    }

    #[test]
    fn strokes_on_white_or_of_another_shape_are_refused() {
        let error = |file| layer(paint(file), &Lines::new(drawing())).unwrap_err().to_string();
        assert!(error(RgbaImage::from_pixel(640, 1280, Rgba([255; 4]))).contains("no transparency"));
        assert!(error(RgbaImage::new(640, 640)).contains("640 x 640 and the drawing is 640 x 1280"));
    }
}
