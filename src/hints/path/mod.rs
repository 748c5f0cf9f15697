//! From a region to its scribble and its dot: thinning, the longest path of the skeleton, and one pixel of that path.

mod bitmap;
mod branches;
mod filfinder;
mod geodesic;
mod routes;
mod thin;

use bitmap::Bitmap;

/// A row and a column.
pub type Point = (usize, usize);

/// How a region's longest path is found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PathMethod {
    /// FilFinder's steps with a fixed rule for each tie; the released models were trained on such scribbles
    #[default]
    Filfinder,
    /// The longest shortest path of the skeleton; the same pixels as hintauc's
    Geodesic,
}

/// Where a region's dot goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum DotMethod {
    /// The scribble pixel nearest to all the others, as in the paper's stored maps
    #[default]
    Medoid,
    /// The mean of the path, which may lie outside the region
    Mean,
    /// The scribble pixel nearest to the mean of the path
    NearestMean,
}

/// The scribble and the dot of the region made of `points`, in a map of side `size`.
pub fn marks(points: &[Point], size: usize, path: PathMethod, dot: DotMethod) -> (Vec<Point>, Option<Point>) {
    let region = Bitmap::around(points);
    let skeleton = thin::thin(region.clone());
    let path = match path {
        PathMethod::Filfinder => filfinder::longest_paths(&skeleton, size),
        PathMethod::Geodesic => geodesic::longest_path(&skeleton),
    };
    let scribble: Vec<Point> = path.cells().filter(|&cell| region[cell]).map(|cell| path.point(cell)).collect();
    let path: Vec<Point> = path.cells().map(|cell| path.point(cell)).collect();

    let (rows, columns) = path.iter().fold((0, 0), |(rows, columns), (y, x)| (rows + y, columns + x));
    let dot = match dot {
        DotMethod::Medoid if points.len() == 1 => return (points.to_vec(), Some(points[0])),
        DotMethod::Medoid => medoid(&scribble),
        DotMethod::Mean => rows.checked_div(path.len()).zip(columns.checked_div(path.len())),
        DotMethod::NearestMean => {
            let off = |at: usize, sum: usize| at as f64 - sum as f64 / path.len() as f64;
            let distance = |&(y, x): &Point| off(y, rows) * off(y, rows) + off(x, columns) * off(x, columns);
            let candidates = if scribble.is_empty() { &path } else { &scribble };
            candidates.iter().copied().min_by(|a, b| distance(a).total_cmp(&distance(b)))
        }
    };
    (scribble, dot)
}

/// The first point with the least summed city-block distance to the others.
fn medoid(points: &[Point]) -> Option<Point> {
    let spread = |&(y, x): &Point| points.iter().map(|&(v, u)| y.abs_diff(v) + x.abs_diff(u)).sum::<usize>();
    points.iter().copied().min_by_key(spread)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn square(keep: impl Fn(usize, usize) -> bool) -> Vec<Point> {
        (0..64 * 64).map(|pixel| (pixel / 64, pixel % 64)).filter(|&(y, x)| keep(y, x)).collect()
    }

    #[test]
    fn thinning_keeps_what_scikit_image_keeps() {
        let thinned = |points: &[Point]| {
            let skeleton = thin::thin(Bitmap::around(points));
            skeleton.cells().map(|cell| skeleton.point(cell)).collect::<Vec<_>>()
        };
        assert_eq!(thinned(&[(5, 7)]), [(5, 7)]);
        assert_eq!(thinned(&square(|y, x| y < 2 && x < 2)), [(0, 0), (0, 1)]);
        assert_eq!(thinned(&square(|_, _| true)).len(), 3);
    }

    #[test]
    fn a_ring_gets_a_hint() {
        let ring = square(|y, x| (18 * 18..22 * 22).contains(&(y.abs_diff(32).pow(2) + x.abs_diff(32).pow(2))));
        for (method, length) in [(PathMethod::Filfinder, 16..17), (PathMethod::Geodesic, 50..80)] {
            let (scribble, dot) = marks(&ring, 64, method, DotMethod::Medoid);
            assert!(length.contains(&scribble.len()), "{method:?} drew {} pixels", scribble.len());
            assert!(scribble.contains(&dot.unwrap()));
        }
    }
}
