//! Properties that hold for any picture.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::data::Regions;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Overlapping boxes, flat, shaded or speckled, on pictures down to one pixel wide or high.
pub fn pictures() -> impl Strategy<Value = RgbImage> {
    let side = || prop_oneof![1 => Just(1u32), 5 => 2..48u32];
    let boxes = prop::collection::vec((any::<[u8; 3]>(), [0..48u32, 0..48, 1..40, 1..40], 0..3u32), 0..12);
    (side(), side(), boxes).prop_map(|(width, height, boxes)| {
        RgbImage::from_fn(width, height, |x, y| {
            let inside = |[left, top, wide, high]: [u32; 4]| x.wrapping_sub(left) < wide && y.wrapping_sub(top) < high;
            boxes.iter().find(|it| inside(it.1)).map_or(Rgb([255; 3]), |&(colour, _, texture)| {
                let change = [0, x, (x * 7919 + y * y * 104_729) % 61][texture as usize];
                Rgb(colour.map(|value| value.saturating_add(change as u8)))
            })
        })
    })
}

fn options() -> impl Strategy<Value = Options> {
    let segmenters = vec![
        Segmenter::default(),
        Segmenter::Felzenszwalb(Felzenszwalb { min_size: 3, ..Felzenszwalb::default() }),
        Segmenter::Slic(Slic { n_segments: 20, ..Slic::default() }),
        Segmenter::Slic(Slic::default()),
        Segmenter::Quickshift(Quickshift::default()),
    ];
    let paths = vec![PathMethod::Filfinder, PathMethod::Geodesic];
    (prop::sample::select(vec![1, 2, 5, 31, 64]), prop::sample::select(segmenters), prop::sample::select(paths))
        .prop_map(|(size, segmenter, path_method)| Options { size, segmenter, path_method, ..Options::default() })
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn a_scribbled_region_has_one_dot_on_its_scribble(picture in pictures(), options in options()) {
        let hints = Hints::generate(&picture, &options).unwrap();
        let regions = Regions::new(&hints.regions);
        prop_assert_eq!(regions.count(), hints.count);
        prop_assert!(hints.dots.iter().zip(hints.scribbles.iter()).all(|(dot, scribble)| dot <= scribble));
        let mut hintless = 0;
        for region in 0..hints.count {
            let within = |mask: &GrayImage| regions.cover(&[region]).zip(mask.iter()).filter(|it| it.0 && *it.1 > 0).count();
            prop_assert_eq!(within(&hints.dots), within(&hints.scribbles).min(1));
            hintless += 1 - within(&hints.dots);
        }
        prop_assert_eq!(hintless, hints.hintless);
        prop_assert!(hintless == 0 || options.path_method == PathMethod::Filfinder);
    }

    #[test]
    fn hints_are_nested_as_the_ratio_grows(picture in pictures(), options in options()) {
        let hints = Hints::generate(&picture, &options).unwrap();
        for hint in [Hint::Scribble, Hint::Dot] {
            let masks = Ratio::PAPER_GRID.map(|ratio| hints.at_ratio(ratio, hint, options.size).0);
            prop_assert!(masks.windows(2).all(|pair| pair[0].iter().zip(pair[1].iter()).all(|(few, more)| few <= more)));
            prop_assert!(masks[0].iter().all(|&value| value == 0));
            prop_assert_eq!(&masks[7], hints.mask(hint));
        }
    }

    #[test]
    fn the_thread_count_changes_nothing(picture in pictures(), options in options()) {
        let [one, three] = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| Hints::generate(&picture, &options).unwrap())
        });
        prop_assert_eq!(one, three);
    }
}

#[test]
fn a_supplied_map_keeps_its_colours_unless_two_have_one_label() {
    let regions = |left: [u8; 3], right: [u8; 3]| {
        let map = RgbImage::from_fn(2, 1, |x, _| Rgb(if x == 0 { left } else { right }));
        let regions = Hints::with_regions(&map, &map, &Options::default()).unwrap().regions;
        [regions[(0, 0)].0, regions[(63, 0)].0]
    };
    assert_eq!(regions([255, 0, 0], [0, 2, 0]), [[255, 0, 0], [0, 2, 0]]);
    assert_eq!(regions([255, 0, 0], [0, 1, 0]), [[0, 0, 0], [148, 96, 15]]);
}
