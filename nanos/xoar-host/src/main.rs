//! `xoar-host NAME`: serves the calls of this guest's private application `NAME`, until it is ended.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use private_protocol::call::{self, Call, MAX_MESSAGE};
use rustix::fs::Mode;
use xoar_host::{Application, Descriptors, Link};

const USAGE: &str = "Usage: xoar-host NAME

Carries out the file and socket calls of this guest's private application NAME, with the rights of
the user who runs it. It goes on through restarts of the application and moves of the guest.";

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    match Vec::from_iter(arguments.iter().map(|it| it.to_str()))[..] {
        [Some("-h" | "--help")] => println!("{USAGE}"),
        [Some("-V" | "--version")] => println!("xoar-host {}", env!("CARGO_PKG_VERSION")),
        [Some(name)] if !name.starts_with('-') => {
            let Err(error) = run(name);
            eprintln!("xoar-host: {error:#}");
            return ExitCode::FAILURE;
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn run(name: &str) -> Result<std::convert::Infallible> {
    // No other user may reach a socket of the application's.
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
    let mut application = Application::find(name)?;
    loop {
        let mut link = application.link()?;
        serve(&mut link)?;
        link.end()?;
    }
}

fn serve(link: &mut Link) -> Result<()> {
    let (mut descriptors, mut read, mut message) = (Descriptors::default(), vec![], vec![]);
    let mut taken = [0; MAX_MESSAGE];
    while let Some(call) = link.take(&mut taken)? {
        // The application may do whatever this process may, so each call that has a form is valid.
        let call = call::decode::<Call>(call).and_then(|call| call.check(|_| true));
        let (mut call, data) = call.context("the application is of a later version than this")?;
        let answer = loop {
            let start = matches!(call, Call::Poll { .. }).then(Instant::now);
            if let Ok(answer) = descriptors.serve(&call, data, &mut read, &link.files()) {
                break answer;
            } else if !link.look(Some(Duration::ZERO))? {
                return Ok(());
            } else if let (Call::Poll { wait_ms, .. }, Some(start)) = (&mut call, start) {
                let left = wait_ms.map(|ms| ms.saturating_sub(start.elapsed().as_millis() as u32));
                *wait_ms = if link.is_cancelled() { Some(0) } else { left };
            }
        };
        call::encode(&answer, &read, &mut message);
        link.answer(&message);
    }
    Ok(())
}
