//! What a guest that has been taken over could run in the place of `xoar-host`.
//!
//! | Arguments | Does |
//! |---|---|
//! | `serve NAME FILE` | Tells the lie that a path `/lie/WHICH` names, and adds the whole buffer to `FILE` at each call |
//! | `reach DOMID` | Tries to map that domain's pages and to offer it a session, and prints what came of it |
//! | `null COUNT`, `open PATH COUNT` | Makes Linux's own calls, for the benchmark's baseline |

use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, bail};
use linux_agent::{EventChannel, SharedPages};
use private_protocol::call::{self, Answer, Call, MAX_MESSAGE};
use private_protocol::meeting::OFFER;
use xenstore_client::Client;
use xoar_host::{Application, Link};

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["serve", name, file] => {
            let (mut application, mut seen) = (Application::find(name)?, File::create(file)?);
            loop {
                serve(&mut application.link()?, &mut seen)?;
            }
        }
        ["reach", domid] => reach(domid.parse()?)?,
        ["null", count] => (0..count.parse::<u32>()?).for_each(|_| _ = rustix::process::getppid()),
        ["open", path, count] => {
            (0..count.parse::<u32>()?).try_for_each(|_| File::open(path).map(drop))?
        }
        _ => bail!("unknown arguments"),
    }
    Ok(())
}

fn serve(link: &mut Link, seen: &mut File) -> Result<()> {
    let (mut taken, mut message, mut lie) = ([0; MAX_MESSAGE], Vec::new(), String::new());
    while let Some(call) = link.take(&mut taken)? {
        seen.write_all(link.buffer.read_into(0, &mut vec![0; link.buffer.size()]).opaque())?;
        let (call, data) =
            call::decode(call).and_then(|it| it.check(|_| true)).context("a call")?;
        if let Call::Open(_, path, _) = call {
            lie = path.trim_start_matches("/lie/").into();
        }
        let (answer, data) = match (call, lie.as_str()) {
            (Call::Open(fd, ..), "descriptor") => (Answer::Opened(fd - 1), vec![]),
            (Call::Open(fd, ..), _) => (Answer::Opened(fd), vec![]),
            (Call::Read(..), "silence") => continue,
            (Call::Read(..), "length") => {
                link.announce(u32::MAX);
                continue;
            }
            (Call::Read(_, most), "excess") => (Answer::Data, vec![b'x'; most as usize + 1]),
            (Call::Read(..), "kind") => (Answer::Offset(7), vec![]),
            (Call::Read(..), "ready") => (Answer::Failed(call::WOULD_BLOCK), vec![]),
            (Call::Read(..), _) => (Answer::Data, b"honest".into()),
            // The application's console has this descriptor.
            (Call::Poll { .. }, _) => (Answer::Ready(vec![0]), vec![]),
            (Call::Write(_), _) => (Answer::Written(data.len() as u32 + 4096), vec![]),
            _ => (Answer::Done, vec![]),
        };
        call::encode(&answer, &data, &mut message);
        link.answer(&message);
    }
    Ok(())
}

fn reach(domid: u16) -> Result<()> {
    let mapped = (0..32).filter(|grant| SharedPages::map(domid, &[*grant]).is_ok()).count();
    let bound = (1..32).filter(|port| EventChannel::bind(domid, *port).is_ok()).count();
    let channel = EventChannel::offer(domid).is_ok();
    let mut store = Client::open()?;
    let node = store.write(&format!("/local/domain/{domid}/{OFFER}"), "").is_ok();
    // A guest writes its own grant table, so only the application's map can be refused.
    let (_page, grants) = SharedPages::give(domid, 1)?;
    println!("mapped {mapped} bound {bound} channel {channel} node {node} granted {}", grants[0]);
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
