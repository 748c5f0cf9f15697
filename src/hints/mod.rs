//! Deterministic colour hints.
