//! Makes one call to the guest, and releases of its answer only what fits that call.

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use private_protocol::call::{self, Answer, Call, MAX_MESSAGE, WOULD_BLOCK};

use crate::machine::{Machine, Wait};
use crate::{Error, Result};

/// Linux has no error with a higher number.
const MAX_ERRNO: u16 = 4095;

pub struct Forwarder<M> {
    pub machine: M,
    pub patience: Duration,
    message: Vec<u8>,
    answer: Vec<u8>,
}

impl<M: Machine> Forwarder<M> {
    pub fn new(machine: M, patience: Duration) -> Self {
        Self { machine, patience, message: Vec::new(), answer: vec![0; MAX_MESSAGE] }
    }

    pub fn attach(&mut self) -> Result<u64> {
        self.machine.attach(self.patience)
    }

    /// `accept` returns `None` for an answer that cannot be true of this call.
    pub fn call<T>(
        &mut self,
        call: &Call,
        data: &[u8],
        accept: impl FnOnce(Answer, &[u8]) -> Option<T>,
    ) -> Result<T> {
        self.call_within(Wait { limit: Some(self.patience), after_input: None }, call, data, accept)
    }

    pub fn call_within<T>(
        &mut self,
        wait: Wait,
        call: &Call,
        data: &[u8],
        accept: impl FnOnce(Answer, &[u8]) -> Option<T>,
    ) -> Result<T> {
        call::encode(call, data, &mut self.message);
        let answer = self.machine.exchange(&self.message, &mut self.answer, wait);
        let outcome = answer.and_then(|answer| {
            call::decode(answer).ok_or(Error::FalseAnswer)?.validate(|answer| match answer {
                (Answer::Failed(WOULD_BLOCK), []) => Err(Error::WouldBlock),
                (Answer::Failed(errno @ 1..=MAX_ERRNO), []) => Err(Error::Guest(errno)),
                (head @ Answer::Data, data) | (head, data @ []) => {
                    accept(head, data).ok_or(Error::FalseAnswer)
                }
                _ => Err(Error::FalseAnswer),
            })
        });
        // A late answer could otherwise pass for that of the next call.
        if outcome.as_ref().is_err_and(|error| error.ends_session()) {
            self.machine.hang_up();
        }
        outcome
    }

    /// For a call that has no result.
    pub fn order(&mut self, call: &Call) -> Result<()> {
        self.call(call, &[], |answer, _| (answer == Answer::Done).then_some(()))
    }
}
