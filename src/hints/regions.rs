//! Region maps: pictures in which a colour names a region.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use image::RgbImage;

use super::Segmenter;
use super::path::Point;
use crate::data::select::label;

/// The number of colours whose channels are all below 255, which are those that have a label of their own.
const CODES: u32 = 255 * 255 * 255;

/// The colour of segment `number`. The multiplier is hintauc's; it makes neighbouring numbers easy to tell apart.
fn code(number: u32) -> [u8; 3] {
    let code = u64::from(number) * 1_000_003 % u64::from(CODES);
    [code % 255, code / 255 % 255, code / (255 * 255)].map(|digit| digit as u8)
}

/// A map of the size of `like`, from the segment number of each pixel.
fn paint(like: &RgbImage, numbers: &[u32]) -> Result<RgbImage> {
    ensure!(numbers.iter().all(|&number| number < CODES), "there are over {CODES} segments; ask for larger ones");
    let mut map = RgbImage::new(like.width(), like.height());
    map.as_chunks_mut().0.iter_mut().zip(numbers).for_each(|(colour, &number)| *colour = code(number));
    Ok(map)
}

/// A picture's segments at its full size, each in a colour of its own.
///
/// ```
/// use detfill::hints::{Segmenter, Slic, region_map};
///
/// let squares = Segmenter::Slic(Slic { n_segments: 4, ..Slic::default() });
/// let map = region_map(&image::RgbImage::new(40, 40), &squares)?;
/// assert_eq!(detfill::data::Regions::new(&map).count(), 4);
/// # anyhow::Ok(())
/// ```
pub fn region_map(picture: &RgbImage, segmenter: &Segmenter) -> Result<RgbImage> {
    paint(picture, &segmenter.segment(picture)?)
}

/// The colours of a map, by ascending blue, green and red.
fn palette(map: &RgbImage) -> Vec<[u8; 3]> {
    let mut colours: Vec<_> = map.as_chunks::<3>().0.chunk_by(|a, b| a == b).map(|run| run[0]).collect();
    colours.sort_unstable_by_key(|&[r, g, b]| [b, g, r]);
    colours.dedup();
    colours
}

/// Whether two of a map's colours have one label, as pure red and the faintest green do.
pub fn collides(map: &RgbImage) -> bool {
    let mut labels = HashSet::new();
    !palette(map).into_iter().all(|colour| labels.insert(label(colour)))
}

/// The same segments in colours that each have a label of their own.
pub fn reencode(map: &RgbImage) -> Result<RgbImage> {
    let palette = palette(map);
    let number = |&[r, g, b]: &[u8; 3]| palette.partition_point(|other| [other[2], other[1], other[0]] < [b, g, r]);
    paint(map, &map.as_chunks().0.iter().map(|colour| number(colour) as u32).collect::<Vec<_>>())
}

/// The 4-connected pieces of a map. Each but the first of its colour is repainted in a colour that the map lacks.
pub fn split(map: &mut RgbImage) -> Vec<Vec<Point>> {
    let width = map.width() as usize;
    let colours = map.as_chunks_mut::<3>().0;
    let (mut seen, mut pieces) = (vec![false; colours.len()], Vec::new());
    for first in 0..colours.len() {
        if std::mem::replace(&mut seen[first], true) {
            continue;
        }
        let (mut piece, mut visited) = (vec![first], 0);
        while let Some(&pixel) = piece.get(visited) {
            let alike = super::sides(pixel, width, colours.len()).filter(|&near| colours[near] == colours[first]);
            piece.extend(alike.filter(|&near| !std::mem::replace(&mut seen[near], true)));
            visited += 1;
        }
        pieces.push((label(colours[first]), piece));
    }
    pieces.sort_by_key(|&(label, _)| label);

    let absent = |&colour: &[u8; 3]| pieces.binary_search_by_key(&label(colour), |&(label, _)| label).is_err();
    let later = pieces.windows(2).filter(|pair| pair[0].0 == pair[1].0).map(|pair| &pair[1].1);
    for (piece, colour) in later.zip((0..).map(code).filter(absent)) {
        piece.iter().for_each(|&pixel| colours[pixel] = colour);
    }
    pieces
        .into_iter()
        .map(|(_, piece)| piece.into_iter().map(|pixel| (pixel / width, pixel % width)).collect())
        .collect()
}
