//! `detfill demo`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use detfill::checkpoint::Model;
use detfill::data::picture::write_png;
use detfill::data::resize::nearest_corner;
use detfill::data::{HintMaps, Item, Ratio, Root, sheet};
use detfill::engine::Precision;
use detfill::eval::pairing::Paired;
use detfill::eval::{self, Curve, Evaluator, Metric, plot};
use detfill::files;
use detfill::hints::{self, Hints, PathMethod};
use detfill::model::Sampling;
use detfill::run::{Colorizer, DetFill, Drawing, Plan};
use image::{GrayImage, RgbImage};
use serde_json::json;

use super::eval::{METRICS, score};
use super::{Global, SEED, console};

const PICTURES: usize = 2;
const STEPS: usize = 10;
/// The folder and the name of the two colorizers.
const COLORIZERS: [(&str, &str); 2] = [("pred", "built-in model"), ("oracle", "oracle (not a model)")];

/// Hints, colorization and Hint-AUC on built-in pictures: the built-in model beside an oracle. Needs no download
#[derive(clap::Args)]
#[command(after_help = "Example:\n  detfill demo --out demo")]
pub struct Args {
    /// A new folder for the pictures, result.json and curve.png
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// How scribbles are found
    #[arg(long = "path_method", alias = "path-method", default_value = "geodesic")]
    path_method: PathMethod,
    #[arg(long, num_args = 1.., default_values = ["mse", "psnr", "ssim"], value_name = "NAME", help = METRICS)]
    metrics: Vec<String>,
    /// Print the whole result as JSON
    #[arg(long)]
    json: bool,
}

/// The oracle: the true regions that have hints in their mean colours, the rest light grey, under the line art.
fn hint_fill(flat: &RgbImage, hinted: impl Iterator<Item = bool>, line_art: &GrayImage) -> RgbImage {
    let mut filled = flat.clone();
    for ((pixel, hinted), &line) in filled.pixels_mut().zip(hinted).zip(line_art.iter()) {
        pixel.0 = if hinted { pixel.0 } else { [235; 3] }.map(|level| (u16::from(level) * u16::from(line) / 255) as u8);
    }
    filled
}

/// Colours one picture at every ratio with both colorizers, into `out`. Returns its files and its rows of the sheet.
fn colour(
    plan: &Plan,
    item: &Item,
    model: &mut DetFill,
    options: &hints::Options,
    out: &Path,
) -> Result<(Paired, Vec<sheet::Row>)> {
    let (size, name) = (plan.size, format!("{}.png", item.id()));
    let (truth, line_art) = (plan.root.colour(item, size)?, plan.root.line_art(item, plan.sources[0], size)?);
    let hints = Hints::generate(&truth, options)?;
    let maps = HintMaps::new(&hints.regions, hints.mask(plan.hint), &hints.flat, size, size);
    let (flat, mut drawings, mut fills) = (nearest_corner(&hints.flat, size, size), Vec::new(), Vec::new());
    for &ratio in &plan.ratios {
        let kept = maps.regions.select(plan.order, item.id(), ratio);
        fills.push(hint_fill(&flat, maps.regions.cover(&kept), &line_art));
        drawings.push(Drawing { id: item.id().into(), inputs: maps.inputs(line_art.clone(), &kept) });
    }
    let mut paired = Paired { truth: out.join("gt").join(&name), predictions: Vec::new() };
    write_png(&paired.truth, &truth)?;
    let mut rows = vec![("hints".to_owned(), drawings.iter().map(|drawing| drawing.inputs.preview()).collect())];
    for ((folder, label), pictures) in COLORIZERS.into_iter().zip([model.colorize(&drawings, &mut |_| {})?, fills]) {
        for (ratio, picture) in plan.ratios.iter().zip(&pictures) {
            let path = out.join(folder).join(ratio.to_string()).join(&name);
            write_png(&path, picture)?;
            paired.predictions.push(path);
        }
        rows.push((label.into(), [pictures, vec![truth.clone()]].concat()));
    }
    Ok((paired, rows))
}

