//! The inputs of every ratio as plain pictures, for a model in any language.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use serde_json::json;

use super::{Plan, Progress};
use crate::data::picture::write_png;
use crate::data::{Item, Ratio};
use crate::files;

const RECORD: &str = "export.json";

/// Writes each picture as `<id>.image.png` into `line_art/<source>`, `hint_mask/<ratio>`, `hint_colour/<ratio>` and
/// `truth`. `out` must be new, empty, or an export of the same pictures and settings.
pub fn export(plan: &Plan, out: &Path, progress: Progress) -> Result<()> {
    plan.check()?;
    let record = json!({
        "format": 1,
        "data": plan.root.name(),
        "hint": plan.hint,
        "order": plan.order.to_string(),
        "size": plan.size,
        "sources": plan.sources,
        "ratios": plan.ratios.iter().map(Ratio::to_string).collect::<Vec<_>>(),
        "files": plan.items.iter().map(Item::file_name).collect::<Vec<_>>(),
    });
    let old =
        fs::read(out.join(RECORD)).ok().and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
    ensure!(
        old.as_ref() == Some(&record) || !fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_some()),
        "{} already holds other files or another export; choose a new folder",
        out.display()
    );
    files::write_json(&out.join(RECORD), &record)?;

    let write = |item: &Item| {
        let path = |folder: String| out.join(folder).join(item.file_name());
        for &source in &plan.sources {
            write_png(&path(format!("line_art/{source}")), &plan.root.line_art(item, source, plan.size)?)?;
        }
        let maps = plan.root.hint_maps(item, plan.hint, plan.size)?;
        for &ratio in &plan.ratios {
            let (mask, colour) = maps.keep(&maps.regions.select(plan.order, item.id(), ratio));
            write_png(&path(format!("hint_mask/{ratio}")), &mask)?;
            write_png(&path(format!("hint_colour/{ratio}")), &colour)?;
        }
        write_png(&path("truth".into()), &plan.truth(item)?)
    };
    let (share, chunk) = (plan.share(), 8 * rayon::current_num_threads());
    for (index, items) in share.chunks(chunk).enumerate() {
        progress((index * chunk) as f64, share.len());
        items.par_iter().try_for_each(|item| write(item))?;
    }
    Ok(())
}
