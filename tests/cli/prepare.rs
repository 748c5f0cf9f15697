//! `detfill prepare`.
