//! The paper's colour pictures, which are not released: each is fetched from Danbooru by its id.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::http::{Refused, Source};
use super::{Event, Fetcher, variable};
use crate::data::{Domain, Item, Root, picture, resize};
use crate::files;

/// The side of the paper's ground truths.
const SIDE: u32 = 512;
const LARGEST_ANSWER: u64 = 256 << 20;
/// So many refusals in a row mean that the client is unwelcome, not that the posts are restricted.
const REFUSALS: usize = 20;

/// A Danbooru server, and the account to ask it with.
#[derive(Clone)]
pub struct Danbooru {
    /// The API's address.
    pub url: String,
    /// The login and API key, which open posts that guests cannot see. Only the API's host is sent them.
    pub account: Option<(String, String)>,
}

impl Danbooru {
    /// Reads `DANBOORU_URL`, `DANBOORU_LOGIN` and `DANBOORU_API_KEY`.
    pub fn from_env() -> Result<Self> {
        let (login, key) = (variable("DANBOORU_LOGIN"), variable("DANBOORU_API_KEY"));
        ensure!(login.is_some() == key.is_some(), "set both DANBOORU_LOGIN and DANBOORU_API_KEY, or neither");
        Ok(Self {
            url: variable("DANBOORU_URL").unwrap_or("https://danbooru.donmai.us".into()),
            account: login.zip(key),
        })
    }
}

#[derive(Deserialize)]
struct Post {
    file_url: Option<String>,
}

/// A post that cannot be had, which is no reason to stop.
enum Gap {
    Forbidden,
    Gone,
    NotAPicture,
}

impl Fetcher {
    /// Puts the ground truth of each item into the flat root `folder`, one post a second, and returns the items that
    /// the server does not give. Pictures that the root or the cache has are not asked for again.
    pub fn originals<'a>(&self, server: &Danbooru, items: &'a [Item], folder: &Path) -> Result<Vec<&'a Item>> {
        if let Some(item) = items.iter().find(|item| item.id().parse::<u64>().is_err()) {
            bail!("`{}` is not the number of a Danbooru post; other pictures cannot be fetched", item.id());
        }
        let root = Root::flat(folder, Domain::Illust);
        let (mut missing, mut refusals, mut next_request) = (Vec::new(), 0, Instant::now());
        let outcome = (0..).zip(items).try_for_each(|(done, item)| {
            (self.report)(Event::Progress { name: "originals", done, total: Some(items.len() as u64) });
            let (to, cached) = (root.colour_path(item), self.cache().join("danbooru").join(item.file_name()));
            if to.exists() {
                return Ok(());
            }
            if !cached.exists() {
                thread::sleep(next_request.saturating_duration_since(Instant::now()));
                next_request = Instant::now() + self.settings.pause;
                let advice = || format!("cannot fetch post {} (by hand, save it as {})", item.id(), to.display());
                let fetched = self.original(server, item).with_context(advice)?;
                refusals = if matches!(fetched, Err(Gap::Forbidden)) { refusals + 1 } else { 0 };
                ensure!(refusals < REFUSALS, "{} forbids {REFUSALS} posts in a row; try with an account", server.url);
                match fetched {
                    Ok(png) => files::write(&cached, png)?,
                    Err(gap) => {
                        let why =
                            if let Gap::NotAPicture = gap { "not a readable picture" } else { "deleted or restricted" };
                        self.note(&format!("post {} is {why}", item.id()));
                        missing.push(item);
                        return Ok(());
                    }
                }
            }
            files::write(&to, fs::read(&cached)?)
        });
        (self.report)(Event::Finished);
        outcome.map(|()| missing)
    }

    /// The PNG of one ground truth. As for the paper, alpha is dropped and OpenCV's bilinear rule stretches it.
    fn original(&self, server: &Danbooru, item: &Item) -> Result<Result<Vec<u8>, Gap>> {
        let url = format!("{}/posts/{}.json", server.url.trim_end_matches('/'), item.id());
        let basic =
            |(login, key): &(String, String)| format!("Basic {}", BASE64_STANDARD.encode(format!("{login}:{key}")));
        let authorization = server.account.as_ref().map(basic);
        let fetch = || -> Result<Option<Vec<u8>>> {
            let answer = self.bytes(&Source { url: &url, authorization: authorization.as_deref() })?;
            let post: Post = serde_json::from_slice(&answer).with_context(|| format!("{url} is not a post"))?;
            post.file_url.map(|url| self.bytes(&Source { url: &url, authorization: None })).transpose()
        };
        match fetch() {
            Ok(None) => Ok(Err(Gap::Gone)),
            Ok(Some(bytes)) => match picture::decode(&bytes) {
                Ok(whole) => picture::encode_png(&resize::linear(&whole.into_rgb8(), SIDE, SIDE)).map(Ok),
                Err(_) => Ok(Err(Gap::NotAPicture)),
            },
            Err(error) => match error.downcast_ref::<Refused>().map(|refused| refused.status.as_u16()) {
                Some(403) => Ok(Err(Gap::Forbidden)),
                Some(404 | 410 | 451) => Ok(Err(Gap::Gone)),
                _ => Err(error),
            },
        }
    }

    fn bytes(&self, source: &Source) -> Result<Vec<u8>> {
        let attempt = || {
            let body = self.send(self.agent.get(source.url), source)?.into_body();
            Ok(body.into_with_config().limit(LARGEST_ANSWER).read_to_vec()?)
        };
        self.retrying(|| 0, attempt)
    }
}
