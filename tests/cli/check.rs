//! `detfill check`.

use serde_json::Value;

use crate::common::Scratch;

#[test]
fn the_cpu_passes_every_group_of_checks() {
    let report = Scratch::new().ok("check --device cpu --precision exact --batch 2 --json");
    let findings: Vec<Value> = serde_json::from_str(&report).unwrap();
    let mut groups: Vec<_> = findings.iter().map(|finding| finding["group"].as_str().unwrap()).collect();
    groups.dedup();
    assert_eq!(groups, ["operators", "their gradients", "whole network", "same bits", "one rank"]);
}

#[test]
fn a_network_or_device_that_cannot_be_had_is_refused() {
    let scratch = Scratch::new();
    scratch.refused("check --device cpu --channels 40", "multiple of 32");
    scratch.refused("check --device cpu --size 30", "multiple of 4");
    scratch.refused("check --device cuda:99", if cfg!(feature = "cuda") { "GPU" } else { "--features cuda" });
}
