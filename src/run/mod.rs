//! Sampling runs and their folders.
