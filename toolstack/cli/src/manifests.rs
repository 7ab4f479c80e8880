//! Showing and changing what a guest may reach, and what it has tried.

use anyhow::Result;
use xoar_api::{ChangeRules, Clock, Manifest, Route, Traffic};

use crate::output::table;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the rules of a guest's manifests
    #[command(name = "network-rules")]
    Rules { guest: String },
    /// Add rules to a running guest's manifest, and to its stored config
    #[command(name = "network-allow")]
    Allow {
        guest: String,
        /// Such as tcp:example.org:443 or in:tcp:192.0.2.0/24:22
        #[arg(required = true)]
        rules: Vec<String>,
        /// Revoke all other rules in the same step
        #[arg(long)]
        only: bool,
        #[command(flatten)]
        which: Which,
    },
    /// Take rules from a running guest's manifest, and cut the connections that they allowed
    #[command(name = "network-revoke")]
    Revoke {
        guest: String,
        #[arg(required_unless_present = "all")]
        rules: Vec<String>,
        /// Revoke every rule
        #[arg(long, conflicts_with = "rules")]
        all: bool,
        #[command(flatten)]
        which: Which,
    },
    /// Show what a guest's manifests have allowed and refused
    #[command(name = "network-log")]
    Log {
        guest: String,
        /// Show only what was refused
        #[arg(long)]
        refused: bool,
    },
}

#[derive(clap::Args)]
pub struct Which {
    /// The manifest, if the guest has several
    #[arg(long, value_name = "NAME")]
    manifest: Option<String>,
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let client = session.client()?;
    let change = |guest, request: ChangeRules| {
        session.show::<Manifest>(&client.send(&Route::ChangeRules(guest), &request)?, |_| ())
    };
    match command {
        Command::Rules { guest } => session
            .show::<Vec<Manifest>>(&client.call(&Route::Manifests(guest))?, |all| list_rules(all)),
        Command::Allow { guest, rules: allow, only: clear, which: Which { manifest } } => {
            change(guest, ChangeRules { manifest, clear, allow, revoke: Vec::new() })
        }
        Command::Revoke { guest, rules: revoke, all: clear, which: Which { manifest } } => {
            change(guest, ChangeRules { manifest, clear, revoke, allow: Vec::new() })
        }
        Command::Log { guest, refused } => {
            let mut lines: Vec<Traffic> = client.call(&Route::NetworkLog(guest))?;
            lines.retain(|line| !refused || line.verdict == "refused");
            session.show(&lines, |lines| list_traffic(lines))
        }
    }
}

fn list_rules(manifests: &[Manifest]) {
    for Manifest { name, rules, hash, vifs } in manifests {
        let vifs = Vec::from_iter(vifs.iter().map(u32::to_string)).join(", ");
        say!("{name} on vif {vifs}, with the hash {hash}");
        rules.iter().for_each(|rule| say!("  {rule}"));
    }
}

fn list_traffic(lines: &[Traffic]) {
    let time = |wallclock_ns| Clock { wallclock_ns }.to_string();
    let rows = lines.iter().cloned().map(|line| {
        [
            time(line.first_ns),
            time(line.last_ns),
            line.vif.to_string(),
            line.verdict,
            line.direction,
            line.protocol,
            line.peer.unwrap_or("-".into()),
            line.port.map_or("-".into(), |port| port.to_string()),
            line.count.to_string(),
        ]
    });
    table(["First", "Last", "Vif", "Verdict", "Way", "Protocol", "Peer", "Port", "Count"], rows);
}
