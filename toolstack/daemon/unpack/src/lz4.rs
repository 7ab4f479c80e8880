//! Decodes one LZ4 block. Half of a kernel is runs of one byte, which `lz4_flex` copies a byte at a
//! time.

const MIN_MATCH: usize = 4;
/// In a token, a length that goes on in further bytes.
const LONG: usize = 15;
/// Short pieces are copied with these fixed lengths. What is too much gets overwritten.
const LITERALS: usize = 16;
const MATCH: usize = LONG - 1 + MIN_MATCH;

/// Returns the unpacked length, or `None` if the block is damaged or does not fit.
pub fn decode(mut packed: &[u8], output: &mut [u8]) -> Option<usize> {
    let mut end = 0;
    loop {
        decode_short(&mut packed, output, &mut end);

        let token = usize::from(*packed.split_off_first()?);
        let length = whole_length(token >> 4, &mut packed)?;
        output.get_mut(end..end + length)?.copy_from_slice(packed.split_off(..length)?);
        end += length;
        if packed.is_empty() {
            return Some(end);
        }
        let distance = u16::from_le_bytes(packed.split_off(..2)?.try_into().ok()?);
        let length = whole_length(token & LONG, &mut packed)? + MIN_MATCH;
        let (before, after) = output.split_at_mut(end);
        repeat(&before[end.checked_sub(distance.into())?..], after.get_mut(..length)?)?;
        end += length;
    }
}

/// Decodes sequences for as long as they are short and far from the ends, as most are.
#[inline(always)]
fn decode_short(packed: &mut &[u8], output: &mut [u8], end: &mut usize) {
    while let Some(head) = packed.first_chunk::<{ LITERALS + 2 }>()
        && let Some((before, after)) = output.split_at_mut_checked(*end)
        && let Some(after) = after.first_chunk_mut::<{ LITERALS + MATCH }>()
    {
        let (literals, length) = (usize::from(head[0] >> 4), usize::from(head[0]) & LONG);
        if literals == LONG || length == LONG {
            return;
        }
        let distance = usize::from(u16::from_le_bytes([head[literals + 1], head[literals + 2]]));
        let start = (*end + literals).wrapping_sub(distance);
        let Some(source) = before.get(start..).and_then(<[u8]>::first_chunk::<MATCH>) else {
            return;
        };
        after[..LITERALS].copy_from_slice(&head[1..=LITERALS]);
        after[literals..][..MATCH].copy_from_slice(source);
        *end += literals + length + MIN_MATCH;
        *packed = &packed[literals + 3..];
    }
}

fn whole_length(mut length: usize, packed: &mut &[u8]) -> Option<usize> {
    let mut goes_on = length == LONG;
    while goes_on {
        let more = *packed.split_off_first()?;
        (length, goes_on) = (length + usize::from(more), more == u8::MAX);
    }
    Some(length)
}

/// Fills `target` with `pattern`, over and over.
fn repeat(pattern: &[u8], target: &mut [u8]) -> Option<()> {
    match *pattern {
        [] => return None,
        [byte] => target.fill(byte),
        _ => {
            let mut done = pattern.len().min(target.len());
            target[..done].copy_from_slice(&pattern[..done]);
            while done < target.len() {
                let count = done.min(target.len() - done);
                target.copy_within(..count, done);
                done += count;
            }
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has literals and matches of many lengths, and matches that overlap themselves.
    fn sample() -> Vec<u8> {
        let mut bytes = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        bytes.truncate(3000);
        for period in 1..40 {
            bytes.extend((0..period * period + 4).map(|index| (period + index % period * 7) as u8));
        }
        bytes
    }

    #[test]
    fn a_block_comes_back_whole_and_only_if_it_fits() {
        let bytes = sample();
        let packed = lz4_flex::block::compress(&bytes);
        let mut output = vec![0xee; bytes.len()];
        assert_eq!(decode(&packed, &mut output), Some(bytes.len()));
        assert!(output == bytes);
        assert_eq!(decode(&packed, &mut output[1..]), None);
    }

    #[test]
    fn a_damaged_block_reads_as_it_does_for_another_decoder() {
        let (bytes, mut refused) = (sample(), 0);
        let packed = lz4_flex::block::compress(&bytes);
        let (mut ours, mut theirs) = (vec![0; bytes.len() + 99], vec![0; bytes.len() + 99]);
        for at in 0..packed.len() {
            let flipped = [&packed[..at], &[packed[at] ^ 0x93], &packed[at + 1..]].concat();
            for damaged in [&packed[..at], &flipped] {
                let length = decode(damaged, &mut ours);
                assert_eq!(length, lz4_flex::block::decompress_into(damaged, &mut theirs).ok());
                assert!(length.is_none_or(|length| ours[..length] == theirs[..length]));
                refused += usize::from(length.is_none());
            }
        }
        assert!(refused > 100);
        assert_eq!(decode(&[0x10, 7, 0, 0, 0x10, 7], &mut ours), None, "a distance of 0");
    }
}
