//! Takes a volume stream apart, and trusts nothing in it.

use std::io::{self, Read};
use std::ops::Range;

use super::blocks::{BLOCK, Buffer, Fingerprint, MAX_RUN};
use super::format::{Checksum, Header, MAGIC, Summary, VERSION, ZEROS};

/// No sum of two offsets overflows below this size.
const MAX_SIZE: u64 = 1 << 62;

/// Whole blocks of a volume, of which only its last may be short.
#[derive(Clone, Debug, PartialEq)]
pub struct Extent<'a> {
    pub range: Range<u64>,
    /// There are none where the extent is zeros.
    pub bytes: Option<&'a [u8]>,
}

/// It reads no further than the stream's end, so another may follow.
pub struct Decoder<R> {
    stream: R,
    header: Header,
    checksum: Checksum,
    /// The sum over the bytes so far.
    fingerprint: Fingerprint,
    /// The last extent, whose bytes are in the buffer if it has any.
    range: Range<u64>,
    has_bytes: bool,
    buffer: Buffer,
    summary: Option<Summary>,
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the volume stream {why}"))
}

/// Fails unless `stream` has no more bytes.
pub fn expect_end(mut stream: impl Read) -> io::Result<()> {
    if stream.read(&mut [0])? > 0 { Err(invalid("goes on after its end")) } else { Ok(()) }
}

fn fill(stream: &mut impl Read, bytes: &mut [u8]) -> io::Result<()> {
    stream.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid("is cut short"),
        _ => error,
    })
}

impl<R: Read> Decoder<R> {
    pub fn new(stream: R) -> io::Result<Self> {
        let (checksum, fingerprint, range, has_bytes, buffer, summary) = Default::default();
        let header = Header { size: 0, base: None };
        let mut decoder =
            Self { stream, header, checksum, fingerprint, range, has_bytes, buffer, summary };
        if decoder.numbers()? != [u64::from_be_bytes(MAGIC)] {
            return Err(invalid("does not start as one"));
        }
        let [version, size, base_size, base] = decoder.numbers()?;
        decoder.check()?;
        if version != VERSION {
            return Err(invalid(&format!("has version {version}; use a newer release")));
        } else if size > MAX_SIZE || base_size > size {
            return Err(invalid("states an impossible size"));
        }
        let base = Summary { size_bytes: base_size, fingerprint: Fingerprint(base) };
        decoder.header = Header { size, base: (base_size > 0).then_some(base) };
        Ok(decoder)
    }

    pub fn header(&self) -> Header {
        self.header
    }

    /// Returns the next extent. Only `None` says that the stream was whole and undamaged.
    pub fn extent(&mut self) -> io::Result<Option<Extent<'_>>> {
        if self.summary.is_none() {
            self.advance()?;
        }
        Ok(self.current())
    }

    /// Checks the rest of the stream, and returns the content that it leads to.
    pub fn finish(&mut self) -> io::Result<Summary> {
        loop {
            match self.summary {
                Some(summary) => return Ok(summary),
                None => self.advance()?,
            }
        }
    }

    pub fn into_inner(self) -> R {
        self.stream
    }

    /// Returns the last extent again. Before the first it is an empty one.
    pub(super) fn current(&self) -> Option<Extent<'_>> {
        let bytes = || &self.buffer[..(self.range.end - self.range.start) as usize];
        let extent = || Extent { range: self.range.clone(), bytes: self.has_bytes.then(bytes) };
        self.summary.is_none().then(extent)
    }

    fn advance(&mut self) -> io::Result<()> {
        let ([offset, word], size) = (self.numbers()?, self.header.size);
        let (length, has_bytes) = (word & !ZEROS, word & ZEROS == 0);
        if (offset, word) == (size, 0) {
            return self.end();
        } else if offset < self.range.end || offset >= size || length > size - offset {
            return Err(invalid("is damaged: an extent is out of order or beyond the volume"));
        } else if [offset, offset + length].iter().any(|&at| at % BLOCK as u64 != 0 && at != size) {
            return Err(invalid("is damaged: an extent is not of whole blocks"));
        } else if has_bytes && length > MAX_RUN as u64 {
            return Err(invalid("is damaged: an extent has more than 1 MiB"));
        }
        (self.range, self.has_bytes) = (offset..offset + length, has_bytes && length > 0);
        if self.has_bytes {
            let bytes = &mut self.buffer[..length as usize];
            fill(&mut self.stream, bytes)?;
            let share = Fingerprint::of(offset, bytes);
            self.checksum.add(share.0);
            self.fingerprint = self.fingerprint + share;
        }
        Ok(())
    }

    fn end(&mut self) -> io::Result<()> {
        let [fingerprint] = self.numbers()?.map(Fingerprint);
        self.check()?;
        if self.header.base.is_none() && fingerprint != self.fingerprint {
            return Err(invalid("is damaged: it does not have its fingerprint"));
        }
        self.summary = Some(Summary { size_bytes: self.header.size, fingerprint });
        Ok(())
    }

    fn check(&mut self) -> io::Result<()> {
        let found = self.checksum.value();
        match self.numbers()? == [found] {
            true => Ok(()),
            false => Err(invalid("is damaged: it does not have its checksum")),
        }
    }

    fn numbers<const N: usize>(&mut self) -> io::Result<[u64; N]> {
        let mut bytes = [[0; 8]; N];
        fill(&mut self.stream, bytes.as_flattened_mut())?;
        let numbers = bytes.map(u64::from_be_bytes);
        numbers.iter().for_each(|number| self.checksum.add(*number));
        Ok(numbers)
    }
}
