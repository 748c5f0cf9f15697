//! A row of the paper's tables: Hint-AUC for each source, then the mean and SD over the sources.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::manifest::Manifest;
use super::summary::{SUMMARY, Tally};
use super::{Cell, Summary};
use crate::data::{Ratio, Source, text};
use crate::eval::{Curve, Metric};

/// The size of the paper's test split.
const PAPER_PICTURES: usize = 3000;

/// How a row is printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A Markdown table.
    #[default]
    Markdown,
    /// A LaTeX `tabular` with booktabs rules.
    Latex,
    /// A header and one line, unrounded.
    Csv,
}

/// One colorizer's Hint-AUC on one data set.
#[derive(Clone, Debug)]
pub struct Row {
    /// The row's first cell.
    pub label: String,
    /// What sets these figures apart from those of the paper's protocol.
    pub departures: Vec<String>,
    /// What else is known of how the figures were made.
    pub protocol: Map<String, Value>,
    metrics: Vec<String>,
    ratios: Vec<f64>,
    curves: Vec<Curve>,
    areas: BTreeMap<Source, Vec<f64>>,
    pictures: Option<usize>,
}

impl Row {
    /// Refuses ratios that do not span Hint-AUC's integral.
    pub fn check_grid(grid: &[Ratio]) -> Result<()> {
        let is_whole = grid.contains(&Ratio::NONE) && grid.contains(&Ratio::ALL);
        ensure!(is_whole, "Hint-AUC is an integral from 0 to 1, so the ratios must include both");
        Ok(())
    }

    /// Integrates a summary over `grid`. A ratio that the summary lacks is interpolated, and the row says so.
    pub fn new(label: &str, summary: &Summary, grid: &[Ratio]) -> Result<Self> {
        Self::check_grid(grid)?;
        let grid: BTreeSet<Ratio> = grid.iter().copied().collect();
        let ratios: Vec<f64> = grid.iter().map(|ratio| ratio.value()).collect();
        let (metrics, counts) = (summary.metrics(), summary.counts());
        let (mut curves, mut areas, mut interpolated) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for source in summary.sources() {
            let mut mean = |metric, ratio| {
                let (mean, is_interpolated) = summary.mean(metric, Cell { source, ratio })?;
                interpolated.extend(is_interpolated.then_some(ratio));
                Ok(mean)
            };
            let means = grid.iter().map(|&ratio| metrics.iter().map(|metric| mean(metric, ratio)).collect());
            let curve =
                Curve { label: source.to_string(), ratios: ratios.clone(), means: means.collect::<Result<_>>()? };
            areas.insert(source, curve.hint_auc()?);
            curves.push(curve);
        }

        let mut departures = Vec::new();
        if counts.iter().any(|&count| count != PAPER_PICTURES) {
            let (found, plural) = (listed(&counts, " or "), if counts.iter().eq(&[1]) { "" } else { "s" });
            departures.push(format!("{found} picture{plural}, where the test split has {PAPER_PICTURES}"));
        }
        if areas.len() < Source::ALL.len() {
            departures.push(format!("line art from {} only", listed(areas.keys(), " and ")));
        }
        if !grid.iter().eq(&Ratio::PAPER_GRID) {
            departures.push(format!("a grid of {} ratios: {}", grid.len(), listed(&grid, ", ")));
        }
        if !interpolated.is_empty() {
            departures.push(format!("interpolated at {}", listed(&interpolated, ", ")));
        }
        let protocol = [("alphas", json!(ratios)), ("paper_grid", json!(grid.iter().eq(&Ratio::PAPER_GRID)))];
        Ok(Self {
            label: label.into(),
            departures,
            protocol: protocol.into_iter().map(|(key, value)| (key.into(), value)).collect(),
            metrics: metrics.into_iter().map(String::from).collect(),
            pictures: counts.first().copied(),
            ratios,
            curves,
            areas,
        })
    }

    /// The row of summary files. Where the first lies in a run of ours, the row names that run and its departures.
    pub fn of_files(paths: &[PathBuf], grid: &[Ratio]) -> Result<Self> {
        let first = paths.first().context("a row needs a summary")?;
        let name = first.file_stem().unwrap_or_default().to_string_lossy();
        let mut row = Self::new(&name, &Summary::read(paths)?, grid)
            .with_context(|| format!("cannot make a row of {}", first.display()))?;
        let run = first.canonicalize()?.ancestors().nth(2).map(Path::to_owned);
        if let Some(run) = run.filter(|_| first.ends_with(SUMMARY))
            && let Some(manifest) = Manifest::read(&run)?
        {
            row.label = format!("{} on {}", manifest.model, manifest.data);
            row.departures.splice(..0, manifest.departures);
        }
        Ok(row)
    }

    /// One curve for each source, with the metrics in the order of the row's columns.
    pub fn curves(&self) -> &[Curve] {
        &self.curves
    }

