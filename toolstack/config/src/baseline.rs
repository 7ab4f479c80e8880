//! A host's `cpu_baseline`: the `cpu_features` of the hosts that exchange guests with it.

use xen_abi::sys::XOAR_FEATURE_WORDS;

use crate::{Diagnostic, Located};

/// Returns what all entries have in common. An entry lacks the features of any word that it omits.
pub fn read(entries: &[Located<String>]) -> Result<Option<Vec<u32>>, Diagnostic> {
    let mut common: Option<Vec<u32>> = None;
    for entry in entries {
        let word = |word: &str| u32::from_str_radix(word, 16).ok().filter(|_| word.len() == 8);
        let words: Option<Vec<u32>> = entry.trim().split('-').map(word).collect();
        // The first four have what every 64-bit CPU needs.
        let words = words.filter(|words| (4..=XOAR_FEATURE_WORDS as usize).contains(&words.len()));
        let help = "copy a host's cpu_features from `xoar info`";
        let words =
            words.ok_or_else(|| entry.span.error("this is no list of a CPU's features", help))?;
        let earlier = common.unwrap_or_else(|| words.clone());
        common = Some(earlier.iter().zip(words).map(|(a, b)| a & b).collect());
    }
    Ok(common)
}
