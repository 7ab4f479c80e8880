//! A client that drives a migration by the API, and so sees and can change all that a Toolstack does.

use std::io::Read;
use std::time::Duration;

use system_harness::Xoar;
use system_harness::traveller::{Traveller, has_secret, light};
use xoar_api::{Invitation, Migrant, Migrate, Move, MoveState, MoveStep, RoundQuery, Route};
use xoar_client::{Client, Context, Error};

use crate::{PAIR, belongings};

pub fn client(host: &Xoar) -> Client {
    let (address, credentials) = host.lab_context("toolstack");
    Client::new(&Context { address, credentials: credentials.into() }, Duration::from_secs(120))
        .unwrap()
}

pub fn step(host: &Xoar, id: &str, step: MoveStep) -> MoveState {
    client(host).call(&Route::MoveStep(id.into(), step)).unwrap()
}

/// Invites a guest, and returns its only round. The guest is then suspended.
pub fn record(guest: &str, source: &Xoar, target: &Xoar) -> (Migrant, String, Vec<u8>) {
    let source = client(source);
    let migrant: Migrant = source.call(&Route::Migrant(guest.into())).unwrap();
    let invitation: Invitation = client(target).send(&Route::Invite, &migrant).unwrap();
    let request = Migrate { migrant: migrant.clone(), invitation };
    let (id, mut round) =
        (source.send::<Move>(&Route::Migrate(guest.into()), &request).unwrap().id, Vec::new());
    source
        .download(&Route::SendRound(id.clone(), RoundQuery { last: true }))
        .unwrap()
        .read_to_end(&mut round)
        .unwrap();
    (migrant, id, round)
}

pub fn play(target: &Xoar, id: &str, mut round: &[u8]) -> Result<(), Error> {
    client(target).upload(&Route::ReceiveRound(id.into()), &mut round)
}

/// Returns where each frame of a round's memory starts, and last where the next frame does.
fn memory_frames(round: &[u8]) -> Vec<usize> {
    let number = |at: usize| usize::from_be_bytes(round[at..][..8].try_into().unwrap());
    std::iter::successors(Some(0), |at| (number(*at) == 1).then(|| at + 32 + number(at + 24)))
        .collect()
}

#[test]
#[ignore = "slow, so `make soak` runs it"]
fn a_migration_that_is_changed_cut_short_or_played_again_never_runs() {
    let [one, two] = &*PAIR;
    let mut guest = Traveller::start(one, "mark", light);
    guest.verify(4000);
    let assert_discarded = |id: &str, round: &[u8], why: &str| {
        // A refusal in the middle of a body may end the connection, and then the job has the cause.
        let refusal =
            format!("{} {}", play(two, id, round).unwrap_err(), two.json(&["volume", "jobs"]));
        assert!(refusal.contains(why), "{refusal}");
        assert_eq!(step(two, id, MoveStep::Take), MoveState::Discarded);
        step(two, id, MoveStep::Finish);
        assert!(two.guest_names().is_empty());
    };
    type Damage = fn(&mut Vec<u8>, &[usize]);
    let damages: [(Damage, &str); 2] = [
        (|round, frames| round[frames[3] + 100] ^= 1, "it has been changed"),
        (
            |round, frames| drop(round.drain(frames[frames.len() - 2]..frames[frames.len() - 1])),
            "cut short",
        ),
    ];
    for (damage, why) in damages {
        let (_, id, mut round) = record("mark", one, two);
        assert!(!has_secret(&round));
        let frames = memory_frames(&round);
        damage(&mut round, &frames);
        assert_discarded(&id, &round, why);
        assert_eq!(step(one, &id, MoveStep::Cancel), MoveState::Over);
    }
    guest.meet(one);

    let (migrant, id, round) = record("mark", one, two);
    play(two, &id, &round).unwrap();
    for (host, next) in [
        (one, MoveStep::Give),
        (two, MoveStep::Take),
        (one, MoveStep::Finish),
        (two, MoveStep::Finish),
    ] {
        step(host, &id, next);
    }
    guest.meet(two);
    guest.check();
    guest.end(two);
    let before = belongings(two);
    assert!(play(two, &id, &round[..32]).unwrap_err().to_string().contains("the move is over"));
    let again: Invitation = client(two).send(&Route::Invite, &migrant).unwrap();
    assert_discarded(&again.id, &round, "meant for another host");
    assert_eq!(belongings(two), before);
}
