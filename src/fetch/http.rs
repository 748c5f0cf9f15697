//! Transfers that resume, and retries that respect the server.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Error, Result, anyhow, bail, ensure};
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{Event, Fetcher};
use crate::files;

/// Attempts in a row that may bring nothing new.
const ATTEMPTS: u32 = 5;
/// A server that asks for a longer wait than this is reported instead.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(60);
const LARGEST_FILE: u64 = 32 << 30;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but is far smaller to build than aws-lc")]
pub(super) fn agent() -> Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("detfill/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(PATIENCE / 2))
        .timeout_per_read(Some(PATIENCE))
        .build()
        .new_agent()
}

/// An address, and the `Authorization` header that its host alone may see.
pub(super) struct Source<'a> {
    pub url: &'a str,
    pub authorization: Option<&'a str>,
}

/// The server's refusal.
#[derive(Debug)]
pub(super) struct Refused {
    pub status: StatusCode,
    retry_after: Option<Duration>,
}

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the server answers {}", self.status)
    }
}

impl std::error::Error for Refused {}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `Retry-After` is a number of seconds or a date.
fn parse_wait(text: &str) -> Option<Duration> {
    let until = |date: SystemTime| date.duration_since(SystemTime::now()).unwrap_or_default();
    text.parse().map(Duration::from_secs).ok().or_else(|| httpdate::parse_http_date(text).map(until).ok())
}

/// Whether trying again may help. It does not with a host that cannot be reached at all, or a full disk.
fn is_passing(error: &Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    let broken = |io: &io::Error| {
        matches!(io.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof)
    };
    match (error.downcast_ref::<Refused>(), error.downcast_ref::<ureq::Error>()) {
        (Some(refused), _) => matches!(refused.status.as_u16(), 408 | 429 | 500 | 502..=504),
        (_, Some(ureq::Error::Timeout(stage))) => !matches!(stage, ureq::Timeout::Resolve | ureq::Timeout::Connect),
        (_, Some(ureq::Error::Io(io))) => broken(io),
        _ => false,
    }
}

impl Fetcher {
    /// Sends one request. An answer of 400 or above is a [`Refused`].
    pub(super) fn send(&self, mut request: RequestBuilder<WithoutBody>, source: &Source) -> Result<Response<Body>> {
        ensure!(!self.settings.offline, "downloads are switched off");
        if let Some(authorization) = source.authorization {
            request = request.header("Authorization", authorization);
        }
        let response = request.call()?;
        if response.status().as_u16() >= 400 {
            let retry_after = header(&response, "retry-after").and_then(parse_wait);
            bail!(Refused { status: response.status(), retry_after });
        }
        Ok(response)
    }

    /// Repeats `attempt` after passing faults. An attempt that raises `progress` to a new height is not counted.
    pub(super) fn retrying<T>(&self, progress: impl Fn() -> u64, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let (mut failures, mut furthest) = (0, progress());
        loop {
            let error = match attempt() {
                Err(error) if is_passing(&error) => error,
                outcome => return outcome,
            };
            failures = if progress() > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(progress());
            let asked = error.downcast_ref::<Refused>().and_then(|refused| refused.retry_after);
            let wait = asked.unwrap_or(self.settings.pause * (1 << (failures - 1)));
            ensure!(failures < ATTEMPTS, "{error}, {ATTEMPTS} times in a row");
            ensure!(wait <= LONGEST_WAIT, "{error} and asks for a wait of {} s; try again then", wait.as_secs());
            self.note(&format!("{error}; trying again in {} s", wait.as_secs()));
            thread::sleep(wait);
        }
    }

    /// Downloads into a hidden file beside `path`, which takes the name once it is whole and has the right hash.
    /// What an interrupted run left there is continued, and a second process waits for the first.
    pub(super) fn download(&self, source: &Source, path: &Path, sha256: Option<&str>) -> Result<()> {
        ensure!(!self.settings.offline, "downloads are switched off");
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (lock, part) = (path.with_file_name(format!(".{name}.lock")), path.with_file_name(format!(".{name}.part")));
        fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))?;
        let held = File::create(&lock)?;
        match held.lock() {
            // Some cluster file systems have no locks; the hash still guards the result.
            Err(error) if error.kind() != ErrorKind::Unsupported => bail!(error),
            _ if path.exists() => return Ok(()),
            _ => self.note(&format!("downloading {}", source.url)),
        }
        let length = || fs::metadata(&part).map_or(0, |facts| facts.len());
        loop {
            let continued = length() > 0;
            let outcome = self.retrying(length, || self.transfer(source, &part, length(), &name));
            (self.report)(Event::Finished);
            outcome?;
            let Some(sha256) = sha256 else { break };
            let found = files::sha256_file(&part)?;
            if found == sha256 {
                break;
            }
            fs::remove_file(&part)?;
            // An earlier run may have left the start of another file, so that case gets one fresh try.
            ensure!(continued, "what arrived has SHA-256 {found}, not the published {sha256}");
        }
        fs::rename(&part, path)?;
        // Whoever waits for the lock now finds the file, so the lock has served.
        let _ = fs::remove_file(lock);
        sha256.map_or(Ok(()), |sha256| self.record_verified(path, sha256))
    }

    /// One attempt to complete `part`, of which `have` bytes exist.
    fn transfer(&self, source: &Source, part: &Path, have: u64, name: &str) -> Result<()> {
        let mut request = self.agent.get(source.url);
        if have > 0 {
            request = request.header("Range", format!("bytes={have}-"));
        }
        let mut response = match self.send(request, source) {
            Err(error) if have > 0 && error.downcast_ref::<Refused>().is_some_and(|refused| refused.status == 416) => {
                return self.transfer(source, part, 0, name);
            }
            other => other?,
        };
        let mut done = if response.status() == StatusCode::PARTIAL_CONTENT { have } else { 0 };
        let range = header(&response, "content-range").unwrap_or_default();
        ensure!(done == 0 || range.starts_with(&format!("bytes {done}-")), "asked from byte {done} on, got `{range}`");
        let total = response.body().content_length().map(|rest| rest.saturating_add(done));
        let too_large = || anyhow!("the file is larger than the limit of {} GiB", LARGEST_FILE >> 30);
        ensure!(total.unwrap_or(0) <= LARGEST_FILE, too_large());

        let mut file = if done == 0 { File::create(part)? } else { File::options().append(true).open(part)? };
        let (mut body, mut buffer) = (response.body_mut().as_reader(), vec![0; 1 << 17]);
        loop {
            let count = body.read(&mut buffer).map_err(ureq::Error::from)?;
            if count == 0 {
                return Ok(file.sync_all()?);
            }
            file.write_all(&buffer[..count])?;
            done += count as u64;
            ensure!(done <= LARGEST_FILE, too_large());
            (self.report)(Event::Progress { name, done, total });
        }
    }
}
