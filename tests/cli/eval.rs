//! `eval`, `curve` and `demo`.

use std::fs;

use detfill::data::picture::{read_rgb, write_png};
use detfill::files;
use image::RgbImage;
use serde_json::{Value, json};

use crate::common::{Scratch, repo};

fn json_of(scratch: &Scratch, line: &str) -> Value {
    serde_json::from_str(&scratch.ok(line)).unwrap()
}

fn assert_close(found: &Value, expected: f64, tolerance: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() <= tolerance, "{found} is not {expected}");
}

/// Copies in `truth.png` and `guess.png`, 403 x 300, for which the Python packages' scores are recorded.
fn write_pattern(scratch: &Scratch) {
    for name in ["truth.png", "guess.png"] {
        fs::copy(repo("tests/fixtures/metrics").join(name), scratch.path(name)).unwrap();
    }
}

/// A flat grey picture. Against black, its MAE is `level / 255`.
fn grey(scratch: &Scratch, path: &str, level: u8) {
    write_png(&scratch.path(path), &RgbImage::from_pixel(16, 12, [level; 3].into())).unwrap();
}

/// `hintauc eval guess.png truth.png`, with torchmetrics 1.4.0 and scikit-image 0.24.0.
#[test]
fn the_pixel_metrics_are_hintaucs_on_every_instruction_set() {
    let scratch = Scratch::new();
    write_pattern(&scratch);
    let line = "eval guess.png truth.png --metrics mse psnr mae ssim ms_ssim deltae";
    let scores = json_of(&scratch, line);
    for (metric, expected, tolerance) in [
        ("mse", 0.004848945, 1e-8),
        ("psnr", 23.143527, 1e-5),
        ("mae", 0.05687881, 1e-7),
        ("ssim", 0.9508620, 1e-5),
        ("ms_ssim", 0.9738365, 1e-5),
        ("deltae", 5.692739, 1e-5),
    ] {
        assert_close(&scores[metric], expected, tolerance);
    }
    let portable = scratch.command(line).env("DETFILL_ISA", "portable").output().unwrap().stdout;
    assert_eq!(serde_json::from_slice::<Value>(&portable).unwrap(), scores);
    assert_eq!(json_of(&scratch, "eval truth.png truth.png"), json!({"mse": 0.0, "psnr": 100.0, "ssim": 1.0}));
}

#[test]
fn sizes_that_a_metric_cannot_take_are_refused() {
    let scratch = Scratch::new();
    write_pattern(&scratch);
    grey(&scratch, "small.png", 0);
    scratch.refused("eval small.png truth.png --resize 0", "16 x 12 and its ground truth 403 x 300");
    scratch.refused("eval small.png small.png --resize 0 --metrics ms_ssim", "176");
    scratch.refused("eval small.png small.png --resize 10", "11");
    scratch.refused("eval small.png small.png --resize 100000", "--resize");
    scratch.refused("eval small.png . ", "two pictures or two folders");
    assert_eq!(json_of(&scratch, "eval small.png small.png --resize 1 --metrics mae"), json!({"mae": 0.0}));
}

#[test]
fn folders_are_scored_by_name_and_nothing_is_left_out_in_silence() {
    let scratch = Scratch::new();
    for (path, level) in [("p/1.png", 51), ("p/10.png", 255), ("p/=x.png", 0), ("t/01.png", 0), ("t/10.bmp", 255)] {
        grey(&scratch, path, level);
    }
    for junk in ["p/._1.png", "p/photo.heic"] {
        files::write(&scratch.path(junk), "junk").unwrap();
    }
    scratch.refused("eval p t", "=x.png");
    let output = scratch.command("eval p t --metrics mae --allow-missing").output().unwrap();
    assert_close(&serde_json::from_slice::<Value>(&output.stdout).unwrap()["mae"], 0.1, 1e-6);
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(notes.contains("=x.png") && notes.contains("photo.heic") && !notes.contains("._1"), "{notes}");

    grey(&scratch, "t/=x.png", 255);
    assert_close(&json_of(&scratch, "eval p t --metrics mae --limit 1")["mae"], 0.2, 1e-6);
    scratch.ok("eval p t --metrics mae --resize 0 --per-image s.csv");
    let table = fs::read_to_string(scratch.path("s.csv")).unwrap();
    assert!(table.starts_with("image_name,gt_name,mae\n1.png,01.png,0.2") && table.ends_with("'=x.png,'=x.png,1\n"));
}

