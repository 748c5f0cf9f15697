//! The longest of a skeleton's shortest paths, with hintauc's rule for every tie.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Bitmap;

/// Distances this close count as equal.
const TIE: f64 = 1e-12;

/// For each pixel of one connected part, its linked pixels and their distances.
type Links = Vec<Vec<(usize, f64)>>;

pub fn longest_path(skeleton: &Bitmap) -> Bitmap {
    // The length is compared exactly: sums from opposite ends may differ in the last bit, and that picks the winner.
    let (mut length, mut start, mut path) = (-1.0, 0, Vec::new());
    for part in skeleton.parts() {
        let number = |(cell, length)| (part.partition_point(|&other| other < cell), length);
        let links: Links = part.iter().map(|&cell| skeleton.links(cell).map(number).collect()).collect();
        let has_cycle = links.iter().map(Vec::len).sum::<usize>() >= 2 * part.len();

        // Each source has a floor and a ceiling on its farthest distance, which every search tightens. Searching from
        // the rim and the centre in turn soon rules out most of them (Takes and Kosters, 2011).
        let sources = (0..part.len()).filter(|&pixel| has_cycle || links[pixel].len() <= 1);
        let mut sources: Vec<_> = sources.map(|pixel| (pixel, 0.0, f64::MAX)).collect();
        for from_rim in [true, false].into_iter().cycle() {
            let promise = |&(_, floor, ceiling): &(usize, f64, f64)| if from_rim { ceiling } else { -floor };
            let next = (0..sources.len()).max_by(|&a, &b| promise(&sources[a]).total_cmp(&promise(&sources[b])));
            let Some((source, ..)) = next.map(|at| sources.swap_remove(at)) else { break };
            let (distances, parents) = search(&links, source);
            let far =
                (0..part.len()).fold(source, |far, it| if distances[it] > distances[far] + TIE { it } else { far });
            if (distances[far], Reverse(part[source])) > (length, Reverse(start)) {
                (length, start) = (distances[far], part[source]);
                let chain = std::iter::successors(Some(far), |&pixel| (pixel != source).then(|| parents[pixel]));
                path = chain.map(|pixel| part[pixel]).collect();
            }
            sources.retain_mut(|(pixel, floor, ceiling)| {
                *floor = distances[*pixel].max(distances[far] - distances[*pixel]).max(*floor);
                *ceiling = ceiling.min(distances[far] + distances[*pixel]);
                *ceiling > length - 1e-6
            });
        }
    }
    skeleton.with(path)
}

/// Dijkstra's distances and parents. Of two equally good parents the earlier pixel wins.
fn search(links: &Links, source: usize) -> (Vec<f64>, Vec<usize>) {
    let (mut distances, mut parents) = (vec![f64::MAX; links.len()], vec![0; links.len()]);
    distances[source] = 0.0;
    // Floats that are not negative sort as their bits do.
    let mut queue = BinaryHeap::from([Reverse((0, source))]);
    while let Some(Reverse((bits, pixel))) = queue.pop() {
        if bits > distances[pixel].to_bits() {
            continue;
        }
        for &(near, length) in &links[pixel] {
            let offer = f64::from_bits(bits) + length;
            if offer < distances[near] - TIE || ((offer - distances[near]).abs() <= TIE && parents[near] > pixel) {
                (distances[near], parents[near]) = (offer, pixel);
                queue.push(Reverse((offer.to_bits(), near)));
            }
        }
    }
    (distances, parents)
}
