//! Guests whose configs are stored on the host's disk.

use anyhow::Result;
use xoar_api::{Autostart, DefineGuest, Route, StartQuery, StoredGuest, Updated};
use xoar_client::{Client, Error};

use crate::guests::create::{self, Config, Launch};
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a guest's config on the host, or replace the one of that name
    Define {
        #[command(flatten)]
        config: Config,
        /// Also start it whenever the host boots
        #[arg(long)]
        autostart: bool,
    },
    /// Change a guest's stored config, for its next start or reboot
    ///
    /// A file replaces the config, and settings alone are added to it. A guest that runs and is not
    /// stored yet is stored first.
    ConfigUpdate {
        guest: String,
        #[command(flatten)]
        config: Config,
    },
    /// Create a stored guest
    Start {
        name: String,
        #[command(flatten)]
        launch: Launch,
    },
    /// Start a guest whenever the host boots
    ///
    /// A guest that runs and is not stored yet is stored as it is, with its present devices.
    Autostart {
        guest: String,
        /// Keep it stored, and no longer start it
        #[arg(long)]
        off: bool,
        /// Guests start by rising order, and then by name; it is 100 until it is set
        #[arg(long)]
        order: Option<u32>,
    },
    /// Remove a stored config; the guest's volumes stay, and a running guest runs on
    Forget { name: String },
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let stored: StoredGuest = match command {
        Command::Define { config, autostart } => {
            let (_, request) = config.read()?;
            let client = session.client()?;
            let stored: StoredGuest = client.send(&Route::DefineGuest, &request)?;
            let setting = Autostart { autostart, order: None };
            if autostart {
                client.send(&Route::SetAutostart(stored.name), &setting)?
            } else {
                stored
            }
        }
        Command::ConfigUpdate { guest, config } => {
            let (shown, request) = config.read_update()?;
            let updated: Updated = session.client()?.send(&Route::UpdateGuest(guest), &request)?;
            create::show_warnings(&updated.warnings, &shown);
            updated.guest
        }
        Command::Start { name, launch } => {
            let route = Route::StartGuest(name, StartQuery { paused: launch.paused });
            return create::follow(session, &launch, session.client()?.call(&route)?, &[]);
        }
        Command::Autostart { guest, off, order } => {
            let client = session.client()?;
            let name = if off { guest } else { ensure_stored(&client, guest)? };
            client.send(&Route::SetAutostart(name), &Autostart { autostart: !off, order })?
        }
        Command::Forget { name } => {
            session.client()?.call::<()>(&Route::ForgetGuest(name))?;
            return session.done();
        }
    };
    session.show(&stored, |_| ())
}

/// Returns the name under which the guest is stored.
fn ensure_stored(client: &Client, guest: String) -> Result<String, Error> {
    let name = match client.call::<xoar_api::Guest>(&Route::Guest(guest.clone())) {
        Err(error) if error.is_not_found() => return Ok(guest),
        running => running?.name,
    };
    match client.call::<StoredGuest>(&Route::StoredGuest(name.clone())) {
        Err(error) if error.is_not_found() => {
            let config: DefineGuest = client.call(&Route::GuestConfig(name))?;
            client.send(&Route::DefineGuest, &config)
        }
        stored => stored,
    }
    .map(|stored| stored.name)
}
