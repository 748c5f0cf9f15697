//! `detfill sample`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Stdio;

use serde_json::Value;

use crate::common::{Scratch, repo};

const QUICK: &str = "sample --ratio 0.5 --size 32 --steps 3";

/// The bytes of every result under a folder, by path.
pub fn results(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let paths = walkdir::WalkDir::new(folder).into_iter().flatten().map(|entry| entry.into_path());
    let named = paths.map(|path| (path.strip_prefix(folder).unwrap().to_str().unwrap().replace('\\', "/"), path));
    named.filter(|(name, _)| name.ends_with(".image.png")).map(|(name, path)| (name, fs::read(path).unwrap())).collect()
}

/// A copy of the built-in examples, as `root`.
pub fn copy_examples(scratch: &Scratch) {
    let examples = repo("assets/examples");
    for entry in walkdir::WalkDir::new(&examples).into_iter().flatten().filter(|entry| entry.path().is_file()) {
        let to = scratch.path("root").join(entry.path().strip_prefix(&examples).unwrap());
        detfill::files::write(&to, fs::read(entry.path()).unwrap()).unwrap();
    }
}

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn the_built_in_model_colours_the_built_in_examples() {
    let scratch = Scratch::new();
    let output = scratch.command("sample --ratio 1 --steps 4 --limit 1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("small demonstration model"));
    let run = scratch.path("runs/mini-scribble-area");
    let read = |path: &Path| detfill::data::picture::read_rgb(path).unwrap();
    let result = read(&run.join("xdog/1.00/folder.image.png"));
    let truth = read(&repo("assets/examples/segmentations/originals/folder.image.png"));
    let error =
        result.iter().zip(truth.iter()).map(|(a, b)| f64::from(a.abs_diff(*b))).sum::<f64>() / truth.len() as f64;
    // A white picture is off by 89.
    assert!(result.dimensions() == (128, 128) && error < 25.0, "off by {error}");
    assert!(read(&run.join("contact_sheet.png")).width() > 4 * 128);
    let settings = &json(&run.join("run_manifest.json"))["settings"];
    assert_eq!([&settings["sampler"], &settings["hint"], &settings["precision"]], ["posterior", "scribble", "exact"]);
}

#[test]
fn batches_shards_launchers_and_resuming_change_no_pixel() {
    let scratch = Scratch::new();
    scratch.ok(&format!("{QUICK} --out whole --batch 3"));
    let whole = results(&scratch.path("whole"));
    assert_eq!(whole.len(), 4);

    let shards = (0..3).map(|index| scratch.command(&format!("{QUICK} --out shards --shard {index}/3 --threads 1")));
    let running: Vec<_> =
        shards.map(|mut shard| shard.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()).collect();
    assert!(running.into_iter().all(|mut shard| shard.wait().unwrap().success()));
    assert!(results(&scratch.path("shards")) == whole);
    assert_eq!(json(&scratch.path("shards/run_manifest.json"))["inputs"].as_object().unwrap().len(), 4);

    let mut rank = scratch.command(&format!("{QUICK} --out parts"));
    assert!(rank.envs([("PMI_RANK", "1"), ("PMI_SIZE", "3")]).output().unwrap().status.success());
    assert_eq!(Vec::from_iter(results(&scratch.path("parts")).into_keys()), ["xdog/0.50/glove.image.png"]);
    let rest = scratch.ok(&format!("{QUICK} --out parts --batch 1 --limit 3 --json"));
    assert!(rest.contains(r#""made":2,"kept":1"#), "{rest}");
    scratch.ok(&format!("{QUICK} --out parts --devices cpu,cpu"));
    assert!(results(&scratch.path("parts")) == whole);
}

#[test]
fn a_folder_with_results_refuses_what_would_change_its_pixels() {
    let scratch = Scratch::new();
    copy_examples(&scratch);
    let base = "sample --ratio 0.5 --data root --limit 1 --out out";
    scratch.ok(&format!("{base} --size 32 --steps 3"));
    let before = results(&scratch.path("out"));
    for (flags, named) in [
        ("--size 32 --steps 3 --seed 1", "seed was 1234 and is now 1"),
        ("--size 16 --steps 4", "steps was 3 and is now 4, size was 32 and is now 16"),
        ("--size 32 --steps 3 --order random:1 --hint dot", r#"hint was "scribble" and is now "dot", order was"#),
        ("--size 32 --steps 3 --sampler paper --precision fast", r#""paper", precision was "exact""#),
    ] {
        scratch.refused(&format!("{base} {flags}"), named);
    }
    let mask = |id: &str| scratch.path(&format!("root/hint_from_regions_64_rev/{id}.image_scribble_mask64.png"));
    fs::copy(mask("park"), mask("folder")).unwrap();
    let again = format!("{base} --size 32 --steps 3");
    scratch.refused(&again, "the hints of `folder` changed");

    let manifest = scratch.path("out/run_manifest.json");
    fs::write(&manifest, r#"{"format": 2, "detfill": "9.0.0"}"#).unwrap();
    scratch.refused(&again, "it has format 2");
    fs::remove_file(&manifest).unwrap();
    scratch.refused(&again, "results without a run_manifest.json");
    assert!(results(&scratch.path("out")) == before);
}

#[test]
fn bad_input_is_one_error_before_any_work() {
    let scratch = Scratch::new();
    copy_examples(&scratch);
    fs::remove_file(scratch.path("root/sketch/XDoG/park.png")).unwrap();
    fs::write(scratch.path("test.txt"), "glove\n../../escape\n").unwrap();
    fs::write(scratch.path("file"), "").unwrap();
    for (flags, named) in [
        ("--ratio 10", "10% is written 0.1"),
        ("--ratio -0.1", "between 0 and 1"),
        ("--ratio 0.1 --size 100", "multiple"),
        ("--ratio 0.1 --steps 2", "3 to 1000"),
        ("--ratio 0.1 --shard 2/2", "not a shard"),
        ("--ratio 0.1 --model absent.pth", "absent.pth"),
        ("--ratio 0.1 --data .", "not a data root"),
        ("--ratio 0.1 --data root", "park.png"),
        ("--ratio 0.1 --data root --devices cpu,cpu", "park.png"),
        ("--ratio 0.1 --data root --limit 1 --sketch_type 0", "pysimp"),
        ("--ratio 0.1 --data root --lists .", "line 2"),
        ("--ratio 0.1 --out file/out", "cannot write in file"),
    ] {
        scratch.refused(&format!("sample {flags}"), named);
    }
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_failed_write_keeps_the_finished_pictures() {
    let scratch = Scratch::new();
    scratch.ok(&format!("{QUICK} --out out --limit 1"));
    let before = results(&scratch.path("out"));
    fs::write(scratch.path("out/xdog/1.00"), "in the way").unwrap();
    scratch.refused(&format!("{QUICK} --ratio 1 --out out --limit 1"), "cannot write out/xdog/1.00");
    assert!(results(&scratch.path("out")) == before);
}

#[test]
fn a_config_gives_defaults_that_flags_override() {
    let scratch = Scratch::new();
    copy_examples(&scratch);
    fs::write(scratch.path("root/test.txt"), "\u{feff}park.image.png\r\n").unwrap();
    let data = "data: {dataset_config: {scratch_root: root, hint_type: dot, hint_order: label, image_size: 64}}";
    fs::write(scratch.path("c.yaml"), format!("{data}\nmodel: {{BB: {{params: {{sample_step: 3}}}}}}\n")).unwrap();
    scratch.ok("sample -c c.yaml --resume_model mini --sample_ratio 7.5% --sketch_type 1 --size 16");
    let run = scratch.path("runs/mini-dot-label");
    assert_eq!(Vec::from_iter(results(&run).into_keys()), ["xdog/0.075/park.image.png"]);
    let settings = &json(&run.join("run_manifest.json"))["settings"];
    assert!(settings["sampler"] == "paper" && settings["steps"] == 3 && settings["size"] == 16, "{settings}");
}
