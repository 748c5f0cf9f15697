//! `detfill eval`.
