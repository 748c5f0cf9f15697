//! Labelled grids of pictures, to look at.

use std::sync::LazyLock;

use ab_glyph::{Font, FontRef, PxScaleFont, ScaleFont, point};
use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};

/// The built-in font: the Latin, Greek and Cyrillic letters of DejaVu Sans, as a TrueType file.
pub const FONT: &[u8] = include_bytes!("../../assets/DejaVuSans.ttf");

const GAP: u32 = 6;
const LINE: u32 = 22;
const MAX_LABEL: u32 = 200;

static FACE: LazyLock<PxScaleFont<FontRef>> =
    LazyLock::new(|| FontRef::try_from_slice(FONT).expect("the built-in font is sound").into_scaled(15.0));

/// One row of a sheet: its label, which may have several lines, and its pictures from the left.
pub type Row = (String, Vec<RgbImage>);

/// Lays out `rows` under a title and the columns' headings. Each picture is stretched to `cell` x `cell`.
pub fn grid(title: &str, headings: &[impl AsRef<str>], rows: &[Row], cell: u32) -> RgbImage {
    let labels = rows.iter().flat_map(|(label, _)| label.lines()).map(width).max().unwrap_or(0).min(MAX_LABEL);
    let left = |column: usize| labels + 2 * GAP + column as u32 * (cell + GAP);
    let top = |row: usize| 2 * LINE + GAP + row as u32 * (cell + GAP);
    let mut sheet = RgbImage::from_pixel(left(headings.len()), top(rows.len()), Rgb([240; 3]));
    write(&mut sheet, title, (GAP, GAP), left(headings.len()) - 2 * GAP);
    for (column, heading) in headings.iter().enumerate() {
        let indent = cell.saturating_sub(width(heading.as_ref())) / 2;
        write(&mut sheet, heading.as_ref(), (left(column) + indent, GAP + LINE), cell);
    }
    for (row, (label, pictures)) in rows.iter().enumerate() {
        let indent = cell.saturating_sub(label.lines().count() as u32 * LINE) / 2;
        for (line, text) in (0..).zip(label.lines()) {
            write(&mut sheet, text, (GAP, top(row) + indent + line * LINE), labels);
        }
        for (column, picture) in pictures.iter().enumerate() {
            imageops::replace(&mut sheet, &fit(picture, cell), left(column).into(), top(row).into());
        }
    }
    sheet
}

/// A picture stretched to `cell` x `cell`: smoothly where it shrinks, in sharp pixels where it grows.
pub fn fit(picture: &RgbImage, cell: u32) -> RgbImage {
    imageops::resize(
        picture,
        cell,
        cell,
        if picture.width() > cell { FilterType::Triangle } else { FilterType::Nearest },
    )
}

fn advance(letter: char) -> f32 {
    FACE.h_advance(FACE.glyph_id(letter))
}

fn width(text: &str) -> u32 {
    text.chars().map(advance).sum::<f32>().ceil() as u32
}

/// Writes one line in black from a top left corner, ending it with an ellipsis where it would overrun `room`.
fn write(sheet: &mut RgbImage, text: &str, (left, top): (u32, u32), room: u32) {
    let last = if width(text) > room { room as f32 - 2.0 * advance('…') } else { f32::INFINITY };
    let mut x = 0.0;
    for letter in text.chars() {
        let mut glyph = FACE.scaled_glyph(if x > last { '…' } else { letter });
        glyph.position = point(left as f32 + x, top as f32 + FACE.ascent().round());
        if let Some(outline) = FACE.outline_glyph(glyph) {
            let corner = outline.px_bounds().min;
            outline.draw(|dx, dy, ink| {
                if let Some(Rgb(pixel)) = sheet.get_pixel_mut_checked(corner.x as u32 + dx, corner.y as u32 + dy) {
                    *pixel = pixel.map(|value| (f32::from(value) * (1.0 - ink)) as u8);
                }
            });
        }
        if x > last {
            break;
        }
        x += advance(letter);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_label_is_cut_before_the_pictures() {
        let red = RgbImage::from_pixel(9, 5, Rgb([255, 0, 0]));
        let sheet = grid("title", &["a", "b"], &[("線画 W".repeat(50), vec![red])], 40);
        assert_eq!(sheet.dimensions(), (MAX_LABEL + 4 * GAP + 80, 2 * LINE + 2 * GAP + 40));
        assert_eq!(sheet.pixels().filter(|pixel| pixel.0 == [255, 0, 0]).count(), 40 * 40);
        let inked = |x| (2 * LINE + GAP..sheet.height()).any(|y| sheet[(x, y)][0] < 100);
        assert!((0..MAX_LABEL).any(inked) && !(MAX_LABEL + GAP..sheet.width()).any(inked));
    }
}
