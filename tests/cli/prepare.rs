//! `detfill prepare`.

use std::fs;

use detfill::data::picture::{read_grey, write_png};
use detfill::data::{Domain, Hint, Item, Root, Source, Split};
use image::{GrayImage, Rgb, RgbImage};

use crate::common::Scratch;

/// Writes a picture that differs for each `number`.
fn picture(scratch: &Scratch, name: &str, number: u8) {
    let picture = RgbImage::from_fn(40, 30, |x, _| if x < 20 { Rgb([200, number, 0]) } else { Rgb([255; 3]) });
    write_png(&scratch.path(name), &picture).unwrap();
}

/// The ids of a split, once all their files have been checked.
fn ids(scratch: &Scratch, folder: &str, split: Split) -> Vec<String> {
    let root = Root::open(&scratch.path(folder), Domain::Illust, None).unwrap();
    let items = root.items(split).unwrap();
    for hint in [Hint::Scribble, Hint::Dot] {
        root.check(&items, &root.sources().unwrap(), hint).unwrap();
    }
    items.iter().map(|item| item.id().to_owned()).collect()
}

#[test]
fn every_file_is_prepared_or_counted_and_none_overwrites_another() {
    let scratch = Scratch::new();
    for (name, number) in [("in/a.png", 1), ("in/x/A.png", 2), ("in/x/copy.png", 1), ("in/x/ b,c.image.png", 3)] {
        picture(&scratch, name, number);
    }
    write_png(&scratch.path("in/grey.png"), &GrayImage::new(9, 9)).unwrap();
    fs::write(scratch.path("in/bad.png"), "no picture").unwrap();
    // The root lies among the pictures, and must not be taken for more of them.
    for counts in ["3 prepared, 0 already there", "0 prepared, 3 already there"] {
        let output = scratch.command("prepare in in/root --size 32").output().unwrap();
        let summary = String::from_utf8(output.stdout).unwrap();
        assert!(summary.contains(counts) && summary.contains("1 unreadable, 1 grey, 1 duplicate"), "{summary}");
        assert!(output.status.code() == Some(1) && String::from_utf8(output.stderr).unwrap().contains("bad.png"));
    }
    let ids = ids(&scratch, "in/root", Split::Test);
    assert!(ids[0].starts_with("A-") && ids[1..] == ["a", "b_c"], "{ids:?}");
}

#[test]
fn a_lost_file_is_made_again_as_it_was() {
    let scratch = Scratch::new();
    picture(&scratch, "in/a.png", 1);
    scratch.ok("prepare in root --size 32");
    for lost in ["sketch/XDoG/a.png", "hint_from_regions_64_rev/a.image_dot_col64.png"] {
        let path = scratch.path("root").join(lost);
        let before = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert!(scratch.ok("prepare in root --size 32").starts_with("1 prepared"));
        assert_eq!(fs::read(&path).unwrap(), before);
    }
}

#[test]
fn added_pictures_move_none_between_the_splits() {
    let scratch = Scratch::new();
    let lists = || [Split::Train, Split::Valid, Split::Test].map(|split| ids(&scratch, "root", split));
    (0..10).for_each(|number| picture(&scratch, &format!("first/{number}.png"), number));
    scratch.ok("prepare first root --size 16 --split 80,10,10");
    let before = lists();
    (0..10).for_each(|number| picture(&scratch, &format!("second/{number}.png"), 10 + number));
    scratch.ok("prepare second root --size 16");
    assert_eq!(lists().map(|list| list.len()), [16, 2, 2]);
    assert!(lists().iter().zip(&before).all(|(now, before)| now.starts_with(before)));
    scratch.refused("prepare second root --size 16 --split 1,1,1", "split 80,10,10, not 1,1,1");
}

#[test]
fn line_art_is_brought_in_by_name() {
    let scratch = Scratch::new();
    picture(&scratch, "in/x/a.png", 1);
    picture(&scratch, "in/b.png", 2);
    write_png(&scratch.path("lines/x/a.jpg"), &GrayImage::from_pixel(5, 5, [77].into())).unwrap();
    scratch.refused("prepare in root --size 16 --line-art pysimp=lines", "1 of the files");
    assert_eq!(ids(&scratch, "root", Split::Train), ["a"]);
    let path =
        Root::flat(&scratch.path("root"), Domain::Illust).line_art_path(&Item::new("a").unwrap(), Source::Pysimp);
    assert_eq!(read_grey(&path).unwrap(), GrayImage::from_pixel(16, 16, [77].into()));
}

#[test]
fn a_folder_of_other_work_is_left_alone() {
    let scratch = Scratch::new();
    picture(&scratch, "in/a.png", 1);
    picture(&scratch, "theirs/a.png", 2);
    scratch.refused("prepare in theirs", "did not write");
    scratch.ok("prepare in root --size 16");
    scratch.refused("prepare in root --size 32", "size 16, not 32");
    fs::write(scratch.path("root/prepare.json"), r#"{"format": 2}"#).unwrap();
    scratch.refused("prepare in root --size 16", "newer detfill");
}
