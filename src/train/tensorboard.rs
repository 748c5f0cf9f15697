//! TensorBoard's event files: `Event` protocol buffers in TFRecord frames.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use image::RgbImage;

use crate::data::picture::encode_png;

/// The file of one sitting of a run.
pub struct Events(BufWriter<File>);

impl Events {
    /// Starts a file in `folder`, which makes TensorBoard drop what earlier files say of steps after `step`.
    pub fn create(folder: &Path, step: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        // TensorBoard reads the files in the order of their names.
        let name = format!("events.out.tfevents.{}.{:09}.detfill", now().as_secs(), now().subsec_nanos());
        let mut events = Self(BufWriter::new(File::create(folder.join(name))?));
        events.write(0, &nested(3, b"brain.Event:2"))?; // file_version
        events.write(step + 1, &nested(7, &integer(1, 1)))?; // session_log { status: START }
        Ok(events)
    }

    pub fn scalar(&mut self, step: u64, tag: &str, value: f64) -> io::Result<()> {
        self.summary(step, tag, &[&[2 << 3 | 5][..], &(value as f32).to_le_bytes()].concat()) // simple_value
    }

    pub fn picture(&mut self, step: u64, tag: &str, picture: &RgbImage) -> Result<()> {
        let (height, width, png) = (picture.height().into(), picture.width().into(), encode_png(picture)?);
        let image = [integer(1, height), integer(2, width), integer(3, 3), nested(4, &png)].concat();
        Ok(self.summary(step, tag, &nested(4, &image))?)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    /// `summary { value { tag, content } }`
    fn summary(&mut self, step: u64, tag: &str, content: &[u8]) -> io::Result<()> {
        self.write(step, &nested(5, &nested(1, &[&nested(1, tag.as_bytes()), content].concat())))
    }

    /// `wall_time`, `step` and `what`, after their length. Both parts are followed by their masked CRC.
    fn write(&mut self, step: u64, what: &[u8]) -> io::Result<()> {
        let event = [&[1 << 3 | 1][..], &now().as_secs_f64().to_le_bytes(), &integer(2, step), what].concat();
        for part in [&(event.len() as u64).to_le_bytes()[..], &event] {
            self.0.write_all(part)?;
            self.0.write_all(&crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes())?;
        }
        Ok(())
    }
}

fn now() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// A field's number and wire type, then a varint.
fn field(key: u8, mut value: u64) -> Vec<u8> {
    let mut bytes = vec![key];
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn integer(number: u8, value: u64) -> Vec<u8> {
    field(number << 3, value)
}

fn nested(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&field(number << 3 | 2, bytes.len() as u64), bytes].concat()
}
