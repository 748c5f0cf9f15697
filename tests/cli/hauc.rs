//! `detfill hauc`, `detfill table` and `detfill export`.

use std::fs;

use detfill::data::picture::{read_grey, read_rgb, write_png};
use image::{Rgb, RgbImage};
use serde_json::Value;

use crate::common::Scratch;
use crate::sample::{copy_examples, json, results};

const QUICK: &str = "hauc --size 16 --steps 3 --ratio 1 0.25 0 --limit 2";

fn parse(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

fn assert_near(value: &Value, expected: f64) {
    assert!((value.as_f64().unwrap() - expected).abs() < 1e-6, "{value} should be {expected}");
}

#[test]
fn shards_and_devices_end_in_the_row_of_one_run() {
    let scratch = Scratch::new();
    let row = scratch.ok(&format!("{QUICK} --out whole"));
    for part in ["mini on the built-in examples", "3 posterior steps", "2 pictures", "xdog only", "3 ratios"] {
        assert!(row.contains(part), "{row}");
    }
    assert_eq!(scratch.ok(&format!("{QUICK} --out shards --shard 1/2")), "");
    assert_eq!(scratch.ok(&format!("{QUICK} --out shards --devices cpu,cpu")), row);
    for file in ["per_image.csv", "per_ratio_summary.csv", "hauc.json", "curves.png", "pictures.png"] {
        let read = |run: &str| fs::read(scratch.path(run).join("metrics").join(file)).unwrap();
        assert!(read("whole") == read("shards"), "{file}");
    }

    let ours = json(&scratch.path("whole/metrics/hauc.json"));
    assert!(ours["sd_over_sketches"]["psnr"].is_null() && ours["n_images"] == 2);
    // The multiples of a quarter lie on the same polyline.
    let table = parse(scratch.ok("table whole/metrics/per_ratio_summary.csv --grid 0.25 --json"));
    assert_near(&table["per_sketch"]["1"]["psnr"], ours["mean_over_sketches"]["psnr"].as_f64().unwrap());
    assert_eq!(table["protocol"]["label"], "mini on the built-in examples");

    scratch.refused("hauc --ratio 0.1 1", "must include both");
    scratch.refused("hauc --metrics psrn", "not a metric");
    assert!(!scratch.path("runs").exists());
}

/// Black originals and flat grey results, so that each MAE is the grey's value over 255.
#[test]
fn upstreams_results_are_scored_and_rescored_when_they_change() {
    let scratch = Scratch::new();
    let flat = |path: &str, grey| write_png(&scratch.path(path), &RgbImage::from_pixel(8, 8, Rgb([grey; 3]))).unwrap();
    for (id, offset) in [("=a", 0), ("b", 20)] {
        flat(&format!("root/segmentations/originals/{id}.image.png"), 0);
        for (cell, grey) in [("0/0.0", 100), ("0/1.0", 0), ("2/0.0", 200), ("2/1.0", 100)] {
            flat(&format!("theirs/{cell}/200/{id}.image.png"), grey + offset);
        }
    }
    let command = "hauc --results theirs --data root --ratio 0 1 --json --metrics mae";
    let row = parse(scratch.ok(command));
    assert_near(&row["per_sketch"]["2"]["mae"], 160.0 / 255.0);
    assert_near(&row["mean_over_sketches"]["mae"], 110.0 / 255.0);
    assert_near(&row["sd_over_sketches"]["mae"], 50.0 * 2f64.sqrt() / 255.0);
    let read = |file: &str| fs::read_to_string(scratch.path("runs/theirs-scores/metrics").join(file)).unwrap();
    assert!(
        read("per_image.csv")
            .starts_with("sketch,sketch_name,ratio,image_name,mae,pred_sha256,gt_sha256\n0,pysimp,0.0,'=a.")
    );
    assert_near(&parse(read("per_ratio_summary.csv").rsplit(',').next().unwrap().into()), 10.0 / 255.0);

    // A kept score is believed for as long as both files are the same.
    let mut kept = json(&scratch.path("runs/theirs-scores/metrics/.scores/b.json"));
    kept["scores"].as_object_mut().unwrap().values_mut().for_each(|scores| scores["mae"] = 0.into());
    fs::write(scratch.path("runs/theirs-scores/metrics/.scores/b.json"), kept.to_string()).unwrap();
    flat("theirs/2/1.0/200/=a.image.png", 0);
    assert_near(&parse(scratch.ok(command))["per_sketch"]["2"]["mae"], 50.0 / 255.0);
    flat("root/segmentations/originals/b.image.png", 20);
    assert_near(&parse(scratch.ok(command))["per_sketch"]["2"]["mae"], 125.0 / 255.0);
    assert_near(
        &parse(scratch.ok(&format!("{command} mse")))["per_sketch"]["0"]["mse"],
        (100.0f64 / 255.0).powi(2) / 2.0,
    );

    flat("theirs/0/0.0/50/b.image.png", 0);
    scratch.refused(command, "choose with --steps");
    scratch.ok(&format!("{command} --steps 200"));
    fs::remove_file(scratch.path("theirs/2/0.0/200/b.image.png")).unwrap();
    scratch.refused(&format!("{command} --steps 200"), "b.image.png");
    scratch.refused(&format!("{command} --seed 3"), "cannot be used with");
}

#[test]
fn natural_images_are_scored_at_the_working_size() {
    let scratch = Scratch::new();
    // Halving by the centre rule keeps the odd columns, which are black.
    let stripes = RgbImage::from_fn(16, 16, |x, _| Rgb([if x % 2 == 0 { 255 } else { 0 }; 3]));
    write_png(&scratch.path("root/segmentations/originals/a.image.png"), &stripes).unwrap();
    for ratio in ["0%", "100%"] {
        write_png(&scratch.path(&format!("mine/XDoG/{ratio}/a.image.png")), &RgbImage::new(8, 8)).unwrap();
    }
    for (domain, mae) in [("real", 0.0), ("illust", 0.5)] {
        let flags = format!("--grid 1 --size 8 --domain {domain} --metrics mae --json");
        let row = parse(scratch.ok(&format!("hauc --results mine --data root {flags}")));
        assert_near(&row["mean_over_sketches"]["mae"], mae);
    }
}

#[test]
fn a_table_joins_interpolates_and_escapes() {
    let scratch = Scratch::new();
    let head = "sketch,sketch_name,ratio,n";
    let rows = |cells: [f64; 6]| -> String {
        let ratio = |i: usize| [0.0, 0.4, 1.0][i % 3];
        cells.iter().enumerate().map(|(i, mean)| format!("{},XDoG,{},3000,{mean}\n", i / 3, ratio(i))).collect()
    };
    fs::write(scratch.path("a.csv"), format!("{head},my_score_mean\n{}", rows([1.0; 6]))).unwrap();
    fs::write(scratch.path("b.csv"), format!("{head},psnr_mean\n{}", rows([10.0, 18.0, 24.0, 12.0, 20.0, 26.0])))
        .unwrap();
    let table = |flags: &str| scratch.ok(&format!("table a.csv b.csv --grid 0.5 --label =a_1|5% {flags}"));
    let note = "Unlike the paper's protocol: line art from pysimp and xdog only; a grid of 3 ratios: 0.00, 0.50, 1.00; \
                interpolated at 0.50.";
    let markdown = [
        r"| Hint-AUC  | PSNR ↑         | my\_score       |",
        r"| --------- | -------------- | --------------- |",
        r"| =a\_1\|5% | 19.000 ± 1.414 | 1.0000 ± 0.0000 |",
    ];
    assert_eq!(table(""), format!("{}\n\n{note}\n", markdown.join("\n")));
    assert!(table("--format latex").contains(r"=a\_1\textbar{}5\% & 19.000 $\pm$ 1.414 & 1.0000 $\pm$ 0.0000 \\"));
    assert!(table("--format csv").contains("my_score_sd,departures\n'=a_1|5%,19,1.414213562"));

    fs::write(scratch.path("c.csv"), format!("{head},mse_mean\n0,,0,3000,1\n0,,0.5,3000,1\n")).unwrap();
    scratch.refused("table c.csv", "mse of pysimp does not reach the ratio 1.00");
}

#[test]
fn exported_inputs_can_be_coloured_elsewhere_and_scored() {
    let scratch = Scratch::new();
    copy_examples(&scratch);
    let command = "export inputs --data root --limit 2 --size 64 --grid 0.5";
    scratch.ok(command);
    assert_eq!(results(&scratch.path("inputs")).len(), 2 * (1 + 3 + 3 + 1));
    let mask = |ratio: &str| read_grey(&scratch.path(&format!("inputs/hint_mask/{ratio}/glove.image.png"))).unwrap();
    let whole = read_grey(&scratch.path("root/hint_from_regions_64_rev/glove.image_scribble_mask64.png")).unwrap();
    assert!(mask("1.00") == whole && mask("0.50") != whole && mask("0.00").iter().all(|&value| value == 0));
    let truth = |folder: &str| read_rgb(&scratch.path(folder).join("glove.image.png")).unwrap();
    assert!(truth("inputs/truth") == truth("root/segmentations/originals"));
    scratch.ok(command);
    scratch.refused(&format!("{command} --hint dot"), "another export");
    scratch.refused("export root", "other files");

    // The model that returns its hints.
    fs::create_dir(scratch.path("mine")).unwrap();
    fs::rename(scratch.path("inputs/hint_colour"), scratch.path("mine/xdog")).unwrap();
    let row = parse(scratch.ok("hauc --results mine --data root --limit 2 --grid 0.5 --json"));
    let curve = parse(scratch.ok("curve mine/xdog inputs/truth --metrics psnr"));
    assert_near(&row["mean_over_sketches"]["psnr"], curve["hint_auc"]["psnr"].as_f64().unwrap());
}
