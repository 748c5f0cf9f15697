//! Files of the Hugging Face hub, kept in the cache that its other clients use.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::{Cache, Repo, RepoType};
use url::Url;

use super::http::{Source, header};
use super::{Fetcher, path_variable, stays_inside, switch, variable};

/// The hub's address, cache and token.
#[derive(Clone)]
pub struct Hub {
    /// The server.
    pub endpoint: String,
    /// The folder that holds `models--owner--name`.
    pub cache: PathBuf,
    /// The token for private repositories. Only the endpoint's host sees it.
    pub token: Option<String>,
    /// Use the cache alone.
    pub offline: bool,
}

impl std::fmt::Debug for Hub {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hub").field("endpoint", &self.endpoint).field("cache", &self.cache).finish_non_exhaustive()
    }
}

impl Hub {
    /// The public hub with its cache in `cache`.
    pub fn at(cache: PathBuf) -> Self {
        Self { endpoint: "https://huggingface.co".into(), cache, token: None, offline: false }
    }

    /// Reads `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` and `HF_HUB_OFFLINE` as the hub's own client does.
    pub(super) fn from_env(fallback: &Path) -> Self {
        let caches = path_variable("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home = path_variable("HF_HOME").unwrap_or_else(|| caches.unwrap_or(fallback.into()).join("huggingface"));
        let usual = Self::at(home.join("hub"));
        Self {
            token: variable("HF_TOKEN").or_else(|| Cache::new(usual.cache.clone()).token()),
            endpoint: variable("HF_ENDPOINT").unwrap_or(usual.endpoint),
            cache: path_variable("HF_HUB_CACHE").unwrap_or(usual.cache),
            offline: switch("HF_HUB_OFFLINE"),
        }
    }
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

impl Fetcher {
    /// The newest version of `file` in the model repository `owner/name` or `owner/name@revision`, or the cached one
    /// when the hub cannot be asked.
    pub fn hub_file(&self, repo: &str, file: &str) -> Result<PathBuf> {
        let (id, revision) = repo.split_once('@').unwrap_or((repo, "main"));
        ensure!(
            [id, revision, file].iter().all(|part| stays_inside(Path::new(part))),
            "`{repo}/{file}` is not a file of the hub; write owner/name/file"
        );
        let cache = Cache::new(self.settings.hub.cache.clone());
        let cached = cache.repo(Repo::with_revision(id.into(), RepoType::Model, revision.into()));
        let url = self.hub_url(id, revision, file)?;
        match self.describe(&url) {
            Ok((commit, sha256)) => {
                let path = self.pinned_hub_file(id, &commit, file, sha256.as_deref())?;
                // Without the reference only a later offline run loses, so a read-only cache is no fault.
                let _ = cached.create_ref(&commit);
                Ok(path)
            }
            Err(error) => {
                let by_commit = Some(cached.pointer_path(revision).join(file)).filter(|path| path.exists());
                let advice = || format!("cannot download {url} (by hand, save it anywhere and give its path)");
                cached.get(file).or(by_commit).ok_or(error).with_context(advice)
            }
        }
    }

    /// `file` as it is in one commit of the model repository `id`. Once cached it needs no network.
    pub fn pinned_hub_file(&self, id: &str, commit: &str, file: &str, sha256: Option<&str>) -> Result<PathBuf> {
        let hub = &self.settings.hub;
        let path = Cache::new(hub.cache.clone()).model(id.into()).pointer_path(commit).join(file);
        let url = self.hub_url(id, commit, file)?;
        ensure!(!hub.offline || path.exists(), "HF_HUB_OFFLINE is set; unset it, or save {url} as {}", path.display());
        self.provide(&Source { url: url.as_str(), authorization: self.bearer().as_deref() }, &path, sha256)?;
        Ok(path)
    }

    fn bearer(&self) -> Option<String> {
        self.settings.hub.token.as_ref().map(|token| format!("Bearer {token}"))
    }

    fn hub_url(&self, id: &str, revision: &str, file: &str) -> Result<Url> {
        let endpoint = &self.settings.hub.endpoint;
        let wrong = || format!("HF_ENDPOINT is `{endpoint}`; give an address such as https://huggingface.co");
        let mut url = Url::parse(endpoint).with_context(wrong)?;
        let parts = id.split('/').chain(["resolve", revision]).chain(file.split('/'));
        url.path_segments_mut().ok().with_context(wrong)?.pop_if_empty().extend(parts);
        Ok(url)
    }

    /// Asks the hub for the commit behind `url` and, for a large file, its SHA-256.
    fn describe(&self, url: &Url) -> Result<(String, Option<String>)> {
        ensure!(!self.settings.hub.offline, "HF_HUB_OFFLINE is set");
        let (mut url, bearer) = (url.clone(), self.bearer());
        // The facts are in the answer that redirects to the storage. Redirects before it are a renamed repository's.
        for _ in 0..4 {
            let source = Source { url: url.as_str(), authorization: bearer.as_deref() };
            let ask = || self.send(self.agent.head(source.url).config().max_redirects(0).build(), &source);
            let response = self.retrying(|| 0, ask)?;
            if let Some(commit) = header(&response, "x-repo-commit").filter(|commit| is_hash(commit, 40)) {
                let tag = header(&response, "x-linked-etag").or(header(&response, "etag")).unwrap_or_default();
                let sha256 = Some(tag.trim_start_matches("W/").trim_matches('"')).filter(|tag| is_hash(tag, 64));
                return Ok((commit.into(), sha256.map(str::to_lowercase)));
            }
            match header(&response, "location").map(|location| url.join(location)) {
                Some(Ok(next)) if next.origin() == url.origin() => url = next,
                _ => break,
            }
        }
        bail!("the answer names no commit; check HF_ENDPOINT")
    }
}
