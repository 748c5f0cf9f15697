//! The `detfill` command. Only this file turns an error into a message and an exit status.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    detfill::engine::confine_candle_threads();
    match cli::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<cli::console::ClosedPipe>() => ExitCode::SUCCESS,
        Err(error) => {
            cli::console::note(format!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
