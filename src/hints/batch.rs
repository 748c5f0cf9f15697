//! Hints as files, under hintauc's names, for one picture or many.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;
use rayon::prelude::*;
use serde_json::{Map, Value};
use unicode_normalization::UnicodeNormalization;

use super::{DotMethod, Hints, Options, PathMethod};
use crate::data::picture::{self, read_rgb, write_png};
use crate::data::{Hint, Ratio};

/// What follows the stem in the names of the six maps, before their size.
const KINDS: [&str; 6] = ["region", "scribble_mask", "scribble_col", "flatten_img", "dot_mask", "dot_col"];
const PREVIEW: &str = "hints_preview";

/// A picture, and the stem that its files' names begin with.
#[derive(Clone, Debug)]
pub struct Job {
    /// The picture to read.
    pub picture: PathBuf,
    /// Its maps are `<stem>_<kind><size>.png`.
    pub stem: PathBuf,
}

impl Job {
    /// The stem as many disks compare it: without case, and with its accents composed.
    pub fn name(&self) -> String {
        self.stem.to_string_lossy().to_lowercase().nfc().collect()
    }
}

/// What to make of each picture.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// How the hints are made.
    pub options: Options,
    /// A region map to use in place of segmentation.
    pub region_map: Option<PathBuf>,
    /// The ratios at which a mask and a colour map are written too.
    pub ratios: Vec<Ratio>,
    /// The kind of hint in those.
    pub hint: Hint,
    /// Whether to write a sheet to look at.
    pub preview: bool,
}

/// What was made of one picture, under the keys of `hintauc generate`.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Report {
    /// The picture.
    pub image: String,
    /// The number of its regions.
    pub n_regions: usize,
    /// Always 0: hintauc counts here the regions on which FilFinder gives up.
    pub failed_regions: usize,
    /// How many regions have no scribble.
    pub hintless_regions: usize,
    /// How scribbles were found.
    pub path_method: PathMethod,
    /// Where dots went.
    pub dot_method: DotMethod,
    /// The files, by kind.
    pub outputs: Map<String, Value>,
}

/// The pictures among `inputs` and in the folders among them, with their stems in `folder` or else beside them.
/// Folders keep their subfolders, and the maps of an earlier run are not taken for pictures.
pub fn jobs(inputs: &[PathBuf], folder: Option<&Path>) -> Result<Vec<Job>> {
    let mut jobs = Vec::new();
    for input in inputs {
        let (base, pictures) = match input.is_dir() {
            true => (input.as_path(), tree(input, |path| !is_output(path))?),
            false => (input.parent().unwrap_or(Path::new("")), vec![input.clone()]),
        };
        for picture in pictures {
            let stem = folder.unwrap_or(base).join(picture.strip_prefix(base)?.with_extension(""));
            jobs.push(Job { picture, stem });
        }
    }
    let mut stems = HashMap::new();
    for job in &jobs {
        if let Some(other) = stems.insert(job.name(), &job.picture) {
            bail!("{} and {} would write the same files; rename one", other.display(), job.picture.display());
        }
    }
    Ok(jobs)
}

/// The pictures in a folder and its subfolders, in the order of their names. What is not `wanted` is not entered.
pub fn tree(folder: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    ensure!(folder.is_dir(), "{} is not a folder of pictures", folder.display());
    let entries = walkdir::WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
    let mut pictures = Vec::new();
    for entry in entries.filter_entry(|entry| !picture::is_hidden(entry.path()) && wanted(entry.path())) {
        match entry {
            Ok(entry) => pictures.extend(entry.file_type().is_file().then(|| entry.into_path())),
            Err(error) if error.loop_ancestor().is_some() => {}
            // A link to nothing is reported when it is read, if it is named like a picture.
            Err(error) if error.path().is_some_and(|path| !path.is_dir()) => {
                pictures.extend(error.path().map(Into::into))
            }
            Err(error) => bail!("cannot list {}: {error}", folder.display()),
        }
    }
    pictures.retain(|path| picture::is_picture(path));
    ensure!(!pictures.is_empty(), "{} holds no PNG, JPEG, WebP, TIFF, BMP or GIF pictures", folder.display());
    Ok(pictures)
}

