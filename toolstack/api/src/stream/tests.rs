use std::io::{self, Read};

use super::*;

fn noise(length: usize, seed: u64) -> Vec<u8> {
    let byte = |n: u64| ((n + seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8 | 1;
    (0..length as u64).map(byte).collect()
}

fn summary(content: &[u8]) -> Summary {
    Summary { size_bytes: content.len() as u64, fingerprint: Fingerprint::of(0, content) }
}

/// Encodes `content` from pieces of `step` bytes, of which those of zeros are left out.
fn whole(content: &[u8], step: usize) -> Vec<u8> {
    let pieces = (0..).step_by(step).zip(content.chunks(step));
    let pieces = pieces.filter(|(_, piece)| **piece != vec![0; piece.len()]);
    let mut stream = Vec::new();
    let parts = encode(content.len() as u64, pieces.map(|(at, piece)| Ok((at, piece.into()))));
    PieceReader::new(parts).read_to_end(&mut stream).unwrap();
    stream
}

fn difference(old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut encoder = Encoder::new(Header { size: new.len() as u64, base: Some(summary(old)) });
    for (at, run) in (0..).step_by(MAX_RUN).zip(new.chunks(MAX_RUN)) {
        encoder.change(at as u64, &old[at.min(old.len())..old.len().min(at + MAX_RUN)], run);
    }
    let (stream, result) = encoder.finish();
    assert_eq!(result, summary(new));
    stream
}

fn merged(streams: &[&[u8]]) -> io::Result<Vec<u8>> {
    let merge = Merge::new((1..).zip(streams).map(|(n, stream)| (format!("file {n}"), *stream)))?;
    let mut content = vec![0; merge.size() as usize];
    for piece in merge {
        let (offset, bytes) = piece?;
        content[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
    }
    Ok(content)
}

#[test]
fn content_comes_back_from_pieces_of_any_shape_and_its_zeros_do_not_travel() {
    let content = [vec![0; 5000], noise(1_100_000, 1), vec![0; 17 << 20], vec![2; 3]].concat();
    for step in [512, 5000, MAX_RUN, 3 * MAX_RUN] {
        let stream = whole(&content, step);
        assert!(stream.len() < 1_115_000, "{}", stream.len());
        assert!(merged(&[&stream]).unwrap() == content, "{step}");
    }
}

#[test]
fn differences_carry_only_the_changed_blocks_and_add_up_to_the_last_content() {
    let first = noise(2 * MAX_RUN + 100, 2);
    let mut second = first.clone();
    second[MAX_RUN - 1..][..2].fill(0);
    second[8 * BLOCK..200 * BLOCK].fill(0);
    let mut third = [&second[..], &[0; MAX_RUN], &[7]].concat();
    third[9 * BLOCK] = 1;
    let streams = [whole(&first, BLOCK), difference(&first, &second), difference(&second, &third)];
    assert!(streams[1..].iter().all(|stream| stream.len() < 3 * BLOCK));
    let [a, b, c] = streams.each_ref().map(Vec::as_slice);
    assert!(merged(&[a, b]).unwrap() == second && merged(&[a, b, c]).unwrap() == third);
    assert!(merged(&[a, b, &difference(&second, &second)]).unwrap() == second);
    for (wrong, named) in [(&[b][..], "file 1"), (&[a, c], "file 2"), (&[a, b, b], "file 3")] {
        assert!(merged(wrong).unwrap_err().to_string().starts_with(named));
    }
}

#[test]
fn no_cut_changed_or_longer_stream_is_taken_for_whole() {
    let check = |mut stream: &[u8]| {
        Decoder::new(&mut stream)?.finish()?;
        expect_end(stream)
    };
    let old = [vec![1; BLOCK], b"a small volume".into()].concat();
    let new = [vec![0; BLOCK], b"another volume".into()].concat();
    for stream in [whole(&new, BLOCK), difference(&old, &new)] {
        check(&stream).unwrap();
        for at in 0..stream.len() {
            let mut changed = stream.clone();
            changed[at] ^= 1;
            assert!(check(&stream[..at]).is_err() && check(&changed).is_err(), "{at}");
        }
        assert!(check(&[&stream[..], &[0]].concat()).is_err());
    }
}

#[test]
fn an_extent_stays_inside_the_volume_and_the_limit() {
    let size = 4 << 20;
    for (numbers, why) in [
        (&[size - 4096, 8192][..], "beyond the volume"),
        (&[u64::MAX, 2], "beyond the volume"),
        (&[4096, u64::MAX], "beyond the volume"),
        (&[8192, 0, 4096, 0], "out of order"),
        (&[512, 4096], "whole blocks"),
        (&[0, 2 << 20], "more than"),
    ] {
        let mut stream = Encoder::new(Header { size, base: None }).take();
        stream.extend(numbers.iter().flat_map(|number: &u64| number.to_be_bytes()));
        let error = Decoder::new(stream.as_slice()).unwrap().finish().unwrap_err();
        assert!(error.to_string().contains(why), "{numbers:?}: {error}");
    }
}

#[test]
fn a_fingerprint_tells_where_a_block_lies() {
    let [data, zeros] = [noise(BLOCK, 3), vec![0; BLOCK]];
    let [first, second] = [[&data[..], &zeros].concat(), [&zeros[..], &data].concat()];
    assert_ne!(summary(&first), summary(&second));
}
