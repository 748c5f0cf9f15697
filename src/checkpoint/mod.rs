//! Weights on disk: PyTorch files, which are only read, and safetensors files.
//!
//! A file's format is told from its first bytes. Nothing in it is executed, and the time and memory spent on it are
//! bounded by its length, whatever it claims to hold. Tensors come back as f32 on the CPU.

mod model;
mod pickle;
mod safetensors;
mod stored;
#[cfg(test)]
mod tests;
mod torch;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;

pub use self::model::{Description, Model};
pub use self::safetensors::write;

/// Tensors by name.
pub type Tensors = BTreeMap<String, Tensor>;
/// The text entries of a safetensors file.
pub type Metadata = BTreeMap<String, String>;

/// What a file holds.
pub struct Contents {
    /// The tensors that were asked for.
    pub tensors: Tensors,
    /// Empty for a PyTorch file.
    pub metadata: Metadata,
}

/// How a file stores its numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum NumberFormat {
    /// 32-bit floats, as trained.
    #[default]
    F32,
    /// 16-bit floats: half the size, rounded to 11 significant bits.
    F16,
}

/// Reads the tensors whose names begin with `prefix` from a PyTorch or safetensors file, and takes the prefix off.
///
/// The keys of nested dictionaries are joined with dots, so the prefix `ema.` selects what Python calls
/// `torch.load(path)["ema"]`, `features.` selects a part of a state dict, and an empty prefix selects everything.
pub fn read_tensors(path: &Path, prefix: &str) -> Result<Tensors> {
    Ok(read(path, &[prefix])?.tensors)
}

/// As [`read_tensors`], from a file's bytes.
pub fn tensors_from_bytes(bytes: &[u8], prefix: &str) -> Result<Tensors> {
    Ok(parse(Cursor::new(bytes), &[prefix])?.tensors)
}

/// Reads a file's metadata, and its tensors under the first of `prefixes` that has any.
pub fn read(path: &Path, prefixes: &[&str]) -> Result<Contents> {
    let contents = File::open(path).map_err(Into::into).and_then(|file| parse(BufReader::new(file), prefixes));
    contents.with_context(|| format!("cannot read weights from {}", path.display()))
}

fn parse(mut reader: impl BufRead + Seek, prefixes: &[&str]) -> Result<Contents> {
    let mut start = Vec::new();
    reader.by_ref().take(32).read_to_end(&mut start)?;
    let length = reader.seek(SeekFrom::End(0))?;
    reader.rewind()?;
    let without_metadata = |tensors| Contents { tensors, metadata: Metadata::new() };
    match start.as_slice() {
        [b'P', b'K', 3, 4, ..] => torch::read_zip(reader, length, prefixes).map(without_metadata),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::read(reader, length, prefixes),
        [0x80, rest @ ..] if rest.windows(torch::LEGACY_MAGIC.len()).any(|part| part == torch::LEGACY_MAGIC) => {
            torch::read_legacy(reader, length, prefixes).map(without_metadata)
        }
        [] => bail!("it is empty; download or copy it again"),
        other => bail!("it begins \"{}\", which is neither PyTorch nor safetensors", other.escape_ascii()),
    }
}

/// The first of `prefixes` that some name begins with.
fn choose_prefix<'a, 'b>(names: impl Iterator<Item = &'b String> + Clone, prefixes: &[&'a str]) -> Result<&'a str> {
    let first = names.clone().next().context("it holds no tensors")?;
    let used = prefixes.iter().find(|prefix| names.clone().any(|name| name.starts_with(**prefix)));
    used.copied().with_context(|| format!("it has no tensors under {prefixes:?}; its first is {first:?}"))
}

/// A kind of safetensors file that detfill writes, and the newest version of its layout.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// What the file is, such as `model`.
    pub kind: &'static str,
    /// Raised whenever an older reader would misread the file.
    pub version: u32,
}

/// A file is intact, but written in a newer format than this build knows.
#[derive(Debug)]
pub struct TooNew {
    found: u32,
    known: Format,
}

impl fmt::Display for TooNew {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { found, known: Format { kind, version } } = self;
        write!(f, "it has {kind} format version {found}, and this detfill reads up to {version}; upgrade detfill")
    }
}

impl std::error::Error for TooNew {}

impl Format {
    const KIND: &str = "detfill.kind";
    const VERSION: &str = "detfill.version";

    /// The metadata that marks a file as of this format.
    pub fn stamp(self) -> Metadata {
        [(Self::KIND.into(), self.kind.into()), (Self::VERSION.into(), self.version.to_string())].into()
    }

    /// Refuses metadata that marks another kind of file, or a newer version ([`TooNew`]). Unmarked files pass.
    pub fn check(self, metadata: &Metadata) -> Result<()> {
        let Some(kind) = metadata.get(Self::KIND) else { return Ok(()) };
        ensure!(kind == self.kind, "it is a {} file, not a {} file", kind.escape_debug(), self.kind);
        let found = metadata.get(Self::VERSION).and_then(|version| version.parse().ok());
        let found: u32 = found.context("its format version is not a number")?;
        ensure!(found <= self.version, TooNew { found, known: self });
        Ok(())
    }
}
