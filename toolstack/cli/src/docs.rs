//! Holds the manual to the product: its commands and configs are read as users' are, and what it
//! points to exists. `tests/system/tests/operator` runs the commands of `docs/installing.md`.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;
use xoar_config::Source;

use crate::args::{Arguments, Command};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Each file below `folder` with that extension, and its text.
fn files(folder: &Path, extension: &str) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && ![".git", "out", "target"].iter().any(|name| path.ends_with(name)) {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push((path.clone(), fs::read_to_string(path).unwrap()));
        }
    }
    found
}

fn pages() -> Vec<(PathBuf, String)> {
    let readme = root().join("README.md");
    let mut pages = files(&root().join("docs"), "md");
    pages.push((readme.clone(), fs::read_to_string(readme).unwrap()));
    pages
}

/// Its fenced blocks other than drawings, and its indented ones.
fn examples(page: &str) -> Vec<String> {
    let parts = Vec::from_iter(page.split("```"));
    let fenced = parts.iter().skip(1).step_by(2).filter_map(|part| part.split_once('\n'));
    let mut examples = Vec::from_iter(fenced.filter(|it| it.0 != "text").map(|it| it.1.to_owned()));
    let lines = Vec::from_iter(parts.iter().step_by(2).flat_map(|prose| prose.lines()));
    let blocks = lines.split(|line| !line.is_empty() && !line.starts_with("    "));
    examples.extend(blocks.map(|block| block.join("\n")));
    examples
}

#[test]
fn every_command_in_an_example_is_understood() {
    let mut count = 0;
    for (path, page) in pages() {
        for line in examples(&page).iter().flat_map(|example| example.lines()) {
            let words = shlex::split(line).unwrap_or_default().into_iter();
            let words = words.skip_while(|word| !["xoar", "out/bin/xoar"].contains(&&**word));
            let words = Vec::from_iter(words.take_while(|word| !word.starts_with(['>', '|', '['])));
            if words.len() > 1 {
                let parsed = Arguments::try_parse_from(words).map(|arguments| arguments.command);
                assert!(!matches!(parsed, Err(_) | Ok(Command::Other(_))), "{path:?}: {line}");
                count += 1;
            }
        }
    }
    assert!(count > 20, "{count}");
}

#[test]
fn every_whole_config_in_an_example_passes_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let mut count = 0;
    for (path, page) in pages() {
        for text in examples(&page).into_iter().filter(|it| it.trim_start().starts_with("name ")) {
            let is_host = text.contains("management");
            let base = format!("base = {:?}\n", root().join("configs/hosts/public-cloud"));
            let file = folder.path().join(if is_host { "host.cfg" } else { "example" });
            fs::write(&file, if is_host { base + &text } else { text }).unwrap();
            let report = xoar_config::check(&Source::read(file).unwrap());
            assert!(report.diagnostics.is_empty(), "{path:?}: {}", report.json());
            count += 1;
        }
    }
    assert!(count > 3, "{count}");
}

#[test]
fn every_test_that_a_page_names_exists() {
    let code: String = files(&root(), "rs").into_iter().map(|(_, text)| text).collect();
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
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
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
