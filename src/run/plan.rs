//! Which pictures a run makes.

use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use image::RgbImage;

use crate::data::{Domain, Hint, Inputs, Item, Order, Ratio, Root, Source, Split, picture};

/// One line-art source at one hint ratio.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell {
    /// Where the line art comes from.
    pub source: Source,
    /// The share of the regions that keep their hints.
    pub ratio: Ratio,
}

/// One process's share of the pictures: every `count`-th, from the `index`-th on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl Shard {
    /// Every picture.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// The `index`-th of `count` equal parts of this share.
    pub fn part(self, index: usize, count: usize) -> Self {
        Self { index: self.index + self.count * index, count: self.count * count }
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.parse::<u32>().ok().zip(n.parse::<u32>().ok()));
        let (index, count) = numbers.filter(|(index, count)| index < count).with_context(|| {
            format!("`{text}` is not a shard; write I/N with I from 0 to N - 1, such as 0/4 for the first of four")
        })?;
        Ok(Self { index: index as usize, count: count as usize })
    }
}

/// A grid of sources and ratios over some pictures of a root.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The data.
    pub root: Root,
    /// The pictures of the whole run, over all shards.
    pub items: Vec<Item>,
    /// The part of them that this process works on.
    pub shard: Shard,
    /// The line-art sources.
    pub sources: Vec<Source>,
    /// The hint ratios.
    pub ratios: Vec<Ratio>,
    /// The shape of the hints.
    pub hint: Hint,
    /// The order in which regions gain their hints.
    pub order: Order,
    /// The side of the square that the inputs are stretched to.
    pub size: u32,
}

impl Plan {
    /// The working size of the paper.
    pub const PAPER_SIZE: u32 = crate::model::PAPER_SIZE;
    /// The largest working size.
    pub const MAX_SIZE: u32 = 2048;

    /// The protocol of the paper's Table II, on a root's test split and on the sources that it has.
    pub fn paper(root: Root) -> Result<Self> {
        Self::on_sources(root.sources()?, root)
    }

    /// As [`Self::paper`], on chosen sources.
    pub fn on_sources(sources: Vec<Source>, root: Root) -> Result<Self> {
        Ok(Self {
            items: root.items(Split::Test)?,
            root,
            shard: Shard::WHOLE,
            sources,
            ratios: Ratio::PAPER_GRID.into(),
            hint: Hint::Scribble,
            order: Order::Area,
            size: Self::PAPER_SIZE,
        })
    }

    /// Checks the settings, and every file that the whole run will read.
    pub fn check(&self) -> Result<()> {
        self.check_settings()?;
        self.root.check(&self.items, &self.sources, self.hint)
    }

    pub(super) fn check_settings(&self) -> Result<()> {
        let Self { size, .. } = self;
        ensure!((1..=Self::MAX_SIZE).contains(size), "the size {size} is not from 1 to {} pixels", Self::MAX_SIZE);
        ensure!(!self.items.is_empty() && !self.cells().is_empty(), "a run needs a picture, a source and a ratio");
        Ok(())
    }

    /// The grid, by source and then by ratio, without repeats.
    pub fn cells(&self) -> Vec<Cell> {
        let of_source = |&source| self.ratios.iter().map(move |&ratio| Cell { source, ratio });
        let mut cells: Vec<Cell> = self.sources.iter().flat_map(of_source).collect();
        cells.sort();
        cells.dedup();
        cells
    }

    /// The pictures of this shard.
    pub fn share(&self) -> Vec<&Item> {
        self.items.iter().skip(self.shard.index).step_by(self.shard.count).collect()
    }

    /// A picture's inputs in each of `cells`, which are in order. Each file is decoded once.
    pub(super) fn inputs<'a>(
        &'a self,
        item: &'a Item,
        cells: &'a [Cell],
    ) -> Result<impl Iterator<Item = (Cell, Inputs)> + 'a> {
        let maps = self.root.hint_maps(item, self.hint, self.size)?;
        let mut by_source = Vec::new();
        for cells in cells.chunk_by(|a, b| a.source == b.source) {
            by_source.push((cells, self.root.line_art(item, cells[0].source, self.size)?));
        }
        let drawn =
            by_source.into_iter().flat_map(|(cells, lines)| cells.iter().map(move |&cell| (cell, lines.clone())));
        Ok(drawn.map(move |(cell, line_art)| {
            (cell, maps.inputs(line_art, &maps.regions.select(self.order, item.id(), cell.ratio)))
        }))
    }

    /// The size of the ground truth where it is not the file's: natural images are scored at the working size.
    pub(super) fn truth_size(&self) -> Option<u32> {
        (self.root.domain() == Domain::Real).then_some(self.size)
    }

    /// What a picture's results are scored against.
    pub(super) fn truth(&self, item: &Item) -> Result<RgbImage> {
        match self.truth_size() {
            Some(size) => self.root.colour(item, size),
            None => picture::read_rgb(&self.root.colour_path(item)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_of_a_shard_divide_that_shard() {
        let items = (0..10).map(|id| Item::new(&id.to_string()).unwrap()).collect();
        let plan = Plan { items, ..Plan::paper(Root::examples().unwrap()).unwrap() };
        let ids = |shard| Plan { shard, ..plan.clone() }.share().iter().map(|item| item.id()).collect::<String>();
        let shard: Shard = "1/2".parse().unwrap();
        assert_eq!([shard, shard.part(0, 2), shard.part(1, 2)].map(ids), ["13579", "159", "37"]);
        assert!(["2/2", "0/0", "1", "-1/2"].iter().all(|text| text.parse::<Shard>().is_err()));
    }
}
