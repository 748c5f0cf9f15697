//! `detfill colorize`.
