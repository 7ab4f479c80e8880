//! The lab's private PostgreSQL, which takes the hosts' audit logs. Its data outlives them.

use anyhow::{Context, Result};
use lab_postgres::{Cluster, DATABASE, SERVER_NAME};
use vm_settings::AuditTarget;
use xoar_config::Host;

use crate::Lab;
use crate::network::{self, DATABASE_PORT};

impl Lab {
    pub fn database(&self) -> Cluster {
        Cluster::new(&self.shared.join("audit"))
    }

    /// Starts the database unless it runs, and lets the host reach it.
    pub fn start_database(&self) -> Result<()> {
        let database = self.database();
        let _lock = database.lock()?;
        self.forward(DATABASE_PORT, database.start().context("cannot start the lab's PostgreSQL")?)
    }

    /// Whether the running host was given a way to this database, even if that is stopped.
    pub fn host_has_database(&self) -> bool {
        let forward = self.shared.join(network::FORWARDS).join(format!("{DATABASE_PORT}.json"));
        forward.exists() && self.database().exists()
    }

    /// Does nothing if it does not run.
    pub fn stop_database(&self) -> Result<()> {
        let database = self.database();
        if database.exists() {
            let _lock = database.lock()?;
            database.stop()?;
        }
        Ok(())
    }
}

/// Runs before the image is built, and returns where the host is to send its log. That takes the
/// place of any database in `host.cfg`, which the lab's network does not reach.
pub fn start(lab: &Lab, host: &Host) -> Result<Option<AuditTarget>> {
    let Some(toolstack) = host.services.iter().find(|vm| vm.host) else { return Ok(None) };
    let Some(management) = &toolstack.management else { return Ok(None) };
    // The same disks may have been booted from what `xoar image` made, which has another key.
    let credentials = lab.home.join("credentials").join(&host.name).join(&*toolstack.name);
    let image_key = std::fs::read_to_string(credentials.join("server.key")).ok();
    lab.start_database()?;
    let user = lab.database().add_host(&host.name)?;
    Ok(Some(AuditTarget {
        address: (network::way_out(network::address_of(management)), DATABASE_PORT).into(),
        server_name: SERVER_NAME.into(),
        database: DATABASE.into(),
        tls: lab.database().tls(&user)?,
        user,
        former_spool_secret: image_key.as_deref().map(audit_db::spool::secret_for),
    }))
}
