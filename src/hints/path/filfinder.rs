//! The longest paths that FilFinder 1.7 (Koch and Rosolowsky, 2015) finds in a dilated skeleton, made repeatable.
//!
//! FilFinder breaks the ties of its medial axis at random; here raster order breaks them. Where it gives up, on a
//! ring that has neither an end nor a junction, the path here is an arc a quarter of the map's side long.

use super::bitmap::{Bitmap, runs};
use super::branches::Branches;

/// Parts of the medial axis with no more pixels than this are dropped.
const SPECK: usize = 3;
const PRUNING_ROUNDS: usize = 10;
/// How far to look for an empty cell. A dilated skeleton is a few cells thick, but can fill a tiny map.
const DEEPEST: isize = 16;

/// The paths of all parts together. They stay within a map of side `size`, but may leave the region.
pub fn longest_paths(skeleton: &Bitmap, size: usize) -> Bitmap {
    let in_map = |&cell: &usize| matches!(skeleton.point(cell), (y, x) if y < size && x < size);
    let grown = skeleton.cells().flat_map(|cell| skeleton.neighbours(cell).into_iter().chain([cell]));
    let band = skeleton.with(grown.filter(in_map));
    let parts = medial_axis(&band, in_map).parts();
    let paths = parts.into_iter().filter(|part| part.len() > SPECK).map(|part| longest_path(&part, &band, size));
    skeleton.with(paths.flatten())
}

/// Visits the cells from the rim inward, and deletes each that holds nothing together and is not an end.
fn medial_axis(band: &Bitmap, in_map: impl Fn(&usize) -> bool) -> Bitmap {
    // The squared distance to the nearest empty cell of the map.
    let depth = |cell: usize| {
        let mut least = isize::MAX;
        for reach in 1..=DEEPEST {
            if reach * reach >= least {
                break;
            }
            for (down, across) in (-reach..=reach).flat_map(|it| [(-reach, it), (reach, it), (it, -reach), (it, reach)])
            {
                if band.step(cell, down, across).is_some_and(|near| !band[near] && in_map(&near)) {
                    least = least.min(down * down + across * across);
                }
            }
        }
        least
    };
    let mut order: Vec<_> = band.cells().map(|cell| (depth(cell), band.ring(cell).count_zeros(), cell)).collect();
    order.sort_unstable();
    let mut axis = band.clone();
    for (.., cell) in order {
        let ring = axis.ring(cell);
        // Two side neighbours touch each other across the corner between them.
        let bridged = ring | (ring.rotate_left(1) & ring.rotate_right(1) & 0b0101_0101);
        axis[cell] = ring.count_ones() < 2 || runs(bridged) > 1;
    }
    axis
}

/// Prunes one part of the medial axis until nothing changes, and draws its heaviest route.
fn longest_path(part: &[usize], band: &Bitmap, size: usize) -> Vec<usize> {
    // FilFinder reads a branch's brightness one pixel too far up or left when its part touches that border of the
    // map, unless it touches all four.
    let touches = |side: &dyn Fn((usize, usize)) -> bool| part.iter().any(|&cell| side(band.point(cell)));
    let (top, left) = (touches(&|(y, _)| y == 0), touches(&|(_, x)| x == 0));
    let slips = !(top && left && touches(&|(y, _)| y == size - 1) && touches(&|(_, x)| x == size - 1));
    let (down, across) = (-isize::from(top && slips), -isize::from(left && slips));
    let bright = |cell| band.step(cell, down, across).is_some_and(|cell| band[cell]);

    let mut skeleton = band.with(part.iter().copied());
    for round in 1.. {
        let branches = Branches::new(&skeleton, bright);
        let Some(route) = branches.route() else { break };
        let pruned = without_stubs(&branches.pruned(&skeleton, &route));
        if round == PRUNING_ROUNDS || pruned == skeleton || pruned.cells().next().is_none() {
            return branches.draw(&skeleton, &route);
        }
        skeleton = pruned;
    }
    arc(&skeleton, size.div_ceil(4))
}

/// Up to `length` cells of a ring, spreading both ways from its first.
fn arc(ring: &Bitmap, length: usize) -> Vec<usize> {
    let (mut arc, mut visited) = (Vec::from_iter(ring.cells().next()), 0);
    while let Some(&cell) = arc.get(visited).filter(|_| arc.len() < length) {
        let onward: Vec<_> = ring.links(cell).map(|(near, _)| near).filter(|near| !arc.contains(near)).collect();
        arc.extend(onward);
        visited += 1;
    }
    arc.truncate(length);
    arc
}

/// Drops lone cells, and those that only lean on one run of neighbours.
fn without_stubs(skeleton: &Bitmap) -> Bitmap {
    skeleton
        .with(skeleton.cells().filter(|&cell| runs(skeleton.ring(cell)) > 1 || skeleton.ring(cell).count_ones() == 1))
}
