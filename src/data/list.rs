//! Split lists: one picture a line.

use std::collections::HashMap;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};

/// What a colour picture's name ends with, in a root and among results.
pub(super) const SUFFIX: &str = ".image.png";

/// One picture of a root. Its id and bucket are plain names, so that no path made of them leaves its folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    id: String,
    bucket: Option<String>,
}

impl Item {
    /// The picture of this id, outside any bucket.
    pub fn new(id: &str) -> Result<Self> {
        Ok(Self { id: plain_name(id)?, bucket: None })
    }

    /// The name that its files share.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The name of its colour picture, and of every result made from it.
    pub fn file_name(&self) -> String {
        format!("{}{SUFFIX}", self.id)
    }

    /// Its folder in the split layout: the list's, else a Danbooru id modulo 1000, else an ImageNet id's synset.
    pub(super) fn bucket(&self) -> String {
        self.bucket.clone().unwrap_or_else(|| match self.id.parse::<u64>() {
            Ok(number) => format!("{:04}", number % 1000),
            Err(_) => self.id.split('_').next().unwrap_or_default().to_owned(),
        })
    }

    /// Reads a list's text. A line is `<bucket>/<id>.image.png`, where the bucket and the ending are optional.
    pub fn parse_list(text: &str) -> Result<Vec<Self>> {
        let mut items = Vec::new();
        let mut seen = HashMap::new();
        for (number, line) in (1..).zip(text.lines().flat_map(|line| line.trim_end().split('\r'))) {
            // A spreadsheet quotes cells and pads rows with empty ones.
            let line = line.trim_matches(|c: char| c.is_whitespace() || "\",;".contains(c));
            if line.is_empty() {
                continue;
            }
            let item = Self::parse(line).with_context(|| format!("line {number}"))?;
            if let Some(first) = seen.insert(item.id.clone(), number) {
                bail!("lines {first} and {number} both list the id `{}`; remove one", item.id);
            }
            items.push(item);
        }
        Ok(items)
    }

    fn parse(line: &str) -> Result<Self> {
        let line = line.replace('\\', "/");
        let line = line.strip_prefix("./").unwrap_or(&line);
        match line.strip_suffix(SUFFIX).unwrap_or(line).split('/').collect::<Vec<_>>()[..] {
            [id] => Self::new(id),
            [bucket, id] => Ok(Self { bucket: Some(plain_name(bucket)?), ..Self::new(id)? }),
            _ => bail!("`{}` is neither an id nor `<bucket>/<id>{SUFFIX}`", excerpt(line)),
        }
    }
}

fn plain_name(name: &str) -> Result<String> {
    let is_one_part = Path::new(name).components().next() == Some(Component::Normal(name.as_ref()));
    ensure!(
        is_one_part
            && name.len() <= 200
            && !name.starts_with('.')
            && !name.contains(|c: char| c.is_control() || c == '\\'),
        "`{}` cannot name a picture or bucket; use a plain file name of up to 200 bytes that is not hidden",
        excerpt(name)
    );
    Ok(name.to_owned())
}

fn excerpt(text: &str) -> String {
    text.chars().take(60).flat_map(char::escape_debug).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_alike_however_they_were_saved() {
        let plain = Item::parse_list("0016/4731016.image.png\nn01/n01_7.image.png\n").unwrap();
        assert_eq!((plain[0].id(), plain[1].bucket()), ("4731016", "n01".to_owned()));
        for text in [
            "0016\\4731016.image.png\r\n\r\n.\\n01\\n01_7.image.png",
            "\"0016/4731016.image.png\";;\r;;\r n01/n01_7 \t\r",
            "4731016,\nn01_7,\n,\n",
        ] {
            let paths = |items: &[Item]| items.iter().map(|item| (item.bucket(), item.file_name())).collect::<Vec<_>>();
            assert_eq!(paths(&Item::parse_list(text).unwrap()), paths(&plain), "{text:?}");
        }
    }

    #[test]
    fn no_line_can_leave_its_folder_or_count_twice() {
        for line in ["..", "../a", "/a", "/etc/a", "a/../../b", "..\\..\\a", "a/..", "a/", ".image.png", "a\0b"] {
            let error = Item::parse_list(&format!("fine\n{line}\n")).unwrap_err();
            assert_eq!(error.to_string(), "line 2", "{line}");
        }
        assert!(Item::parse_list("x/a\n\ny/a").unwrap_err().to_string().contains("lines 1 and 3"));
    }
}
