//! Who may use the API: roles, rates, expiry and revocations.

pub mod operators;
pub mod policy;
mod rates;
pub mod revocations;
