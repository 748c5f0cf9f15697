//! `per_ratio_summary.csv`: each metric's mean for each source and ratio.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use super::Cell;
use crate::data::{Ratio, Source};
use crate::eval::Metric;
use crate::files;

/// The name of a run's summary.
pub(super) const SUMMARY: &str = "per_ratio_summary.csv";
/// The largest summary that is read. One of 1,001 ratios, three sources and twelve metrics has 1.5 MB.
const MAX_BYTES: u64 = 64 << 20;

/// A running mean and population standard deviation, by Welford's method.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    count: usize,
    mean: f64,
    squares: f64,
}

impl Tally {
    pub fn add(&mut self, value: f64) {
        let distance = value - self.mean;
        self.count += 1;
        self.mean += distance / self.count as f64;
        self.squares += distance * (value - self.mean);
    }

    pub fn mean(self) -> f64 {
        self.mean
    }

    /// Of a sample, which one value does not have.
    pub fn sample_sd(self) -> Option<f64> {
        (self.count > 1).then(|| (self.squares / (self.count - 1) as f64).sqrt())
    }

    fn population_sd(self) -> f64 {
        (self.squares / self.count as f64).sqrt()
    }
}

/// The `sketch`, `sketch_name` and `ratio` columns, the ratio as Python prints it.
pub(super) fn cell_columns(cell: Cell) -> [String; 3] {
    [cell.source.index().to_string(), cell.source.folder().into(), format!("{:?}", cell.ratio.value())]
}

/// Mean scores by metric, source and ratio.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Summary {
    means: BTreeMap<String, BTreeMap<Cell, f64>>,
    /// How many pictures each cell's means are of, where that is known.
    counts: BTreeMap<Cell, usize>,
}

impl Summary {
    /// Writes the file from one tally for each cell and metric.
    pub(super) fn write(path: &Path, cells: &[Cell], metrics: &[Metric], tallies: &[Vec<Tally>]) -> Result<Self> {
        let mut summary = Self::default();
        let mut text = String::from("sketch,sketch_name,ratio,n");
        text.extend(metrics.iter().map(|metric| format!(",{metric}_mean,{metric}_std")));
        for (&cell, tallies) in cells.iter().zip(tallies) {
            let count = tallies.first().map_or(0, |tally| tally.count);
            summary.counts.insert(cell, count);
            text += &format!("\n{},{count}", cell_columns(cell).join(","));
            for (metric, tally) in metrics.iter().zip(tallies) {
                summary.means.entry(metric.name().into()).or_default().insert(cell, tally.mean);
                text += &format!(",{},{}", tally.mean, tally.population_sd());
            }
        }
        files::write(path, text + "\n")?;
        Ok(summary)
    }

    /// Reads files and joins them by source and ratio. Two that disagree about a figure are refused.
    pub fn read(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut summary = Self::default();
        for path in paths.iter().map(AsRef::as_ref) {
            let bytes = path.metadata().map_or(0, |metadata| metadata.len());
            ensure!(bytes <= MAX_BYTES, "{} is over {} MB, too large for a summary", path.display(), MAX_BYTES >> 20);
            summary.add(&files::read_text(path)?).with_context(|| format!("cannot use {}", path.display()))?;
        }
        Ok(summary)
    }

    fn add(&mut self, text: &str) -> Result<()> {
        let lines: Vec<&str> = text.lines().flat_map(|line| line.split('\r')).collect();
        // The header is the first line with a `ratio` column, which also tells the separator.
        let has_ratio = |line: &str, separator| line.split(separator).any(|name| column_name(name) == "ratio");
        let header = lines.iter().enumerate().find_map(|(index, line)| {
            Some((index, [',', ';', '\t'].into_iter().find(|&separator| has_ratio(line, separator))?))
        });
        let (skipped, separator) = header.context("it has no `ratio` column; give a per_ratio_summary.csv")?;
        let table = lines[skipped..].join("\n");
        let mut reader = csv::ReaderBuilder::new();
        let mut reader =
            reader.delimiter(separator as u8).flexible(true).trim(csv::Trim::All).from_reader(table.as_bytes());
        let columns = Columns::new(reader.headers()?.iter().map(column_name).collect(), separator != ',')?;
        let mut rows = 0;
        for record in reader.records() {
            let record = record?;
            let is_header = record.get(columns.ratio).is_some_and(|cell| column_name(cell) == "ratio");
            if !is_header && record.iter().any(|cell| !cell.is_empty()) {
                let line = skipped as u64 + record.position().map_or(0, |position| position.line());
                self.add_row(&columns, &record).with_context(|| format!("line {line}"))?;
                rows += 1;
            }
        }
        ensure!(rows > 0, "it has a header but no rows");
        Ok(())
    }

