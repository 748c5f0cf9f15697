//! `detfill sample`.
