//! `detfill train`.
