//! A scratch folder to run the binary in.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

/// A path in the repository.
pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The working, home and cache folder of the commands that it runs.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// `line` is split at spaces, and a word that begins with `@` is a path in the repository.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_detfill"));
        command.args(line.split_whitespace().map(|word| word.strip_prefix('@').map_or(word.into(), repo)));
        command.current_dir(self.0.path()).env("HOME", self.0.path()).env("DETFILL_CACHE", self.path("cache"));
        command.env("HF_HOME", self.path("hub")).env("DETFILL_OFFLINE", "1");
        command
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub fn ok(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        assert!(status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    /// Runs a command that must fail with one error, which mentions `naming`.
    pub fn refused(&self, line: &str, naming: &str) {
        let output = self.command(line).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(matches!(output.status.code(), Some(1 | 2)), "`{line}` ended with {}: {stderr}", output.status);
        let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(errors.len() == 1 && errors[0].contains(naming), "`{line}` should name `{naming}`: {stderr}");
    }
}
