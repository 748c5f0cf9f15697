//! Scoring a grid of results, a few pictures at a time.
//!
//! Each picture's scores are kept in a small file of its own, under the hashes of the files that were compared. So
//! scoring resumes, shards need no coordination, and a replaced picture can never keep its old score.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::summary::{SUMMARY, Tally, cell_columns};
use super::{Cell, Plan, Progress, Results, Summary};
use crate::data::{Item, picture, text};
use crate::eval::{Evaluator, Group, Metric};
use crate::files::{self, Durability};

/// Pictures whose scores are in memory together.
const CHUNK: usize = 256;
/// Results scored against one prepared ground truth. The paper's grid has 24; a denser one is taken in parts.
const GROUP: usize = 32;

/// What a kept score depends on, besides the result itself.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Basis {
    format: u32,
    detfill: String,
    metric_resize: u32,
    truth_sha256: String,
    truth_size: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct Kept {
    basis: Basis,
    /// By the result's SHA-256.
    scores: BTreeMap<String, BTreeMap<Metric, f64>>,
}

/// One picture's results, by cell, and what is known of their scores.
struct Picture<'a> {
    item: &'a Item,
    hashes: Vec<String>,
    kept: Kept,
}

/// Results of one picture that are still to be scored.
struct Task<'a> {
    index: usize,
    item: &'a Item,
    results: Vec<(String, Cell)>,
}

struct Scorer<'a> {
    plan: &'a Plan,
    results: &'a Results,
    evaluator: &'a Evaluator,
    cells: Vec<Cell>,
    folder: &'a Path,
}

/// Scores the pictures of `plan`'s shard and keeps the scores in `folder`, where [`score`] will find them.
pub fn score_share(
    plan: &Plan,
    results: &Results,
    evaluator: &Evaluator,
    folder: &Path,
    progress: Progress,
) -> Result<()> {
    Scorer { plan, results, evaluator, cells: plan.cells(), folder }.each(&plan.share(), progress, |_| Ok(()))
}

/// Scores the pictures of all shards, and writes `per_image.csv` and `per_ratio_summary.csv` into `folder`.
pub fn score(
    plan: &Plan,
    results: &Results,
    evaluator: &Evaluator,
    folder: &Path,
    progress: Progress,
) -> Result<Summary> {
    let scorer = Scorer { plan, results, evaluator, cells: plan.cells(), folder };
    let (cells, metrics) = (&scorer.cells, evaluator.metrics());
    let items: Vec<&Item> = plan.items.iter().collect();
    let mut tallies = vec![vec![Tally::default(); metrics.len()]; cells.len()];
    files::write_with(&folder.join("per_image.csv"), Durability::Renamed, |file| {
        let mut csv = csv::Writer::from_writer(file);
        let names =
            ["sketch", "sketch_name", "ratio", "image_name"].into_iter().chain(metrics.iter().map(|m| m.name()));
        csv.write_record(names.chain(["pred_sha256", "gt_sha256"]))?;
        scorer.each(&items, progress, |Picture { item, hashes, kept }| {
            for ((&cell, hash), tallies) in cells.iter().zip(hashes).zip(&mut tallies) {
                let mut row = Vec::from(cell_columns(cell));
                row.push(text::csv(&item.file_name()));
                for (metric, tally) in metrics.iter().zip(tallies) {
                    let value = kept.scores[hash][metric];
                    tally.add(value);
                    row.push(value.to_string());
                }
                csv.write_record(row.iter().chain([hash, &kept.basis.truth_sha256]))?;
            }
            Ok(())
        })?;
        Ok(csv.flush()?)
    })?;
    Summary::write(&folder.join(SUMMARY), cells, metrics, &tallies)
}

impl Scorer<'_> {
    /// Passes each picture to `done` with all its scores, in order.
    fn each(&self, items: &[&Item], progress: Progress, mut done: impl FnMut(&Picture) -> Result<()>) -> Result<()> {
        let total = items.len() * self.cells.len();
        for (first, items) in (0..).step_by(CHUNK).zip(items.chunks(CHUNK)) {
            progress((first * self.cells.len()) as f64, total);
            let mut pictures: Vec<Picture> = items.par_iter().map(|item| self.survey(item)).collect::<Result<_>>()?;
            let tasks: Vec<Task> =
                (0..).zip(&pictures).flat_map(|(index, picture)| self.tasks(index, picture)).collect();
            self.evaluator.score_each(
                &tasks,
                |task| self.load(task),
                |task, scores| {
                    let kept = &mut pictures[task.index].kept;
                    for ((hash, _), scores) in task.results.iter().zip(scores) {
                        let named = self.evaluator.metrics().iter().copied().zip(scores);
                        kept.scores.entry(hash.clone()).or_default().extend(named);
                    }
                    progress(((first + task.index + 1) * self.cells.len()) as f64, total);
                    files::write(&self.kept_path(task.item), serde_json::to_vec(kept)?)
                },
            )?;
            pictures.iter().try_for_each(&mut done)?;
        }
        Ok(())
    }

    fn kept_path(&self, item: &Item) -> PathBuf {
        self.folder.join(".scores").join(format!("{}.json", item.id()))
    }

    fn survey<'a>(&self, item: &'a Item) -> Result<Picture<'a>> {
        let basis = Basis {
            format: 1,
            detfill: env!("CARGO_PKG_VERSION").into(),
            metric_resize: self.evaluator.resize(),
            truth_sha256: files::sha256_file(&self.plan.root.colour_path(item))?,
            truth_size: self.plan.truth_size(),
        };
        // Scores that cannot be read, or that have another basis, are computed again.
        let kept = fs::read(self.kept_path(item)).ok().and_then(|bytes| serde_json::from_slice::<Kept>(&bytes).ok());
        let kept = kept.filter(|kept| kept.basis == basis).unwrap_or(Kept { basis, scores: BTreeMap::new() });
        let hashes = self.cells.iter().map(|&cell| files::sha256_file(&self.results.path(cell, item)));
        Ok(Picture { item, hashes: hashes.collect::<Result<_>>()?, kept })
    }

    /// Equal results, which neighbouring ratios often give, are scored once.
    fn tasks<'a>(&self, index: usize, picture: &Picture<'a>) -> Vec<Task<'a>> {
        let is_known = |hash: &String| {
            let scores = picture.kept.scores.get(hash);
            scores.is_some_and(|scores| self.evaluator.metrics().iter().all(|metric| scores.contains_key(metric)))
        };
        let results = picture.hashes.iter().cloned().zip(self.cells.iter().copied());
        let unknown = Vec::from_iter(results.filter(|(hash, _)| !is_known(hash)).collect::<BTreeMap<_, _>>());
        unknown.chunks(GROUP).map(|results| Task { index, item: picture.item, results: results.to_vec() }).collect()
    }

    fn load(&self, task: &Task) -> Result<Group> {
        let prepare = |&(_, cell): &(String, Cell)| {
            let path = self.results.path(cell, task.item);
            self.evaluator
                .prepare(&picture::read_rgb(&path)?)
                .with_context(|| format!("cannot score {}", path.display()))
        };
        let truth = self.evaluator.prepare(&self.plan.truth(task.item)?)?;
        Ok(Group { truth, predictions: task.results.iter().map(prepare).collect::<Result<_>>()? })
    }
}
