//! The one picture reader. It shows a file as a viewer does: palette expanded, CMYK converted, EXIF orientation
//! applied, 16 bits scaled to 8 and, unless alpha is asked for, transparency laid over white.
//!
//! The format is told from the content, never from the name.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use image::codecs::png::PngEncoder;
use image::metadata::Orientation;
use image::{
    DynamicImage, GrayImage, ImageBuffer, ImageDecoder, ImageFormat, ImageReader, Limits, Pixel, PixelWithColorType,
    RgbImage, RgbaImage,
};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};

use crate::files;

/// The most pixels that a picture may have. An A4 page at 1,200 dpi has 139 million.
pub const MAX_PIXELS: u64 = 150_000_000;

const EXTENSIONS: [&str; 9] = ["png", "jpg", "jpeg", "jfif", "webp", "tif", "tiff", "bmp", "gif"];
const DAMAGED: &str = "it is cut short, damaged or of an unusual kind; save it again as PNG";

/// Reads a picture in colour, on white.
pub fn read_rgb(path: &Path) -> Result<RgbImage> {
    read(path).map(to_rgb)
}

/// Reads a picture with its transparency.
pub fn read_rgba(path: &Path) -> Result<RgbaImage> {
    read(path).map(DynamicImage::into_rgba8)
}

/// Reads a picture in grey, on white.
pub fn read_grey(path: &Path) -> Result<GrayImage> {
    read(path).map(to_grey)
}

/// Reads a picture upright, in the channels and depth of its file.
pub fn read(path: &Path) -> Result<DynamicImage> {
    with_file(path, decode_from)
}

/// As [`read`], from a file's bytes. The caller names the file in the error.
pub fn decode(bytes: &[u8]) -> Result<DynamicImage> {
    decode_from(Cursor::new(bytes))
}

/// Checks that a file is a whole picture. A PNG with a sound header and its end marker is not decoded.
pub fn verify(path: &Path) -> Result<()> {
    with_file(path, |mut file| {
        let mut tail = [0; 8];
        let ended = file.seek(SeekFrom::End(-8)).and_then(|_| file.read_exact(&mut tail)).is_ok();
        file.rewind()?;
        if ended && tail.starts_with(b"IEND") {
            decoder(ImageReader::new(file).with_guessed_format()?).map(drop)
        } else {
            decode_from(file).map(drop)
        }
    })
}

fn with_file<T>(path: &Path, job: impl FnOnce(BufReader<File>) -> Result<T>) -> Result<T> {
    let file = File::open(path).map_err(anyhow::Error::from);
    file.and_then(|file| job(BufReader::new(file))).with_context(|| format!("cannot read {}", path.display()))
}

fn decode_from(input: impl BufRead + Seek) -> Result<DynamicImage> {
    let reader = ImageReader::new(input).with_guessed_format()?;
    let (mut picture, orientation) = if reader.format() == Some(ImageFormat::Jpeg) {
        let mut bytes = Vec::new();
        reader.into_inner().read_to_end(&mut bytes)?;
        decode_jpeg(&bytes)?
    } else {
        let mut decoder = decoder(reader)?;
        let orientation = decoder.orientation().ok();
        (DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation)
    };
    picture.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    Ok(picture)
}

/// Reads the header alone.
fn decoder<'a>(mut reader: ImageReader<impl BufRead + Seek + 'a>) -> Result<impl ImageDecoder + 'a> {
    ensure!(
        reader.format().is_some_and(|format| format.reading_enabled()),
        "it is not a PNG, JPEG, WebP, TIFF, BMP or GIF picture; save it as one of these"
    );
    // Room for the largest picture at 16 bits, and for as much again in the decoder.
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(16 * MAX_PIXELS);
    reader.limits(limits);
    let decoder = reader.into_decoder().map_err(damaged)?;
    check_size(decoder.dimensions())?;
    Ok(decoder)
}

/// `image` fills the missing part of a cut JPEG with grey, so its decoder is driven from here: lenient with the
/// headers, which cameras pad, and strict with the pixels.
fn decode_jpeg(bytes: &[u8]) -> Result<(DynamicImage, Option<Orientation>)> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options.set_strict_mode(false));
    decoder.decode_headers().map_err(damaged)?;
    let info = decoder.info().context(DAMAGED)?;
    let (width, height) = (info.width.into(), info.height.into());
    check_size((width, height))?;
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    decoder.set_options(options.set_strict_mode(true).jpeg_set_out_colorspace(ColorSpace::RGB));
    let picture = RgbImage::from_raw(width, height, decoder.decode().map_err(damaged)?).context(DAMAGED)?;
    Ok((picture.into(), orientation))
}

fn check_size((width, height): (u32, u32)) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(pixels > 0, "it has no pixels");
    ensure!(
        pixels <= MAX_PIXELS,
        "it is {width} x {height}, above the limit of {} million pixels; scale it down",
        MAX_PIXELS / 1_000_000
    );
    Ok(())
}

