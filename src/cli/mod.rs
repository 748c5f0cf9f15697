//! The command line: one module a command, each a thin caller of the library.

pub mod console;

mod check;
mod colorize;
mod convert;
mod curve;
mod demo;
mod eval;
mod export;
mod fetch;
mod hauc;
mod hints;
mod prepare;
mod sample;
mod table;
mod train;

use std::num::NonZeroUsize;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use detfill::engine::DeviceChoice;

/// The default of every `--seed`.
const SEED: u64 = 1234;

/// Colour line art with DetFill, make deterministic colour hints, and score colorizers with Hint-AUC.
#[derive(Parser)]
#[command(version, after_help = "Start with:\n  detfill sample --ratio 0.1")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

/// The options that every command takes.
#[derive(clap::Args)]
#[command(next_help_heading = "Machine")]
pub struct Global {
    /// Where networks run: auto, cpu, cuda or cuda:N
    #[arg(long, global = true, default_value = "auto")]
    pub device: DeviceChoice,
    /// CPU threads [default: one a core]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
enum Command {
    Sample(Box<sample::Args>),
    Hauc(Box<hauc::Args>),
    Colorize(Box<colorize::Args>),
    Train(Box<train::Args>),
    #[command(visible_alias = "generate")]
    Hints(Box<hints::Args>),
    Prepare(Box<prepare::Args>),
    Eval(Box<eval::Args>),
    Curve(Box<curve::Args>),
    Demo(Box<demo::Args>),
    Table(Box<table::Args>),
    Export(Box<export::Args>),
    Convert(Box<convert::Args>),
    Fetch(Box<fetch::Args>),
    Check(Box<check::Args>),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  detfill completions bash > ~/.local/share/bash-completion/completions/detfill")]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

/// Parses the arguments and runs the command that they name.
pub fn run() -> Result<()> {
    let Cli { command, global } = Cli::parse();
    if let Some(threads) = global.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global()?;
    }
    match command {
        Command::Sample(args) => sample::run(*args, &global),
        Command::Hauc(args) => hauc::run(*args, &global),
        Command::Colorize(args) => colorize::run(*args, &global),
        Command::Train(args) => train::run(*args, &global),
        Command::Hints(args) => hints::run(*args, &global),
        Command::Prepare(args) => prepare::run(*args, &global),
        Command::Eval(args) => eval::run(*args, &global),
        Command::Curve(args) => curve::run(*args, &global),
        Command::Demo(args) => demo::run(*args, &global),
        Command::Table(args) => table::run(*args, &global),
        Command::Export(args) => export::run(*args, &global),
        Command::Convert(args) => convert::run(*args, &global),
        Command::Fetch(args) => fetch::run(*args, &global),
        Command::Check(args) => check::run(*args, &global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "detfill", &mut script);
            console::print(String::from_utf8(script)?)
        }
    }
}
