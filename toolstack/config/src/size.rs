//! Sizes in bytes, as a disk's keys and the command line have them.

const UNITS: [&str; 5] = ["", "K", "M", "G", "T"];

/// Reads a size. Units are powers of 1024, however they are spelt.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    const HELP: &str = "write a whole number of bytes, or of K, M, G or T, such as 512M";
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start();
    let unit = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(unit);
    let power = UNITS.iter().position(|known| *known == unit).ok_or(HELP)?;
    number.parse::<u64>().ok().and_then(|number| number.checked_mul(1 << (10 * power))).ok_or(HELP)
}

/// Writes the exact size, in the largest unit that divides it.
pub fn show_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() as usize % 64 / 10).min(UNITS.len() - 1);
    format!("{}{}", bytes >> (10 * power), UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["16M", "16m", " 16 MiB", "16MB", "16384k", "16777216"] {
            assert_eq!(parse_size(text).map(show_size), Ok("16M".into()), "{text}");
        }
        for text in ["", "M", "-1", "1.5G", "16X", "99999999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!([0, 1025].map(show_size), ["0", "1025"]);
    }
}
