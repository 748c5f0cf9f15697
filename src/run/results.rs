//! Where a run's pictures are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use rayon::prelude::*;

use super::{Cell, Plan};
use crate::data::{Item, Ratio, Source, picture};

/// A folder of coloured pictures, with one folder for each source and ratio.
#[derive(Clone, Debug)]
pub struct Results {
    folder: PathBuf,
    /// The cells that were found on disk, which may be spelt in other ways than ours.
    found: BTreeMap<Cell, PathBuf>,
}

impl Results {
    /// The layout that [`super::sample`] writes: `<source>/<ratio>/<id>.image.png`.
    pub fn at(folder: &Path) -> Self {
        Self { folder: folder.into(), found: BTreeMap::new() }
    }

    /// What a folder holds, in our layout or in upstream's, `<source index>/<ratio>/<steps>/<id>.image.png`.
    /// `steps` chooses where upstream sampled with several step counts.
    pub fn find(folder: &Path, steps: Option<usize>) -> Result<Self> {
        let mut found = BTreeMap::new();
        for (cell, path) in cell_folders(folder)? {
            let mut counts = subfolders(&path, |name| name.parse::<usize>().ok())?;
            counts.retain(|&(count, _)| steps.is_none_or(|steps| steps == count));
            ensure!(counts.len() < 2, "{} has results of several step counts; choose with --steps", path.display());
            let path = match (counts.pop(), steps) {
                (Some((_, path)), _) => path,
                (None, Some(steps)) => path.join(steps.to_string()),
                (None, None) => path,
            };
            if let Some(other) = found.insert(cell, path.clone()) {
                bail!("{} and {} are the same source and ratio; remove one", other.display(), path.display());
            }
        }
        ensure!(!found.is_empty(), "{} has no <source>/<ratio> folders, such as 1/0.1 or xdog/0.10", folder.display());
        Ok(Self { folder: folder.into(), found })
    }

    /// The sources that [`Self::find`] found.
    pub fn sources(&self) -> Vec<Source> {
        Source::ALL.into_iter().filter(|&source| self.found.keys().any(|cell| cell.source == source)).collect()
    }

    /// The file of one picture.
    pub fn path(&self, cell: Cell, item: &Item) -> PathBuf {
        let ours = || self.folder.join(cell.source.to_string()).join(cell.ratio.to_string());
        self.found.get(&cell).cloned().unwrap_or_else(ours).join(item.file_name())
    }

    /// Whether these are the results of [`super::sample`], whose plan therefore knows their hints.
    pub(super) fn is_of_plan(&self) -> bool {
        self.found.is_empty()
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// Checks that all of a plan's results and ground truths are there and whole.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        plan.check_settings()?;
        let cells = plan.cells();
        let check = |item: &Item| {
            picture::verify(&plan.root.colour_path(item))?;
            let results = cells.iter().try_for_each(|&cell| picture::verify(&self.path(cell, item)));
            results.context("the results are incomplete (finish them, or choose with --ratio, --source or --limit)")
        };
        plan.items.par_iter().find_map_first(|item| check(item).err()).map_or(Ok(()), Err)
    }
}

/// Every `<source>/<ratio>` folder in `folder`.
pub(super) fn cell_folders(folder: &Path) -> Result<Vec<(Cell, PathBuf)>> {
    let mut cells = Vec::new();
    for (source, path) in subfolders(folder, |name| Source::from_str(name, true).ok())? {
        let ratios = subfolders(&path, |name| name.parse::<Ratio>().ok())?;
        cells.extend(ratios.into_iter().map(|(ratio, path)| (Cell { source, ratio }, path)));
    }
    Ok(cells)
}

/// The folders in `folder` whose names `parse` accepts.
fn subfolders<T>(folder: &Path, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<(T, PathBuf)>> {
    let named = crate::files::list(folder)?.into_iter();
    let named = named.filter_map(|path| Some((parse(path.file_name()?.to_str()?)?, path)));
    Ok(named.filter(|(_, path)| path.is_dir()).collect())
}
