//! A skeleton as FilFinder sees it: junctions, the branches between them, and the graph that they form.

use std::collections::BTreeMap;

use super::bitmap::{Bitmap, runs};
use super::routes::Graph;

/// Dead ends and spare parallel branches shorter than this are pruned.
const SHORT: f64 = 3.0;

struct Branch {
    cells: Vec<usize>,
    length: f64,
}

/// The graph's nodes are the branches that have a free end, then the junctions. Its edges are branches.
pub struct Branches {
    branches: Vec<Branch>,
    junctions: Vec<Vec<usize>>,
    graph: Graph,
    /// The branch that joins each pair of nodes, the lower node first.
    edges: BTreeMap<(usize, usize), usize>,
    /// Branches left out of the graph because a lighter one joins the same junctions.
    spare: Vec<usize>,
}

impl Branches {
    /// `bright` tells the cells that add to a branch's brightness, which is half of its weight.
    pub fn new(skeleton: &Bitmap, bright: impl Fn(usize) -> bool) -> Self {
        let (ends, joints) = classify(skeleton);
        // Ends that touch are a branch each.
        let crowded = ends.with(ends.cells().filter(|&cell| ends.ring(cell) != 0));
        let mut parts = skeleton.with(skeleton.cells().filter(|&cell| !joints[cell] && !crowded[cell])).parts();
        parts.extend(crowded.cells().map(|cell| vec![cell]));
        let owners: BTreeMap<usize, usize> = parts
            .iter()
            .enumerate()
            .flat_map(|(branch, cells)| cells.iter().map(move |&cell| (cell, branch)))
            .collect();

        let mut alone = skeleton.with([]);
        let mut measure = |cells: Vec<usize>| {
            cells.iter().for_each(|&cell| alone[cell] = true);
            let twice: f64 = cells.iter().flat_map(|&cell| alone.links(cell)).map(|(_, length)| length).sum();
            cells.iter().for_each(|&cell| alone[cell] = false);
            Branch { cells, length: twice.max(1.0) / 2.0 }
        };
        let branches: Vec<Branch> = parts.into_iter().map(&mut measure).collect();
        let brightness =
            |it: &Branch| it.cells.iter().filter(|&&cell| bright(cell)).count() as f64 / it.cells.len() as f64;
        let length: f64 = branches.iter().map(|it| it.length).sum();
        let light = branches.iter().map(brightness).sum::<f64>().max(f64::MIN_POSITIVE);
        let weights: Vec<f64> =
            branches.iter().map(|it| 0.5 * (it.length / length) + 0.5 * (brightness(it) / light)).collect();

        // The nodes that each branch touches.
        let (mut touched, mut tips) = (vec![Vec::new(); branches.len()], 0);
        for end in ends.cells() {
            if touched[owners[&end]].is_empty() {
                touched[owners[&end]].push(tips);
                tips += 1;
            }
        }
        let junctions = joints.parts();
        for (node, cells) in (tips..).zip(&junctions) {
            for &branch in cells.iter().flat_map(|&cell| joints.neighbours(cell)).filter_map(|near| owners.get(&near)) {
                if touched[branch].last() != Some(&node) {
                    touched[branch].push(node);
                }
            }
        }
        let (mut edges, mut spare) = (BTreeMap::new(), Vec::new());
        for (branch, nodes) in touched.iter().enumerate() {
            for pair in (0..nodes.len()).flat_map(|b| (0..b).map(move |a| (nodes[a], nodes[b]))) {
                let held = edges.entry(pair).or_insert(branch);
                if *held != branch {
                    spare.push(if weights[branch] < weights[*held] { std::mem::replace(held, branch) } else { branch });
                }
            }
        }
        let graph = Graph::new(tips + junctions.len(), edges.iter().map(|(&pair, &branch)| (pair, weights[branch])));
        Self { branches, junctions, graph, edges, spare }
    }

    /// The nodes along the longest path. A ring has none.
    pub fn route(&self) -> Option<Vec<usize>> {
        self.graph.longest_route()
    }

    /// The skeleton without its short dead ends off the route, and its short spare branches.
    pub fn pruned(&self, skeleton: &Bitmap, route: &[usize]) -> Bitmap {
        let dead_end = |node| self.graph.degree(node) == 1 && !route.contains(&node);
        let dead_ends = self.edges.iter().filter(|&(&(a, b), _)| dead_end(a) || dead_end(b)).map(|(_, branch)| branch);
        let mut pruned = skeleton.clone();
        for branch in dead_ends.chain(&self.spare).map(|&branch| &self.branches[branch]).filter(|it| it.length < SHORT)
        {
            branch.cells.iter().for_each(|&cell| pruned[cell] = false);
        }
        pruned
    }

    /// The cells of the route's branches, and as few of its junctions' as keep them connected.
    pub fn draw(&self, skeleton: &Bitmap, route: &[usize]) -> Vec<usize> {
        if route.len() == 1 {
            return self.branches.iter().flat_map(|branch| branch.cells.clone()).collect();
        }
        let tips = self.graph.nodes() - self.junctions.len();
        let branches = route.windows(2).map(|pair| self.edges[&(pair[0].min(pair[1]), pair[0].max(pair[1]))]);
        let junctions = route.iter().filter_map(|node| node.checked_sub(tips));
        let mut joints: Vec<usize> = junctions.flat_map(|junction| self.junctions[junction].clone()).collect();
        let mut path = skeleton.with(branches.flat_map(|it| self.branches[it].cells.clone()).chain(joints.clone()));
        loop {
            let before = joints.len();
            joints.retain(|&cell| {
                path[cell] = false;
                path[cell] = path.parts().len() > 1;
                path[cell]
            });
            if joints.len() == before {
                return path.cells().collect();
            }
        }
    }
}

/// The skeleton's ends, and the cells that belong to junctions.
fn classify(skeleton: &Bitmap) -> (Bitmap, Bitmap) {
    let (mut ends, mut joints) = (skeleton.with([]), skeleton.with([]));
    let (mut blocks, mut bends) = (Vec::new(), Vec::new());
    for cell in skeleton.cells() {
        let ring = skeleton.ring(cell);
        let has = |three: u8| (0..4).any(|turn| ring.rotate_right(2 * turn) & three == three);
        let (whole_side, whole_corner) = (has(0b0111), has(0b1110));
        match (runs(ring), ring.count_ones()) {
            (0 | 1, _) => ends[cell] = true,
            (2, 2) => {}
            (2, 4) if whole_side => {}
            (2, _) if !whole_side && whole_corner => blocks.push(cell),
            (2, _) if !whole_side => bends.push(cell),
            _ => joints[cell] = true,
        }
    }
    for cell in bends {
        joints[cell] = (ends.ring(cell) & 0b0101_0101).count_ones() != 1 && joints.ring(cell).count_ones() == 1;
    }
    blocks.into_iter().for_each(|cell| joints[cell] = true);
    (ends, joints)
}