/// Does `job` for every item, with at most one item in hand on each thread, which bounds the memory in use.
pub fn each<T: Sync, R: Send>(items: &[T], job: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let mut results: Vec<_> = items.iter().enumerate().par_bridge().map(|(index, item)| (index, job(item))).collect();
    results.sort_unstable_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

fn is_output(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some(name) = name.strip_suffix(".png") else { return false };
    let number = |c: char| c.is_ascii_digit() || c == '.';
    let sized = name.trim_end_matches(number).strip_suffix("_r").unwrap_or(name);
    let kind = sized.trim_end_matches(number);
    kind != sized && KINDS.iter().chain([&PREVIEW]).any(|it| kind.strip_suffix(it).is_some_and(|it| it.ends_with('_')))
}

/// `10` for 0.1, as hintauc has it, but `7.5` for 0.075, which it rounds.
fn percent(ratio: Ratio) -> f64 {
    (ratio.value() * 1e6).round() / 1e4
}

impl Batch {
    /// Makes and writes every job's hints, in parallel, calling `done` after each. One bad picture stops no other.
    pub fn run(&self, jobs: &[Job], done: impl Fn(&Job) + Sync) -> Result<Vec<Result<Report>>> {
        self.options.check()?;
        let map = self.region_map.as_deref().map(read_rgb).transpose()?;
        let inputs = jobs.iter().map(|job| &job.picture).chain(&self.region_map);
        let inputs: HashSet<PathBuf> = inputs.filter_map(|path| path.canonicalize().ok()).collect();
        Ok(each(jobs, |job| {
            let report = self.run_one(job, map.as_ref(), &inputs);
            done(job);
            report
        }))
    }

    fn run_one(&self, job: &Job, map: Option<&RgbImage>, inputs: &HashSet<PathBuf>) -> Result<Report> {
        let picture = read_rgb(&job.picture)?;
        let hints = match map {
            Some(map) => Hints::with_regions(&picture, map, &self.options),
            None => Hints::generate(&picture, &self.options),
        };
        let hints = hints.with_context(|| format!("cannot make hints for {}", job.picture.display()))?;

        let (size, hint, mut outputs) = (self.options.size, self.hint, Map::new());
        let path = |kind: &str, ending: &str| {
            let mut name = job.stem.clone().into_os_string();
            name.push(format!("_{kind}{size}{ending}.png"));
            PathBuf::from(name)
        };
        let free = |path: PathBuf| match path.canonicalize() {
            Ok(real) if inputs.contains(&real) => bail!("{} is an input; choose another stem with -o", path.display()),
            _ => Ok(path),
        };
        let paths = KINDS.iter().map(|kind| free(path(kind, ""))).collect::<Result<Vec<_>>>()?;
        write_png(&paths[0], &hints.regions)?;
        write_png(&paths[3], &hints.flat)?;
        for (hint, at) in [(Hint::Scribble, 1), (Hint::Dot, 4)] {
            write_png(&paths[at], hints.mask(hint))?;
            write_png(&paths[at + 1], &hints.colour(hint))?;
        }
        let mut record = |key: &str, path: &Path| outputs.insert(key.into(), path.to_string_lossy().into());
        for (kind, path) in KINDS.iter().zip(&paths) {
            record(kind, path);
        }
        for &ratio in &self.ratios {
            let ((mask, colour), ending) = (hints.at_ratio(ratio, hint, size), format!("_r{}", percent(ratio)));
            write_png(&free(path(&format!("{hint}_mask"), &ending))?, &mask)?;
            write_png(&free(path(&format!("{hint}_col"), &ending))?, &colour)?;
            record(&format!("ratio_{}", percent(ratio)), &path(&format!("{hint}_*"), &ending));
        }
        if self.preview {
            let (sheet, name) = (free(path(PREVIEW, ""))?, job.picture.file_name().unwrap_or_default());
            write_png(&sheet, &hints.preview(&format!("{}: {} regions", name.display(), hints.count), &picture))?;
            record("preview", &sheet);
        }
        Ok(Report {
            image: job.picture.display().to_string(),
            n_regions: hints.count,
            failed_regions: 0,
            hintless_regions: hints.hintless,
            path_method: self.options.path_method,
            dot_method: self.options.dot_method,
            outputs,
        })
    }
}
