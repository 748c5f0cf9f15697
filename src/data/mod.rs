//! Pictures, data roots, and the model's inputs.
