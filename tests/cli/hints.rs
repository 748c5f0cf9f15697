//! `detfill hints`.
