//! Finds the code blocks of the manual.

use std::fs;
use std::path::{Path, PathBuf};

/// A fenced or an indented block.
#[derive(Debug)]
pub struct Example {
    /// Such as `docs/api.md`.
    pub page: String,
    /// The word behind its fence, if there is one.
    pub language: String,
    pub text: String,
}

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Each page's path in the repository, and its text.
pub fn pages() -> Vec<(String, String)> {
    let names = fs::read_dir(repository("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let paths = names.map(|name| format!("docs/{}", name.display())).chain(["README.md".into()]);
    let read = |path: String| (path.clone(), fs::read_to_string(repository(&path)).unwrap());
    paths.filter(|path| path.ends_with(".md")).map(read).collect()
}

pub fn examples() -> Vec<Example> {
    let mut examples = Vec::new();
    for (page, text) in pages() {
        let mut add = |language: &str, text: &str| {
            let text = text.trim().to_owned();
            if !text.is_empty() {
                examples.push(Example { page: page.clone(), language: language.into(), text });
            }
        };
        for (index, part) in text.split("```").enumerate() {
            if index % 2 == 1 {
                let (language, code) = part.split_once('\n').expect("a fence on a line of its own");
                add(language, code);
                continue;
            }
            let paragraphs = Vec::from_iter(part.split("\n\n"));
            for block in paragraphs.split(|paragraph| !paragraph.starts_with("    ")) {
                add("", &block.join("\n\n").replace("\n    ", "\n"));
            }
        }
    }
    examples
}
