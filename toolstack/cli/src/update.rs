//! `xoar host update` and its relatives: they make an update, send it, and see it through its trial.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use host_update::{HEAD_BYTES, SLOT_BYTES};
use serde_json::json;
use xoar_api::PowerAction::Reboot;
use xoar_api::{GivenUp, HostImage, HostInfo, Route, RunningImage, Update, UpdateQuery};
use xoar_client::Client;
use xoar_config::Host;
use xoar_image::Parts;

use crate::host::{Ending, await_boot, power};
use crate::session::Session;
use crate::time::{Deadline, seconds};
use crate::{image, output};

/// How long a server may take from a reset to the start of Xen.
const FIRMWARE_TIME: Duration = Duration::from_secs(600);
const DEFAULT_TRIAL_S: u32 = 600;
const POLL_PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an update, send it, boot it and confirm it; the host falls back if it does not come up
    Update(Options),
    /// List the host's images, and say why one was given up
    Images,
    /// Keep the update that is on trial
    Confirm,
    /// Give up the update that waits, or else boot the image before the running one
    Revert(Ending),
}

#[derive(clap::Args)]
pub struct Options {
    /// The host's folder, or a file that --output has written
    #[arg(value_name = "HOSTDIR|FILE")]
    source: PathBuf,
    /// Only write the update to this file, which needs no host
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Where the credentials are that made the boot medium; the default is those of the context,
    /// or else credentials/HOST in the state folder
    #[arg(long, value_name = "FOLDER")]
    credentials: Option<PathBuf>,
    /// How long the new image has to come up and be confirmed; the default is 10m
    #[arg(long, value_name = "SECONDS", value_parser = trial)]
    trial: Option<u32>,
    /// Leave the update for the host's next boot
    #[arg(long, conflicts_with = "output")]
    no_reboot: bool,
    /// Leave the new image on trial, for `xoar host confirm`
    #[arg(long, conflicts_with = "output")]
    no_confirm: bool,
    /// Go ahead although the update stores data in a format that the running image cannot read
    #[arg(long, conflicts_with = "output")]
    convert: bool,
    #[command(flatten)]
    ending: Ending,
}

fn trial(text: &str) -> Result<u32, &'static str> {
    match seconds(text)?.as_secs() {
        seconds @ 10..=86_400 => Ok(seconds as u32),
        _ => Err("a trial lasts from 10 seconds to a day"),
    }
}

pub fn run(session: &Session, command: &Command) -> Result<()> {
    match command {
        Command::Update(options) => match &options.output {
            Some(file) => write(session, options, file),
            None => update(session, options),
        },
        Command::Images => list(session),
        Command::Confirm => {
            let client = session.client()?;
            client.call::<()>(&Route::ConfirmImage(describe(&client)?.1.name))?;
            session.done()
        }
        Command::Revert(ending) => revert(session, *ending),
    }
}

/// Fails for a host that can take no update.
fn describe(client: &Client) -> Result<(HostInfo, RunningImage)> {
    let host: HostInfo = client.call(&Route::Host)?;
    ensure!(host.host_controls, "only the host's Toolstack may see or change the host's images");
    match host.image.clone().filter(|image| image.medium.is_some()) {
        Some(image) => Ok((host, image)),
        None => bail!(
            "{} was not started by a boot medium that takes updates; write a new medium with \
             `xoar image` and boot it, once",
            host.host
        ),
    }
}

fn make(options: &Options, host: &Host, credentials: &Path) -> Result<(String, Vec<u8>)> {
    let (parts, settings) = (Parts::find()?, xoar_image::Options::of_medium(credentials)?);
    if settings.audit.is_none() {
        xoar_image::try_audit(host)?.iter().for_each(|warning| note!("{warning}"));
    }
    let trial_s = options.trial.unwrap_or(DEFAULT_TRIAL_S);
    let (manifest, update) = xoar_image::update(host, &parts, &settings, trial_s)?;
    if !settings.lab {
        image::warn_of_missing(&parts);
    }
    Ok((manifest.image.name, update))
}

fn write(session: &Session, options: &Options, file: &Path) -> Result<()> {
    let host = image::read_host(&options.source)?;
    let credentials = image::credentials(session, &host, options.credentials.clone())?;
    let (name, update) = make(options, &host, &credentials)?;
    std::fs::write(file, update).with_context(|| format!("cannot write {}", file.display()))?;
    let result = json!({ "host": host.name, "image": name, "file": file.display().to_string() });
    session.show(&result, |_| say!("Wrote image {name} of {} to {}.", host.name, file.display()))
}

/// Returns the bytes of the update for `target`.
fn obtain(session: &Session, options: &Options, target: &HostInfo) -> Result<Vec<u8>> {
    let source = &options.source;
    if !source.is_dir() {
        ensure!(options.trial.is_none(), "a file has its trial already; leave --trial out");
        let mut update = Vec::new();
        std::fs::File::open(source)
            .and_then(|file| file.take(SLOT_BYTES + 1).read_to_end(&mut update))
            .with_context(|| format!("cannot read {}", source.display()))?;
        return Ok(update);
    }
    let host = image::read_host(source)?;
    if host.name != target.host {
        bail!(host_update::Error::OtherHost { update: host.name, host: target.host.clone() });
    }
    // The holder's context names one folder of the host's credentials.
    let own = session.context()?.credentials;
    let is_holders = own.ends_with(&target.toolstack) && own.join("ca.key").exists();
    let of_context = own.parent().filter(|_| is_holders).map(PathBuf::from);
    let chosen = options.credentials.clone().or(of_context);
    Ok(make(options, &host, &image::credentials(session, &host, chosen)?)?.1)
}

