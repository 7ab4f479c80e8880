//! Runs PostgreSQL's programs, which refuse to run as root.

use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

const PACKAGES: &str = "/usr/lib/postgresql";
const FIX: &str = "install Debian's postgresql package, or name its bin folder in XOAR_POSTGRES";

/// The user and group that stand in for root.
fn stand_in() -> Result<Option<(u32, u32)>> {
    if !rustix::process::geteuid().is_root() {
        return Ok(None);
    }
    let id = |option| {
        String::from_utf8(Command::new("id").args([option, "postgres"]).output().ok()?.stdout)
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    id("-u").zip(id("-g")).map(Some).with_context(|| format!("there is no user `postgres`; {FIX}"))
}

/// Gives a folder and the files in it to the user that the programs run as.
pub fn hand_over(folder: &Path) -> Result<()> {
    let Some((user, group)) = stand_in()? else { return Ok(()) };
    for entry in fs::read_dir(folder)? {
        chown(entry?.path(), Some(user), Some(group))?;
    }
    Ok(chown(folder, Some(user), Some(group))?)
}

/// The programs of the release that made the data, or else of the newest.
fn programs(folder: &Path) -> Result<PathBuf> {
    if let Some(chosen) = env::var_os("XOAR_POSTGRES") {
        return Ok(std::path::absolute(chosen)?);
    }
    let made_by = fs::read_to_string(folder.join("data/PG_VERSION")).ok();
    let releases = fs::read_dir(PACKAGES).into_iter().flatten().flatten();
    let release = releases
        .filter(|entry| entry.path().join("bin/initdb").exists())
        .filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok())
        .filter(|release| {
            made_by.as_ref().is_none_or(|made_by| made_by.trim() == release.to_string())
        })
        .max();
    let wanted = made_by.as_deref().unwrap_or("14 or later").trim();
    let release =
        release.with_context(|| format!("PostgreSQL {wanted} is not in {PACKAGES}; {FIX}"))?;
    Ok(format!("{PACKAGES}/{release}/bin").into())
}

/// `@` in an argument is `folder`.
///
/// The program is handed the folder as a descriptor. Its own user may not be able to walk there,
/// as with anything below `/root`, and `pg_ctl` passes paths through a shell.
pub fn run(folder: &Path, program: &str, arguments: &[&str]) -> Result<()> {
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec 9<"$0" && cd / && exec "$@""#]).arg(folder);
    if let Some((user, group)) = stand_in()? {
        command.args([
            "setpriv",
            "--clear-groups",
            &format!("--reuid={user}"),
            &format!("--regid={group}"),
        ]);
    }
    command.arg(programs(folder)?.join(program));
    command.args(arguments.iter().map(|argument| argument.replace('@', "/proc/self/fd/9")));
    // PGDATA, PGPORT and their kin are meant for some other server.
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH"));
    let output = command.stdin(Stdio::null()).output().context("cannot run sh")?;
    ensure!(
        output.status.success(),
        "{program} failed: {}; the server's log is {}",
        String::from_utf8_lossy(&output.stderr).trim().replace('\n', " "),
        folder.join("log").display()
    );
    Ok(())
}
