//! `xoar bridge` and `xoar uplinks`: the host's networks, and the NICs behind them.

use anyhow::Result;
use xoar_api::{AddBridge, Bridge, BridgeQuery, Route, Uplink};

use crate::output::table;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the bridges that guests can be put on
    List,
    /// Add a bridge or a VLAN, for good
    ///
    /// Only the host's Toolstack may use it, unless toolstacks= names others.
    Add {
        /// As in host.cfg's `bridge` list, whole or as separate words: name=db vlan=30 mtu=9000
        #[arg(required = true)]
        spec: Vec<String>,
    },
    /// Remove a bridge that was added, and has no vifs
    Remove {
        name: String,
        /// The NetBack, where several have such a bridge
        #[arg(long, value_name = "NAME")]
        backend: Option<String>,
    },
}

fn either(which: bool, yes: &str, no: &str) -> String {
    if which { yes } else { no }.into()
}

pub fn run(session: &Session, command: Command) -> Result<()> {
    let client = session.client()?;
    match command {
        Command::List => {
            session.show::<Vec<Bridge>>(&client.call(&Route::Bridges)?, |bridges| list(bridges))
        }
        Command::Add { mut spec } => {
            // The name needs no key, as it needs none in `remove`.
            if !spec[0].split(',').next().is_some_and(|first| first.contains('=')) {
                spec[0].insert_str(0, "name=");
            }
            let bridge: Bridge =
                client.send(&Route::AddBridge, &AddBridge { spec: spec.join(",") })?;
            session.show(&bridge, |_| ())
        }
        Command::Remove { name, backend } => {
            client.call::<()>(&Route::RemoveBridge(name, BridgeQuery { backend }))?;
            session.done()
        }
    }
}

fn list(bridges: &[Bridge]) {
    let rows = bridges.iter().map(|bridge| {
        [
            bridge.name.clone(),
            bridge.backend.clone(),
            either(bridge.uplink, "yes", "no"),
            bridge.vlan.map(|vlan| vlan.to_string()).unwrap_or_default(),
            bridge.mtu.to_string(),
            either(bridge.added, "added", "host.cfg"),
            bridge.toolstacks.join(","),
        ]
    });
    table(["Name", "Backend", "Uplink", "VLAN", "MTU", "Origin", "Toolstacks"], rows);
}

pub fn uplinks(session: &Session) -> Result<()> {
    session.show::<Vec<Uplink>>(&session.client()?.call(&Route::Uplinks)?, |uplinks| {
        let ports = uplinks.iter().flat_map(|it| it.ports.iter().map(move |port| (it, port)));
        let rows = ports.map(|(uplink, port)| {
            [
                uplink.backend.clone(),
                port.port.to_string(),
                port.mac.clone(),
                port.driver.clone(),
                either(port.link, "up", "down"),
                either(port.active, "active", "backup"),
                port.mtu.to_string(),
                uplink.failovers.to_string(),
            ]
        });
        table(["Backend", "Port", "MAC", "Driver", "Link", "Role", "MTU", "Failovers"], rows);
    })
}
