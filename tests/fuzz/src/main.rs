//! `fuzz` lists the targets, and `fuzz TARGET FILE...` runs one on those inputs.
//!
//! As `scripts/fuzz.sh` builds it, it is libFuzzer instead. It then runs the target `FUZZ_TARGET`,
//! after putting that target's seeds in the folder `FUZZ_CORPUS`.
#![cfg_attr(fuzzing, no_main)]

use fuzz::Target;

#[cfg(not(fuzzing))]
fn main() -> anyhow::Result<()> {
    use anyhow::Context;

    let mut arguments = std::env::args().skip(1);
    let Some(name) = arguments.next() else {
        fuzz::TARGETS.iter().for_each(|target| println!("{}", target.name));
        return Ok(());
    };
    let target = Target::named(&name).with_context(|| format!("there is no target `{name}`"))?;
    for file in arguments {
        (target.run)(&std::fs::read(&file).context(file)?);
    }
    Ok(())
}

#[cfg(fuzzing)]
static TARGET: std::sync::LazyLock<&Target> = std::sync::LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    Target::named(&name).unwrap_or_else(|| {
        let names = Vec::from_iter(fuzz::TARGETS.iter().map(|target| target.name));
        println!("{}", names.join("\n"));
        std::process::exit((!name.is_empty()).into())
    })
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(
    init: {
        let inputs = TARGET.inputs();
        let corpus = std::env::var("FUZZ_CORPUS").expect("FUZZ_CORPUS");
        for (index, input) in inputs.iter().enumerate() {
            std::fs::write(format!("{corpus}/seed-{index}"), input).expect("writing a seed");
        }
    },
    |input: &[u8]| (TARGET.run)(input)
);
