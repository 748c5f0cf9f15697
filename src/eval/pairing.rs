//! Which prediction belongs to which ground truth.
//!
//! A wrong pairing gives a plausible score, so names decide whenever they can, and position only when they say nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use unicode_normalization::UnicodeNormalization;

use crate::data::picture;

/// How two folders' files are matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Pairing {
    /// By name, whatever the extension, letter case, Unicode form and leading zeros.
    Name,
    /// By name if any names match, else by position in sorted order unless the names contradict it.
    Sorted,
}

/// The rules of a pairing, and where it reports what it leaves out.
#[derive(Clone, Copy)]
pub struct Matcher<'a> {
    /// How files are matched.
    pub pairing: Pairing,
    /// Leave out files without a partner, instead of stopping.
    pub allow_missing: bool,
    /// Told of everything that is left out or guessed.
    pub note: &'a dyn Fn(&str),
}

/// One ground truth and its prediction from each folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Paired {
    /// The ground truth's file.
    pub truth: PathBuf,
    /// The predictions' files, in the order of their folders.
    pub predictions: Vec<PathBuf>,
}

/// A file's name as text.
pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The first few names, for a message.
pub(super) fn examples(paths: &[impl AsRef<Path>]) -> String {
    let names: Vec<_> = paths.iter().take(3).map(|path| file_name(path.as_ref())).collect();
    names.join(", ") + if paths.len() > 3 { ", ..." } else { "" }
}

/// Everything in a folder that is not hidden, sorted.
pub(super) fn visible(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = crate::files::list(folder)?;
    paths.retain(|path| !picture::is_hidden(path) && !["Thumbs.db", "desktop.ini"].contains(&&*file_name(path)));
    Ok(paths)
}

/// The pictures of a folder, of which there must be one. Whatever else it shows is named to `note`.
pub fn pictures(folder: &Path, note: &dyn Fn(&str)) -> Result<Vec<PathBuf>> {
    let is_picture = |path: &PathBuf| picture::is_picture(path) && !path.is_dir();
    let (pictures, others): (Vec<_>, Vec<_>) = visible(folder)?.into_iter().partition(is_picture);
    if !others.is_empty() {
        note(&format!("{}: skipping {} that are not pictures ({})", folder.display(), others.len(), examples(&others)));
    }
    ensure!(!pictures.is_empty(), "{} holds no PNG, JPEG, WebP, TIFF, BMP or GIF pictures", folder.display());
    Ok(pictures)
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().nfc().collect()
}

/// A stem in lower case, cut into numbers, words and single signs. Whole numbers lose their leading zeros, and a
/// data root's `.image` is dropped.
fn words(path: &Path) -> Vec<String> {
    let stem = stem(path).to_lowercase();
    let letters: Vec<char> = stem.strip_suffix(".image").unwrap_or(&stem).chars().collect();
    let together =
        |a: &char, b: &char| (a.is_ascii_digit() && b.is_ascii_digit()) || (a.is_alphabetic() && b.is_alphabetic());
    let mut words: Vec<String> = Vec::new();
    for run in letters.chunk_by(together) {
        let is_fraction = matches!(&words[..], [.., whole, point] if point == "." && is_number(whole));
        let zeros = if is_fraction { 0 } else { run[..run.len() - 1].iter().take_while(|&&c| c == '0').count() };
        words.push(run[zeros..].iter().collect());
    }
    words
}

fn is_number(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_digit())
}

/// Each name without the words that all of them begin and end with: `out_7_colour` among its like is `7`.
fn distinctive(paths: &[PathBuf]) -> Vec<Vec<String>> {
    let mut names: Vec<Vec<String>> = paths.iter().map(|path| words(path)).collect();
    for _end in 0..2 {
        while names.iter().all(|name| !name.is_empty() && name.last() == names[0].last()) {
            names.iter_mut().for_each(|name| drop(name.pop()));
        }
        names.iter_mut().for_each(|name| name.reverse());
    }
    names
}

