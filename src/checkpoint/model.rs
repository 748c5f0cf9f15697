//! A DetFill model's weights, and what is known about how it was trained.

use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use rayon::prelude::*;

use super::{Contents, Format, Metadata, NumberFormat, Tensors};
use crate::data::{Domain, Hint};
use crate::fetch::{Fetcher, Release};
use crate::files;
use crate::model::{Architecture, PAPER_SIZE};

const FORMAT: Format = Format { kind: "model", version: 1 };
static BUILT_IN: &[u8] = include_bytes!("../../checkpoints/mini.safetensors");
/// Where a file may keep the U-Net, best first. Upstream samples with `ema`, which only a run without EMA lacks.
const PREFIXES: &[&str] = &["ema.denoise_fn.", "model.denoise_fn.", "denoise_fn.", ""];

/// What a model was trained for, as far as its file says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Description {
    /// The side of its training pictures, in pixels.
    pub size: Option<u32>,
    /// The kind of its hints.
    pub hint: Option<Hint>,
    /// The kind of its pictures.
    pub domain: Option<Domain>,
}

impl Description {
    /// Each entry of `self`, or else of `other`.
    pub fn or(self, other: Self) -> Self {
        Self { size: self.size.or(other.size), hint: self.hint.or(other.hint), domain: self.domain.or(other.domain) }
    }

    /// Writes `weights`, of any device, as a model file with this description.
    pub fn save(self, path: &Path, weights: &Tensors, format: NumberFormat) -> Result<()> {
        let entries = [
            ("detfill.size", self.size.map(|size| size.to_string())),
            ("detfill.hint", self.hint.map(|hint| hint.to_string())),
            ("detfill.domain", self.domain.map(|domain| domain.to_string())),
        ];
        let mut metadata = FORMAT.stamp();
        metadata.extend(entries.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        super::write(path, weights, &metadata, format)
    }

    fn from_metadata(metadata: &Metadata) -> Result<Self> {
        fn entry<T>(metadata: &Metadata, key: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>> {
            metadata.get(key).map(|text| parse(text).ok_or_else(|| anyhow!("its `{key}` is {text:?}"))).transpose()
        }
        FORMAT.check(metadata)?;
        Ok(Self {
            size: entry(metadata, "detfill.size", |text| text.parse().ok())?,
            hint: entry(metadata, "detfill.hint", |text| Hint::from_str(text, false).ok())?,
            domain: entry(metadata, "detfill.domain", |text| Domain::from_str(text, false).ok())?,
        })
    }

    fn of_release(release: &Release) -> Self {
        let (hint, domain) = (Hint::from_str(&release.hint, false), Domain::from_str(&release.domain, false));
        Self { size: Some(PAPER_SIZE), hint: hint.ok(), domain: domain.ok() }
    }
}

/// A model, read and checked.
pub struct Model {
    /// What to call it: `mini`, a released name, or a file's name without its extension.
    pub name: String,
    /// The file that it came from; `None` for the built-in model.
    pub path: Option<PathBuf>,
    /// That file's hash, in hexadecimal.
    pub sha256: String,
    /// What it was trained for.
    pub description: Description,
    /// Its U-Net, as its tensors' names and shapes show it.
    pub architecture: Architecture,
    /// The U-Net's tensors, under upstream's names without `denoise_fn.`.
    pub weights: Tensors,
}

impl Model {
    /// The name of the built-in model.
    pub const BUILT_IN: &str = "mini";

    /// The model that a user names: `mini`, a released name, `hf://owner/repo[@revision]/file`, or a path.
    pub fn load(name: &str, fetcher: &Fetcher) -> Result<Self> {
        if name == Self::BUILT_IN {
            return Self::built_in();
        }
        if let Some(release) = Release::named(name) {
            let path = fetcher.released(release)?;
            let contents = super::read(&path, PREFIXES)?;
            return Self::new(name.into(), Some(&path), release.sha256.clone(), contents);
        }
        if let Some(address) = name.strip_prefix("hf://") {
            let end = address.match_indices('/').nth(1).map(|(index, _)| index);
            let end = end.with_context(|| format!("`{name}` is not of the form hf://owner/repo/file"))?;
            return Self::read(&fetcher.hub_file(&address[..end], &address[end + 1..])?);
        }
        let names: Vec<_> = Release::all().map(|release| release.name.as_str()).collect();
        ensure!(
            Path::new(name).exists(),
            "there is no model `{name}`; give a .safetensors or .pth file, hf://owner/repo/file, or one of mini, {}",
            names.join(", ")
        );
        Self::read(Path::new(name))
    }

    /// The small demonstration model inside the program.
    pub fn built_in() -> Result<Self> {
        let (contents, sha256) =
            rayon::join(|| super::parse(Cursor::new(BUILT_IN), PREFIXES), || files::sha256(BUILT_IN));
        Self::new(Self::BUILT_IN.into(), None, sha256, contents?)
    }

    /// Reads a `.safetensors` or `.pth` file. A released file is recognised by its hash, and so is described too.
    pub fn read(path: &Path) -> Result<Self> {
        let (contents, sha256) = rayon::join(|| super::read(path, PREFIXES), || files::sha256_file(path));
        let (contents, name) = (contents?, path.file_stem().unwrap_or_default().to_string_lossy());
        Self::new(name.into(), Some(path), sha256?, contents)
    }

    fn new(name: String, path: Option<&Path>, sha256: String, contents: Contents) -> Result<Self> {
        let Contents { tensors: weights, metadata } = contents;
        let check = || {
            let description = Description::from_metadata(&metadata)?;
            weights.par_iter().try_for_each(|(name, tensor)| {
                ensure!(all_finite(tensor)?, "its tensor {name:?} holds values that are not finite");
                Ok(())
            })?;
            anyhow::Ok((description, Architecture::of(&weights)?))
        };
        let shown = path.unwrap_or(Path::new(Self::BUILT_IN)).display();
        let (description, architecture) = check().with_context(|| format!("{shown} is not a usable DetFill model"))?;
        let released = Release::all().find(|release| release.sha256 == sha256).map(Description::of_release);
        let description = description.or(released.unwrap_or_default());
        Ok(Self { name, path: path.map(Path::to_owned), sha256, description, architecture, weights })
    }

    /// Whether this is the small demonstration model.
    pub fn is_built_in(&self) -> bool {
        self.path.is_none()
    }
}

/// For a tensor as the readers make them: f32, on the CPU, and the whole of its storage.
fn all_finite(tensor: &candle_core::Tensor) -> Result<bool> {
    let (storage, _) = tensor.storage_and_layout();
    let candle_core::Storage::Cpu(storage) = &*storage else { unreachable!("weights are read to the CPU") };
    Ok(storage.as_slice::<f32>()?.iter().fold(true, |all, value| all & value.is_finite()))
}
