//! A folder of predictions with one folder for each hint ratio, and hintauc's `manifest.json` that may describe it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::pairing::{Matcher, Paired, examples, file_name, pictures, visible};
use crate::data::Ratio;

const MANIFEST: &str = "manifest.json";
/// The version of the protocol that this build follows.
pub(super) const PROTOCOL: &str = "hint-auc/v1";
/// What a manifest says of the run that made the predictions.
const RUN_KEYS: [&str; 7] =
    ["hint_type", "oracle", "tie_break", "path_method", "dot_method", "hint_map_size", "hintauc"];

/// Predictions at several hint ratios, paired with their ground truths.
#[derive(Clone, Debug)]
pub struct Grid {
    /// The hint ratios, rising.
    pub ratios: Vec<f64>,
    /// Each ground truth with its prediction at each ratio.
    pub pictures: Vec<Paired>,
    /// What the manifest says of the run, if one was followed.
    pub run: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct Manifest {
    protocol: Option<String>,
    dirs: BTreeMap<String, Ratio>,
    names: Vec<String>,
    sources: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// The number in a ratio folder's name.
fn number(folder: &Path) -> Option<f64> {
    let name = file_name(folder);
    name.strip_suffix('%').unwrap_or(&name).trim().parse().ok().filter(|number: &f64| number.is_finite())
}

/// The ratio of each folder. `10%` and a bare number above 1 are percentages; other numbers are the ratio itself.
fn read_ratios(folders: &[PathBuf]) -> Result<Vec<Ratio>> {
    let numbers: Vec<f64> = folders.iter().filter_map(|folder| number(folder)).collect();
    let is_percent = |index: usize| file_name(&folders[index]).ends_with('%') || numbers[index] > 1.0;
    let a_percentage = (0..folders.len()).find(|&index| is_percent(index));
    let ratio = |(index, &number): (usize, &f64)| {
        let name = file_name(&folders[index]);
        let unit = match a_percentage {
            _ if is_percent(index) => 100.0,
            // Beside `100`, a `1` can only be 1%.
            Some(_) if number == 1.0 && numbers.contains(&100.0) => 100.0,
            Some(other) if number > 0.0 => bail!(
                "`{name}` could be {name}% or {}%, since `{}` is a percentage; end every folder's name with %",
                number * 100.0,
                file_name(&folders[other])
            ),
            _ => 1.0,
        };
        Ratio::new(number / unit).with_context(|| format!("the folder `{name}` is not a hint ratio"))
    };
    numbers.iter().enumerate().map(ratio).collect()
}

fn by_ratio(folders: impl IntoIterator<Item = (Ratio, PathBuf)>) -> Result<BTreeMap<Ratio, PathBuf>> {
    let mut sorted = BTreeMap::new();
    for (ratio, folder) in folders {
        if let Some(other) = sorted.insert(ratio, folder.clone()) {
            bail!("`{}` and `{}` are both the ratio {ratio}; remove one", file_name(&other), file_name(&folder));
        }
    }
    let count = sorted.len();
    ensure!(count >= 2, "it has {count} ratio folders; Hint-AUC needs two or more, named like 0.00, 0.10 or 10%");
    Ok(sorted)
}

impl Grid {
    /// Finds the ratio folders under `root` and pairs their pictures with those of `truths`. A manifest in `root`
    /// decides both, unless `ignore_manifest`.
    pub fn find(root: &Path, truths: &Path, ignore_manifest: bool, matcher: &Matcher) -> Result<Self> {
        let folders = visible(root)?.into_iter().filter(|path| path.is_dir());
        let (folders, others): (Vec<_>, Vec<_>) = folders.partition(|folder| number(folder).is_some());
        for other in others {
            (matcher.note)(&format!("skipping {}, whose name is not a hint ratio", other.display()));
        }
        let manifest = root.join(MANIFEST);
        if manifest.is_file() && !ignore_manifest {
            let advice = || format!("cannot follow {} (--ignore-manifest scores the folders)", manifest.display());
            return Self::from_manifest(root, &folders, truths, matcher).with_context(advice);
        }
        let sorted = read_ratios(&folders).and_then(|ratios| by_ratio(ratios.into_iter().zip(folders)));
        let sorted = sorted.with_context(|| format!("cannot use {}", root.display()))?;
        let pictures = matcher.pair(&sorted.values().map(PathBuf::as_path).collect::<Vec<_>>(), truths)?;
        Ok(Self { ratios: sorted.keys().map(|ratio| ratio.value()).collect(), pictures, run: None })
    }

    fn from_manifest(root: &Path, on_disk: &[PathBuf], truths: &Path, matcher: &Matcher) -> Result<Self> {
        let manifest: Manifest = serde_json::from_str(&crate::files::read_text(&root.join(MANIFEST))?)?;
        if let Some(protocol) = manifest.protocol.filter(|protocol| protocol != PROTOCOL) {
            bail!("its protocol is {protocol:?}, and this detfill knows {PROTOCOL}; upgrade detfill");
        }
        let folders = by_ratio(manifest.dirs.iter().map(|(name, &ratio)| (ratio, root.join(name))))?;
        let stale: Vec<_> = on_disk.iter().filter(|folder| !manifest.dirs.contains_key(&file_name(folder))).collect();
        ensure!(
            stale.is_empty(),
            "it does not list the ratio folders {}, which may be another run's",
            examples(&stale)
        );
        let absent: Vec<_> = folders.values().filter(|folder| !on_disk.contains(folder)).collect();
        ensure!(absent.is_empty(), "it lists ratio folders that are missing: {}", examples(&absent));

        let listed: BTreeSet<&String> = manifest.names.iter().collect();
        ensure!(listed.len() == manifest.names.len(), "it lists a picture twice");
        let mut lacking = BTreeSet::new();
        for folder in folders.values() {
            let found: BTreeSet<String> = pictures(folder, matcher.note)?.iter().map(|path| file_name(path)).collect();
            let missing: Vec<_> = listed.iter().copied().filter(|name| !found.contains(*name)).collect();
            if !missing.is_empty() {
                let fault =
                    format!("predictions missing at {}: {} ({})", file_name(folder), missing.len(), examples(&missing));
                matcher.missing(root, &fault)?;
            }
            lacking.extend(missing);
            let spare: Vec<_> = found.iter().filter(|name| !listed.contains(name)).collect();
            if !spare.is_empty() {
                let (folder, count) = (folder.display(), spare.len());
                (matcher.note)(&format!(
                    "{folder}: skipping {count} that {MANIFEST} does not list ({})",
                    examples(&spare)
                ));
            }
        }
        let known: BTreeMap<_, _> = pictures(truths, matcher.note)?.into_iter().map(|p| (file_name(&p), p)).collect();
        let pair = |name: &String| {
            let source = manifest.sources.as_ref().and_then(|sources| sources.get(name)).unwrap_or(name);
            let truth = known.get(source).or(known.get(name));
            let truth = truth.with_context(|| format!("{} has no ground truth {source}", truths.display()))?;
            Ok(Paired { truth: truth.clone(), predictions: folders.values().map(|folder| folder.join(name)).collect() })
        };
        let pictures: Vec<_> =
            manifest.names.iter().filter(|name| !lacking.contains(name)).map(pair).collect::<Result<_>>()?;
        ensure!(!pictures.is_empty(), "none of its pictures has a prediction at every ratio");
        let run = RUN_KEYS.map(|key| (key.to_owned(), manifest.rest.get(key).cloned().unwrap_or_default()));
        Ok(Self {
            ratios: folders.keys().map(|ratio| ratio.value()).collect(),
            pictures,
            run: Some(Map::from_iter(run)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ratios(names: &str) -> Result<Vec<f64>> {
        let folders: Vec<PathBuf> = names.split(' ').map(PathBuf::from).collect();
        Ok(by_ratio(read_ratios(&folders)?.into_iter().zip(folders))?.keys().map(|ratio| ratio.value()).collect())
    }

    #[test]
    fn folders_are_ratios_or_percentages_but_never_a_guess() {
        for names in ["0.00 0.01 0.50 1.00", "0 0.01 .5 1", "100% 1% 0 50%", "0 1 50 100"] {
            assert_eq!(ratios(names).unwrap(), [0.0, 0.01, 0.5, 1.0], "{names}");
        }
        for (names, fault) in [
            ("0 1 3 50", "`1` could be 1% or 100%"),
            ("0 0.5 50 100", "`0.5` could be"),
            ("0.1 0.10 1", "both the ratio 0.10"),
            ("0 200", "`200` is not a hint ratio"),
            ("0.5", "two or more"),
        ] {
            assert!(ratios(names).unwrap_err().to_string().contains(fault), "{names}");
        }
    }
}
