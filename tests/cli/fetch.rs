//! `detfill fetch`.
