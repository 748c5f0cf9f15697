//! Every instruction set against the plain twins.

use super::*;
use crate::kernels::twins::{Scope, compare};

fn assert_within(cpu: &Cpu, scope: Scope, bound: f64) {
    let agreements = compare(cpu, scope).unwrap();
    let beyond: Vec<_> = agreements.iter().filter(|agreement| agreement.error > bound).collect();
    assert!(agreements.len() > 20 && beyond.is_empty(), "{}: {beyond:#?}", cpu.name());
}

#[test]
fn exact_operators_match_their_twins() {
    for isa in Isa::available() {
        for scope in [Scope::Forward, Scope::Backward] {
            assert_within(&Cpu::on(isa, Products::Full), scope, 1e-5);
        }
    }
}

#[test]
fn operators_on_pairs_of_i16_match_their_twins() {
    for isa in Isa::available() {
        for scope in [Scope::Forward, Scope::Backward] {
            assert_within(&Cpu { pairs: true, ..Cpu::on(isa, Products::Half) }, scope, 1e-3);
        }
    }
}

#[test]
fn instruction_sets_with_fused_multiply_add_give_the_same_bits() {
    let fused: Vec<_> = Isa::available().into_iter().filter(|isa| isa.level() != Level::Portable).collect();
    for (products, scope) in
        [(Products::Full, Scope::Forward), (Products::Full, Scope::Backward), (Products::Half, Scope::Forward)]
    {
        let errors = |isa| compare(&Cpu::on(isa, products), scope).unwrap().iter().map(|a| a.error).collect::<Vec<_>>();
        assert!(fused.windows(2).all(|pair| errors(pair[0]) == errors(pair[1])), "{products:?}, {scope:?}");
    }
}
