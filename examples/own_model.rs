//! Scores a colorizer of your own with Hint-AUC: `cargo run --release --example own_model [ROOT]`.
//!
//! The model here spreads each hint's colour outwards until it meets a line or another colour.

use std::collections::VecDeque;
use std::path::Path;

use anyhow::Result;
use detfill::data::{Domain, Inputs, Root};
use detfill::engine::DeviceChoice;
use detfill::eval::{self, Evaluator, Metric};
use detfill::fetch::{Fetcher, Settings};
use detfill::run::{self, Colorizer, Drawing, Format, Identity, Plan, Results};
use image::{Rgb, RgbImage};

struct Flood {
    /// Line art darker than this stops the paint.
    threshold: u8,
}

impl Flood {
    fn paint(&self, Inputs { line_art, mask, colour }: &Inputs) -> RgbImage {
        let mut picture = RgbImage::from_fn(mask.width(), mask.height(), |x, y| Rgb([line_art[(x, y)][0]; 3]));
        let mut reached = mask.clone();
        let hints = mask.enumerate_pixels().filter(|(_, _, mask)| mask[0] > 0);
        let mut front: VecDeque<_> = hints.map(|(x, y, _)| (x, y, colour[(x, y)])).collect();
        while let Some((x, y, paint)) = front.pop_front() {
            picture[(x, y)] = paint;
            for (x, y) in [(x + 1, y), (x.wrapping_sub(1), y), (x, y + 1), (x, y.wrapping_sub(1))] {
                if reached.get_pixel_checked(x, y).is_some_and(|at| at[0] == 0) && line_art[(x, y)][0] >= self.threshold
                {
                    reached[(x, y)][0] = 255;
                    front.push_back((x, y, paint));
                }
            }
        }
        picture
    }
}

impl Colorizer for Flood {
    fn identity(&self) -> Identity {
        Identity::new("flood fill").with("threshold", self.threshold)
    }

    fn colorize(&mut self, drawings: &[Drawing], _: &mut dyn FnMut(f64)) -> Result<Vec<RgbImage>> {
        Ok(drawings.iter().map(|drawing| self.paint(&drawing.inputs)).collect())
    }
}

fn main() -> Result<()> {
    let root = match std::env::args_os().nth(1) {
        Some(folder) => Root::open(folder.as_ref(), Domain::Illust, None)?,
        None => Root::examples()?,
    };
    let plan = Plan::paper(root)?;
    plan.check()?;
    let out = Path::new("runs/flood-fill");
    run::sample(&plan, &mut Flood { threshold: 128 }, out, &mut |_, _| ())?;

    let fetcher = Fetcher::new(Settings::from_env()?, |_| ());
    let evaluator = Evaluator::new(&Metric::DEFAULT, eval::RESIZE, DeviceChoice::Auto, &fetcher)?;
    let (results, folder) = (Results::at(out), out.join("metrics"));
    let summary = run::score(&plan, &results, &evaluator, &folder, &mut |_, _| ())?;
    println!("{}", run::report(&plan, &results, &evaluator, &summary, &folder)?.render(Format::Markdown)?);
    Ok(())
}
