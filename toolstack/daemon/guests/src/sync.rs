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

    /// Locks the value for reading, or for a change that nobody waits for.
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

    /// Returns what `look` finds as soon as it finds something, or `None` at the deadline.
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

/// Says when a long poll ends.
pub fn poll_deadline(wait_ms: u64) -> Instant {
    Instant::now() + Duration::from_millis(wait_ms.min(xoar_api::MAX_WAIT_MS))
}

/// One lock for each name.
#[derive(Default)]
pub struct NameLocks(Monitor<BTreeSet<String>>);

/// The sole right to act on some names, until it is dropped.
pub struct NameGuard<'a>(&'a NameLocks, Vec<String>);

impl NameLocks {
    /// Takes all of the names at once, so that two callers cannot wait for each other.
    pub fn lock(&self, names: &[&str]) -> NameGuard<'_> {
        let mut held = self.0.lock_when(|held| names.iter().all(|name| !held.contains(*name)));
        let names = Vec::from_iter(names.iter().map(|name| name.to_string()));
        held.extend(names.iter().cloned());
        NameGuard(self, names)
    }

    pub fn try_lock(&self, name: &str) -> Option<NameGuard<'_>> {
        let was_free = self.0.lock().insert(name.into());
        was_free.then(|| NameGuard(self, vec![name.into()]))
    }
}

impl Drop for NameGuard<'_> {
    fn drop(&mut self) {
        self.0.0.update(|held| self.1.iter().for_each(|name| _ = held.remove(name)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_one_holder_at_a_time() {
        let locks = NameLocks::default();
        let held = locks.lock(&["a", "b"]);
        assert!(locks.try_lock("a").is_none() && locks.try_lock("b").is_none());
        assert!(locks.try_lock("a").is_none(), "a failed attempt released the lock");
        assert!(locks.try_lock("c").is_some());
        drop(held);
        assert!(locks.try_lock("a").is_some() && locks.try_lock("b").is_some());
    }
}
