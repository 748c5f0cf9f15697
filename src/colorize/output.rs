//! Results as PNG, or as OpenRaster with a layer each for colour, strokes and lines.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Result, bail};
use image::RgbImage;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Canvas;
use crate::data::picture::encode_png;
use crate::data::resize::nearest_centre;
use crate::files::{self, Durability};

/// The keyword of the PNG text, and the OpenRaster entry, that hold the settings.
const KEYWORD: &str = "detfill";
const ENTRY: &str = "detfill.json";

/// The kind of a result's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The finished picture
    Png,
    /// OpenRaster layers, for Krita and GIMP
    Ora,
}

impl Format {
    /// Its files' extension.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Ora => "ora",
        }
    }

    /// The format that a file's name asks for.
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default();
        match [Self::Png, Self::Ora].into_iter().find(|format| extension.eq_ignore_ascii_case(format.extension())) {
            Some(format) => Ok(format),
            None => bail!("{} must end in .png or .ora, or in / for a folder", path.display()),
        }
    }
}

/// Writes a canvas with its `colour` layer, whole or not at all. `record` is kept in the file.
pub fn save(path: &Path, canvas: &Canvas, colour: RgbImage, record: &str) -> Result<()> {
    if Format::of(path)? == Format::Png {
        return files::write_with(path, Durability::Renamed, |file| {
            write_png(file, &canvas.lines_over(colour), record)
        });
    }
    let (width, height) = colour.dimensions();
    files::write_with(path, Durability::Renamed, |file| {
        let mut zip = ZipWriter::new(file);
        let mut add = |name: &str, bytes: &[u8]| -> Result<()> {
            zip.start_file(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored))?;
            Ok(zip.write_all(bytes)?)
        };
        add("mimetype", b"image/openraster")?;
        add(ENTRY, record.as_bytes())?;
        let mut stack = format!(
            "<?xml version='1.0' encoding='UTF-8'?>\n<image version='0.0.5' w='{width}' h='{height}'><stack>\n"
        );
        let mut layer = |name: &str, visibility: &str, png: Vec<u8>| {
            stack += &format!("<layer name='{name}' src='data/{name}.png' visibility='{visibility}'/>\n");
            add(&format!("data/{name}.png"), &png)
        };
        layer("lines", "visible", encode_png(&canvas.lines.layer())?)?;
        if let Some(strokes) = &canvas.strokes {
            layer("strokes", "hidden", encode_png(&nearest_centre(strokes, width, height))?)?;
        }
        layer("colour", "visible", encode_png(&colour)?)?;
        add("stack.xml", (stack + "</stack></image>\n").as_bytes())?;

        let merged = canvas.lines_over(colour);
        let [wide, high] =
            [width, height].map(|side| (u64::from(side) * 256 / u64::from(width.max(height).max(256))).max(1) as u32);
        add("mergedimage.png", &encode_png(&merged)?)?;
        add("Thumbnails/thumbnail.png", &encode_png(&image::imageops::thumbnail(&merged, wide, high))?)?;
        zip.finish()?;
        Ok(())
    })
}

fn write_png(file: impl Write, picture: &RgbImage, record: &str) -> Result<()> {
    let mut encoder = png::Encoder::new(file, picture.width(), picture.height());
    encoder.set_color(png::ColorType::Rgb);
    encoder.set_compression(png::Compression::Fast);
    encoder.add_itxt_chunk(KEYWORD.into(), record.into())?;
    let mut writer = encoder.write_header()?;
    writer.write_image_data(picture)?;
    Ok(writer.finish()?)
}

/// Whether a file is as [`save`] left it, so that nobody's work is lost with it. A paint program that saves it again
/// drops the record, or in a PNG at least moves it from straight behind the header.
pub fn is_result(path: &Path) -> bool {
    let Ok(mut file) = File::open(path) else { return false };
    let mut start = [0; 48];
    (file.read_exact(&mut start).is_ok() && start[37..] == *format!("iTXt{KEYWORD}").as_bytes())
        || ZipArchive::new(file).is_ok_and(|zip| zip.index_for_name(ENTRY).is_some())
}
