//! The record of a run: CSV files, TensorBoard events and preview sheets.

use std::fs::{self, File};
use std::io::{BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use image::RgbImage;

use super::tensorboard::Events;
use super::{Loss, Progress};
use crate::data::picture::write_png;

/// How far the files may lag behind the run.
const LAG: Duration = Duration::from_secs(2);

pub struct Log {
    out: PathBuf,
    training: BufWriter<File>,
    validation: Option<BufWriter<File>>,
    events: Events,
    flushed: Instant,
}

impl Log {
    /// Opens the record for a run that goes on after `step`. Later rows go, since those steps will be taken again.
    pub fn open(out: &Path, step: u64, validates: bool) -> Result<Self> {
        let validation = || table(&out.join("validation.csv"), "step,epoch,loss,l1,lpips", step);
        Ok(Self {
            out: out.into(),
            training: table(&out.join("log.csv"), "step,epoch,loss,l1,lpips,learning_rate,pictures_per_second", step)?,
            validation: validates.then(validation).transpose()?,
            events: Events::create(&out.join("tensorboard"), step).with_context(|| unwritable(out))?,
            flushed: Instant::now(),
        })
    }

    pub fn update(&mut self, progress: &Progress) -> Result<()> {
        let &Progress { step, epoch, loss, rate, pictures_per_second: speed, .. } = progress;
        let more = [("learning_rate", rate), ("pictures_per_second", speed)];
        row(&mut self.training, &mut self.events, "train", (step, epoch), loss, &more)
            .with_context(|| unwritable(&self.out))?;
        if self.flushed.elapsed() > LAG { self.flush() } else { Ok(()) }
    }

    pub fn validation(&mut self, progress: &Progress, loss: Loss) -> Result<()> {
        let Some(table) = &mut self.validation else { return Ok(()) };
        row(table, &mut self.events, "validation", (progress.step, progress.epoch), loss, &[])
            .with_context(|| unwritable(&self.out))
    }

    pub fn preview(&mut self, step: u64, sheet: &RgbImage) -> Result<()> {
        write_png(&self.out.join(format!("previews/{step:09}.png")), sheet)?;
        self.events.picture(step, "preview", sheet).with_context(|| unwritable(&self.out))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.flushed = Instant::now();
        let mut tables = self.validation.iter_mut().chain([&mut self.training]);
        tables.try_for_each(Write::flush).and(self.events.flush()).with_context(|| unwritable(&self.out))
    }
}

fn unwritable(out: &Path) -> String {
    format!("cannot write the log in {}", out.display())
}

/// Writes one step's figures to a table, and as events under `section`.
fn row(
    table: &mut impl Write,
    events: &mut Events,
    section: &str,
    (step, epoch): (u64, f64),
    loss: Loss,
    more: &[(&str, f64)],
) -> Result<()> {
    write!(table, "{step},{epoch:.4}")?;
    for &(name, value) in [("loss", loss.total), ("l1", loss.l1), ("lpips", loss.lpips)].iter().chain(more) {
        write!(table, ",{}", value as f32)?;
        events.scalar(step, &format!("{section}/{name}"), value)?;
    }
    Ok(writeln!(table)?)
}

/// A CSV file, cut back to its whole rows up to `step`, to append to.
fn table(path: &Path, header: &str, step: u64) -> Result<BufWriter<File>> {
    let attempt = || {
        let old = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            other => other?,
        };
        let mut lines = old.split_inclusive('\n');
        let ours = lines.next().is_none_or(|first| first.trim_start_matches('\u{feff}').trim_end() == header);
        ensure!(ours, "it does not begin `{header}`; move it away");
        let is_done = |line: &&str| {
            line.split(',').next().and_then(|first| first.parse().ok()).is_some_and(|row: u64| row <= step)
        };
        let kept: String = lines.filter(is_done).filter(|line| line.ends_with('\n')).collect();
        crate::files::write(path, format!("{header}\n{kept}"))?;
        Ok(BufWriter::new(File::options().append(true).open(path)?))
    };
    attempt().with_context(|| format!("cannot continue {}", path.display()))
}
