//! The block protocol (`io/blkif.h`, 64-bit layout), and the checks on a request.
//! Trusts nothing in one. What passes lies inside the volume.

use std::ops::Range;

use tainted::Tainted;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The protocol's unit, whatever the disk's own.
pub const SECTOR: u64 = 512;
const SECTORS_PER_PAGE: u8 = 8;
const DIRECT_SEGMENTS: usize = 11;
/// In an indirect request. It is also all that Linux asks for.
pub const MAX_SEGMENTS: usize = 32;

const READ: u8 = 0;
const WRITE: u8 = 1;
const FLUSH: u8 = 3;
const DISCARD: u8 = 5;
const INDIRECT: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Okay = 0,
    Error = -1,
    NotSupported = -2,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Segment {
    pub reference: u32,
    first_sector: u8,
    last_sector: u8,
    padding: u16,
}

impl Segment {
    pub fn offset(&self) -> u16 {
        u16::from(self.first_sector) * SECTOR as u16
    }

    pub fn bytes(&self) -> usize {
        usize::from(self.last_sector - self.first_sector + 1) * SECTOR as usize
    }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Request {
    operation: u8,
    /// The number of segments, or the operation of an indirect request.
    second: u8,
    /// The number of segments of an indirect request.
    third: u16,
    padding: u32,
    id: u64,
    sector: u64,
    /// An indirect request has here a handle and the grants of the pages that list its segments.
    /// A discard has its number of sectors.
    segments: [Segment; DIRECT_SEGMENTS],
}

#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    id: u64,
    operation: u8,
    padding: u8,
    status: i16,
    end_padding: u32,
}

/// What a frontend may do with its volume.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// A multiple of [`SECTOR`].
    pub bytes: u64,
    pub writable: bool,
    pub discard: bool,
}

pub enum Segments {
    Direct(Tainted<Vec<Segment>>),
    /// They are listed in the page with this grant.
    Indirect(u32),
}

/// A request of a kind that is allowed, whose place is not checked yet.
pub struct Command {
    pub write: bool,
    /// At most [`MAX_SEGMENTS`], and 0 only for a flush or a discard.
    pub count: usize,
    pub segments: Segments,
    sector: Tainted<u64>,
    /// These bytes of the volume are to be discarded.
    pub discard: Option<Range<u64>>,
}

/// Data to move between a frontend's pages and the disk.
pub struct Transfer {
    /// In the volume.
    pub offset: u64,
    pub bytes: usize,
    pub segments: Vec<Segment>,
}

impl Reply {
    /// The id and the operation are the frontend's to choose, and go back as they came.
    pub fn to(request: Tainted<Request>, status: Status) -> Self {
        let operation =
            |it: Request| if it.operation == INDIRECT { it.second } else { it.operation };
        let (id, operation) = (request.map(|it| it.id).token(), request.map(operation).token());
        Self { id, operation, padding: 0, status: status as i16, end_padding: 0 }
    }
}

impl Command {
    pub fn parse(request: Request, access: &Access) -> Result<Self, Status> {
        if request.operation == DISCARD && access.discard {
            return Self::discard(request, access).ok_or(Status::Error);
        }
        let (operation, count, limit, segments) = if request.operation == INDIRECT {
            let reference = u32::read_from_suffix(request.segments[0].as_bytes());
            let segments = Segments::Indirect(reference.map_err(|_| Status::Error)?.1);
            (request.second, request.third.into(), MAX_SEGMENTS, segments)
        } else {
            let segments = Segments::Direct(Tainted::new(request.segments.to_vec()));
            (request.operation, request.second.into(), DIRECT_SEGMENTS, segments)
        };
        if ![READ, WRITE, FLUSH].contains(&operation) {
            return Err(Status::NotSupported);
        }
        // A flush may carry data to write.
        let (flush, write) = (operation == FLUSH, operation != READ && count > 0);
        if count > limit || (count == 0 && !flush) || (write && !access.writable) {
            return Err(Status::Error);
        }
        Ok(Self { write, count, segments, sector: Tainted::new(request.sector), discard: None })
    }

    fn discard(request: Request, access: &Access) -> Option<Self> {
        let sectors = u64::read_from_bytes(request.segments[0].as_bytes()).ok()?;
        let end =
            request.sector.checked_add(sectors).filter(|end| *end <= access.bytes / SECTOR)?;
        let (segments, sector) = (Segments::Direct(Tainted::new(Vec::new())), Tainted::new(0));
        let discard = Some(request.sector * SECTOR..end * SECTOR);
        Some(Self { write: false, count: 0, segments, sector, discard })
    }

