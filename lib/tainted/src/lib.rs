//! Marks data that another domain, a recovery box or a tenant's image controls.
//!
//! A [`Tainted`] value is a private copy, so it cannot change after it was checked. It has no
//! `Deref`, `Debug` or comparison: the only way to its content is a validator.
//!
//! ```
//! let length = tainted::Tainted::new(70_000_u32);
//! assert_eq!(length.at_most(4096), None);
//! ```
//!
//! ```compile_fail
//! let length = tainted::Tainted::new(7_usize);
//! let byte = [0_u8; 16][length];
//! ```
#![no_std]

/// A value that has not been checked yet.
#[derive(Clone, Copy)]
#[must_use]
pub struct Tainted<T>(T);

impl<T> Tainted<T> {
    pub const fn new(value: T) -> Self {
        Self(value)
    }

    /// Hands the value to a validator, which makes a trusted value of it or refuses it.
    pub fn validate<U, E>(self, validator: impl FnOnce(T) -> Result<U, E>) -> Result<U, E> {
        validator(self.0)
    }

    /// The value, if it satisfies `rule`.
    pub fn check(self, rule: impl FnOnce(&T) -> bool) -> Option<T> {
        rule(&self.0).then_some(self.0)
    }

    /// Picks out or converts a part, which stays tainted.
    pub fn map<U>(self, part: impl FnOnce(T) -> U) -> Tainted<U> {
        Tainted(part(self.0))
    }

    pub const fn as_ref(&self) -> Tainted<&T> {
        Tainted(&self.0)
    }

    /// Joins two values that are checked against each other.
    pub fn zip<U>(self, other: Tainted<U>) -> Tainted<(T, U)> {
        Tainted((self.0, other.0))
    }
}

impl<T: AsRef<[u8]>> Tainted<T> {
    /// Releases bytes that are passed on unread. No size or offset can leave this way.
    pub fn opaque(self) -> T {
        self.0
    }
}

impl<T: Into<u64>> Tainted<T> {
    /// Releases a number that only names something, such as a request's id or sequence number.
    /// Every value of one is valid, because it is only compared, advanced or handed back.
    pub fn token(self) -> T {
        self.0
    }
}

impl<T: PartialEq> Tainted<T> {
    /// Whether it is `expected`.
    pub fn is(self, expected: T) -> bool {
        self.0 == expected
    }
}

impl<T: PartialOrd> Tainted<T> {
    /// The value, if it does not exceed `limit`.
    pub fn at_most(self, limit: T) -> Option<T> {
        self.check(|value| *value <= limit)
    }
}

/// The length of a copy was chosen by whoever made it, so it is trusted.
impl<T> Tainted<&[T]> {
    pub const fn len(&self) -> usize {
        self.0.len()
    }

    pub const fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
