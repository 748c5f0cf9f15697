//! Results go to standard output; progress and notes go to standard error.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The reader of standard output has gone, as `head` does. That ends the command without a fault.
#[derive(Debug)]
pub struct ClosedPipe;

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ClosedPipe {}

/// Prints a result.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        other => other.context("cannot write to standard output"),
    }
}

/// Prints a result as indented JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Tells the user something that is not a result.
pub fn note(text: impl Display) {
    // A note that nobody can read is no reason to stop the work.
    let _ = writeln!(io::stderr(), "{text}");
}

/// A progress bar with the time left. It draws only on a terminal, and clears itself when dropped.
pub fn bar(label: &'static str, length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {percent:>3}% {msg} ({eta} left)");
    ProgressBar::new(length)
        .with_style(style.expect("the template is valid"))
        .with_prefix(label)
        .with_finish(ProgressFinish::AndClear)
}
