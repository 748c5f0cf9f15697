//! Colouring a drawing at its own size.
