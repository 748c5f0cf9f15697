//! Deterministic region-based hints (Madono, Yuan and Simo-Serra, 2026): the maps of hintauc, the same on every machine.
//!
//! A picture is cut into segments at its full size and shrunk to a small square, where every connected piece is a
//! region. A region's scribble is the longest path of its skeleton, its dot is a pixel of that path, and both have
//! its mean colour.
//!
//! ```
//! use detfill::data::{Hint, Ratio};
//! use detfill::hints::{Hints, Options};
//! use image::{Rgb, RgbImage};
//!
//! let flag = RgbImage::from_fn(300, 200, |x, _| if x < 200 { Rgb([200, 0, 0]) } else { Rgb([0, 0, 200]) });
//! let hints = Hints::generate(&flag, &Options::default())?;
//!
//! // The larger half of the regions keep their hints.
//! let (mask, colour) = hints.at_ratio(Ratio::new(0.5)?, Hint::Dot, 256);
//! assert_eq!(mask.dimensions(), (256, 256));
//! assert!(colour.pixels().any(|pixel| pixel.0 == [200, 0, 0]));
//! # anyhow::Ok(())
//! ```

pub mod batch;
mod path;
mod regions;
mod segment;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use image::{GrayImage, Luma, Rgb, RgbImage};
use rayon::prelude::*;

use crate::data::{Hint, HintMaps, Order, Ratio, resize, sheet};

pub use path::{DotMethod, PathMethod};
pub use regions::{reencode, region_map};
pub use segment::{Felzenszwalb, Quickshift, Segmenter, Slic};

/// The largest side of the maps.
pub const MAX_SIZE: u32 = 2048;

/// How hints are made. The defaults are the paper's.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Options {
    /// The side of the maps.
    pub size: u32,
    /// What cuts the picture into segments.
    pub segmenter: Segmenter,
    /// How scribbles are found.
    pub path_method: PathMethod,
    /// Where dots go.
    pub dot_method: DotMethod,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            size: 64,
            segmenter: Segmenter::default(),
            path_method: PathMethod::default(),
            dot_method: DotMethod::default(),
        }
    }
}

impl Options {
    /// Refuses a setting that is out of range, by name.
    pub fn check(&self) -> Result<()> {
        ensure!((1..=MAX_SIZE).contains(&self.size), "the hint size is {}; choose from 1 to {MAX_SIZE}", self.size);
        self.segmenter.check()
    }
}

/// The hints of every region of one picture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hints {
    /// Each region in a colour of its own, which [`label`](crate::data::select::label) reads as a number.
    pub regions: RgbImage,
    /// Each region in its mean colour.
    pub flat: RgbImage,
    /// The number of regions.
    pub count: usize,
    /// How many regions have no scribble. They are specks whose FilFinder path is too short or misses them.
    pub hintless: usize,
    scribbles: GrayImage,
    dots: GrayImage,
}

impl Hints {
    /// Segments a picture and makes its hints.
    pub fn generate(picture: &RgbImage, options: &Options) -> Result<Self> {
        options.check()?;
        Ok(Self::from_distinct(picture, &region_map(picture, &options.segmenter)?, options))
    }

    /// Makes hints for regions of one's own: a map of any size, with one colour a segment. The segmenter is not used.
    ///
    /// ```
    /// use detfill::hints::{Hints, Options};
    /// use image::{Rgb, RgbImage};
    ///
    /// let picture = RgbImage::from_pixel(90, 90, Rgb([10, 120, 30]));
    /// let thirds = RgbImage::from_fn(3, 1, |x, _| Rgb([x as u8; 3]));
    /// assert_eq!(Hints::with_regions(&picture, &thirds, &Options::default())?.count, 3);
    /// # anyhow::Ok(())
    /// ```
    pub fn with_regions(picture: &RgbImage, map: &RgbImage, options: &Options) -> Result<Self> {
        options.check()?;
        ensure!(!picture.is_empty() && !map.is_empty(), "a picture or region map without pixels has no hints");
        let reencoded = regions::collides(map).then(|| reencode(map)).transpose()?;
        Ok(Self::from_distinct(picture, reencoded.as_ref().unwrap_or(map), options))
    }

