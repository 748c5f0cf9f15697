//! The operators on NVIDIA GPUs.
