//! Reads a list of limited length. A decoded item can be far larger than an encoded one, so the
//! size of a message is no limit on the memory that it takes.

use alloc::vec::Vec;
use core::fmt;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

struct Bounded<T>(Vec<T>, usize);

pub fn at_most<'a, D: Deserializer<'a>, T: Deserialize<'a>, const N: usize>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    from.deserialize_seq(Bounded(Vec::new(), N))
}

impl<'a, T: Deserialize<'a>> Visitor<'a> for Bounded<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "at most {} items", self.1)
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut items: A) -> Result<Vec<T>, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.0.len() == self.1 {
                return Err(A::Error::invalid_length(self.1 + 1, &self));
            }
            self.0.push(item);
        }
        Ok(self.0)
    }
}
