//! Writes to a pipe without copying.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};

use rustix::pipe::{IoSliceRaw, SpliceFlags, vmsplice};

/// Writes all of `bytes` to a pipe that holds `capacity` bytes at most.
pub fn write_to_pipe(mut pipe: &File, capacity: usize, bytes: &[u8]) -> io::Result<()> {
    // The pipe only borrows the first part. Once the second is in it, the first has been read.
    let (mut lent, copied) = bytes.split_at(bytes.len().saturating_sub(capacity));
    while !lent.is_empty() {
        // SAFETY: a pipe's writing end only reads the bytes.
        let count =
            unsafe { vmsplice(pipe, &[IoSliceRaw::from_slice(lent)], SpliceFlags::empty()) };
        lent = &lent[count?..];
    }
    pipe.write_all(copied)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn the_reader_gets_the_bytes_as_they_were_although_the_writer_uses_its_buffer_again() {
        const LENGTH: usize = 300_001;
        let (reader, writer) = rustix::pipe::pipe().unwrap();
        let capacity = rustix::pipe::fcntl_getpipe_size(&writer).unwrap();
        std::thread::spawn(move || {
            let (writer, mut buffer) = (File::from(writer), vec![0; LENGTH]);
            for round in 0..50 {
                buffer.fill(round);
                write_to_pipe(&writer, capacity, &buffer).unwrap();
            }
        });
        let (mut reader, mut read) = (File::from(reader), vec![0; LENGTH]);
        for round in 0..50 {
            read.chunks_mut(1000).for_each(|piece| reader.read_exact(piece).unwrap());
            assert!(read == [round; LENGTH], "round {round}");
        }
    }
}
