//! Making the pictures that a folder lacks.
//!
//! One thread reads inputs and another writes results while the caller's colours. The queues between them hold a batch
//! each, so memory does not grow with the number of pictures.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use rayon::prelude::*;
use serde::Serialize;

use super::manifest::Manifest;
use super::{Cell, Colorizer, Drawing, Plan, Progress, Results, sheets};
use crate::data::{Item, picture};

/// What [`sample`] did.
#[derive(Clone, Debug, Serialize)]
pub struct Sampled {
    /// The run's folder.
    pub out: PathBuf,
    /// How many pictures it made.
    pub made: usize,
    /// How many were there already.
    pub kept: usize,
    /// A few of them beside their inputs and originals; none for a shard without pictures.
    pub contact_sheet: Option<PathBuf>,
}

/// Colours the pictures of `plan`'s shard that `out` does not hold yet. Call [`Plan::check`] first to learn of a
/// faulty input before any work is done.
///
/// Other processes may fill the same folder meanwhile. A folder with results of other settings or inputs is refused.
pub fn sample(plan: &Plan, colorizer: &mut dyn Colorizer, out: &Path, progress: Progress) -> Result<Sampled> {
    plan.check_settings()?;
    let (results, cells, share) = (Results::at(out), plan.cells(), plan.share());
    // A power cut can leave an empty file under a finished name. That is made again.
    let lacking =
        |item| cells.iter().copied().filter(|&cell| picture::verify(&results.path(cell, item)).is_err()).collect();
    let todo: Vec<(&Item, Vec<Cell>)> = share.par_iter().map(|&item| (item, lacking(item))).collect();
    let total: usize = todo.iter().map(|(_, cells)| cells.len()).sum();
    let _claim = Manifest::claim(out, plan, colorizer.identity(), total == 0)?;

    let batch = colorizer.batch().clamp(1, total.max(1));
    thread::scope(|scope| {
        let ((loaded, drawings), (coloured, pictures)) = (sync_channel(batch), sync_channel(batch));
        let reader = scope.spawn(|| read(plan, &todo, &results, loaded));
        let writer = scope.spawn(|| {
            pictures
                .into_iter()
                .try_for_each(|(path, picture): (PathBuf, RgbImage)| picture::write_png(&path, &picture))
        });
        let colouring = colour(colorizer, batch, drawings, coloured, &mut |done| progress(done, total));
        let [reading, writing] =
            [reader, writer].map(|thread| thread.join().unwrap_or_else(|e| std::panic::resume_unwind(e)));
        writing.and(colouring).and(reading)
    })?;

    let contact_sheet = (!share.is_empty()).then(|| out.join("contact_sheet.png"));
    if let Some(path) = &contact_sheet {
        picture::write_png(path, &sheets::contact(plan, &results, &colorizer.identity().name)?)?;
    }
    Ok(Sampled { out: out.into(), made: total, kept: share.len() * cells.len() - total, contact_sheet })
}