fn table(metrics: &[Metric], curves: &[Curve]) -> Result<String> {
    let line = |first: &str, cells: Vec<String>| {
        cells.iter().fold(format!("{first:<10}"), |line, cell| format!("{line}{cell:>10}"))
    };
    let numbers = |scores: Vec<Vec<f64>>| scores.concat().iter().map(|score| format!("{score:.4}")).collect();
    let titles = curves.iter().map(|curve| format!("{:>1$}", curve.label, 10 * metrics.len() - 1) + " ");
    let names = metrics.repeat(curves.len()).iter().map(Metric::to_string).collect();
    let mut lines = vec![line("", titles.collect()), line("hint ratio", names)];
    for (index, ratio) in curves[0].ratios.iter().enumerate() {
        lines.push(line(
            &format!("{ratio:.2}"),
            numbers(curves.iter().map(|curve| curve.means[index].clone()).collect()),
        ));
    }
    lines.push(line("Hint-AUC", numbers(curves.iter().map(Curve::hint_auc).collect::<Result<_>>()?)));
    Ok(lines.join("\n") + "\n\nThe oracle fills the true regions, which no model is shown.")
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    let (metrics, scratch) = (Metric::parse_list(&args.metrics)?, tempfile::tempdir()?);
    let out = args.out.as_deref().unwrap_or(scratch.path());
    let is_unused = fs::read_dir(out).map_or(!out.exists(), |mut entries| entries.next().is_none());
    ensure!(is_unused, "{} is not an empty folder; name a new one", out.display());
    let evaluator = Evaluator::new(&metrics, eval::RESIZE, global.device, &super::fetch::fetcher()?)?;
    let (model, options) = (Model::built_in()?, hints::Options { path_method: args.path_method, ..Default::default() });
    let plan = Plan { size: model.description.size.unwrap_or(Plan::PAPER_SIZE), ..Plan::paper(Root::examples()?)? };
    let mut model =
        DetFill::new(model, Sampling::new(None, STEPS, SEED)?, (global.device, Precision::Exact), &plan, None)?;

    let bar = console::bar("colouring", PICTURES as u64);
    let items = bar.wrap_iter(plan.items.iter().rev().take(PICTURES).rev());
    let coloured = items.map(|item| colour(&plan, item, &mut model, &options, out));
    let (pictures, rows): (Vec<_>, Vec<_>) = coloured.collect::<Result<_>>()?;
    let (means, ratios) = (score(&evaluator, &pictures)?.means(), Ratio::PAPER_GRID.map(Ratio::value));
    let curve = |((_, label), means): ((_, &str), &[_])| Curve {
        label: label.into(),
        ratios: ratios.into(),
        means: means.into(),
    };
    let curves: Vec<_> = COLORIZERS.into_iter().zip(means.chunks(ratios.len())).map(curve).collect();

    let report = |curve: &Curve, is_oracle: bool| {
        let mut report = curve.report(&metrics, PICTURES, eval::protocol(&metrics, eval::RESIZE, &ratios))?;
        let known = [
            ("hint_type", json!(plan.hint)),
            ("hint_map_size", json!(options.size)),
            ("path_method", json!(options.path_method)),
            ("dot_method", json!(options.dot_method)),
            ("oracle", json!(is_oracle)),
        ];
        known.into_iter().for_each(|(key, value)| report["protocol"][key] = value);
        anyhow::Ok(report)
    };
    let mut result = report(&curves[0], false)?;
    result["hint_type"] = json!(plan.hint);
    result["names"] = pictures.iter().map(|pair| eval::pairing::file_name(&pair.truth)).collect();
    result["demo"] = json!({"colorizer": "mini", "image_size": plan.size, "steps": STEPS, "seed": SEED});
    result["oracle"] = report(&curves[1], true)?;
    if args.out.is_some() {
        let headings: Vec<_> =
            plan.ratios.iter().map(|ratio| format!("ratio {ratio}")).chain(["original".into()]).collect();
        write_png(&out.join("pictures.png"), &sheet::grid("detfill demo", &headings, &rows.concat(), plan.size))?;
        write_png(&out.join("curve.png"), &plot::curves(&metrics, &curves)?)?;
        files::write_json(&out.join("result.json"), &result)?;
        console::note(format!("see pictures.png and curve.png in {}", out.display()));
    }
    if args.json { console::print_json(&result) } else { console::print(table(&metrics, &curves)?) }
}