fn update(session: &Session, options: &Options) -> Result<()> {
    let client = session.client()?;
    let (before, _) = describe(&client)?;
    let bytes = obtain(session, options, &before)?;

    // A refusal that comes in mid-upload may be lost with the connection, so the head goes first.
    let route = |check| Route::SendUpdate(UpdateQuery { convert: options.convert, check });
    let update: Update = client.send_bytes(&route(true), &bytes[..HEAD_BYTES.min(bytes.len())])?;
    let (name, length) = (&update.image, bytes.len() as u64);
    note!("Sending image {name}, of {} MiB", length.div_ceil(1 << 20));
    client.upload::<Update>(&route(false), &mut &bytes[..])?;
    let report = |state: &str, news: &str| {
        let result = json!({ "image": name, "state": state });
        session.show(&result, |_| say!("Image {name} {news}."))
    };
    let confirm =
        format!("`xoar host confirm` must follow within {} s of its start", update.trial_s);
    if options.no_reboot {
        return report("waiting", &format!("waits for the next boot; {confirm}"));
    }

    power(&client, Reboot, options.ending).context("the update waits for the host's next boot")?;
    note!("Rebooting {}", before.host);
    await_verdict(session, options, &update, &before.boot_id)?;
    match options.no_confirm {
        true => report("on_trial", &format!("is on trial; {confirm}")),
        false => report("good", "runs, and is confirmed"),
    }
}

/// Waits until the update runs, and confirms it. A failure to reach it or to confirm it is not the
/// end, since the host then falls back.
fn await_verdict(session: &Session, options: &Options, update: &Update, old: &str) -> Result<()> {
    let (client, name) = (session.client_with(POLL_PATIENCE)?, &update.image);
    let look = || -> Result<Option<Result<()>>> {
        let (host, running) = describe(&client)?;
        if host.boot_id == old {
            return Ok(None);
        }
        if running.name == *name {
            if !options.no_confirm {
                client.call::<()>(&Route::ConfirmImage(name.clone()))?;
            }
            return Ok(Some(Ok(())));
        }
        let images: Vec<HostImage> = client.call(&Route::Images)?;
        let given_up = images.into_iter().filter_map(|it| it.given_up).find(|it| it.image == *name);
        let why = given_up.map_or("the disk has no trace of it".into(), |it| it.message);
        Ok(Some(Err(anyhow!("image {name} was given up, and {} runs: {why}", running.name))))
    };
    let trial = Duration::from_secs(update.trial_s.into());
    let deadline = Deadline::after(Some(options.ending.grace + 2 * (FIRMWARE_TIME + trial)));
    loop {
        let trouble = match look() {
            Ok(Some(verdict)) => return verdict,
            Ok(None) => "it has not rebooted".into(),
            Err(error) => format!("{error:#}"),
        };
        deadline.check().with_context(|| format!("the host is not back ({trouble})"))?;
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn revert(session: &Session, ending: Ending) -> Result<()> {
    let client = session.client()?;
    let (before, _) = describe(&client)?;
    let images: Vec<HostImage> = client.call(&Route::Images)?;
    let latest = images.iter().find(|image| image.running || image.next);
    let Some(latest) = latest.filter(|image| !image.on_medium) else {
        bail!("the host runs the image on its boot medium, and no update waits");
    };
    if latest.given_up.is_none() {
        client.call::<()>(&Route::WithdrawImage(latest.name.clone()))?;
    }
    if latest.running {
        power(&client, Reboot, ending).context("the host's next boot starts the earlier image")?;
        note!("Rebooting {}", before.host);
        await_boot(session, Some(&before.boot_id), ending.grace + 2 * FIRMWARE_TIME)?;
    }
    let (given_up, running) = (&latest.name, describe(&session.client()?)?.1.name);
    let result = json!({ "given_up": given_up, "running": running });
    session.show(&result, |_| say!("Image {given_up} is given up, and {running} runs."))
}

fn list(session: &Session) -> Result<()> {
    let client = session.client()?;
    describe(&client)?;
    session.show(&client.call::<Vec<HostImage>>(&Route::Images)?, |images| {
        let mark = |is: bool| String::from(if is { "yes" } else { "" });
        let row = |image: &HostImage| {
            [
                image.name.clone(),
                String::from(if image.on_medium { "medium" } else { "disk" }),
                output::word(image.state),
                mark(image.running),
                mark(image.next),
                image.given_up.as_ref().map(why).unwrap_or_default(),
            ]
        };
        output::table(["Image", "On", "State", "Running", "Next", "Why"], images.iter().map(row));
    })
}

pub fn why(GivenUp { reason, message, .. }: &GivenUp) -> String {
    format!("{reason}: {message}")
}

pub fn warn_of_trial(host: &HostInfo) {
    if let Some(RunningImage { name, trial_left_s: Some(left), .. }) = &host.image {
        note!(
            "warning: image {name} is on trial, and the host falls back in {left} s unless \
             `xoar host confirm` keeps it"
        );
    }
}
