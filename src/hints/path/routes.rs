//! The route that FilFinder takes for the longest in a weighted graph.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

/// FilFinder compares no more routes than this.
const MOST_ROUTES: usize = 500;

/// Each node's neighbours, with the weights of the edges to them.
pub struct Graph(Vec<Vec<(usize, f64)>>);

impl Graph {
    pub fn new(nodes: usize, edges: impl Iterator<Item = ((usize, usize), f64)>) -> Self {
        let mut graph = vec![Vec::new(); nodes];
        for ((a, b), weight) in edges {
            graph[a].push((b, weight));
            graph[b].push((a, weight));
        }
        Self(graph)
    }

    pub fn nodes(&self) -> usize {
        self.0.len()
    }

    pub fn degree(&self, node: usize) -> usize {
        self.0[node].len()
    }

    /// Finds the two nodes farthest apart, and tries the routes between them in order of their edge counts (Yen,
    /// 1971) for as long as they get no lighter. The heaviest of those is the result.
    pub fn longest_route(&self) -> Option<Vec<usize>> {
        let farthest = (0..self.nodes()).map(|node| (self.farthest(node), Reverse(node)));
        let ((_, start), Reverse(finish)) = farthest.max_by_key(|&((bits, _), node)| (bits, node))?;
        let mut tried = vec![self.fewest_edges(&[start], finish, &[])?];
        let (mut waiting, mut heaviest) = (Vec::new(), 0);
        while tried.len() < MOST_ROUTES {
            let last = &tried[tried.len() - 1];
            for kept in 1..last.len() {
                let taken: Vec<_> =
                    tried.iter().filter(|it| it.starts_with(&last[..kept])).map(|it| it[kept]).collect();
                let detour = self.fewest_edges(&last[..kept], finish, &taken);
                waiting.extend(detour.filter(|detour| !waiting.contains(detour)));
            }
            let next = (0..waiting.len()).min_by_key(|&at| waiting[at].len()).map(|at| waiting.remove(at));
            let Some(next) = next.filter(|next| self.weight(next) >= self.weight(last)) else { break };
            if self.weight(&next) > self.weight(last) {
                heaviest = tried.len();
            }
            tried.push(next);
        }
        Some(tried.swap_remove(heaviest))
    }

    /// The bits of the greatest distance from `source`, and the last node at that distance.
    fn farthest(&self, source: usize) -> (u64, usize) {
        let (mut settled, mut farthest) = (vec![false; self.nodes()], (0, source));
        let mut queue = BinaryHeap::from([Reverse(farthest)]);
        while let Some(Reverse((bits, node))) = queue.pop() {
            if !std::mem::replace(&mut settled[node], true) {
                farthest = farthest.max((bits, node));
                let onward = self.0[node].iter().filter(|&&(near, _)| !settled[near]);
                queue.extend(onward.map(|&(near, weight)| Reverse(((f64::from_bits(bits) + weight).to_bits(), near))));
            }
        }
        farthest
    }

    /// Continues `begun` to `finish` by the fewest edges, never crossing itself, and not first to a node in `taken`.
    fn fewest_edges(&self, begun: &[usize], finish: usize, taken: &[usize]) -> Option<Vec<usize>> {
        let fork = *begun.last()?;
        let mut parents = vec![None; self.nodes()];
        begun.iter().for_each(|&node| parents[node] = Some(node));
        let mut queue = VecDeque::from([fork]);
        while parents[finish].is_none() {
            let node = queue.pop_front()?;
            for &(near, _) in &self.0[node] {
                if parents[near].is_none() && !(node == fork && taken.contains(&near)) {
                    parents[near] = Some(node);
                    queue.push_back(near);
                }
            }
        }
        let back: Vec<_> =
            std::iter::successors(Some(finish), |&node| parents[node]).take_while(|&it| it != fork).collect();
        Some(begun.iter().chain(back.iter().rev()).copied().collect())
    }

    fn weight(&self, route: &[usize]) -> f64 {
        route
            .windows(2)
            .flat_map(|pair| self.0[pair[0]].iter().find(|(near, _)| *near == pair[1]))
            .map(|edge| edge.1)
            .sum()
    }
}
