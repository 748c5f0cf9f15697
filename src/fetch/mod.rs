//! Downloads and their cache.
