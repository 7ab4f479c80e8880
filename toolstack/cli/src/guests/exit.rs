//! Waits for the end of one run of a guest.

use anyhow::{Context, Result};
use xoar_api::{Exit, Route, WaitQuery};
use xoar_client::Client;

use crate::time::Deadline;

pub fn await_exit(
    client: &Client,
    guest: &str,
    serial: Option<u64>,
    deadline: Deadline,
) -> Result<Exit> {
    loop {
        let query = WaitQuery { serial, wait_ms: deadline.next_wait_ms() };
        if let Some(exit) = client.call(&Route::WaitGuest(guest.into(), query))? {
            return Ok(exit);
        }
        deadline.check().with_context(|| format!("{guest} still runs"))?;
    }
}
