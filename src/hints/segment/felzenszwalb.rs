//! Felzenszwalb and Huttenlocher, "Efficient graph-based image segmentation", 2004.
//!
//! The method walks the edges between neighbouring pixels from cheap to dear, twice. Sorting them is most of its cost,
//! yet most edges change nothing when their turn comes. So the edges are only dealt into bands of cost, and a band is
//! rid of those that can no longer matter before it is sorted. The result is that of one stable sort.

use image::RgbImage;
use rayon::prelude::*;

use super::filters::{Colour, Gaussian, squared_distance, unit};

/// The parameters of graph-based segmentation. The defaults are the paper's.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Felzenszwalb {
    /// Higher values give larger segments.
    pub scale: f64,
    /// The width of the blur that comes first.
    pub sigma: f64,
    /// Smaller segments are joined to a neighbour.
    pub min_size: u32,
}

impl Default for Felzenszwalb {
    fn default() -> Self {
        Self { scale: 100.0, sigma: 0.5, min_size: 100 }
    }
}

impl Felzenszwalb {
    pub(super) fn segment(&self, picture: &RgbImage) -> Vec<u32> {
        let graph = Graph::new(picture, self.sigma);
        let mut sets = Sets::new(graph.colours.len(), self.scale / 255.0);
        let mut bands = graph.bands(|a, b| sets.unite(a, b, 0.0));
        let mut live = Vec::new();

        // A set that refuses one edge refuses all dearer ones, so it keeps its size until the second walk.
        for (band, edges) in bands.iter_mut().enumerate() {
            let (floor, mut kept) = (band_floor(band), Vec::new());
            live.clear();
            sets.walk(&graph, edges, |sets, edge, a, b| {
                if floor < sets.limit(a, b) {
                    live.push(edge);
                }
                if sets.smaller(a, b) < self.min_size {
                    kept.push(edge);
                }
            });
            *edges = kept;
            sets.walk(&graph, &graph.sort(&live), |sets, turn, a, b| {
                let cost = f64::from_bits((turn >> 32) as u64);
                if cost < sets.limit(a, b) {
                    sets.unite(a, b, cost);
                }
            });
        }
        for edges in bands {
            live.clear();
            sets.walk(&graph, &edges, |sets, edge, a, b| {
                if sets.smaller(a, b) < self.min_size {
                    live.push(edge);
                }
            });
            sets.walk(&graph, &graph.sort(&live), |sets, _, a, b| {
                if sets.smaller(a, b) < self.min_size {
                    sets.unite(a, b, 0.0);
                }
            });
        }
        drop(graph);
        sets.labels()
    }
}

/// Costs are banded by their exponent and first four bits: sixteen bands an octave, up to 2.
const BAND_SHIFT: u32 = 48;
const BANDS: usize = 254;
const BAND_BASE: u64 = (2f64.to_bits() >> BAND_SHIFT) - BANDS as u64;
/// In place of a band: an edge that costs nothing, and one that is absent or can be left out.
const FREE: u8 = 254;
const SKIP: u8 = 255;

fn band(cost: f64) -> u8 {
    if cost == 0.0 { FREE } else { (cost.to_bits() >> BAND_SHIFT).saturating_sub(BAND_BASE) as u8 }
}

/// No edge of the band costs less.
fn band_floor(band: usize) -> f64 {
    if band == 0 { 0.0 } else { f64::from_bits((BAND_BASE + band as u64) << BAND_SHIFT) }
}

/// The blurred picture. An edge is its direction in the top two bits and the top left pixel of its 2 x 2 cell in the
/// rest, so edges compare in the order that breaks ties: all going right, all going down, then the two diagonals.
struct Graph {
    colours: Vec<Colour>,
    width: usize,
    /// Where each direction's ends lie from the cell's top left pixel.
    offsets: [(u32, u32); 4],
}

impl Graph {
    fn new(picture: &RgbImage, sigma: f64) -> Self {
        let width = picture.width();
        let mut colours = Gaussian::new(sigma).blur(picture, width as usize, unit);
        // Squares are added from blue to red.
        colours.iter_mut().for_each(|colour| colour.reverse());
        Self { colours, width: width as usize, offsets: [(0, 1), (0, width), (0, width + 1), (1, width)] }
    }

