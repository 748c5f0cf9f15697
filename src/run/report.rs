//! A scored run's row, with the files that show it.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::manifest::Manifest;
use super::{Plan, Results, Row, Summary, sheets};
use crate::data::picture;
use crate::eval::{self, Evaluator, Metric};
use crate::files;

/// Makes the row of a run that [`super::score`] has scored, and writes `hauc.json`, `curves.png` and `pictures.png`
/// into `folder`. The row names the model and its settings if the results have a manifest of ours.
pub fn report(plan: &Plan, results: &Results, evaluator: &Evaluator, summary: &Summary, folder: &Path) -> Result<Row> {
    let manifest = Manifest::read(results.folder())?;
    let model =
        manifest.as_ref().map_or_else(|| results.folder().display().to_string(), |manifest| manifest.model.clone());
    let mut row = Row::new(&format!("{model} on {}", plan.root.name()), summary, &plan.ratios)?;
    let metrics: Vec<Metric> = Metric::ALL.into_iter().filter(|metric| evaluator.metrics().contains(metric)).collect();
    row.protocol = eval::protocol(&metrics, evaluator.resize(), &row.curves()[0].ratios);
    let truth = plan.truth_size().map_or("the originals".into(), |size| format!("the originals at {size} x {size}"));
    let about = [("model", model), ("data", plan.root.name()), ("ground_truth", truth)];
    row.protocol.extend(about.map(|(key, value)| (key.into(), json!(value))));

    let mut selection = json!(null);
    if let Some(Manifest { settings, departures, .. }) = &manifest {
        row.departures.splice(..0, departures.iter().cloned());
        let order = settings.get("order").and_then(Value::as_str).unwrap_or_default();
        selection = json!(format!("the first floor(regions * ratio) in the order {order}"));
        row.protocol.extend([("hint_type".into(), json!(settings.get("hint"))), ("sampling".into(), json!(settings))]);
    }
    row.protocol.insert("hint_selection".into(), selection);

    files::write_json(&folder.join("hauc.json"), &row.to_json())?;
    picture::write_png(&folder.join("curves.png"), &eval::plot::curves(&metrics, row.curves())?)?;
    picture::write_png(
        &folder.join("pictures.png"),
        &sheets::ratios(plan, results, &row.label, results.is_of_plan())?,
    )?;
    Ok(row)
}