/// Each stage ends quietly when the next has gone; that one has the error to tell.
fn read(
    plan: &Plan,
    todo: &[(&Item, Vec<Cell>)],
    results: &Results,
    next: SyncSender<(PathBuf, Drawing)>,
) -> Result<()> {
    for (item, cells) in todo.iter().filter(|(_, cells)| !cells.is_empty()) {
        for (cell, inputs) in plan.inputs(item, cells)? {
            if next.send((results.path(cell, item), Drawing { id: item.id().into(), inputs })).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn colour(
    colorizer: &mut dyn Colorizer,
    batch: usize,
    drawings: Receiver<(PathBuf, Drawing)>,
    next: SyncSender<(PathBuf, RgbImage)>,
    progress: &mut dyn FnMut(f64),
) -> Result<()> {
    let mut done = 0.0;
    loop {
        let (paths, drawings): (Vec<_>, Vec<_>) = drawings.iter().take(batch).unzip();
        let Some(first) = paths.first() else { return Ok(()) };
        let count = drawings.len();
        progress(done);
        let pictures = colorizer.colorize(&drawings, &mut |part| progress(done + part * count as f64));
        let pictures = pictures.with_context(|| format!("cannot make {}", first.display()))?;
        ensure!(pictures.len() == count, "the colorizer gave {} pictures for {count} drawings", pictures.len());
        if paths.into_iter().zip(pictures).any(|finished| next.send(finished).is_err()) {
            return Ok(());
        }
        done += count as f64;
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::data::{Ratio, Root, Source};
    use crate::run::Identity;

    /// Gives back the hints, and fails once its budget of batches is spent.
    struct Echo {
        setting: (&'static str, &'static str),
        budget: usize,
    }

    impl Colorizer for Echo {
        fn identity(&self) -> Identity {
            Identity::new("echo").with(self.setting.0, self.setting.1)
        }

        fn batch(&self) -> usize {
            3
        }

        fn colorize(&mut self, drawings: &[Drawing], _: &mut dyn FnMut(f64)) -> Result<Vec<RgbImage>> {
            self.budget = self.budget.checked_sub(1).context("spent")?;
            Ok(drawings.iter().map(|drawing| drawing.inputs.colour.clone()).collect())
        }
    }

    fn plan() -> Plan {
        Plan { size: 16, ratios: vec![Ratio::ALL, Ratio::NONE], ..Plan::paper(Root::examples().unwrap()).unwrap() }
    }

    fn run(
        plan: &Plan,
        out: &Path,
        setting: (&'static str, &'static str),
        budget: usize,
    ) -> Result<(usize, usize), String> {
        let sampled = sample(plan, &mut Echo { setting, budget }, out, &mut |_, _| {});
        sampled.map(|sampled| (sampled.made, sampled.kept)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_failure_keeps_the_finished_pictures_and_a_damaged_one_is_made_again() {
        let (plan, out) = (plan(), tempfile::tempdir().unwrap());
        assert!(run(&plan, out.path(), ("a", "1"), 2).unwrap_err().ends_with("park.image.png: spent"));
        assert_eq!(run(&plan, out.path(), ("a", "1"), 1), Ok((2, 6)));
        fs::write(out.path().join("xdog/1.00/glove.image.png"), "").unwrap();
        assert_eq!(run(&plan, out.path(), ("a", "1"), 1), Ok((1, 7)));
    }

    #[test]
    fn settings_are_free_until_there_is_a_result_or_a_process_at_work() {
        let (plan, out) = (plan(), tempfile::tempdir().unwrap());
        let claim = Manifest::claim(out.path(), &plan, Identity::new("echo").with("a", "1"), false).unwrap();
        assert!(run(&plan, out.path(), ("a", "2"), 9).unwrap_err().contains(r#"a was "1" and is now "2""#));
        drop(claim);
        assert_eq!(run(&plan, out.path(), ("a", "2"), 9), Ok((8, 0)));
        assert!(run(&plan, out.path(), ("a", "1"), 9).unwrap_err().contains(r#"a was "2" and is now "1""#));
    }

    #[test]
    fn another_back_end_may_read_a_run_but_not_add_to_it() {
        let (mut plan, out) = (plan(), tempfile::tempdir().unwrap());
        run(&plan, out.path(), ("backend", "cuda"), 9).unwrap();
        assert_eq!(run(&plan, out.path(), ("backend", "cpu"), 9), Ok((0, 8)));
        plan.ratios.push(Ratio::PAPER_GRID[1]);
        assert!(run(&plan, out.path(), ("backend", "cpu"), 9).unwrap_err().contains(r#"backend was "cuda""#));
    }

    #[test]
    fn an_input_may_change_only_while_it_has_no_result() {
        let (plan, out) = (plan(), tempfile::tempdir().unwrap());
        run(&plan, out.path(), ("a", "1"), 1).unwrap_err();
        let line_art = |index: usize| plan.root.line_art_path(&plan.items[index], Source::Xdog);
        fs::copy(line_art(0), line_art(3)).unwrap();
        assert_eq!(run(&plan, out.path(), ("a", "1"), 9), Ok((5, 3)));
        fs::copy(line_art(1), line_art(3)).unwrap();
        assert!(run(&plan, out.path(), ("a", "1"), 9).unwrap_err().contains("xdog line art of `park` changed"));
    }
}
