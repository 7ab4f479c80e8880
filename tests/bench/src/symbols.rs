//! The names of a program's addresses.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use system_harness::Output;

pub struct Symbols(BTreeMap<u64, Vec<String>>);

impl Symbols {
    pub fn of(program: &Path) -> Self {
        let mut symbols = BTreeMap::<_, Vec<_>>::new();
        for line in Output::of(Command::new("nm").arg(program), b"").ok().lines() {
            if let [address, _, name] = Vec::from_iter(line.split(' '))[..]
                && let Ok(address) = u64::from_str_radix(address, 16)
            {
                symbols.entry(address).or_default().push(name.to_owned());
            }
        }
        Self(symbols)
    }

    pub fn address(&self, name: &str) -> Option<u64> {
        let found = self.0.iter().find(|(_, names)| names.iter().any(|it| it == name));
        found.map(|(address, _)| *address)
    }

    /// The function that `address` lies in, or `None` outside the program.
    pub fn name(&self, address: u64) -> Option<&str> {
        self.0.range(address..).next()?;
        self.0.range(..=address).next_back().map(|(_, names)| names[0].as_str())
    }
}
