//! Remembers what BlkBacks have said of volumes' names, since asking takes a dozen XenStore requests.
//!
//! Only this Toolstack can make, resize or delete its volumes, so an answer holds until it does.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use volumes::Volume;
use xen_abi::{DomId, Info};

use crate::Toolstack;
use crate::error::Result;
use crate::sync::Monitor;

const MAX_ANSWERS: usize = 256;

/// A BlkBack and a volume's name.
type Question = (DomId, String);

#[derive(Default)]
pub struct Lookups {
    answers: BTreeMap<Question, Option<Volume>>,
    /// How many changes are under way.
    changing: usize,
    /// Goes up as each starts or ends.
    generation: u64,
}

impl Lookups {
    pub(super) fn forget(&mut self) {
        self.answers.clear();
        self.generation += 1;
    }

    fn begin_change(&mut self) {
        self.changing += 1;
        self.forget();
    }

    fn end_change(&mut self) {
        self.changing -= 1;
        self.forget();
    }

    /// Keeps an answer, unless a change may have overtaken it since `generation`.
    fn learn(&mut self, generation: u64, question: Question, answer: Option<Volume>) {
        if self.changing == 0 && self.generation == generation {
            if self.answers.len() == MAX_ANSWERS {
                self.answers.pop_first();
            }
            self.answers.insert(question, answer);
        }
    }
}

/// A client for requests that change volumes. Nothing is remembered while one exists.
pub(super) struct Changing<'a>(volumes::Client, &'a Monitor<Lookups>);

impl Deref for Changing<'_> {
    type Target = volumes::Client;

    fn deref(&self) -> &volumes::Client {
        &self.0
    }
}

impl DerefMut for Changing<'_> {
    fn deref_mut(&mut self) -> &mut volumes::Client {
        &mut self.0
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        self.1.lock().end_change();
    }
}

impl Toolstack {
    pub(super) fn change_volumes(&self, backend: &Info) -> Result<Changing<'_>> {
        let client = self.volume_client(backend)?;
        self.lookups.lock().begin_change();
        Ok(Changing(client, &self.lookups))
    }

    pub fn find_volume(&self, backend: &Info, name: &str) -> Result<Option<Volume>> {
        let question = (backend.domid, name.to_owned());
        let lookups = self.lookups.lock();
        if let Some(answer) = lookups.answers.get(&question) {
            return Ok(answer.clone());
        }
        let generation = lookups.generation;
        drop(lookups);
        let answer = match self.volume_client(backend)?.find(name) {
            // The last life may have left BlkBack at work on it.
            Ok(volume) if !volume.complete => return Ok(Some(volume)),
            Ok(volume) => Some(volume),
            Err(volumes::Error::NotFound(_)) => None,
            Err(volumes::Error::Blank | volumes::Error::Foreign) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        self.lookups.lock().learn(generation, question, answer.clone());
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether an answer is kept, if these happen before it is asked for, on its way, and after.
    fn is_kept([before, meanwhile, after]: [&[fn(&mut Lookups)]; 3]) -> bool {
        let mut lookups = Lookups::default();
        before.iter().for_each(|step| step(&mut lookups));
        let generation = lookups.generation;
        meanwhile.iter().for_each(|step| step(&mut lookups));
        lookups.learn(generation, (5, "vmlinuz".into()), None);
        after.iter().for_each(|step| step(&mut lookups));
        !lookups.answers.is_empty()
    }

    #[test]
    fn an_answer_is_kept_only_if_no_change_can_have_outdated_it() {
        let [begin, end]: [fn(&mut Lookups); 2] = [Lookups::begin_change, Lookups::end_change];
        assert!(is_kept([&[begin, end], &[], &[]]));
        assert!(!is_kept([&[begin], &[], &[]]));
        assert!(!is_kept([&[begin], &[end], &[]]));
        assert!(!is_kept([&[], &[begin, end], &[]]));
        assert!(!is_kept([&[], &[], &[begin]]));
    }
}
