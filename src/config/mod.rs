//! Upstream's YAML configs.