    /// Checks the segments, and that the whole transfer lies in the volume.
    pub fn place(&self, segments: Tainted<Vec<Segment>>, access: &Access) -> Option<Transfer> {
        let in_page =
            |s: &Segment| s.first_sector <= s.last_sector && s.last_sector < SECTORS_PER_PAGE;
        let segments = segments.validate(|mut segments| {
            segments.truncate(self.count);
            segments.iter().all(in_page).then_some(segments).ok_or(())
        });
        let segments = segments.ok()?;
        let bytes: usize = segments.iter().map(Segment::bytes).sum();
        let last_start = access.bytes.checked_sub(bytes as u64)?;
        let start = self.sector.at_most(last_start / SECTOR)? * SECTOR;
        Some(Transfer { offset: start, bytes, segments })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VOLUME: Access = Access { bytes: 64 * SECTOR, writable: true, discard: false };

    fn request(operation: u8, sector: u64, pages: &[(u8, u8)]) -> Request {
        let mut request =
            Request { operation, second: pages.len() as u8, sector, ..Request::default() };
        for (segment, &(first_sector, last_sector)) in request.segments.iter_mut().zip(pages) {
            *segment = Segment { first_sector, last_sector, ..Segment::default() };
        }
        request
    }

    fn place(request: Request, access: &Access) -> Result<(u64, usize), Status> {
        let command = Command::parse(request, access)?;
        let Segments::Direct(segments) = &command.segments else { panic!("indirect") };
        let transfer = command.place(segments.clone(), access).ok_or(Status::Error)?;
        Ok((transfer.offset, transfer.bytes))
    }

    #[test]
    fn the_layout_is_xens() {
        assert_eq!((size_of::<Request>(), size_of::<Reply>()), (112, 16));
    }

    #[test]
    fn a_transfer_stays_inside_the_volume() {
        assert_eq!(place(request(WRITE, 54, &[(0, 7), (3, 4)]), &VOLUME), Ok((54 * 512, 5120)));
        for sector in [55, 64, 1 << 55, u64::MAX - 9, u64::MAX] {
            for operation in [READ, WRITE, FLUSH] {
                let outside = request(operation, sector, &[(0, 7), (3, 4)]);
                assert_eq!(place(outside, &VOLUME), Err(Status::Error), "sector {sector}");
            }
        }
        assert_eq!(place(request(READ, 0, &[(0, 7); 9]), &VOLUME), Err(Status::Error));
    }

    #[test]
    fn bad_segments_are_refused() {
        for pages in [&[][..], &[(0, 8)], &[(5, 4)], &[(0, 0), (255, 255)], &[(0, 0); 12]] {
            assert_eq!(place(request(READ, 0, pages), &VOLUME), Err(Status::Error), "{pages:?}");
        }
    }

    #[test]
    fn a_read_only_volume_takes_no_data() {
        let access = Access { writable: false, ..VOLUME };
        assert_eq!(place(request(WRITE, 0, &[(0, 0)]), &access), Err(Status::Error));
        assert_eq!(place(request(FLUSH, 0, &[(0, 0)]), &access), Err(Status::Error));
        let indirect = Request { second: WRITE, third: 1, ..request(INDIRECT, 0, &[]) };
        assert!(Command::parse(indirect, &access).is_err());
        assert!(place(request(READ, 0, &[(0, 0)]), &access).is_ok());
        assert!(Command::parse(request(FLUSH, u64::MAX, &[]), &access).is_ok());
    }

    #[test]
    fn an_indirect_request_is_bounded_and_answered_as_its_inner_operation() {
        let mut bytes = [0; 112];
        bytes[..4].copy_from_slice(&[INDIRECT, WRITE, MAX_SEGMENTS as u8, 0]);
        bytes[28] = 77;
        let indirect = Request::read_from_bytes(&bytes).unwrap();
        let command = Command::parse(indirect, &VOLUME).unwrap();
        assert!(matches!(command.segments, Segments::Indirect(77)));
        assert_eq!(Reply::to(Tainted::new(indirect), Status::Okay).operation, WRITE);
        assert!(Command::parse(Request { third: 33, ..indirect }, &VOLUME).is_err());
        assert!(Command::parse(Request { second: INDIRECT, ..indirect }, &VOLUME).is_err());
    }

    #[test]
    fn a_discard_stays_inside_the_volume() {
        let discard = |sector, sectors: u64| {
            let mut request = request(DISCARD, sector, &[]);
            request.segments[0].as_mut_bytes().copy_from_slice(sectors.as_bytes());
            Command::parse(request, &Access { discard: true, ..VOLUME }).map(|it| it.discard)
        };
        assert_eq!(discard(60, 4), Ok(Some(60 * 512..64 * 512)));
        for (sector, sectors) in [(60, 5), (65, 0), (1, u64::MAX), (u64::MAX, 2), (1 << 55, 1)] {
            assert_eq!(discard(sector, sectors), Err(Status::Error), "{sector} {sectors}");
        }
    }

    #[test]
    fn barriers_and_discards_that_were_not_offered_are_not_supported() {
        for operation in [2, 5, 200] {
            assert_eq!(place(request(operation, 0, &[(0, 0)]), &VOLUME), Err(Status::NotSupported));
        }
    }
}