    fn ends(&self, edge: u32) -> (u32, u32) {
        let (cell, (a, b)) = (edge & (u32::MAX >> 2), self.offsets[(edge >> 30) as usize]);
        (cell + a, cell + b)
    }

    fn cost(&self, edge: u32) -> f64 {
        let (a, b) = self.ends(edge);
        squared_distance(&self.colours[a as usize], &self.colours[b as usize]).sqrt()
    }

    /// The edges in the order of the walk, each with its cost's bits above it.
    fn sort(&self, edges: &[u32]) -> Vec<u128> {
        let turn = |&edge: &u32| u128::from(self.cost(edge).to_bits()) << 32 | u128::from(edge);
        let mut turns: Vec<_> = edges.par_iter().with_min_len(1 << 14).map(turn).collect();
        if turns.len() < 1 << 15 {
            turns.sort_unstable()
        } else {
            turns.par_sort_unstable()
        }
        turns
    }

    /// The bands of the four edges of each cell in a row. Equal pixels are joined before all else, so an edge is left
    /// out where an earlier one runs between pixels equal to its ends. That spares flat colour three edges in four.
    fn band_row(&self, y: usize, out: &mut [[u8; 4]]) {
        let row = &self.colours[y * self.width..][..self.width];
        let below = self.colours.get((y + 1) * self.width..(y + 2) * self.width);
        let between = |a, b| band(squared_distance(a, b).sqrt());
        out.iter_mut().zip(row.windows(2)).for_each(|(out, pair)| out[0] = between(&pair[0], &pair[1]));
        let Some(below) = below else { return };
        let mut left = between(&row[0], &below[0]);
        out[0][1] = left;
        for x in 1..self.width {
            let (top, bottom) = (out[x - 1][0] == FREE, below[x - 1] == below[x]);
            if top && bottom {
                continue;
            }
            let right = between(&row[x], &below[x]);
            out[x][1] = right;
            if !(top || bottom || left == FREE || right == FREE) {
                out[x - 1][2] = between(&row[x - 1], &below[x]);
                out[x - 1][3] = between(&row[x], &below[x - 1]);
            }
            left = right;
        }
    }

    /// The edges by band. Those that cost nothing go to `free` instead, since their order cannot matter.
    fn bands(&self, mut free: impl FnMut(u32, u32)) -> Vec<Vec<u32>> {
        let mut cells = vec![[SKIP; 4]; self.colours.len()];
        cells.par_chunks_mut(self.width).enumerate().for_each(|(y, out)| self.band_row(y, out));
        let mut counts = [0; 256];
        cells.as_flattened().iter().filter(|&&band| band < FREE).for_each(|&band| counts[usize::from(band)] += 1);
        let mut bands: Vec<_> = counts[..BANDS].iter().map(|&count| Vec::with_capacity(count)).collect();
        for (cell, edges) in (0u32..).zip(cells) {
            for (direction, band) in (0u32..).zip(edges) {
                let edge = direction << 30 | cell;
                match band {
                    SKIP => {}
                    FREE => {
                        let (a, b) = self.ends(edge);
                        free(a, b);
                    }
                    _ => bands[usize::from(band)].push(edge),
                }
            }
        }
        bands
    }
}

/// Disjoint sets of pixels.
struct Sets {
    parents: Vec<u32>,
    /// For a root: its set's size, and the cost from which it refuses edges, which scikit-image rounds to f32.
    roots: Vec<(u32, f32)>,
    scale: f64,
}

impl Sets {
    fn new(pixels: usize, scale: f64) -> Self {
        Self { parents: (0..pixels as u32).collect(), roots: vec![(1, scale as f32); pixels], scale }
    }

    fn root(&mut self, pixel: u32) -> u32 {
        let mut above = self.parents[pixel as usize];
        while self.parents[above as usize] != above {
            let next = self.parents[above as usize];
            self.parents[above as usize] = self.parents[next as usize];
            above = self.parents[next as usize];
            self.parents[pixel as usize] = above;
        }
        above
    }

