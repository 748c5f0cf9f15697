//! From a folder of pictures to a flat data root: originals, line art, hint maps and split lists.
//!
//! Every picture gets its id before any work starts, and its colour file is written last. A root is therefore usable
//! whenever the work stops, and repeating the work makes only what is missing.

mod record;
mod split;
mod xdog;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use image::RgbImage;
use serde_json::json;

use crate::data::picture::{self, read_grey, read_rgb, write_png};
use crate::data::{Domain, Hint, Item, Root, Source, resize};
use crate::files;
use crate::hints::batch::{each, tree};
use crate::hints::{self, Hints};
use crate::random::Key;
use record::Record;

pub use split::Shares;
pub use xdog::line_art;

/// The largest side of a root's originals.
pub const MAX_SIZE: u32 = 8192;

/// How a root is made.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The side of the originals and the line art.
    pub size: u32,
    /// Decides the line art's blur and the split.
    pub seed: u64,
    /// Decides the names of the line art's files.
    pub domain: Domain,
    /// How hints are made. Their size must be 64.
    pub hints: hints::Options,
    /// Line art to bring in: folders whose files lie and are named as the pictures are.
    pub line_art: Vec<(Source, PathBuf)>,
    /// The shares of the split lists, if there are to be any.
    pub split: Option<Shares>,
    /// Whether pictures without colour are prepared too.
    pub keep_grey: bool,
}

/// Why a file gave no picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// It is no picture, or is damaged or too large.
    Unreadable,
    /// Its line art is missing or unreadable.
    NoLineArt,
    /// It has no colour to learn from.
    Grey,
    /// An earlier file has the same bytes.
    Duplicate,
}

/// A file that gave no picture.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Skipped {
    /// The kind of cause.
    pub reason: Reason,
    /// The file and the cause, in words.
    pub message: String,
}

/// What became of the files.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Summary {
    /// Pictures made or completed now.
    pub prepared: usize,
    /// Pictures that were complete already.
    pub already_there: usize,
    /// Pictures in the root, those of earlier folders included.
    pub total: usize,
    /// The lengths of the training, validation and test lists.
    pub split: Option<[usize; 3]>,
    /// The files that gave no picture.
    pub skipped: Vec<Skipped>,
}

enum Outcome {
    Prepared,
    AlreadyThere,
    Skipped(Skipped),
}

fn skipped(reason: Reason, cause: anyhow::Error) -> Skipped {
    Skipped { reason, message: format!("{cause:#}") }
}

/// Prepares the pictures under `pictures` in the root `folder`. `progress` is told the number of pictures after each.
///
/// A bad picture is skipped and reported in the summary; only a root that cannot be written is an error.
pub fn prepare(
    pictures: &Path,
    folder: &Path,
    settings: &Settings,
    progress: impl Fn(usize) + Sync,
) -> Result<Summary> {
    ensure!((1..=MAX_SIZE).contains(&settings.size), "the size is {}; choose from 1 to {MAX_SIZE}", settings.size);
    ensure!(settings.hints.size == 64, "a root's hint maps have a side of 64, not {}", settings.hints.size);
    settings.hints.check()?;
    let mut record = Record::open(folder, settings.fixed())?;
    let root = Root::flat(folder, settings.domain);
    if let Some((then, now)) = record.split.zip(settings.split).filter(|(then, now)| then != now) {
        let list = root.list_path(crate::data::Split::Train);
        ensure!(!list.exists(), "{} was split {then}, not {now}; delete its three lists to split again", root.name());
    }
    record.split = settings.split.or(record.split);

    // The root and the line art may lie among the pictures.
    let others = settings.line_art.iter().map(|(_, folder)| folder.as_path()).chain([folder]);
    let others: Vec<PathBuf> = others.filter_map(|folder| folder.canonicalize().ok()).collect();
    let is_other = |path: &Path| path.canonicalize().is_ok_and(|path| others.contains(&path));
    ensure!(!is_other(pictures), "{} holds the pictures; the root and line art need other folders", pictures.display());
    let paths = tree(pictures, |path| !(path.is_dir() && is_other(path)))?;
    let drawings = settings.line_art.iter().map(|(source, folder)| Drawings::new(*source, folder));
    let maker = Maker { pictures, root, settings, drawings: drawings.collect::<Result<_>>()? };

    let (mut summary, mut jobs, mut firsts) = (Summary::default(), Vec::new(), HashMap::new());
    for (path, hash) in paths.iter().zip(each(&paths, |path| files::sha256_file(path))) {
        match hash.map(|hash| (*firsts.entry(hash.clone()).or_insert(path), hash)) {
            Ok((first, hash)) if first == path => {
                jobs.push((path, Item::new(record.id(path.strip_prefix(pictures)?, &hash))?));
            }
            Ok((first, _)) => {
                let cause = anyhow!("{} is a copy of {}", path.display(), first.display());
                summary.skipped.push(skipped(Reason::Duplicate, cause));
            }
            Err(cause) => summary.skipped.push(skipped(Reason::Unreadable, cause)),
        }
    }
    record.save(folder)?;

    let fault = std::sync::OnceLock::new();
    let outcomes = each(&jobs, |(path, item)| {
        let outcome = fault.get().is_none().then(|| maker.make(path, item))?;
        progress(jobs.len());
        outcome.map_err(|error| fault.set(error)).ok()
    });
    fault.into_inner().map_or(Ok(()), Err)?;
    for outcome in outcomes.into_iter().flatten() {
        match outcome {
            Outcome::Prepared => summary.prepared += 1,
            Outcome::AlreadyThere => summary.already_there += 1,
            Outcome::Skipped(skipped) => summary.skipped.push(skipped),
        }
    }
    let mut items = record.pictures.values().map(|entry| Item::new(&entry.id)).collect::<Result<Vec<_>>>()?;
    items.retain(|item| maker.root.colour_path(item).exists());
    summary.total = items.len();
    summary.split = record.split.map(|shares| shares.deal(&maker.root, &items, settings.seed)).transpose()?;
    Ok(summary)
}

