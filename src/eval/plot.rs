//! Each metric against the hint ratio, as a picture.

use anyhow::{Result, anyhow};
use image::RgbImage;
use plotters::prelude::*;

use super::{Curve, Metric};

const PANEL: (u32, u32) = (480, 400);
const COLUMNS: usize = 4;
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

/// One panel for each metric, with one line for each curve.
pub fn curves(metrics: &[Metric], curves: &[Curve]) -> Result<RgbImage> {
    plotters::style::register_font("sans-serif", FontStyle::Normal, crate::data::sheet::FONT)
        .map_err(|_| anyhow!("the built-in font cannot be read"))?;
    let (rows, columns) = (metrics.len().div_ceil(COLUMNS), metrics.len().min(COLUMNS));
    let mut picture = RgbImage::new(PANEL.0 * columns as u32, PANEL.1 * rows as u32);
    let size = picture.dimensions();
    let page = BitMapBackend::with_buffer(&mut picture, size).into_drawing_area();
    page.fill(&WHITE)?;
    for (index, (metric, panel)) in metrics.iter().zip(page.split_evenly((rows, columns))).enumerate() {
        let values = curves.iter().flat_map(|curve| curve.of_metric(index)).filter(|value| value.is_finite());
        let (low, high) = values.map(|v| (v, v)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((0.0, 1.0));
        let margin = ((high - low) * 0.06).max(high.abs() * 1e-3).max(1e-4);
        let decimals = (1.0 - libm::log10(high - low + 2.0 * margin).floor()).max(0.0) as usize;
        let better = if metric.lower_is_better() { "lower" } else { "higher" };
        let mut chart = ChartBuilder::on(&panel)
            .caption(format!("{} ({better} is better)", metric.label()), ("sans-serif", 22))
            .margin(14)
            .x_label_area_size(48)
            .y_label_area_size(62)
            .build_cartesian_2d(-2.0..102.0, low - margin..high + margin)?;
        (chart.configure_mesh().x_labels(6).y_labels(8).max_light_lines(0).bold_line_style(BLACK.mix(0.1)))
            .label_style(("sans-serif", 16))
            .x_label_formatter(&|percent| format!("{percent:.0}"))
            .y_label_formatter(&|value| format!("{value:.decimals$}"))
            .x_desc("hint ratio (%)")
            .draw()?;
        for (curve, &colour) in curves.iter().zip(COLOURS.iter().cycle()) {
            let points = curve.ratios.iter().map(|ratio| 100.0 * ratio).zip(curve.of_metric(index));
            let line = LineSeries::new(points.filter(|point| point.1.is_finite()), colour.filled().stroke_width(2));
            let drawn = chart.draw_series(line.point_size(3))?;
            drawn
                .label(&curve.label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
        }
        if curves.iter().any(|curve| !curve.label.is_empty()) {
            use SeriesLabelPosition::{LowerRight, UpperRight};
            (chart.configure_series_labels().label_font(("sans-serif", 16)).background_style(WHITE.mix(0.8)))
                .position(if metric.lower_is_better() { UpperRight } else { LowerRight })
                .draw()?;
        }
    }
    page.present()?;
    drop(page);
    Ok(picture)
}
