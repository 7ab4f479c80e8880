//! `xoar audit verify`, and the file of chain heads that it keeps away from the database.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use audit_db::report::visible;
use audit_db::verify::{Chain, Head, verify};
use serde::{Deserialize, Serialize};
use serde_json::json;
use xoar_client::state;

use super::connection::{Purpose, Server};
use crate::output::Failure;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Options {
    /// Only this host
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Also check that the chains still pass through the heads in this file
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Write the heads to this file if nothing was tampered with; keep it off the database's machine
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

#[derive(Default, Serialize, Deserialize)]
struct Heads {
    heads: Vec<Head>,
}

pub fn run(session: &Session, server: &Server, options: &Options) -> Result<()> {
    let mut kept: Heads = match &options.against {
        Some(file) => state::read(file)?
            .with_context(|| format!("there is no file {}; --save writes one", file.display()))?,
        None => Heads::default(),
    };
    let has_heads = options.against.is_some() || options.save.is_some();
    let purpose = if has_heads { Purpose::CompareHeads } else { Purpose::Verify };
    let chains = server.with_database(session, purpose, |database| {
        Ok(verify(database, options.host.as_deref(), &kept.heads)?)
    })?;
    let problems = || chains.iter().flat_map(|chain| &chain.problems);
    let ok = problems().next().is_none();
    session.show(&json!({ "ok": ok, "hosts": chains }), |_| chains.iter().for_each(describe))?;

    if let Some(file) =
        options.save.as_ref().filter(|_| !problems().any(|problem| problem.is_tampering()))
    {
        kept.heads.retain(|head| chains.iter().all(|chain| chain.head.host != head.host));
        kept.heads.extend(chains.iter().map(|chain| chain.head.clone()));
        state::write(&std::path::absolute(file)?, &kept)?;
    }
    ensure!(ok, Failure { status: 1, message: None });
    Ok(())
}

fn describe(Chain { head, boots, problems }: &Chain) {
    let host = visible(&head.host);
    if problems.is_empty() && head.position == 0 {
        say!("{host}: no record has arrived yet");
    } else if problems.is_empty() {
        say!("{host}: the chain of {} records is intact; its head is {}", head.position, head.hash);
    }
    problems.iter().for_each(|problem| say!("{host}: FAILED: {problem}"));
    if problems.iter().any(|problem| problem.is_tampering()) {
        return;
    }
    for (index, boot) in boots.iter().enumerate().filter(|(_, boot)| !boot.complete) {
        let why = if index + 1 == boots.len() { "still runs, or lost power" } else { "lost power" };
        say!(
            "{host}: boot {} is incomplete: no closing record follows its record {}; it {why}",
            boot.boot,
            boot.last_sequence
        );
    }
}
