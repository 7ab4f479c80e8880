//! Reads a guest's name from XenStore over and over, and prints the seconds that it took.

use std::error::Error;
use std::time::Instant;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [count, name] = &arguments[..] else {
        return Err("usage: xenstore-reader COUNT NAME".into());
    };
    let mut store = xenstore_client::Client::open()?;
    let start = Instant::now();
    for _ in 0..count.parse::<u32>()? {
        let found = store.read_text("name")?;
        if found.as_ref() != Some(name) {
            return Err(format!("the name is {found:?}, and not {name}").into());
        }
    }
    println!("{}", start.elapsed().as_secs_f64());
    Ok(())
}
