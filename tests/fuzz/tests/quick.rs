//! Every target on its seeds, on the inputs that once failed, and on seeded mutations of both.

use std::fs::File;

use fastrand::Rng;
use fuzz::TARGETS;

const MUTANTS: u64 = 400;

fn mutate(rng: &mut Rng, inputs: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = inputs[rng.usize(..inputs.len())].clone();
    for _ in 0..rng.usize(1..=4) {
        // Most formats decide the most in their first bytes.
        let reach = if rng.bool() { bytes.len().min(256) } else { bytes.len() };
        let at = rng.usize(..=reach);
        let other = &inputs[rng.usize(..inputs.len())];
        let (removed, added) = match rng.u8(..6) {
            0 | 1 => (1, vec![rng.u8(..)]),
            2 => (1, vec![[0, 1, 0x7f, 0x80, 0xff][rng.usize(..5)]]),
            3 => (4, vec![0xff; 4]),
            4 => (rng.usize(..32), Vec::new()),
            _ => (0, other.iter().skip(rng.usize(..=other.len())).take(32).copied().collect()),
        };
        bytes.splice(at..bytes.len().min(at + removed), added);
    }
    bytes
}

#[test]
fn every_parser_keeps_its_rules_on_damaged_input() {
    // The parsers' own messages would swamp the log. The harness keeps a panic's by other means.
    rustix::stdio::dup2_stderr(File::create("/dev/null").unwrap()).unwrap();
    for target in TARGETS {
        let inputs = target.inputs();
        let mutants = (0..MUTANTS).map(|seed| mutate(&mut Rng::with_seed(seed), &inputs));
        for input in inputs.iter().cloned().chain(mutants).chain([Vec::new()]) {
            if std::panic::catch_unwind(|| (target.run)(&input)).is_err() {
                let file = format!("{}/{}", env!("CARGO_TARGET_TMPDIR"), target.name);
                std::fs::write(&file, input).unwrap();
                panic!("repeat it with: cargo run --package fuzz -- {} {file}", target.name);
            }
        }
    }
}
