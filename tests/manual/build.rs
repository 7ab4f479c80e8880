//! Hands the manual's Rust examples to rustdoc, which compiles them as this crate's doctests.

#[path = "src/markdown.rs"]
#[expect(dead_code, reason = "only the blocks' text and language matter here")]
mod markdown;

fn main() {
    println!("cargo::rerun-if-changed=../../README.md\ncargo::rerun-if-changed=../../docs");
    let rust = markdown::examples().into_iter().filter(|example| example.language == "rust");
    let tests = String::from_iter(rust.map(|it| format!("```no_run\n{}\n```\n", it.text)));
    assert!(!tests.is_empty(), "the manual has no Rust example");
    std::fs::write(std::env::var("OUT_DIR").unwrap() + "/rust.md", tests).unwrap();
}
