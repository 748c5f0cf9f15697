//! The real binary, run in scratch folders.

mod common;

mod check;
mod colorize;
mod convert;
mod eval;
mod fetch;
mod hauc;
mod hints;
mod prepare;
mod sample;
mod train;