fn damaged(cause: impl ToString) -> anyhow::Error {
    anyhow!("{DAMAGED} ({})", cause.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
}

fn over_white(value: u8, alpha: u8) -> u8 {
    255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8
}

/// A picture in 8-bit colour, on white.
pub fn to_rgb(picture: DynamicImage) -> RgbImage {
    if !picture.color().has_alpha() {
        return picture.into_rgb8();
    }
    let rgba = picture.into_rgba8();
    let mut rgb = RgbImage::new(rgba.width(), rgba.height());
    for (to, &[r, g, b, alpha]) in rgb.as_chunks_mut().0.iter_mut().zip(rgba.as_chunks().0) {
        *to = [r, g, b].map(|value| over_white(value, alpha));
    }
    rgb
}

/// A picture in 8-bit grey, on white.
pub fn to_grey(picture: DynamicImage) -> GrayImage {
    match picture {
        DynamicImage::ImageLuma8(_) | DynamicImage::ImageLuma16(_) => picture.into_luma8(),
        _ => grey(&to_rgb(picture)),
    }
}

/// Colour to grey with Pillow's weights.
pub fn grey(picture: &RgbImage) -> GrayImage {
    let mut grey = GrayImage::new(picture.width(), picture.height());
    for (to, rgb) in grey.iter_mut().zip(picture.as_chunks::<3>().0) {
        let [r, g, b] = rgb.map(u32::from);
        *to = ((19595 * r + 38470 * g + 7471 * b + 32768) >> 16) as u8;
    }
    grey
}

/// The bytes of a PNG file.
pub fn encode_png<P>(picture: &ImageBuffer<P, Vec<u8>>) -> Result<Vec<u8>>
where
    P: Pixel<Subpixel = u8> + PixelWithColorType,
{
    let mut bytes = Vec::new();
    picture.write_with_encoder(PngEncoder::new(&mut bytes))?;
    Ok(bytes)
}

/// Writes a PNG file, whole or not at all, creating its folders.
pub fn write_png<P>(path: &Path, picture: &ImageBuffer<P, Vec<u8>>) -> Result<()>
where
    P: Pixel<Subpixel = u8> + PixelWithColorType,
{
    files::write(path, encode_png(picture)?)
}

/// Whether a file or folder's name begins with a dot, as those of `.DS_Store` and `._a.png` do.
pub fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Whether a name is that of a picture: not hidden, and with a picture's extension in any case.
pub fn is_picture(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    !is_hidden(path) && EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// The pictures directly in a folder, in the order of their names.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = files::list(folder)?;
    paths.retain(|path| is_picture(path) && !path.is_dir());
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn fixture(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/pictures").join(name)
    }

    #[test]
    fn every_saved_form_reads_as_the_plain_picture() {
        let plain = read_grey(&fixture("lines.png")).unwrap();
        assert_eq!(plain.dimensions(), (21, 13));
        let forms = list(&fixture("lines")).unwrap();
        assert_eq!(forms.len(), 13);
        for form in forms {
            assert!(read_grey(&form).unwrap() == plain, "{}", form.display());
            assert!(grey(&read_rgb(&form).unwrap()) == plain, "{}", form.display());
            verify(&form).unwrap();
        }
    }

    #[test]
    fn jpegs_keep_their_colours_and_stand_upright() {
        let plain = read_rgb(&fixture("colour.png")).unwrap();
        for name in ["cmyk.jpg", "turned.jpg", "progressive.jpg", "padded.jpg"] {
            let picture = read_rgb(&fixture(name)).unwrap();
            assert_eq!(picture.dimensions(), plain.dimensions(), "{name}");
            let worst = picture.iter().zip(plain.iter()).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
            assert!(worst <= 8, "{name} is off by {worst}");
        }
    }

    #[test]
    fn a_cut_file_is_refused_wherever_it_is_cut() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("cut");
        for name in ["colour.png", "cmyk.jpg", "turned.jpg", "progressive.jpg", "lines/rgb.webp", "lines/grey.bmp"] {
            let bytes = fs::read(fixture(name)).unwrap();
            for length in (0..bytes.len() - 24).step_by(7) {
                assert!(decode(&bytes[..length]).is_err(), "{name} cut to {length} bytes");
            }
            fs::write(&path, &bytes[..bytes.len() * 9 / 10 - 24]).unwrap();
            assert!(format!("{:#}", verify(&path).unwrap_err()).contains("cut short"), "{name}");
        }
        assert!(decode(b"<html>Not Found</html>").unwrap_err().to_string().contains("not a PNG, JPEG"));
    }

    #[test]
    fn the_pixel_limit_is_told_from_the_header() {
        let header = |width, height| {
            let mut bytes = Vec::new();
            let mut writer = png::Encoder::new(&mut bytes, width, height).write_header().unwrap();
            writer.write_chunk(png::chunk::IDAT, &[0x78, 1]).unwrap();
            drop(writer);
            decoder(ImageReader::new(Cursor::new(bytes)).with_guessed_format().unwrap()).map(drop)
        };
        header(6400, 9500).unwrap();
        assert!(header(20990, 29700).unwrap_err().to_string().contains("20990 x 29700, above the limit"));
    }

    #[test]
    fn half_clear_paint_mixes_with_white() {
        let picture = RgbaImage::from_raw(2, 1, vec![0, 100, 255, 128, 9, 9, 9, 0]).unwrap();
        assert_eq!(to_rgb(picture.into()).into_raw(), [127, 177, 255, 255, 255, 255]);
    }
}
