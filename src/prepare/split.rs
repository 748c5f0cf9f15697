//! The lists that divide a root into pictures for training, validation and testing.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};

use crate::data::{Item, Root, Split};
use crate::files;
use crate::random::Key;

const SPLITS: [Split; 3] = [Split::Train, Split::Valid, Split::Test];

/// The relative sizes of the training, validation and test lists, written `90,5,5`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Shares([f64; 3]);

impl FromStr for Shares {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let share = |part: &str| part.trim().parse().ok().filter(|share| (0.0..1e12).contains(share));
        match text.split(',').map(share).collect::<Vec<_>>()[..] {
            [Some(train), Some(valid), Some(test)] if train + valid + test > 0.0 => Ok(Self([train, valid, test])),
            _ => bail!("`{text}` is not a split; give the shares of train, valid and test, such as 90,5,5"),
        }
    }
}

impl fmt::Display for Shares {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.0[0], self.0[1], self.0[2])
    }
}

impl Shares {
    /// Deals the pictures that no list has yet into the lists, in a seeded order, and returns the lists' lengths.
    /// A listed picture never moves, so adding pictures cannot put a test picture among those trained on.
    pub(super) fn deal(self, root: &Root, items: &[Item], seed: u64) -> Result<[usize; 3]> {
        let mut lists: [Vec<Item>; 3] = Default::default();
        for (list, path) in lists.iter_mut().zip(SPLITS.map(|split| root.list_path(split))) {
            if path.exists() {
                let text = files::read_text(&path)?;
                *list = Item::parse_list(&text).with_context(|| format!("cannot use {}", path.display()))?;
            }
        }
        let listed: HashSet<&str> = lists.iter().flatten().map(Item::id).collect();
        let mut new: Vec<Item> = items.iter().filter(|item| !listed.contains(item.id())).cloned().collect();
        new.sort_by(|a, b| a.id().cmp(b.id()));
        Key::new(seed, "split").stream().shuffle(&mut new);
        for item in new {
            // Adams's rule of apportionment, which leaves no list with a share empty while another has two.
            let fullness = |&at: &usize| (lists[at].len() as f64 / self.0[at]).to_bits();
            let emptiest = (0..3).filter(|&at| self.0[at] > 0.0).min_by_key(fullness);
            lists[emptiest.context("the split has no share above 0")?].push(item);
        }
        for (list, split) in lists.iter().zip(SPLITS) {
            files::write(&root.list_path(split), list.iter().map(|item| item.file_name() + "\n").collect::<String>())?;
        }
        Ok(lists.map(|list| list.len()))
    }
}