    fn add_row(&mut self, columns: &Columns, record: &csv::StringRecord) -> Result<()> {
        let (found, expected) = (record.len(), columns.names.len());
        let is_aligned = found >= columns.needed && record.iter().skip(expected).all(str::is_empty);
        ensure!(is_aligned, "it has {found} cells where the header has {expected}");
        let source = record[columns.source].trim_end_matches(".0");
        let source =
            Source::from_str(source, true).ok().with_context(|| format!("`{source}` is not a source: 0, 1 or 2"))?;
        let cell = Cell { source, ratio: columns.number(record, columns.ratio)? };
        let place = format!("{source} at ratio {}", cell.ratio);
        if let Some(column) = columns.count {
            let count = record[column].strip_suffix(".0").unwrap_or(&record[column]);
            let count = count.parse().ok().with_context(|| format!("n is `{count}`; write it in digits alone"))?;
            let old = *self.counts.entry(cell).or_insert(count);
            ensure!(
                old == count,
                "{place} is of {count} pictures here but of {old} before; join only parts of one run"
            );
        }
        for (metric, column) in &columns.means {
            let mean: f64 = columns.number(record, *column)?;
            ensure!(mean.is_finite(), "{metric}_mean is {mean}");
            let old = *self.means.entry(metric.clone()).or_default().entry(cell).or_insert(mean);
            // Spreadsheets keep 15 digits, and show fewer.
            let agrees = (old - mean).abs() <= 1e-8 * old.abs().max(1.0);
            ensure!(agrees, "{metric} of {place} is {mean} here but {old} before; join only parts of one run");
        }
        Ok(())
    }

    /// The metrics' names: ours in the paper's order, then any others.
    pub(super) fn metrics(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.means.keys().map(String::as_str).collect();
        names.sort_by_key(|&name| Metric::ALL.iter().position(|metric| metric.name() == name).unwrap_or(usize::MAX));
        names
    }

    pub(super) fn sources(&self) -> BTreeSet<Source> {
        self.means.values().flat_map(BTreeMap::keys).map(|cell| cell.source).collect()
    }

    /// The different numbers of pictures among the cells.
    pub(super) fn counts(&self) -> BTreeSet<usize> {
        self.counts.values().copied().collect()
    }

    /// A metric's mean in a cell, and whether it had to be interpolated between the two nearest ratios.
    pub(super) fn mean(&self, metric: &str, cell: Cell) -> Result<(f64, bool)> {
        let means = self.means.get(metric).with_context(|| format!("there is no {metric}"))?;
        let below = means.range(Cell { ratio: Ratio::NONE, ..cell }..=cell).next_back();
        match (below, means.range(cell..=Cell { ratio: Ratio::ALL, ..cell }).next()) {
            (Some((low, &mean)), _) if *low == cell => Ok((mean, false)),
            (Some((low, a)), Some((high, b))) => {
                let [low, here, high] = [low, &cell, high].map(|cell| cell.ratio.value());
                Ok((a + (b - a) * (here - low) / (high - low), true))
            }
            _ => bail!("{metric} of {} does not reach the ratio {}; Hint-AUC needs 0 to 1", cell.source, cell.ratio),
        }
    }
}

fn column_name(cell: &str) -> String {
    cell.trim_matches(|c: char| c.is_whitespace() || c == '"').to_lowercase().replace(' ', "_")
}

