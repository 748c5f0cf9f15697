//! From pictures to the model's five channels, and back.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use image::{GrayImage, Rgb, RgbImage};

use super::Regions;
use super::resize::nearest_corner;

/// The hints of all of a picture's regions, at the working size.
#[derive(Clone, Debug)]
pub struct HintMaps {
    /// The regions to choose from.
    pub regions: Regions,
    mask: GrayImage,
    colour: RgbImage,
}

impl HintMaps {
    /// Stretches the three maps of a picture to `width` x `height`.
    pub fn new(regions: &RgbImage, mask: &GrayImage, colour: &RgbImage, width: u32, height: u32) -> Self {
        Self {
            regions: Regions::new(&nearest_corner(regions, width, height)),
            mask: nearest_corner(mask, width, height),
            colour: nearest_corner(colour, width, height),
        }
    }

    /// The mask and colour of the hints in the `kept` regions; both are black elsewhere.
    pub fn keep(&self, kept: &[usize]) -> (GrayImage, RgbImage) {
        let (mut mask, mut colour) = (self.mask.clone(), self.colour.clone());
        for ((mask, colour), kept) in mask.iter_mut().zip(colour.pixels_mut()).zip(self.regions.cover(kept)) {
            if !kept || *mask == 0 {
                (*mask, *colour) = (0, Rgb([0; 3]));
            }
        }
        (mask, colour)
    }

    /// Line art of the same size, with the hints of the `kept` regions.
    pub fn inputs(&self, line_art: GrayImage, kept: &[usize]) -> Inputs {
        let (mask, colour) = self.keep(kept);
        Inputs { line_art, mask, colour }
    }
}

/// All that a colorizer sees of a picture. The three parts have one size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inputs {
    /// Dark lines on white.
    pub line_art: GrayImage,
    /// 255 where there is a hint, 0 where there is none.
    pub mask: GrayImage,
    /// The hints' colours, wherever the mask is set.
    pub colour: RgbImage,
}

impl Inputs {
    /// The bridge's condition `y`, 5 x H x W on the CPU: line art, mask, hint colour under the mask.
    pub fn condition(&self) -> Result<Tensor> {
        self.channels(&self.colour, |value, mask| signed(value) * unit(mask))
    }

    /// The bridge's target `x0`, 5 x H x W on the CPU: line art, mask, true colour.
    pub fn target(&self, truth: &RgbImage) -> Result<Tensor> {
        self.channels(truth, |value, _| signed(value))
    }

    fn channels(&self, colour: &RgbImage, scale: impl Fn(u8, u8) -> f64) -> Result<Tensor> {
        let sizes = [self.line_art.dimensions(), self.mask.dimensions(), colour.dimensions()];
        ensure!(sizes == [sizes[0]; 3], "line art, hint mask and colour must have one size, not {sizes:?}");
        let mut values = Vec::with_capacity(5 * self.mask.len());
        values.extend(self.line_art.iter().map(|&value| signed(value) as f32));
        values.extend(self.mask.iter().map(|&mask| unit(mask) as f32));
        for c in 0..3 {
            values.extend(colour.pixels().zip(self.mask.iter()).map(|(rgb, &mask)| scale(rgb[c], mask) as f32));
        }
        Ok(Tensor::from_vec(values, (5, sizes[0].1 as usize, sizes[0].0 as usize), &Device::Cpu)?)
    }

    /// The hints drawn over the line art, to look at. The paper is dimmed so that white hints show.
    pub fn preview(&self) -> RgbImage {
        RgbImage::from_fn(self.mask.width(), self.mask.height(), |x, y| match self.mask[(x, y)].0 {
            [0] => Rgb([120 + self.line_art[(x, y)][0] / 3; 3]),
            _ => self.colour[(x, y)],
        })
    }
}

fn signed(value: u8) -> f64 {
    f64::from(value) / 127.5 - 1.0
}

fn unit(value: u8) -> f64 {
    f64::from(value) / 255.0
}

/// The picture in the last three channels of a 5 x H x W state. A state that is not finite is an error.
pub fn to_picture(state: &Tensor) -> Result<RgbImage> {
    let (_, height, width) = state.dims3()?;
    let values = state.narrow(0, 2, 3)?.permute((1, 2, 0))?.flatten_all()?.to_vec1::<f32>()?;
    ensure!(
        values.iter().all(|value| value.is_finite()),
        "the model's output is not a number; its weights are damaged or too large for this precision"
    );
    let mut picture = RgbImage::new(width as u32, height as u32);
    for (byte, value) in picture.iter_mut().zip(values) {
        *byte = ((value * 0.5 + 0.5).clamp(0.0, 1.0) * 255.0 + 0.5) as u8;
    }
    Ok(picture)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hints_outside_the_kept_regions_are_zero_in_every_channel() {
        let regions = RgbImage::from_raw(2, 1, vec![1, 0, 0, 2, 0, 0]).unwrap();
        let colour = RgbImage::from_raw(2, 1, vec![255, 0, 51, 9, 9, 9]).unwrap();
        let maps = HintMaps::new(&regions, &GrayImage::from_raw(2, 1, vec![255; 2]).unwrap(), &colour, 2, 1);
        let inputs = maps.inputs(GrayImage::from_raw(2, 1, vec![0, 255]).unwrap(), &[0]);
        let y = inputs.condition().unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
        assert_eq!(y, [-1.0, 1.0, 1.0, 0.0, 1.0, 0.0, -1.0, 0.0, -0.6, 0.0]);
        assert_eq!(inputs.colour.as_raw()[3..], [0; 3]);
        assert!(inputs.target(&RgbImage::new(1, 2)).is_err());
    }

    #[test]
    fn every_byte_survives_the_round_trip_and_nan_is_refused() {
        let truth = RgbImage::from_fn(32, 8, |x, y| Rgb([(32 * y + x) as u8, x as u8, 255 - y as u8]));
        let inputs = Inputs { line_art: GrayImage::new(32, 8), mask: GrayImage::new(32, 8), colour: truth.clone() };
        let x0 = inputs.target(&truth).unwrap();
        assert!(to_picture(&x0).unwrap() == truth);
        assert!(to_picture(&(x0 * f64::NAN).unwrap()).is_err());
    }
}
