//! No example escapes the tests, and what a page points to exists.

use std::fs;
use std::path::Path;

use manual::{RUN, examples, pages, repository};

/// The text of all Rust files below `folder`.
fn rust_below(folder: &Path) -> String {
    let mut code = String::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && ![".git", "out", "target"].iter().any(|name| path.ends_with(name)) {
            code += &rust_below(&path);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            code += &fs::read_to_string(path).unwrap();
        }
    }
    code
}

#[test]
fn every_example_is_run_or_has_a_reason_not_to_be() {
    let mut left = examples();
    left.retain(|it| it.language != "text" && it.runner().is_none() && !it.commands().is_empty());
    assert!(left.is_empty(), "add these to tests/manual/src/fates.rs: {left:#?}");
}

#[test]
fn every_example_that_is_to_be_run_is_on_its_page_once() {
    let examples = examples();
    for (row, entry) in RUN.iter().enumerate() {
        assert_eq!(examples.iter().filter(|it| it.row() == Some(row)).count(), 1, "{entry:?}");
    }
}

#[test]
fn the_readme_leads_to_every_page() {
    let readme = fs::read_to_string(repository("README.md")).unwrap();
    for (path, _) in pages().iter().filter(|(path, _)| path != "README.md") {
        assert!(readme.contains(&format!("]({path})")), "{path}");
    }
}

#[test]
fn every_test_that_a_page_names_exists() {
    let code = rust_below(&repository(""));
    let is_test_name = |word: &&str| {
        !word.starts_with("xoar_")
            && word.matches('_').count() > 3
            && word.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'))
    };
    for (path, page) in pages() {
        for name in page.split('`').filter(is_test_name) {
            assert!(code.contains(&format!("fn {name}(")), "{path:?} names {name}");
        }
    }
}

#[test]
fn every_link_leads_to_a_page_and_its_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for (path, page) in pages() {
        for link in page.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let own = repository(&path);
            let target = if file.is_empty() { own } else { own.with_file_name(file) };
            assert!(target.exists() || link.contains("://"), "{path:?} links to {link}");
            let text = fs::read_to_string(target).unwrap_or_default();
            let mut headings = text.lines().filter(|line| line.starts_with('#')).map(anchor);
            assert!(
                wanted.is_empty() || headings.any(|it| it == wanted),
                "{path:?} links to {link}"
            );
        }
    }
}
