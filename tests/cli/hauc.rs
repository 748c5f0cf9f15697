//! `detfill hauc`.
