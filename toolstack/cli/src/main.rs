//! The `xoar` command. It trusts its user and the Toolstack that it talks to, but cleans the text
//! that guests and service VMs wrote before that reaches a terminal.

#[macro_use]
mod output;

mod args;
mod audit;
mod backups;
mod bridges;
mod check;
mod console;
mod contexts;
mod credentials;
mod devices;
mod events;
mod graph;
mod guests;
mod host;
mod image;
mod inspect;
mod lab;
mod manifests;
mod moves;
mod rescue;
mod screen;
mod services;
mod session;
mod shares;
mod spares;
mod stored;
mod terminal;
mod time;
mod top;
mod transactions;
mod update;
mod upgrade;
mod vcpus;
mod volumes;
mod xl;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use xoar_api::GuestAction;

use args::{Arguments, Command};
use guests::ending;
use output::Failure;
use session::Session;

fn main() -> ExitCode {
    let Arguments { session, command, .. } = xl::parse();
    let Err(error) = run(&session, command) else {
        return ExitCode::SUCCESS;
    };
    output::report(&error, session.json);
    ExitCode::from(error.downcast_ref::<Failure>().map_or(1, |failure| failure.status))
}

fn run(session: &Session, command: Command) -> Result<()> {
    match command {
        Command::Create(options) => guests::create::run(session, &options),
        Command::List(options) => guests::list::run(session, &options),
        Command::Console(options) => console::run(session, &options),
        Command::Logs { guest, follow, previous } => {
            console::logs(session, &guest, follow, previous)
        }
        Command::Vncviewer(options) => screen::view(session, &options),
        Command::Shutdown(options) => ending::stop(session, &options, GuestAction::Shutdown),
        Command::Reboot(options) => ending::stop(session, &options, GuestAction::Reboot),
        Command::Destroy { guest, .. } => guests::destroy(session, guest),
        Command::Pause { guest } => guests::act(session, guest, GuestAction::Pause),
        Command::Unpause { guest } => guests::act(session, guest, GuestAction::Unpause),
        Command::Wait(options) => ending::wait(session, &options),
        Command::Domid { guest } => guests::identify(session, guest, |guest| guest.domid),
        Command::Domname { guest } => guests::identify(session, guest, |guest| guest.name),
        Command::Device(command) => devices::run(session, command),
        Command::Manifest(command) => manifests::run(session, command),
        Command::Stored(command) => stored::run(session, command),
        Command::Spare(command) => spares::run(session, command),
        Command::Rename { guest, name } => guests::rename(session, guest, name),
        Command::VcpuList { guests } => vcpus::list(session, &guests),
        Command::Share(command) => shares::run(session, command),
        Command::Top(options) => top::run(session, &options),
        Command::DumpCore(options) => moves::capture::of_guest(session, options),
        Command::Save(options) => moves::save::run(session, options),
        Command::Restore(options) => moves::restore::run(session, options),
        Command::Migrate(options) => moves::migrate::run(session, &options),
        Command::Move(command) => moves::run(session, command),
        Command::Tx(command) => transactions::run(session, command),
        Command::Events(options) => events::follow(session, &options),
        Command::Metrics => inspect::metrics(session),
        Command::Info => inspect::info(session),
        Command::Dmesg => inspect::dmesg(session),
        Command::Store(options) => inspect::store(session, options),
        Command::Host(command) => host::run(session, &command),
        Command::Volume(options) => volumes::run(session, options),
        Command::Backup(options) => backups::take::run(session, options),
        Command::Recover(options) => backups::recover::run(session, options),
        Command::Bridge(command) => bridges::run(session, command),
        Command::Uplinks => bridges::uplinks(session),
        Command::Service(command) => services::run(session, command),
        Command::Audit(options) => audit::run(session, *options),
        Command::Graph { format } => graph::show(session, format),
        Command::Check { file } => check::run(session, &file),
        Command::Rescue(command) => rescue::run(session, command),
        Command::Image(options) => image::run(session, &options),
        Command::Lab(arguments) => lab::run(session, arguments),
        Command::Context(command) => contexts::run(session, command),
        Command::Credential(command) => credentials::run(session, command),
        Command::Openapi => Ok(output::json(&xoar_api::openapi())?),
        Command::Manual { folder } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(Arguments::command(), &folder))
            .with_context(|| format!("cannot write man pages to {}", folder.display())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut Arguments::command(),
                xl::program_name(),
                &mut script,
            );
            output::write(&script);
            Ok(())
        }
        Command::Other(words) => Err(xl::explain(&words[0], &Arguments::command())),
    }
}
