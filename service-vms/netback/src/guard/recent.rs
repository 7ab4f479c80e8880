//! What the rules have lately said about some connections. All segments in the middle of one get the
//! same answer, so this only saves time.

use super::Passage;
use super::segment::{PORTS, SOURCE, Segment};

const PLACES: usize = 16;

/// Both addresses and both ports.
type Ends = [u8; 12];

/// For one direction.
#[derive(Default)]
pub struct Recent([Option<(Ends, Passage)>; PLACES]);

fn place(segment: Segment) -> usize {
    // Linux calls from even ports.
    usize::from((segment.be16(PORTS) ^ segment.be16(PORTS + 2)) >> 1) % PLACES
}

impl Recent {
    #[inline]
    pub fn get(&self, segment: Segment) -> Option<Passage> {
        let (ends, passage) = self.0[place(segment)].as_ref()?;
        (*ends == segment.field(SOURCE)).then_some(*passage)
    }

    /// A refusal is not kept, since each is counted.
    pub fn note(&mut self, frame: &[u8], passage: Passage) -> Passage {
        if let (Some(segment), Passage::Open | Passage::Gate) = (Segment::parse(frame), passage) {
            self.0[place(segment)] = Some((segment.field(SOURCE), passage));
        }
        passage
    }
}