    /// No two colours of `map` have one label.
    fn from_distinct(picture: &RgbImage, map: &RgbImage, options: &Options) -> Self {
        let size = options.size;
        let small = resize::linear(picture, size, size);
        let mut regions = resize::nearest_corner(map, size, size);
        let pieces = regions::split(&mut regions);
        let marks = |points: &Vec<_>| path::marks(points, size as usize, options.path_method, options.dot_method);
        let marks: Vec<_> = pieces.par_iter().with_min_len(16).map(marks).collect();

        let at = |&(y, x): &path::Point| (x as u32, y as u32);
        let (mut flat, blank) = (RgbImage::new(size, size), GrayImage::new(size, size));
        let (mut scribbles, mut dots) = (blank.clone(), blank);
        for (points, (scribble, dot)) in pieces.iter().zip(&marks) {
            let total = |channel| points.iter().map(|point| usize::from(small[at(point)][channel])).sum::<usize>();
            let mean = Rgb([0, 1, 2].map(|channel| (total(channel) / points.len()) as u8));
            points.iter().for_each(|point| flat[at(point)] = mean);
            scribble.iter().for_each(|point| scribbles[at(point)] = Luma([255]));
            dot.iter().for_each(|point| dots[at(point)] = Luma([255]));
        }
        let hintless = marks.iter().filter(|(scribble, _)| scribble.is_empty()).count();
        Self { regions, flat, count: pieces.len(), hintless, scribbles, dots }
    }

    /// 255 on the hints of every region, else 0.
    pub fn mask(&self, hint: Hint) -> &GrayImage {
        match hint {
            Hint::Scribble => &self.scribbles,
            Hint::Dot => &self.dots,
        }
    }

    /// The hints of every region in its colour, on black.
    pub fn colour(&self, hint: Hint) -> RgbImage {
        self.on(Rgb([0; 3]), hint)
    }

    fn on(&self, ground: Rgb<u8>, hint: Hint) -> RgbImage {
        let (mask, size) = (self.mask(hint), self.flat.width());
        RgbImage::from_fn(size, size, |x, y| if mask[(x, y)][0] == 0 { ground } else { self.flat[(x, y)] })
    }

    /// The mask and colour of the largest regions' hints, stretched to `size` x `size` after they are chosen.
    pub fn at_ratio(&self, ratio: Ratio, hint: Hint, size: u32) -> (GrayImage, RgbImage) {
        let own = self.flat.width();
        let maps = HintMaps::new(&self.regions, self.mask(hint), &self.flat, own, own);
        let (mask, colour) = maps.keep(&maps.regions.select(Order::Area, "", ratio));
        (resize::nearest_corner(&mask, size, size), resize::nearest_corner(&colour, size, size))
    }

    /// One sheet to look at: the picture, its regions, its scribbles and its dots.
    pub fn preview(&self, title: &str, picture: &RgbImage) -> RgbImage {
        const CELL: u32 = 384;
        let [scribbles, dots] = [Hint::Scribble, Hint::Dot].map(|hint| self.on(Rgb([128; 3]), hint));
        let row = vec![image::imageops::thumbnail(picture, CELL, CELL), self.regions.clone(), scribbles, dots];
        sheet::grid(title, &["picture", "regions", "scribbles", "dots"], &[(String::new(), row)], CELL)
    }
}

/// The pixels to the right of, to the left of, below and above `pixel` in a raster of `pixels`, where there are any.
fn sides(pixel: usize, width: usize, pixels: usize) -> impl Iterator<Item = usize> {
    let x = pixel % width;
    let (right, left) = ((x + 1 < width).then(|| pixel + 1), (x > 0).then(|| pixel - 1));
    [right, left, (pixel + width < pixels).then(|| pixel + width), pixel.checked_sub(width)].into_iter().flatten()
}
