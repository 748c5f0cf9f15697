//! `detfill hints`.

use std::fs;

use detfill::data::picture::{list, read_grey, read_rgb};
use serde_json::Value;

use crate::common::{Scratch, repo};

const FACE: &str = "@tests/fixtures/hints/manga_face.png";
const ALL: &str = "@tests/fixtures/hints/manga_face.png @tests/fixtures/hints/box_128.png \
                   @tests/fixtures/hints/folder_tiny.png";

#[test]
fn the_maps_are_hintaucs() {
    let scratch = Scratch::new();
    for (case, flags) in [
        ("geodesic", ""),
        ("slic", "--segmenter slic"),
        ("quickshift", "--segmenter quickshift"),
        ("dot-mean", "--dot_method mean"),
        ("dot-nearest-mean", "--dot_method nearest_mean"),
        ("size256", "--size 256"),
    ] {
        scratch.ok(&format!("hints {ALL} -o {case} --path_method geodesic {flags}"));
        let expected = list(&repo("tests/fixtures/hints").join(case)).unwrap();
        assert!(expected.len() >= 2);
        for theirs in expected {
            let ours = scratch.path(case).join(theirs.file_name().unwrap());
            assert!(read_rgb(&ours).unwrap() == read_rgb(&theirs).unwrap(), "{} differs", theirs.display());
        }
    }
}

#[test]
fn the_default_scribbles_are_close_to_filfinders() {
    let scratch = Scratch::new();
    scratch.ok(&format!("hints {ALL} -o ."));
    let (mut both, mut either) = (0.0, 0.0);
    for theirs in list(&repo("tests/fixtures/hints/filfinder")).unwrap() {
        let ours = read_grey(&scratch.path(".").join(theirs.file_name().unwrap())).unwrap();
        for (ours, theirs) in ours.iter().zip(read_grey(&theirs).unwrap().iter()) {
            both += f64::from(ours & theirs);
            either += f64::from(ours | theirs);
        }
    }
    assert!(both / either > 0.9, "the pooled IoU is {}", both / either);
}

#[test]
fn each_ratio_has_files_of_its_own() {
    let scratch = Scratch::new();
    let line =
        format!("generate {FACE} -o new/x --ratio 0.07,0.075,0.08 --hint_type dot --tie_break default --preview");
    let report: Value = serde_json::from_str(&scratch.ok(&format!("{line} --path_method geodesic"))).unwrap();
    assert_eq!(report["outputs"]["ratio_7.5"], "new/x_dot_*64_r7.5.png");
    for (name, ratio) in [("7", 0.07), ("7.5", 0.075), ("8", 0.08)] {
        let mask = read_grey(&scratch.path(&format!("new/x_dot_mask64_r{name}.png"))).unwrap();
        let regions = report["n_regions"].as_f64().unwrap();
        assert_eq!(mask.iter().filter(|&&value| value > 0).count(), (regions * ratio) as usize);
    }
    assert_eq!(list(&scratch.path("new")).unwrap().len(), 6 + 3 * 2 + 1);
}

#[test]
fn a_folder_is_finished_despite_a_bad_file_and_its_maps_are_not_taken_for_pictures() {
    let scratch = Scratch::new();
    fs::create_dir_all(scratch.path("in/deep")).unwrap();
    fs::copy(repo(&FACE[1..]), scratch.path("in/deep/a.b.png")).unwrap();
    fs::write(scratch.path("in/bad.jpg"), "no picture").unwrap();
    for _ in 0..2 {
        scratch.refused("hints in --ratio 0.075 --preview", "1 of 2 pictures");
        assert_eq!(list(&scratch.path("in/deep")).unwrap().len(), 1 + 6 + 2 + 1);
    }
    scratch.refused("hints in/deep/a.b.png --region_map in/deep/a.b_region64.png", "is an input");
    fs::copy(repo(&FACE[1..]), scratch.path("in/Bad.png")).unwrap();
    scratch.refused("hints in", "would write the same files");
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let scratch = Scratch::new();
    for (flags, naming) in [
        ("--size 0", "size is 0"),
        ("--sigma NaN", "sigma is NaN"),
        ("--segmenter slic --scale 5", "--scale is no parameter of slic"),
        ("--region_map a.png --sigma 1", "--region_map"),
        ("--ratio 10", "between 0 and 1"),
    ] {
        scratch.refused(&format!("hints {FACE} -o x {flags}"), naming);
    }
}
