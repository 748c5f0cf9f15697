//! A few of a run's pictures, laid out to be looked at.

use anyhow::Result;
use image::{DynamicImage, RgbImage};

use super::{Cell, Plan, Results};
use crate::data::picture::read_rgb;
use crate::data::sheet;

const CONTACT_ROWS: usize = 24;
const GRID_ITEMS: usize = 4;
const GRID_COLUMNS: usize = 12;

/// Line art, hints, result and original, for the first pictures of the shard.
pub fn contact(plan: &Plan, results: &Results, title: &str) -> Result<RgbImage> {
    let cells = spread(&plan.cells(), CONTACT_ROWS);
    let side = plan.size.clamp(128, 256);
    let mut rows = Vec::new();
    for item in plan.share().into_iter().take(CONTACT_ROWS / cells.len().max(3)) {
        let truth = sheet::fit(&read_rgb(&plan.root.colour_path(item))?, side);
        for (cell, inputs) in plan.inputs(item, &cells)? {
            let (hints, result) = (inputs.preview(), read_rgb(&results.path(cell, item))?);
            let pictures = [&DynamicImage::from(inputs.line_art).into_rgb8(), &hints, &result, &truth];
            let label = format!("{}\n{}\nratio {}", item.id(), cell.source, cell.ratio);
            rows.push((label, pictures.map(|picture| sheet::fit(picture, side)).into()));
        }
    }
    Ok(sheet::grid(title, &["line art", "hints", "result", "original"], &rows, side))
}

/// The first pictures at every ratio, a row for each source, under a row of their hints where those are known.
pub fn ratios(plan: &Plan, results: &Results, title: &str, with_hints: bool) -> Result<RgbImage> {
    const SIDE: u32 = 128;
    let cells = plan.cells();
    let by_source: Vec<Vec<Cell>> =
        cells.chunk_by(|a, b| a.source == b.source).map(|cells| spread(cells, GRID_COLUMNS)).collect();
    let mut rows = Vec::new();
    for item in plan.items.iter().take(GRID_ITEMS) {
        if with_hints {
            let hints = plan.inputs(item, &by_source[0])?.map(|(_, inputs)| sheet::fit(&inputs.preview(), SIDE));
            rows.push((format!("{}\nhints", item.id()), hints.collect()));
        }
        for cells in &by_source {
            let paths = cells.iter().map(|&cell| results.path(cell, item)).chain([plan.root.colour_path(item)]);
            let pictures = paths.map(|path| Ok(sheet::fit(&read_rgb(&path)?, SIDE))).collect::<Result<_>>()?;
            rows.push((format!("{}\n{}", item.id(), cells[0].source), pictures));
        }
    }
    let headings = by_source[0].iter().map(|cell| format!("ratio {}", cell.ratio)).chain(["original".into()]);
    Ok(sheet::grid(title, &headings.collect::<Vec<_>>(), &rows, SIDE))
}

/// At most `most` of `cells`, evenly from the first to the last.
fn spread(cells: &[Cell], most: usize) -> Vec<Cell> {
    let count = cells.len().min(most);
    (0..count).map(|i| cells[i * (cells.len() - 1) / (count - 1).max(1)]).collect()
}
