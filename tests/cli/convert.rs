//! `detfill convert`.
