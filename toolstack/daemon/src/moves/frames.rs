//! What a migration's round is made of. Each frame is four 64-bit big-endian numbers (its kind, a
//! volume's position, an offset and a length), and then that many bytes unless they are zeros.
//! The reader trusts none of it.

use std::io::Read;

use super::error::Error;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// These bytes go from one Mover to the other.
    Memory {
        length: u64,
    },
    Data {
        volume: u64,
        offset: u64,
        length: u64,
    },
    Zeros {
        volume: u64,
        offset: u64,
        length: u64,
    },
    End {
        is_last: bool,
    },
}

impl Frame {
    pub fn with(self, bytes: &[u8]) -> Vec<u8> {
        let numbers = match self {
            Self::Memory { length } => [1, 0, 0, length],
            Self::Data { volume, offset, length } => [2, volume, offset, length],
            Self::Zeros { volume, offset, length } => [3, volume, offset, length],
            Self::End { is_last } => [4 + u64::from(is_last), 0, 0, 0],
        };
        [numbers.map(u64::to_be_bytes).as_flattened(), bytes].concat()
    }

    pub fn read(from: &mut impl Read) -> Result<Self> {
        let mut numbers = [[0; 8]; 4];
        from.read_exact(numbers.as_flattened_mut()).map_err(crate::error::Error::BadUpload)?;
        Ok(match numbers.map(u64::from_be_bytes) {
            [1, 0, 0, length] => Self::Memory { length },
            [2, volume, offset, length] => Self::Data { volume, offset, length },
            [3, volume, offset, length] => Self::Zeros { volume, offset, length },
            [kind @ (4 | 5), 0, 0, 0] => Self::End { is_last: kind == 5 },
            _ => return Err(Error::BadRound.into()),
        })
    }
}
