//! What a Toolstack and a Mover say to each other.

use mover_protocol::{Answer, Error, Outcome, Purpose, Request, decode, encode};

/// What is accepted means the same when it is written again.
pub fn message(input: &[u8]) {
    if let Some(request) = decode::<Request>(input) {
        assert_eq!(decode(&encode(&request)), Some(request));
    }
    if let Some(outcome) = decode::<Outcome>(input) {
        assert!(outcome.as_ref().err().is_none_or(|error| !error.to_string().is_empty()));
        assert_eq!(decode(&encode(&outcome)), Some(outcome));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let requests = [Request::Send(9, Purpose::Save), Request::Fill { guest: 9, on_demand: true }];
    let outcomes: [Outcome; 2] = [Ok(Answer::Config), Err(Error::CpuLacks("avx".into()))];
    requests.iter().map(encode).chain(outcomes.iter().map(encode)).collect()
}