impl Settings {
    /// What must not change between the pictures of one root.
    fn fixed(&self) -> serde_json::Value {
        let brought = self.line_art.iter().any(|&(source, _)| source == Source::Xdog);
        json!({
            "size": self.size,
            "seed": self.seed,
            "domain": self.domain,
            "segmenter": self.hints.segmenter,
            "path_method": self.hints.path_method,
            "dot_method": self.hints.dot_method,
            "xdog": if brought { "from --line-art" } else { "drawn by detfill" },
        })
    }
}

/// A folder of line art that the user has.
struct Drawings {
    source: Source,
    folder: PathBuf,
    by_name: HashMap<PathBuf, PathBuf>,
}

impl Drawings {
    fn new(source: Source, folder: &Path) -> Result<Self> {
        let mut by_name = HashMap::new();
        for path in tree(folder, |_| true)? {
            if let Some(other) = by_name.insert(Self::name(path.strip_prefix(folder)?), path.clone()) {
                bail!("{} and {} are line art of one name; remove one", other.display(), path.display());
            }
        }
        Ok(Self { source, folder: folder.into(), by_name })
    }

    fn name(relative: &Path) -> PathBuf {
        relative.with_file_name(record::stem(relative))
    }

    fn read(&self, picture: &Path) -> Result<image::GrayImage> {
        let missing = || format!("{} has no line art named like {}", self.folder.display(), picture.display());
        read_grey(self.by_name.get(&Self::name(picture)).with_context(missing)?)
    }
}

/// Makes the files of one picture.
struct Maker<'a> {
    pictures: &'a Path,
    root: Root,
    settings: &'a Settings,
    drawings: Vec<Drawings>,
}

impl Maker<'_> {
    fn make(&self, path: &Path, item: &Item) -> Result<Outcome> {
        let (root, size) = (&self.root, self.settings.size);
        let skip = |reason, cause| Ok(Outcome::Skipped(skipped(reason, cause)));
        let lacks = |source| !root.line_art_path(item, source).exists();
        let maps = [Hint::Scribble, Hint::Dot].map(|hint| (hint, root.map_paths(item, hint)));
        let lacks_maps = !maps.iter().flat_map(|(_, paths)| paths).all(|path| path.exists());
        let wanted: Vec<_> = self.drawings.iter().filter(|drawings| lacks(drawings.source)).collect();
        if root.colour_path(item).exists() && !lacks_maps && !lacks(Source::Xdog) && wanted.is_empty() {
            return Ok(Outcome::AlreadyThere);
        }

        let picture = match read_rgb(path) {
            Ok(picture) if self.settings.keep_grey || has_colour(&picture) => picture,
            Ok(_) => return skip(Reason::Grey, anyhow!("{} has no colour", path.display())),
            Err(cause) => return skip(Reason::Unreadable, cause),
        };
        for drawings in wanted {
            match drawings.read(path.strip_prefix(self.pictures)?) {
                Ok(lines) => {
                    write_png(&root.line_art_path(item, drawings.source), &resize::linear(&lines, size, size))?
                }
                Err(cause) => return skip(Reason::NoLineArt, cause),
            }
        }
        if lacks(Source::Xdog) {
            let grey = resize::linear(&picture::grey(&picture), size, size);
            write_png(
                &root.line_art_path(item, Source::Xdog),
                &line_art(&grey, Key::new(self.settings.seed, item.id())),
            )?;
        }
        if lacks_maps {
            let hints = Hints::generate(&picture, &self.settings.hints)?;
            write_png(&root.region_path(item), &hints.regions)?;
            for (hint, [_, mask, colour]) in maps {
                write_png(&mask, hints.mask(hint))?;
                write_png(&colour, &hints.colour(hint))?;
            }
        }
        write_png(&root.colour_path(item), &resize::linear(&picture, size, size))?;
        Ok(Outcome::Prepared)
    }
}

/// Whether any pixel's channels differ by more than a grey JPEG's do.
fn has_colour(picture: &RgbImage) -> bool {
    picture.as_chunks().0.iter().any(|&[r, g, b]: &[u8; 3]| r.max(g).max(b) - r.min(g).min(b) > 8)
}