    /// Each metric with its areas' tally over the sources.
    fn columns(&self) -> impl Iterator<Item = (&str, Tally)> {
        self.metrics.iter().enumerate().map(|(index, metric)| {
            let mut tally = Tally::default();
            self.areas.values().for_each(|areas| tally.add(areas[index]));
            (metric.as_str(), tally)
        })
    }

    /// The content of `hauc.json`.
    pub fn to_json(&self) -> Value {
        let by_metric = |values: Vec<Value>| Value::Object(self.metrics.iter().cloned().zip(values).collect());
        let per_source = self.areas.iter().map(|(source, areas)| {
            (source.index().to_string(), by_metric(areas.iter().map(|area| json!(area)).collect()))
        });
        let mut protocol = self.protocol.clone();
        protocol.extend([("label".into(), json!(self.label)), ("departures".into(), json!(self.departures))]);
        json!({
            "alphas": self.ratios,
            "per_sketch": per_source.collect::<Map<_, _>>(),
            "mean_over_sketches": by_metric(self.columns().map(|(_, tally)| json!(tally.mean())).collect()),
            "sd_over_sketches": by_metric(self.columns().map(|(_, tally)| json!(tally.sample_sd())).collect()),
            "n_images": self.pictures,
            "protocol": protocol,
        })
    }

    /// The row under its header, followed by its departures from the paper's protocol.
    pub fn render(&self, format: Format) -> Result<String> {
        let note = format!("Unlike the paper's protocol: {}.", self.departures.join("; "));
        let note = (!self.departures.is_empty()).then_some(note);
        Ok(match format {
            Format::Markdown => {
                let [head, body] = self.cells(text::markdown, ["↑", "↓", "±"]);
                let widths = head.iter().zip(&body).map(|(a, b)| a.chars().count().max(b.chars().count()));
                let rule: Vec<String> = widths.map(|width| "-".repeat(width)).collect();
                let lines = [&head, &rule, &body].map(|cells| {
                    let padded = cells.iter().zip(&rule).map(|(cell, rule)| format!("| {cell:0$} ", rule.len()));
                    padded.collect::<String>() + "|"
                });
                lines.join("\n") + &note.map_or(String::new(), |note| format!("\n\n{}", text::markdown(&note)))
            }
            Format::Latex => {
                let cells = self.cells(text::latex, [r"$\uparrow$", r"$\downarrow$", r"$\pm$"]);
                let [head, body] = cells.map(|cells| cells.join(" & ") + r" \\");
                let begin = format!(r"\begin{{tabular}}{{l{}}}", "c".repeat(self.metrics.len()));
                let lines = [&begin, r"\toprule", &head, r"\midrule", &body, r"\bottomrule", r"\end{tabular}"];
                lines.join("\n") + &note.map_or(String::new(), |note| format!("\n\n{}", text::latex(&note)))
            }
            Format::Csv => {
                let mut columns = vec![("label".into(), text::csv(&self.label))];
                for (metric, tally) in self.columns() {
                    columns.push((text::csv(&format!("{metric}_mean")), tally.mean().to_string()));
                    let sd = tally.sample_sd().map_or(String::new(), |sd| sd.to_string());
                    columns.push((text::csv(&format!("{metric}_sd")), sd));
                }
                columns.push(("departures".into(), text::csv(&self.departures.join("; "))));
                let mut csv = csv::Writer::from_writer(Vec::new());
                csv.write_record(columns.iter().map(|(name, _)| name))?;
                csv.write_record(columns.iter().map(|(_, value)| value))?;
                String::from_utf8(csv.into_inner()?)?.trim_end().into()
            }
        })
    }

    /// The header's cells and the row's, rounded as the paper rounds them.
    fn cells(&self, escape: fn(&str) -> String, [up, down, plus_minus]: [&str; 3]) -> [Vec<String>; 2] {
        let mut cells = [vec!["Hint-AUC".into()], vec![escape(&self.label)]];
        for (name, tally) in self.columns() {
            let metric = name.parse::<Metric>().ok();
            let heading =
                |metric: Metric| format!("{} {}", metric.label(), if metric.lower_is_better() { down } else { up });
            cells[0].push(metric.map_or_else(|| escape(name), heading));
            let places = if matches!(metric, Some(Metric::Psnr | Metric::Deltae)) { 3 } else { 4 };
            let sd = tally.sample_sd().map_or(String::new(), |sd| format!(" {plus_minus} {sd:.places$}"));
            cells[1].push(format!("{:.places$}{sd}", tally.mean()));
        }
        cells
    }
}

/// A list for a sentence, with its middle left out if it is long.
fn listed<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > 8 {
        items.splice(3..items.len() - 1, ["...".into()]);
    }
    items.join(separator)
}