/// Where a file has the columns that are read.
struct Columns {
    names: Vec<String>,
    /// How many cells a row must have.
    needed: usize,
    source: usize,
    ratio: usize,
    count: Option<usize>,
    means: Vec<(String, usize)>,
    /// A spreadsheet that separates cells otherwise may write decimal commas.
    decimal_comma: bool,
}

impl Columns {
    fn new(names: Vec<String>, decimal_comma: bool) -> Result<Self> {
        let find = |name: &str| names.iter().position(|other| other == name);
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            bail!("it has two columns named `{name}`; remove one");
        }
        let means =
            names.iter().zip(0..).filter_map(|(name, column)| Some((name.strip_suffix("_mean")?.into(), column)));
        let means: Vec<_> = means.collect();
        ensure!(!means.is_empty(), "it has no <metric>_mean column; give a per_ratio_summary.csv");
        Ok(Self {
            needed: names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
            // Upstream's released files have `sketch_name` swapped for two sources, so only the index is read.
            source: find("sketch").context("it has no `sketch` column with the source's index")?,
            ratio: find("ratio").context("its `ratio` column is inside another cell's quotes")?,
            count: find("n"),
            means,
            decimal_comma,
            names,
        })
    }

    fn number<T: std::str::FromStr>(&self, record: &csv::StringRecord, column: usize) -> Result<T> {
        let (name, text) = (&self.names[column], &record[column]);
        let number = if self.decimal_comma { text.replace(',', ".").parse() } else { text.parse() };
        let expected = if column == self.ratio { "a number from 0 to 1" } else { "a number such as 0.25" };
        number.ok().with_context(|| format!("{name} is `{}`, not {expected}", text.escape_debug()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str =
        "sketch,sketch_name,ratio,n,mse_mean,mse_std\n1,pysimp,0.0,3000,0.5,0\n1,pysimp,1.0,3000,0.25,0\n";

    fn parse(texts: &[&str]) -> Result<Summary> {
        let mut summary = Summary::default();
        texts.iter().try_for_each(|text| summary.add(text)).map(|()| summary)
    }

    #[test]
    fn a_summary_reads_alike_however_it_was_saved() {
        for text in [
            "My results;;\r\n\r\nRatio;Sketch;N;MSE mean;\r\n100%;1;3000;0,25;\r\n;;;;\r\n0;1;3000;0,5;",
            "sep=,\r,\"sketch\",\"ratio\",\"n\",\"mse_mean\"\r0, xdog, 0, 3000.0, 5E-1\r1,1.0,1,3000,.25\r",
            "sketch\tratio\tn\tmse_mean\n1\t0\t3000\t0.5\nsketch\tratio\tn\tmse_mean\n1\t1\t3000\t0.25\n",
        ] {
            assert_eq!(parse(&[text]).unwrap(), parse(&[PLAIN, PLAIN]).unwrap(), "{text:?}");
        }
    }

    #[test]
    fn faults_are_named_with_their_line() {
        for (from, to, fault) in [
            ("0.25", "0.26", "line 3: mse of xdog at ratio 1.00 is 0.26 here but 0.25 before"),
            ("3000", "12", "line 2: xdog at ratio 0.00 is of 12 pictures here but of 3000 before"),
            ("0.25", "0,25", "line 3: it has 7 cells where the header has 6"),
            ("0.25,0", "0.2", "line 3: it has 5 cells"),
            ("0.25", "nan", "line 3: mse_mean is NaN"),
            ("0.25", "", "line 3: mse_mean is ``"),
            ("1.0", "100", "line 3: ratio is `100`"),
            ("3000", "3.000", "line 2: n is `3.000`"),
            ("mse_mean", "mse", "no <metric>_mean column"),
            ("mse_std", "mse_mean", "two columns"),
            ("ratio", "alpha", "no `ratio` column"),
        ] {
            let error = format!("{:#}", parse(&[PLAIN, &PLAIN.replace(from, to)]).unwrap_err());
            assert!(error.contains(fault), "{error}");
        }
    }
}
