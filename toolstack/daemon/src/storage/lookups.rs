//! Remembers what BlkBacks have said of volumes' names, since asking takes a dozen XenStore
//! requests.
//!
//! Only this Toolstack can make, resize or delete its volumes, so an answer holds until it does.

use std::collections::BTreeMap;

use volumes::Volume;
use xen_abi::DomId;

const MAX_ANSWERS: usize = 256;

/// A BlkBack and a volume's name.
pub type Question = (DomId, String);

#[derive(Default)]
pub struct Lookups {
    answers: BTreeMap<Question, Option<Volume>>,
    /// How many changes are under way.
    changing: usize,
    /// Goes up as each starts or ends.
    generation: u64,
}

impl Lookups {
    /// Returns the answer if it is known, and otherwise the generation to pass to [`Self::learn`].
    pub fn recall(&self, question: &Question) -> Result<Option<Volume>, u64> {
        self.answers.get(question).cloned().ok_or(self.generation)
    }

    pub fn forget(&mut self) {
        self.answers.clear();
        self.generation += 1;
    }

    pub fn begin_change(&mut self) {
        self.changing += 1;
        self.forget();
    }

    pub fn end_change(&mut self) {
        self.changing -= 1;
        self.forget();
    }

    /// Keeps an answer, unless a change may have overtaken it since `generation`.
    pub fn learn(&mut self, generation: u64, question: Question, answer: Option<Volume>) {
        if self.changing == 0 && self.generation == generation {
            if self.answers.len() == MAX_ANSWERS {
                self.answers.pop_first();
            }
            self.answers.insert(question, answer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether an answer is cached, if these happen before it is asked for, on its way, and after.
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