    /// The roots of two pixels, if they differ.
    fn apart(&mut self, (a, b): (u32, u32)) -> Option<(u32, u32)> {
        Some((self.root(a), self.root(b))).filter(|(a, b)| a != b)
    }

    /// Calls `visit` with each edge, in order, that runs between two sets, and with their roots.
    ///
    /// Most edges run within one set. A loop without branches sifts those out of each batch first, and its reads, which
    /// overlap, bring the rest into the cache.
    fn walk<T: Copy + Into<u128>>(
        &mut self,
        graph: &Graph,
        edges: &[T],
        mut visit: impl FnMut(&mut Self, T, u32, u32),
    ) {
        const BATCH: usize = 256;
        for batch in edges.chunks(BATCH) {
            let (mut sifted, mut count) = ([batch[0]; BATCH], 0);
            for &edge in batch {
                let (a, b) = graph.ends(edge.into() as u32);
                let [above_a, above_b] = [a, b].map(|pixel| self.parents[self.parents[pixel as usize] as usize]);
                (self.parents[a as usize], self.parents[b as usize]) = (above_a, above_b);
                sifted[count] = edge;
                count += usize::from(above_a != above_b);
            }
            for &edge in &sifted[..count] {
                if let Some((a, b)) = self.apart(graph.ends(edge.into() as u32)) {
                    visit(self, edge, a, b);
                }
            }
        }
    }

    fn limit(&self, a: u32, b: u32) -> f64 {
        self.roots[a as usize].1.min(self.roots[b as usize].1).into()
    }

    fn smaller(&self, a: u32, b: u32) -> u32 {
        self.roots[a as usize].0.min(self.roots[b as usize].0)
    }

    fn unite(&mut self, a: u32, b: u32, cost: f64) {
        let Some((a, b)) = self.apart((a, b)) else { return };
        let (size_a, size_b) = (self.roots[a as usize].0, self.roots[b as usize].0);
        let (kept, joined, size) = if size_a < size_b { (b, a, size_a + size_b) } else { (a, b, size_a + size_b) };
        self.parents[joined as usize] = kept;
        self.roots[kept as usize] = (size, (cost + self.scale / f64::from(size)) as f32);
    }

    /// Numbers the sets by their first pixels.
    fn labels(mut self) -> Vec<u32> {
        let pixels = self.parents.len();
        let (mut numbers, mut count) = (vec![0u32; pixels], 0);
        let number = |pixel| {
            let number = &mut numbers[self.root(pixel) as usize];
            if *number == 0 {
                count += 1;
                *number = count;
            }
            *number - 1
        };
        (0..pixels as u32).map(number).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::hints::tests::{pictures, seeded};

    /// The method as published: every edge, one stable sort, two walks.
    fn plain(it: &Felzenszwalb, picture: &RgbImage) -> Vec<u32> {
        let (graph, (width, height)) = (Graph::new(picture, it.sigma), picture.dimensions());
        let mut edges = Vec::new();
        for (direction, (across, down)) in (0u32..).zip([(1, 0), (0, 1), (1, 1), (1, 1)]) {
            edges.extend(
                (0..height - down).flat_map(|y| (0..width - across).map(move |x| direction << 30 | (y * width + x))),
            );
        }
        edges.sort_by(|&a, &b| graph.cost(a).total_cmp(&graph.cost(b)));
        let mut sets = Sets::new(graph.colours.len(), it.scale / 255.0);
        for second in [false, true] {
            for &edge in &edges {
                if let Some((a, b)) = sets.apart(graph.ends(edge))
                    && if second { sets.smaller(a, b) < it.min_size } else { graph.cost(edge) < sets.limit(a, b) }
                {
                    sets.unite(a, b, graph.cost(edge));
                }
            }
        }
        sets.labels()
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn bands_give_the_segments_of_one_stable_sort(
            picture in pictures(),
            scale in prop::sample::select(vec![0.001, 5.0, 100.0, 3000.0]),
            sigma in prop::sample::select(vec![0.0, 0.5, 2.0]),
            min_size in 0..40u32,
        ) {
            let it = Felzenszwalb { scale, sigma, min_size };
            prop_assert_eq!(it.segment(&picture), plain(&it, &picture));
        }
    }
}
