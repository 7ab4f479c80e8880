//! The `xoar-fleet` program.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use xoar_fleet::{Options, metrics::Metrics, toolstack::Https};

/// Runs a fleet of Xoar hosts under Kubernetes
///
/// It finds the cluster as kubectl does: by KUBECONFIG, in ~/.kube/config, or as a Pod.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The namespace of the hosts' Secrets, and of the Pods that reserve room
    #[arg(long, default_value = "xoar-system")]
    namespace: String,
    /// The folder for the files of Images
    #[arg(long, value_name = "FOLDER", default_value = "/var/cache/xoar-fleet")]
    cache: PathBuf,
    /// Where /metrics and /healthz are served
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:9731")]
    listen: SocketAddr,
}

async fn run(Arguments { namespace, cache, listen }: Arguments) -> Result<()> {
    let listener = tokio::net::TcpListener::bind(listen).await;
    let listener = listener.with_context(|| format!("cannot listen on {listen}"))?;
    let client = kube::Client::try_default().await.context("cannot find the cluster")?;
    eprintln!("metrics are at http://{}/metrics", listener.local_addr()?);
    let metrics = Arc::new(Metrics::default());
    tokio::spawn(metrics.clone().serve(listener));

    let (mut term, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move {
        tokio::select! { _ = term.recv() => {}, _ = interrupt.recv() => {} }
    };
    let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let unique = std::fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    let options = Options::new(&namespace, &format!("{}-{unique:.8}", machine.trim()), cache);
    Ok(xoar_fleet::run(client, Arc::new(Https), options, metrics, stop).await?)
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    // Each request to a host takes a thread, and silent hosts must leave some for the others.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let outcome = runtime.enable_all().max_blocking_threads(4096).build().map(|runtime| {
        let outcome = runtime.block_on(run(arguments));
        runtime.shutdown_background();
        outcome
    });
    match outcome.map_err(Into::into).flatten() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
