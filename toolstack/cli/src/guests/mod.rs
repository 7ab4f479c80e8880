//! The commands on guests, with `xl`'s flags and columns. Those that are one request are here.

pub mod create;
pub mod ending;
pub mod exit;
pub mod list;

use std::fmt::Display;

use anyhow::Result;
use serde::Serialize;
use xoar_api::{Guest, GuestAction, Rename, Route};

use crate::session::Session;

pub fn identify<T: Display + Serialize>(
    session: &Session,
    guest: String,
    part: fn(Guest) -> T,
) -> Result<()> {
    let guest = session.client()?.call(&Route::Guest(guest))?;
    session.show(&part(guest), |part| say!("{part}"))
}

pub fn destroy(session: &Session, guest: String) -> Result<()> {
    session.client()?.call::<()>(&Route::DestroyGuest(guest))?;
    session.done()
}

pub fn rename(session: &Session, guest: String, name: String) -> Result<()> {
    session.client()?.send::<()>(&Route::RenameGuest(guest), &Rename { name })?;
    session.done()
}

pub fn act(session: &Session, guest: String, action: GuestAction) -> Result<()> {
    session.client()?.call::<()>(&Route::GuestAction(guest, action))?;
    session.done()
}
