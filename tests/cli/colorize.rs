//! `detfill colorize`.

use std::fs::{self, File};
use std::io::{BufReader, Read};

use detfill::data::picture::{decode, read_rgb, write_png};
use image::{GrayImage, Luma, Rgba, RgbaImage};

use crate::common::Scratch;

const QUICK: &str = "--size 32 --steps 3";

/// A drawing of two halves in `lines/`, and a red stroke for it in `strokes/`.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    let lines = GrayImage::from_fn(301, 77, |x, _| Luma([if x == 150 { 0 } else { 255 }]));
    let strokes = RgbaImage::from_fn(301, 77, |x, _| Rgba([220, 30, 30, if x == 60 { 255 } else { 0 }]));
    write_png(&scratch.path("lines/a.png"), &lines).unwrap();
    write_png(&scratch.path("strokes/a.png"), &strokes).unwrap();
    scratch
}

#[test]
fn the_result_has_the_drawings_size_its_lines_and_its_settings() {
    let scratch = scratch();
    scratch.ok(&format!("colorize lines/a.png --hints strokes/a.png -o out.png --seed 7 --variants 2 {QUICK}"));
    let [first, second] = ["out-7.png", "out-8.png"].map(|name| read_rgb(&scratch.path(name)).unwrap());
    assert!(first.dimensions() == (301, 77) && first[(150, 40)].0 == [0; 3] && first != second);
    let png = png::Decoder::new(BufReader::new(File::open(scratch.path("out-8.png")).unwrap())).read_info().unwrap();
    let record: serde_json::Value = serde_json::from_str(&png.info().utf8_text[0].get_text().unwrap()).unwrap();
    assert!(record["seed"] == 8 && record["steps"] == 3 && record["precision"] == "fast", "{record}");
}

#[test]
fn the_built_in_model_fills_large_shapes_from_one_thin_stroke_each() {
    let (scratch, shapes) = (Scratch::new(), [(250.0, [240, 190, 40]), (720.0, [40, 150, 90])]);
    let distance = |x: u32, y: u32, centre: f64| (f64::from(x) - centre).hypot(f64::from(y) - 320.0);
    let is_line = |x, y| shapes.iter().any(|&(centre, _)| (distance(x, y, centre) - 200.0).abs() < 2.0);
    let mut strokes = RgbaImage::new(1000, 640);
    for (centre, [r, g, b]) in shapes {
        (240..400).for_each(|y| strokes[(centre as u32, y)] = Rgba([r, g, b, 255]));
    }
    let lines = GrayImage::from_fn(1000, 640, |x, y| Luma([if is_line(x, y) { 0 } else { 255 }]));
    write_png(&scratch.path("lines.png"), &lines).unwrap();
    write_png(&scratch.path("strokes.png"), &strokes).unwrap();
    for size in [128, 256] {
        scratch.ok(&format!("colorize lines.png --hints strokes.png -o out.png --size {size}"));
        let result = read_rgb(&scratch.path("out.png")).unwrap();
        let errors = result.enumerate_pixels().filter(|&(x, y, _)| !is_line(x, y)).filter_map(|(x, y, found)| {
            let (_, colour) = shapes.iter().find(|&&(centre, _)| distance(x, y, centre) < 200.0)?;
            Some((0..3).map(|at| f64::from(found[at].abs_diff(colour[at]))).sum::<f64>() / 3.0)
        });
        let errors: Vec<_> = errors.collect();
        let error = errors.iter().sum::<f64>() / errors.len() as f64;
        // Shapes left white are off by 130.
        assert!(error < 20.0 && result[(500, 60)].0.iter().all(|&paper| paper > 240), "off by {error} at {size} px");
    }
}

#[test]
fn the_layers_add_up_to_the_picture() {
    let scratch = scratch();
    scratch.ok(&format!("colorize lines --hints strokes -o out --format ora {QUICK}"));
    scratch.ok(&format!("colorize lines/a.png --hints strokes/a.png -o a.png {QUICK}"));
    assert_eq!(&fs::read(scratch.path("out/a.ora")).unwrap()[30..54], b"mimetypeimage/openraster");
    let mut zip = zip::ZipArchive::new(File::open(scratch.path("out/a.ora")).unwrap()).unwrap();
    let [mut colour, lines, strokes, merged] =
        ["data/colour", "data/lines", "data/strokes", "mergedimage"].map(|name| {
            let mut bytes = Vec::new();
            zip.by_name(&format!("{name}.png")).unwrap().read_to_end(&mut bytes).unwrap();
            decode(&bytes).unwrap()
        });
    image::imageops::overlay(&mut colour, &lines, 0, 0);
    assert!(colour == merged && merged.into_rgb8() == read_rgb(&scratch.path("a.png")).unwrap());
    assert_eq!(strokes.into_rgba8()[(60, 0)].0, [220, 30, 30, 255]);
}

#[test]
fn only_its_own_results_are_overwritten() {
    let scratch = scratch();
    scratch.refused("colorize lines/a.png -o lines/../lines/a.png --force", "is an input");
    scratch.refused("colorize lines --hints strokes -o strokes --force", "is an input");
    scratch.refused("colorize lines/a.png -o strokes/a.png", "may hold your own work");
    for out in ["b.png", "b.png", "b.ora", "b.ora", "strokes/a.png --force"] {
        scratch.ok(&format!("colorize lines/a.png {QUICK} -o {out}"));
    }
}

#[test]
fn a_folder_is_finished_despite_a_bad_drawing() {
    let scratch = scratch();
    fs::write(scratch.path("lines/0.png"), "no picture").unwrap();
    write_png(&scratch.path("lines/dot.png"), &GrayImage::new(1, 1)).unwrap();
    for _ in 0..2 {
        scratch.refused(&format!("colorize lines --hints strokes -o lines/out {QUICK}"), "1 of 3 drawings");
    }
    assert_eq!(read_rgb(&scratch.path("lines/out/dot.png")).unwrap().dimensions(), (1, 1));
    scratch.refused("colorize lines/a.png -o a.jpg", "must end in .png or .ora");
    scratch.refused("colorize lines/a.png --hints lines/dot.png -o b.png", "1 x 1 and the drawing is 301 x 77");
}
