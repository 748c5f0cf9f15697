//! Colouring a drawing of any size from its author's strokes.
//!
//! The drawing and the strokes are shrunk to the square that the model works on. The model's colours are then enlarged
//! with the full-size lines as their guide, and those lines are laid on top.
//!
//! ```
//! use detfill::checkpoint::Model;
//! use detfill::colorize::{Canvas, Painter, Settings};
//! use detfill::engine::DeviceChoice;
//! use image::{Rgb, RgbImage, Rgba, RgbaImage};
//!
//! let drawing = RgbImage::from_fn(300, 200, |x, _| Rgb([if x == 150 { 0 } else { 255 }; 3]));
//! let mut strokes = RgbaImage::new(300, 200);
//! strokes[(70, 100)] = Rgba([200, 30, 30, 255]);
//! let canvas = Canvas::new(drawing, Some(strokes))?;
//!
//! let settings = Settings { size: Some(64), ..Settings::default() };
//! let painter = Painter::new(&Model::built_in()?, DeviceChoice::Cpu, settings)?;
//! let colour = painter.paint(&canvas, 1234, &mut |_| ())?;
//! assert_eq!(canvas.lines_over(colour).dimensions(), (300, 200));
//! # anyhow::Ok(())
//! ```

mod cells;
mod enlarge;
mod lines;
mod output;
mod strokes;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::imageops::{self, FilterType};
use image::{GrayImage, RgbImage, RgbaImage};
use serde_json::{Value, json};

use crate::checkpoint::Model;
use crate::data::picture::{read_rgb, read_rgba};
use crate::data::resize::nearest_corner;
use crate::data::{Hint, Inputs, to_picture};
use crate::engine::{DeviceChoice, Engine, Precision};
use crate::model::{PAPER_SIZE, Sampler, Sampling, UNet};
use lines::Lines;

pub use output::{Format, is_result, save};

/// A drawing, and the strokes that say how to colour it.
pub struct Canvas {
    lines: Lines,
    /// Clear where nothing was painted. It has the drawing's shape, at any scale.
    strokes: Option<RgbaImage>,
}

impl Canvas {
    /// `strokes` is a layer that is clear where nothing was painted, or a copy of the drawing with colour on it.
    pub fn new(drawing: RgbImage, strokes: Option<RgbaImage>) -> Result<Self> {
        ensure!(!drawing.is_empty(), "the drawing has no pixels");
        let lines = Lines::new(drawing);
        let strokes = strokes.map(|strokes| strokes::layer(strokes, &lines)).transpose()?;
        Ok(Self { lines, strokes })
    }

    /// As [`Self::new`], from files.
    pub fn read(drawing: &Path, strokes: Option<&Path>) -> Result<Self> {
        let (lines, layer) = rayon::join(|| read_rgb(drawing), || strokes.map(read_rgba).transpose());
        Self::new(lines?, layer?).with_context(|| format!("cannot use {}", strokes.unwrap_or(drawing).display()))
    }

    /// What a model of this size and kind of hint is shown.
    pub fn inputs(&self, size: u32, hint: Hint) -> Result<Inputs> {
        let (mask, colour) = match &self.strokes {
            Some(strokes) => strokes::hints(strokes, hint)?,
            None => (GrayImage::new(1, 1), RgbImage::new(1, 1)),
        };
        let (mask, colour) = (nearest_corner(&mask, size, size), nearest_corner(&colour, size, size));
        Ok(Inputs { line_art: self.lines.shrink(size), mask, colour })
    }

    /// The finished picture: the drawing's own lines over a colour layer of its size.
    pub fn lines_over(&self, mut colour: RgbImage) -> RgbImage {
        self.lines.lay_over(&mut colour);
        colour
    }
}

/// How the model's small picture is brought to the drawing's size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Enlarge {
    /// Colour reaches the lines and stops there
    #[default]
    Guided,
    /// Colour is stretched without regard to the lines
    Bicubic,
}

/// How drawings are coloured. The defaults are the quick ones.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The side of the square that the model works on; by default the model's own, else 256.
    pub size: Option<u32>,
    /// The kind of hint that the model was trained on; by default what its file says, else scribbles.
    pub hint: Option<Hint>,
    /// The update rule; by default the one that suits the steps.
    pub sampler: Option<Sampler>,
    /// Passes of the network.
    pub steps: usize,
    /// The number format inside the network.
    pub precision: Precision,
    /// How the result is enlarged.
    pub enlarge: Enlarge,
}

impl Default for Settings {
    fn default() -> Self {
        Self { size: None, hint: None, sampler: None, steps: 5, precision: Precision::Fast, enlarge: Enlarge::Guided }
    }
}

/// A model on a device, ready to colour.
pub struct Painter {
    network: UNet,
    settings: Settings,
    size: u32,
    hint: Hint,
    record: Value,
}

impl Painter {
    /// Puts `model` on a device.
    pub fn new(model: &Model, device: DeviceChoice, settings: Settings) -> Result<Self> {
        let sampler = Sampling::new(settings.sampler, settings.steps, 0)?.sampler();
        let size = settings.size.or(model.description.size).unwrap_or(PAPER_SIZE);
        let hint = settings.hint.or(model.description.hint).unwrap_or_default();
        let engine = Engine::open(device, settings.precision)?;
        let network = (model.architecture.check_size(size as usize, size as usize))
            .and_then(|()| UNet::new(&engine, &model.weights))
            .with_context(|| format!("cannot use the model {}", model.name))?;
        let record = json!({
            "detfill": env!("CARGO_PKG_VERSION"),
            "model": model.name,
            "model_sha256": model.sha256,
            "size": size,
            "hint": hint,
            "sampler": sampler.to_string(),
            "steps": settings.steps,
            "precision": settings.precision.to_string(),
            "enlarge": settings.enlarge,
        });
        Ok(Self { network, settings, size, hint, record })
    }

    /// The colour layer, of the drawing's size and without its lines. `progress` is told each pass's share of the work.
    pub fn paint(&self, canvas: &Canvas, seed: u64, progress: &mut dyn FnMut(f64)) -> Result<RgbImage> {
        let inputs = canvas.inputs(self.size, self.hint)?;
        let sampling = Sampling::new(self.settings.sampler, self.settings.steps, seed)?;
        let share = 1.0 / sampling.times().len() as f64;
        // Every drawing has one id, so that its file's name changes no pixel.
        let y = inputs.condition()?.unsqueeze(0)?;
        let small = to_picture(&sampling.sample(&self.network, &y, &["drawing"], &mut |_| progress(share))?.get(0)?)?;
        let (width, height) = canvas.lines.drawing().dimensions();
        Ok(match self.settings.enlarge {
            Enlarge::Guided => enlarge::guided(&small, &inputs.line_art, &canvas.lines),
            Enlarge::Bicubic => imageops::resize(&small, width, height, FilterType::CatmullRom),
        })
    }

    /// All that decides the pixels, besides the canvas, as JSON.
    pub fn record(&self, seed: u64) -> String {
        let mut record = self.record.clone();
        record["seed"] = seed.into();
        record.to_string()
    }
}
