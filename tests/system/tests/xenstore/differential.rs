//! Seeded games of random requests give the same replies and events as on Debian's C xenstored.

use system_harness::{StoreProbe, soak};
use xenstore_client::{Client, Transport};
use xenstore_probes::{Game, PLAYERS};

use crate::HOST;
use crate::oracle::Oracle;

const IDS: [u16; PLAYERS] = [11, 12, 13];

type Transcripts = [Vec<String>; PLAYERS];

fn play<T: Transport + Send>(clients: &mut [Client<T>; PLAYERS], game: Game) -> Transcripts {
    std::thread::scope(|scope| {
        let mut seats = 0..;
        let players = clients.each_mut().map(|client| {
            let seat = seats.next().unwrap();
            scope.spawn(move || game.play(client, seat).unwrap())
        });
        players.map(|player| player.join().unwrap())
    })
}

/// Compares `ours` with the C daemon on each seed.
fn compare(seeds: u64, turns: u32, mut ours: impl FnMut(Game) -> Transcripts) {
    let mut oracle = Oracle::start();
    let (mut clients, mut all) = (IDS.map(|id| oracle.guest(id)), vec![]);
    for seed in 0..seeds {
        let game = Game { seed, turns, players: IDS };
        let (expected, found) = (play(&mut clients, game), ours(game));
        for (seat, (expected, found)) in expected.iter().zip(&found).enumerate() {
            let same = expected.iter().zip(found).take_while(|(a, b)| a == b).count();
            assert!(
                expected == found,
                "seed {seed}, seat {seat}, after:\n{}\nxenstored: {:?}\nXoar:      {:?}",
                expected[same.saturating_sub(30)..same].join("\n"),
                expected.get(same),
                found.get(same),
            );
        }
        all.extend(expected.concat());
    }
    for outcome in [": event", "EAGAIN", "EACCES", "EPERM", "ENOENT", "EINVAL", "EEXIST", "ENOSPC"]
    {
        assert!(all.iter().any(|line| line.contains(outcome)), "no game met {outcome}");
    }
    println!("{} replies and events agree", all.len());
}

#[test]
fn guests_see_the_same_as_on_the_c_daemon() {
    let mut probes = ["x", "y", "z"].map(|name| StoreProbe::start(HOST.guest(name)));
    let [x, y, z] = probes.each_ref().map(|probe| probe.id);
    compare(soak(3, 30), 60, |Game { seed, turns, .. }| {
        for probe in &mut probes {
            probe.guest.type_line(&format!("play {seed} {turns} {x} {y} {z}"));
        }
        probes.each_mut().map(|probe| probe.answer().lines().map(String::from).collect())
    });
}

/// Many more games than the emulator has time for.
#[test]
fn the_libraries_answer_the_same_as_the_c_daemon() {
    let host = xenstore_harness::Host::new(xenstore_harness::HEAP);
    let mut clients = IDS.map(|id| host.guest(id, 1));
    compare(soak(6, 120), 100, |game| play(&mut clients, game));
}