/// The prediction of each ground truth that has one by name. Stricter likenesses are tried first.
fn by_name(predictions: &[PathBuf], truths: &[PathBuf]) -> Result<BTreeMap<PathBuf, PathBuf>> {
    let keys: [fn(&Path) -> String; 3] = [file_name, stem, |path| words(path).concat()];
    let mut left = [predictions, truths].map(|paths| paths.iter().collect::<BTreeSet<_>>());
    let mut pairs = BTreeMap::new();
    for key in keys {
        let mut alike = BTreeMap::<String, [Vec<&PathBuf>; 2]>::new();
        for (side, paths) in left.iter().enumerate() {
            paths.iter().for_each(|path| alike.entry(key(path)).or_default()[side].push(path));
        }
        for [predictions, truths] in alike.values() {
            match (&predictions[..], &truths[..]) {
                ([], _) | (_, []) => {}
                (&[prediction], &[truth]) => {
                    left[0].remove(prediction);
                    left[1].remove(truth);
                    pairs.insert(truth.clone(), prediction.clone());
                }
                (&[a, b, ..], &[one, ..]) | (&[one], &[a, b, ..]) => {
                    bail!("both {} and {} could belong to {}; rename one", a.display(), b.display(), one.display())
                }
            }
        }
    }
    Ok(pairs)
}