fn write_grid(scratch: &Scratch) {
    for name in ["a", "b"] {
        grey(scratch, &format!("t/{name}.png"), 0);
        for (folder, level) in [("0%", 255), ("25%", 51), ("100%", 0)] {
            grey(scratch, &format!("p/{folder}/{name}.png"), level);
        }
    }
}

#[test]
fn curve_integrates_the_folders_and_writes_its_files() {
    let scratch = Scratch::new();
    write_grid(&scratch);
    let report = json_of(&scratch, "curve p t --metrics mae psnr --json r.json --plot c.png --per-image s.csv");
    assert_eq!((&report["alphas"], &report["n_images"]), (&json!([0.0, 0.25, 1.0]), &json!(2)));
    assert_close(&report["per_alpha"]["0.25"]["mae"], 0.2, 1e-6);
    assert_close(&report["hint_auc"]["mae"], 0.25 * 0.6 + 0.75 * 0.1, 1e-6);
    assert_eq!(report["protocol"]["paper_grid"], false);
    let saved: Value = serde_json::from_slice(&fs::read(scratch.path("r.json")).unwrap()).unwrap();
    assert_eq!((&saved["images"], &saved["hint_auc"]), (&json!(["a.png", "b.png"]), &report["hint_auc"]));
    assert!(fs::read_to_string(scratch.path("s.csv")).unwrap().ends_with("1.00,b.png,b.png,0,100\n"));
    assert!(read_rgb(&scratch.path("c.png")).unwrap().pixels().any(|pixel| pixel.0 == [0, 114, 178]));

    fs::remove_file(scratch.path("p/25%/a.png")).unwrap();
    scratch.refused("curve p t --metrics mae", "a.png");
    assert_eq!(json_of(&scratch, "curve p t --metrics mae --allow-missing")["n_images"], 1);
}

#[test]
fn curve_follows_a_manifest() {
    let scratch = Scratch::new();
    write_grid(&scratch);
    grey(&scratch, "t/white.jpg", 255);
    let mut manifest = json!({
        "dirs": {"0%": 0.0, "25%": 0.5, "100%": 1.0}, "names": ["a.png"],
        "sources": {"a.png": "white.jpg"}, "oracle": true
    });
    let write = |manifest: &Value| files::write_json(&scratch.path("p/manifest.json"), manifest).unwrap();
    write(&manifest);
    let report = json_of(&scratch, "curve p t --metrics mae");
    assert_close(&report["per_alpha"]["0.5"]["mae"], 0.8, 1e-6);
    assert_eq!(
        (&report["protocol"]["pairing"], &report["protocol"]["run"]["oracle"]),
        (&json!("manifest"), &json!(true))
    );
    assert_eq!(json_of(&scratch, "curve p t --metrics mae --ignore-manifest --allow-missing")["n_images"], 2);

    grey(&scratch, "p/0.75/a.png", 0);
    scratch.refused("curve p t --metrics mae", "does not list the ratio folders 0.75");
    manifest["protocol"] = json!("hint-auc/v2");
    write(&manifest);
    scratch.refused("curve p t --metrics mae", "hint-auc/v2");
}

#[test]
fn demo_reports_what_curve_makes_of_its_pictures_and_marks_the_oracle() {
    let scratch = Scratch::new();
    let result = json_of(&scratch, "demo --out d --json");
    for (folder, report, is_oracle) in [("pred", &result, false), ("oracle", &result["oracle"], true)] {
        let curve = json_of(&scratch, &format!("curve d/{folder} d/gt --metrics mse psnr ssim"));
        assert_eq!((&curve["hint_auc"], &report["protocol"]["oracle"]), (&report["hint_auc"], &json!(is_oracle)));
        let psnr = |ratio: &str| report["per_alpha"][ratio]["psnr"].as_f64().unwrap();
        assert!(psnr("1.0") > psnr("0.0") + 2.0, "hints should help the {folder}: {report}");
    }
    scratch.refused("demo --out d", "not an empty folder");
}

#[test]
fn set_metrics_want_two_folders_and_say_where_their_weights_go() {
    let scratch = Scratch::new();
    write_grid(&scratch);
    scratch.refused("eval t/a.png t/b.png --set_metrics fid", "two folders");
    scratch.refused("eval t t --set_metrics", "cache/downloads/weights-inception-2015-12-05-6726825d.pth");
    scratch.refused("eval t t --metrics kid", "--set_metrics kid");
}
