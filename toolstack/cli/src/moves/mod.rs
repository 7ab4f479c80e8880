//! Captures, saves, restores and migrations, and `xoar move` for those that are not over.

pub mod capture;
pub mod migrate;
pub mod restore;
pub mod save;
mod stock;

use anyhow::{Result, ensure};
use xoar_api::{Move, MoveState, MoveStep, Route, word};

use crate::output::table;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the saves and migrations that are not over
    List,
    /// Run a guest here again that this host has given away
    ///
    /// If the other host has taken it, there are then two copies. So first make sure that it has
    /// not, or is gone for good. `xoar migrate` asks it, and is the safe way.
    Resume { id: String },
    /// Forget a migration; a host that has given its guest away deletes it and its disks
    Finish { id: String },
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let client = session.client()?;
    let moves: Vec<Move> = client.call(&Route::Moves)?;
    let (id, step) = match command {
        Command::Resume { id } => (id, MoveStep::Resume),
        Command::Finish { id } => (id, MoveStep::Finish),
        Command::List => {
            let row = |it: &Move| [it.id.clone(), it.guest.clone(), word(it.state)];
            return session
                .show(&moves, |moves| table(["ID", "Guest", "State"], moves.iter().map(row)));
        }
    };
    ensure!(
        moves.iter().any(|it| it.id == id),
        "there is no move `{id}`; `xoar move list` shows them"
    );
    client.call::<MoveState>(&Route::MoveStep(id, step))?;
    session.done()
}
