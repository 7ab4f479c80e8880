//! The booted copies of a stored guest, which wait to be taken.

use anyhow::Result;
use xoar_api::{Created, Route, SparePool, Take};

use crate::guests::create::{self, Launch};
use crate::output::table;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Hand out a spare of a stored guest, or start a new copy of it if none is ready
    Take {
        /// The stored guest
        name: String,
        /// The new guest's name; without it, one is made up and printed
        #[arg(long = "as", value_name = "NAME")]
        new_name: Option<String>,
        /// A rule beside those of the config, such as tcp:example.org:443
        #[arg(long, value_name = "RULE")]
        allow: Vec<String>,
        /// The manifest that gets the rules, if the guest has several
        #[arg(long, value_name = "NAME", requires = "allow")]
        manifest: Option<String>,
        /// A volume to attach, or a disk as in a config
        #[arg(long = "disk", value_name = "DISK")]
        disks: Vec<String>,
        #[command(flatten)]
        launch: Launch,
    },
    /// Show how many spares each stored guest has ready
    Spares,
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let client = session.client()?;
    let Command::Take { name, new_name, allow, manifest, disks, launch } = command else {
        return session.show::<Vec<SparePool>>(&client.call(&Route::Spares)?, |pools| list(pools));
    };
    let request = Take { name: new_name, allow, manifest, disks, paused: launch.paused };
    let created: Created = client.send(&Route::TakeSpare(name), &request)?;
    if request.name.is_none() && !session.json {
        say!("{}", created.guest.name);
    }
    create::follow(session, &launch, created, &[])
}

fn list(pools: &[SparePool]) {
    let rows = pools.iter().cloned().map(|SparePool { name, wanted, ready, booting, error }| {
        [
            name,
            wanted.to_string(),
            ready.to_string(),
            booting.to_string(),
            error.unwrap_or("-".into()),
        ]
    });
    table(["Name", "Wanted", "Ready", "Booting", "Error"], rows);
}
