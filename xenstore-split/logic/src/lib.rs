//! XenStore-Logic: parses one request, turns it into a step for XenStore-State, and words the
//! replies that need wording.
//!
//! Trusts State and nothing in the request. It keeps no state and decides no rights.
#![no_std]

extern crate alloc;

use alloc::{format, string::String, string::ToString, vec::Vec};
use xenstore_mailbox::{Answer, Command, Job, Query, Step};
use xenstore_wire::{DomId, Errno, Kind, PAYLOAD_MAX, decimal, path, strings, terminated};

/// The next step of a job.
pub fn serve<'a>(job: &Job<'a>) -> Step<'a> {
    let step = match (Kind::from_number(job.kind), &job.answer) {
        (None, _) => Err(Errno::Unsupported),
        (Some(kind), None) => parse(job.client, kind, job.payload),
        (Some(kind), Some(answer)) => word(kind, answer).map(Step::Reply),
    };
    step.unwrap_or_else(Step::Refuse)
}

fn parse(client: DomId, kind: Kind, payload: &[u8]) -> Result<Step<'_>, Errno> {
    let node = || arguments(payload).map(|[path]| absolute(client, path));
    let domain = |text| decimal(text).ok_or(Errno::Invalid);
    let command = match kind {
        Kind::Directory => return Ok(Step::Ask(Query::Children { path: node()?, offset: 0 })),
        Kind::DirectoryPart => {
            let [path, offset] = arguments(payload)?;
            let offset = decimal(offset).ok_or(Errno::Invalid)?;
            return Ok(Step::Ask(Query::Children { path: absolute(client, path), offset }));
        }
        Kind::GetPerms => return Ok(Step::Ask(Query::Permissions { path: node()? })),
        Kind::GetDomainPath => {
            let [id] = arguments(payload)?;
            return Ok(Step::Reply(terminated([path::home(domain(id)?)])));
        }
        Kind::Read => Command::Read(node()?),
        Kind::ReadChildren => Command::ReadChildren(node()?),
        Kind::Mkdir => Command::Mkdir(node()?),
        Kind::Rm => Command::Remove(node()?),
        Kind::Write => {
            let (path, value) = path_and_rest(payload)?;
            Command::Write(absolute(client, path), value)
        }
        Kind::SetPerms => {
            let (path, list) = path_and_rest(payload)?;
            let list = strings(list).ok_or(Errno::Invalid)?.into_iter().map(str::parse);
            Command::SetPermissions(absolute(client, path), list.collect::<Result<_, _>>()?)
        }
        Kind::Watch => {
            let (path, token) = path_and_token(payload)?;
            Command::Watch { path: absolute(client, path), token, relative: is_relative(path) }
        }
        Kind::Unwatch => {
            let (path, token) = path_and_token(payload)?;
            Command::Unwatch(absolute(client, path), token)
        }
        Kind::ResetWatches => Command::ResetWatches,
        Kind::TransactionStart => Command::Begin,
        Kind::TransactionEnd => match arguments(payload)? {
            ["T"] => Command::Commit,
            ["F"] => Command::Abort,
            _ => return Err(Errno::Invalid),
        },
        Kind::Introduce => Command::Introduce(domain(arguments::<3>(payload)?[0])?),
        Kind::IsDomainIntroduced => Command::IsIntroduced(domain(arguments::<1>(payload)?[0])?),
        // These are dom0's, and there is none. State follows Xen's list of domains by itself.
        Kind::Control | Kind::Release | Kind::Resume | Kind::SetTarget => {
            return Err(Errno::Denied);
        }
        Kind::WatchEvent | Kind::Error => return Err(Errno::Unsupported),
    };
    Ok(Step::Do(command))
}

fn word(kind: Kind, answer: &Answer) -> Result<Vec<u8>, Errno> {
    match answer {
        Answer::Permissions(list) => Ok(terminated(list.iter().map(ToString::to_string))),
        Answer::Children { generation, names, complete } if kind == Kind::DirectoryPart => {
            Ok(directory_part(*generation, names, *complete))
        }
        Answer::Children { names, complete: true, .. } => Ok(names.as_bytes().into()),
        Answer::Children { .. } => Err(Errno::TooBig),
    }
}

/// The generation and as many whole names as fit. An empty name marks the last part.
fn directory_part(generation: u64, names: &str, complete: bool) -> Vec<u8> {
    let mut reply = format!("{generation}\0");
    for name in names.split_inclusive('\0') {
        if !name.ends_with('\0') || reply.len() + name.len() >= PAYLOAD_MAX {
            return reply.into_bytes();
        }
        reply.push_str(name);
    }
    if complete {
        reply.push('\0');
    }
    reply.into_bytes()
}

fn arguments<const N: usize>(payload: &[u8]) -> Result<[&str; N], Errno> {
    strings(payload).and_then(|all| all.try_into().ok()).ok_or(Errno::Invalid)
}

fn until_nul(bytes: &[u8]) -> Result<(&[u8], &[u8]), Errno> {
    let end = bytes.iter().position(|&byte| byte == 0).ok_or(Errno::Invalid)?;
    Ok((&bytes[..end], &bytes[end + 1..]))
}

fn path_and_rest(payload: &[u8]) -> Result<(&str, &[u8]), Errno> {
    let (path, rest) = until_nul(payload)?;
    Ok((core::str::from_utf8(path).map_err(|_| Errno::Invalid)?, rest))
}

fn path_and_token(payload: &[u8]) -> Result<(&str, &[u8]), Errno> {
    let (path, rest) = path_and_rest(payload)?;
    match until_nul(rest)? {
        (token, []) => Ok((path, token)),
        _ => Err(Errno::Invalid),
    }
}

fn is_relative(path: &str) -> bool {
    !path.starts_with(['/', '@'])
}

fn absolute(client: DomId, path: &str) -> String {
    if is_relative(path) { path::join(&path::home(client), path) } else { path.into() }
}
