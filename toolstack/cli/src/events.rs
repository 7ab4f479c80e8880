//! `xoar events`: follows the stream of events, also across restarts.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use anyhow::Result;
use xoar_api::{Clock, EVENTS_START, Event, EventQuery, Route};

use crate::output::{self, word};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Options {
    /// Print the events that the Toolstack has kept, and end
    #[arg(long)]
    past: bool,
}

/// With `--json` it prints one object on each line.
pub fn follow(session: &Session, Options { past }: &Options) -> Result<()> {
    let mut query = EventQuery { after: past.then(|| EVENTS_START.into()), follow: Some(!past) };
    loop {
        let stream = session.client()?.download(&Route::Events(query.clone()))?;
        for line in BufReader::new(stream).lines() {
            let line = match line {
                // The Toolstack or NetBack has restarted.
                Err(_) if !past => break,
                line => line?,
            };
            if let Some(id) = line.strip_prefix("id: ") {
                query.after = Some(id.into());
            } else if let Some(data) = line.strip_prefix("data: ") {
                print(session, &serde_json::from_str(data)?)?;
            }
        }
        if *past {
            return Ok(());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn print(session: &Session, event: &Event) -> Result<()> {
    if session.json {
        return Ok(output::json_line(event)?);
    }
    let Event { wallclock_ns, kind, subject, detail, .. } = event.clone();
    let line = format!("{} {} {subject} {detail}", Clock { wallclock_ns }, word(kind));
    say!("{}", line.replace('\n', " ").trim_end());
    Ok(())
}
