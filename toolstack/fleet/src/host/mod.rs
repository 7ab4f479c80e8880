//! Looks after a Host: asks it what it runs, and keeps its Nodes and its status true.

mod nodes;
mod survey;
mod tidy;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use serde_json::json;
use xoar_api::Route;

pub use self::nodes::is_out_of_service;
use self::survey::Survey;
use crate::cluster::{Result, is_deleted};
use crate::fleet::Fleet;
use crate::line::{Line, blocking};
use crate::names::{self, Identity};
use crate::peer::{Peer, Reach, runs};
use crate::resources::{Host, HostStatus};
use crate::toolstack::{self, Error::Unfit};

/// A host's backends, room and Secret are read again after so many polls.
const POLLS_FOR_A_SURVEY: u32 = 6;

struct Answer {
    line: Line,
    guests: Vec<xoar_api::Guest>,
    survey: Option<(Survey, [String; 2])>,
}

pub async fn reconcile(host: Arc<Host>, fleet: Arc<Fleet>) -> Result<Action> {
    let (name, mut status) = (host.name_any(), host.status.clone());
    let peer = fleet.peer(&name);
    if is_deleted(&*host) {
        nodes::cordon(&fleet, &status.nodes).await?;
        let guests = &fleet.guests.store;
        if guests.find(|guest| guest.status.places().any(|it| it.host == name)).is_none() {
            fleet.kubelet.hold(&*host, false).await?;
            return Ok(Action::await_change());
        }
    } else {
        fleet.kubelet.hold(&*host, true).await?;
    }

    match ask(&fleet, &host, &peer).await? {
        Ok(answer) => welcome(&fleet, &host, &peer, answer, &mut status).await?,
        Err(error) => {
            let state = if matches!(error, Unfit(_)) { "Unfit" } else { "Silent" };
            (status.state, status.message) = (state.into(), error.to_string());
            let before = std::mem::replace(&mut peer.known().reach, Reach::Silent);
            if !matches!(before, Reach::Silent) {
                fleet.wake_guests_on(&name);
            }
            nodes::set_ready(&fleet, &status.nodes, false).await?;
        }
    }
    if status != host.status {
        crate::log(format_args!("host {name}: {} {}", status.state, status.message));
        fleet.kubelet.patch::<Host>(None, &name, json!({"status": status})).await?;
        fleet.hosts.catch_up(None, &name, |it| it.status.state == status.state).await;
    }
    Ok(Action::requeue(fleet.options.poll))
}

/// The outer error is the cluster's, and says nothing about the host.
async fn ask(fleet: &Fleet, host: &Host, peer: &Peer) -> Result<toolstack::Result<Answer>> {
    let (reach, surveyed) = (peer.reach(), peer.known().surveyed.clone());
    if let (Reach::Up(line), Some((time, [address, _]))) = (&reach, &surveyed)
        && time.elapsed() < fleet.options.poll * POLLS_FOR_A_SURVEY
        && *address == host.spec.address
        && host.status.state == "Ready"
    {
        let guests = line.run(|line| line.call(Route::Guests)).await;
        return Ok(guests.map(|guests| Answer { line: line.clone(), guests, survey: None }));
    }

    let Some(secret) = fleet.kubelet.get::<Secret>(fleet.namespace(), &host.spec.secret).await?
    else {
        let (namespace, name) = (&fleet.options.namespace, &host.spec.secret);
        return Ok(Err(Unfit(format!("there is no Secret {namespace}/{name}"))));
    };
    let terms = [host.spec.address.clone(), secret.resource_version().unwrap_or_default()];
    let open = match reach {
        Reach::Up(line) if surveyed.is_some_and(|(_, then)| then == terms) => Some(line.toolstack),
        _ => None,
    };
    let (connector, lead) = (fleet.connector.clone(), fleet.lead.clone());
    let answer = blocking(move || {
        let files = secret.data.into_iter().flatten().map(|(name, bytes)| (name, bytes.0));
        let toolstack = open.map_or_else(|| connector.connect(&terms[0], &files.collect()), Ok)?;
        let line = Line { toolstack, lead };
        let (survey, guests) = (Survey::of(&line)?, line.call(Route::Guests)?);
        Ok(Answer { line, guests, survey: Some((survey, terms)) })
    });
    Ok(answer.await.and_then(|answer| {
        answer.survey.iter().try_for_each(|(it, _)| bind(fleet, host, peer, &it.info.host))?;
        Ok(answer)
    }))
}

/// Ties a Host to one machine. On another, its guests would seem to have ended and be started again.
fn bind(fleet: &Fleet, host: &Host, peer: &Peer, machine: &str) -> toolstack::Result<()> {
    let (name, peers) = (host.name_any(), fleet.peers.lock().unwrap());
    if let Some(own) = host.status.machine.as_ref().filter(|own| *own != machine) {
        return Err(Unfit(format!("{machine} answers at its address, and this Host is {own}")));
    }
    let has_it = |other: &Host| {
        let seen = peers.get(&other.name_any()).and_then(|it| it.known().machine.clone());
        other.name_any() != name
            && other.status.machine.clone().or(seen).as_deref() == Some(machine)
    };
    if let Some(other) = fleet.hosts.store.find(has_it) {
        let (other, fix) = (other.name_any(), "give each machine its own `name` in host.cfg");
        return Err(Unfit(format!("the Host {other} is {machine} already; {fix}")));
    }
    peer.known().machine = Some(machine.into());
    Ok(())
}

async fn welcome(
    fleet: &Arc<Fleet>,
    host: &Host,
    peer: &Peer,
    Answer { line, guests, survey }: Answer,
    status: &mut HostStatus,
) -> Result<()> {
    let name = host.name_any();
    let was_up = matches!(peer.reach(), Reach::Up(_));
    (status.state, status.message) = ("Ready".into(), String::new());
    if let Some((survey, terms)) = survey {
        status.nodes = nodes::keep(fleet, host, &survey, &guests).await?;
        status.machine = Some(survey.info.host.clone());
        let is_stray = |vm: &&String| {
            let Some((namespace, guest)) = names::guest_of(vm) else { return false };
            fleet.guests.get(Some(namespace), guest).is_none_or(|it| Identity::of(&it).vm != **vm)
        };
        status.strays = guests.iter().map(|it| &it.name).filter(is_stray).cloned().collect();
        tidy::images(fleet, &name, &line, survey.volumes);
        let mut known = peer.known();
        known.surveyed = Some((Instant::now(), terms));
        known.certificate_expires_s = survey.caller.expires_s;
    }
    nodes::put_in_service(fleet, &status.nodes, !was_up).await?;

    let running = HashSet::from_iter(guests.into_iter().filter(runs).map(|it| it.name));
    {
        let mut known = peer.known();
        let before = std::mem::replace(&mut known.running, running);
        known.reach = Reach::Up(line.clone());
        let changed =
            before.symmetric_difference(&known.running).filter_map(|it| names::guest_of(it));
        changed.for_each(|(namespace, guest)| fleet.guests.wake(Some(namespace), guest));
    }
    if !was_up {
        fleet.wake_guests_on(&name);
    }
    if !host.status.leftovers.is_empty() {
        tidy::leftovers(fleet, &name, &line);
    }
    nodes::renew_leases(fleet, peer, &status.nodes).await?;
    nodes::set_ready(fleet, &status.nodes, true).await
}
