//! Locks that threads can wait on. A panic ends the whole VM, so poisoning means nothing here.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A value, and a way to wait for it to change.
#[derive(Default)]
pub struct Monitor<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Monitor<T> {
    pub const fn new(value: T) -> Self {
        Self { value: Mutex::new(value), changed: Condvar::new() }
    }

    /// For reading, and for changes that nobody waits for.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.lock());
        self.changed.notify_all();
        result
    }

    pub fn lock_when(&self, ready: impl Fn(&T) -> bool) -> MutexGuard<'_, T> {
        let waited = self.changed.wait_while(self.lock(), |value| !ready(value));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// What `look` finds as soon as it finds something, or `None` at the deadline.
    pub fn wait_for<R>(&self, deadline: Instant, look: impl Fn(&T) -> Option<R>) -> Option<R> {
        let mut value = self.lock();
        loop {
            if let Some(found) = look(&value) {
                return Some(found);
            }
            let left = deadline.checked_duration_since(Instant::now())?;
            let waited = self.changed.wait_timeout(value, left);
            value = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// When a long poll ends.
pub fn poll_deadline(wait_ms: u64) -> Instant {
    Instant::now() + Duration::from_millis(wait_ms.min(xoar_api::MAX_WAIT_MS))
}

/// One lock for each name.
#[derive(Default)]
pub struct Claims(Monitor<BTreeSet<String>>);

/// The sole right to act on a name, until it is dropped.
pub struct Claim<'a>(&'a Claims, String);

impl Claims {
    pub fn claim(&self, name: &str) -> Claim<'_> {
        self.0.lock_when(|claimed| !claimed.contains(name)).insert(name.into());
        Claim(self, name.into())
    }

    pub fn try_claim(&self, name: &str) -> Option<Claim<'_>> {
        let free = self.0.lock().insert(name.into());
        free.then(|| Claim(self, name.into()))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0.0.update(|claimed| claimed.remove(&self.1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_claim_at_a_time() {
        let claims = Claims::default();
        let held = claims.claim("a");
        assert!(claims.try_claim("a").is_none());
        assert!(claims.try_claim("a").is_none(), "a failed attempt released the claim");
        assert!(claims.try_claim("b").is_some());
        drop(held);
        assert!(claims.try_claim("a").is_some());
    }
}