impl Matcher<'_> {
    /// Pairs the pictures of each of `folders` with those of `truth_folder`. Every ground truth that is returned has a
    /// prediction in every folder.
    pub fn pair(&self, folders: &[&Path], truth_folder: &Path) -> Result<Vec<Paired>> {
        let truths = pictures(truth_folder, self.note)?;
        let mut paired: Vec<_> =
            truths.iter().map(|truth| Paired { truth: truth.clone(), predictions: vec![] }).collect();
        for folder in folders {
            let pairs = self.pair_files(&pictures(folder, self.note)?, &truths, folder);
            let mut pairs =
                pairs.with_context(|| format!("cannot pair {} with {}", folder.display(), truth_folder.display()))?;
            paired.retain_mut(|pair| pairs.remove(&pair.truth).map(|found| pair.predictions.push(found)).is_some());
        }
        ensure!(!paired.is_empty(), "no picture of {} has a prediction in every folder", truth_folder.display());
        Ok(paired)
    }

    /// Stops at `fault`, or with `allow_missing` reports it.
    pub(super) fn missing(&self, folder: &Path, fault: &str) -> Result<()> {
        ensure!(self.allow_missing, "{fault}; add the files, or score the rest with --allow-missing");
        (self.note)(&format!("{}: {fault}; scoring the rest", folder.display()));
        Ok(())
    }

    fn pair_files(
        &self,
        predictions: &[PathBuf],
        truths: &[PathBuf],
        folder: &Path,
    ) -> Result<BTreeMap<PathBuf, PathBuf>> {
        let pairs = by_name(predictions, truths)?;
        if pairs.is_empty() {
            let names = format!("no names match ({} against {})", examples(predictions), examples(truths));
            ensure!(self.pairing == Pairing::Sorted, "{names}; name the predictions as their ground truths");
            return self.by_position(predictions, truths, folder).context(names);
        }
        let used: BTreeSet<_> = pairs.values().collect();
        let lacking: Vec<_> = truths.iter().filter(|truth| !pairs.contains_key(*truth)).collect();
        let spare: Vec<_> = predictions.iter().filter(|prediction| !used.contains(prediction)).collect();
        let faults = [(lacking, "ground truths without a prediction"), (spare, "predictions without a ground truth")];
        let faults = faults.iter().filter(|(paths, _)| !paths.is_empty());
        let faults: Vec<_> =
            faults.map(|(paths, what)| format!("{what}: {} ({})", paths.len(), examples(paths))).collect();
        if !faults.is_empty() {
            self.missing(folder, &faults.join(", and "))?;
        }
        Ok(pairs)
    }

    fn by_position(
        &self,
        predictions: &[PathBuf],
        truths: &[PathBuf],
        folder: &Path,
    ) -> Result<BTreeMap<PathBuf, PathBuf>> {
        let (count, wanted) = (predictions.len(), truths.len());
        ensure!(count == wanted, "{count} predictions cannot be paired in order with {wanted} ground truths");
        let (ours, theirs) = (distinctive(predictions), distinctive(truths));
        let places: BTreeMap<_, _> = theirs.iter().zip(0..).collect();
        let named: Vec<Option<usize>> = ours.iter().map(|name| places.get(name).copied()).collect();
        let mut order: Vec<usize> = named.iter().flatten().copied().collect();
        if order.iter().collect::<BTreeSet<_>>().len() < count {
            if let Some((index, Some(place))) =
                named.iter().enumerate().find(|(i, place)| place.is_some_and(|p| p != *i))
            {
                let [ours, sorted, named] =
                    [&predictions[index], &truths[index], &truths[*place]].map(|p| file_name(p));
                bail!("sorted order gives {ours} to {sorted}, though its name points to {named}; rename the files");
            }
            let numbers = ours.iter().map(|name| name.concat().parse::<u128>().ok()).collect::<Option<Vec<_>>>();
            let in_order = numbers.is_none_or(|numbers| numbers.is_sorted());
            ensure!(in_order, "the predictions' numbers do not sort as numbers (10 precedes 2); pad them with zeros");
            order = (0..count).collect();
        }
        let (first, its) = (file_name(&predictions[0]), file_name(&truths[order[0]]));
        (self.note)(&format!("{}: the names differ; pairing {first} with {its}, and so on", folder.display()));
        Ok(order.iter().map(|&place| truths[place].clone()).zip(predictions.iter().cloned()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The predictions in the order of their ground truths, or the error.
    fn pair(pairing: Pairing, predictions: &str, truths: &str) -> String {
        let [predictions, truths] = [predictions, truths]
            .map(|names| names.split(' ').map(PathBuf::from).collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>());
        match (Matcher { pairing, allow_missing: false, note: &|_| {} }).pair_files(
            &predictions,
            &truths,
            Path::new(""),
        ) {
            Ok(pairs) => pairs.values().map(|path| file_name(path)).collect::<Vec<_>>().join(" "),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn names_decide_whenever_they_can() {
        for (predictions, truths) in [
            ("1.png 2.png 10.png", "01.png 02.png 10.png"),
            ("01.png 1.png", "01.jpg 1.jpg"),
            ("B.PNG a.png", "B.png a.jpg"),
            ("f.png e\u{301}.png", "f.tif \u{e9}.tif"),
            ("7.png 70.png", "7.image.png 70.image.png"),
        ] {
            assert_eq!(pair(Pairing::Name, predictions, truths), predictions);
            assert_eq!(pair(Pairing::Sorted, predictions, truths), predictions);
        }
    }

    #[test]
    fn sorted_pairing_follows_what_the_names_share_and_else_their_order() {
        for (predictions, truths) in [
            ("out_1.png out_2.png out_10.png", "img01.png img02.png img10.png"),
            ("cat_out.png cat2_out.png dog_out.png", "cat.png cat2.png dog.png"),
            ("000.png 001.png 002.png", "100.png 25.png 9.png"),
        ] {
            assert_eq!(pair(Pairing::Sorted, predictions, truths), predictions);
            assert!(pair(Pairing::Name, predictions, truths).contains("no names match"));
        }
    }

    #[test]
    fn doubtful_pairings_are_refused() {
        for (predictions, truths, fault) in [
            ("a.png b.png x.png", "a.png b.png c.png", "without a prediction: 1 (c.png), and predictions"),
            ("0.png 1.png", "1.png 2.png", "without a prediction: 1 (2.png)"),
            ("p0.png p1.png", "t1.png t2.png", "gives p1.png to t2.png, though its name points to t1.png"),
            ("1.png 2.png 10.png", "a.png b.png c.png", "pad them"),
            ("x.png", "a.png b.png", "1 predictions cannot be paired in order with 2"),
            ("a.png a.jpg", "a.tif", "both a.jpg and a.png"),
            ("a.png s0.05.png", "a.png s0.5.png", "(s0.5.png)"),
        ] {
            let error = pair(Pairing::Sorted, predictions, truths);
            assert!(error.contains(fault), "{predictions}: {error}");
        }
    }
}
