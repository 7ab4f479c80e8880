//! A seeded game of random requests that three unprivileged clients play in turn, on any XenStore.
//! Two stores agree if each player writes the same transcript on both.
#![no_std]

extern crate alloc;

use alloc::{collections::BTreeSet, format, string::String, string::ToString, vec::Vec};
use fastrand::Rng;
use xenstore_client::{Client, DomId, Errno, Error, Kind, Permission, Transport, path};

pub const PLAYERS: usize = 3;
const BATON: &str = "baton";

#[derive(Clone, Copy)]
pub struct Game {
    pub seed: u64,
    pub turns: u32,
    pub players: [DomId; PLAYERS],
}

/// Sends a request in which `|` stands for NUL, and gives the reply or the error in the same way.
pub fn ask<T: Transport>(
    client: &mut Client<T>,
    transaction: u32,
    kind: Kind,
    payload: &str,
) -> Result<Result<String, Errno>, Error> {
    match client.request_in(transaction, kind, payload.replace('|', "\0").as_bytes()) {
        Ok(reply) => Ok(Ok(String::from_utf8_lossy(&reply).replace('\0', "|"))),
        Err(error) => error.errno().map(Err).ok_or(error),
    }
}

impl Game {
    /// Plays as `players[seat]`. No game may start before the last has ended for all.
    pub fn play<T: Transport>(
        self,
        client: &mut Client<T>,
        seat: usize,
    ) -> Result<Vec<String>, Error> {
        let rng = Rng::with_seed(self.seed * PLAYERS as u64 + seat as u64);
        let (open, used, stale, events, transcript) = Default::default();
        let mut player =
            Player { game: self, seat, client, rng, open, used, stale, events, transcript };
        player.watch_baton()?;
        for turn in 0..=self.turns {
            player.wait_for(turn)?;
            if turn == 0 {
                player.set_up()?;
            } else {
                (0..player.rng.u8(1..6)).try_for_each(|_| player.make_a_move())?;
            }
            player.client.write(BATON, format!("{}-{turn}", self.seed))?;
        }
        player.client.request(Kind::ResetWatches, b"\0")?;
        while player.client.poll_event()?.is_some() {}
        Ok(player.transcript)
    }

    // A game has two of these three. With all, the C daemon's choice of who hears of a commit
    // depends on the order in which the transaction first used its nodes.
    fn has_transactions(self) -> bool {
        !self.seed.is_multiple_of(3)
    }

    fn has_permissions(self) -> bool {
        self.seed % 3 != 1
    }

    fn has_watches(self) -> bool {
        self.seed % 3 != 2
    }
}

struct Player<'a, T> {
    game: Game,
    seat: usize,
    client: &'a mut Client<T>,
    rng: Rng,
    /// Its two transactions, or 0.
    open: [u32; 2],
    /// Those that have used a node, and those of them that another writer may have overtaken.
    used: BTreeSet<u32>,
    stale: BTreeSet<u32>,
    /// A set, since stores differ in the order and repetition of events.
    events: BTreeSet<String>,
    transcript: Vec<String>,
}

impl<T: Transport> Player<'_, T> {
    fn baton(&self) -> String {
        path::join(&path::home(self.game.players[(self.seat + PLAYERS - 1) % PLAYERS]), BATON)
    }

    fn watch_baton(&mut self) -> Result<(), Error> {
        self.client.watch(&self.baton(), BATON)
    }

    /// Waits until the player before has moved, and writes down the events since the last turn.
    fn wait_for(&mut self, turn: u32) -> Result<(), Error> {
        let Some(before) = turn.checked_sub((self.seat == 0).into()) else { return Ok(()) };
        let (baton, awaited) = (self.baton(), format!("{}-{before}", self.game.seed));
        loop {
            let event = self.client.wait_event()?;
            if event.token != BATON {
                self.events.insert(self.anonymous(&format!("{} {}", event.path, event.token)));
            } else if self.client.read_text(&baton).is_ok_and(|it| it.as_ref() == Some(&awaited)) {
                break;
            }
        }
        while let Some(event) = self.client.poll_event()? {
            if event.token != BATON {
                self.events.insert(self.anonymous(&format!("{} {}", event.path, event.token)));
            }
        }
        self.stale.append(&mut self.used);
        let events = core::mem::take(&mut self.events);
        self.transcript.extend(events.iter().map(|event| format!("{turn}: event {event}")));
        Ok(())
    }

    fn set_up(&mut self) -> Result<(), Error> {
        let me = self.game.players[self.seat];
        self.client.rm("game")?;
        self.client.mkdir("game")?;
        self.client.set_permissions("game", &[Permission::both(me)])?;
        self.client.mkdir(BATON)?;
        self.client.set_permissions(BATON, &[Permission::read(me)])
    }

    /// Puts a letter in place of each player's domain id, and drops other numbers.
    fn anonymous(&self, text: &str) -> String {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let runs = runs.map(String::from_utf8_lossy).map(|run| match run.parse::<DomId>() {
            Err(_) => run.into_owned(),
            Ok(id) => match self.game.players.iter().position(|&player| player == id) {
                Some(seat) => ["X", "Y", "Z"][seat].into(),
                None => String::new(),
            },
        });
        runs.collect::<String>().replace("/local/domain/", "~")
    }

    fn pick<V: Copy>(&mut self, choices: &[V]) -> V {
        choices[self.rng.u32(..choices.len() as u32) as usize]
    }

    fn someone(&mut self) -> DomId {
        self.pick(&self.game.players.clone())
    }

    fn path(&mut self) -> String {
        let (home, me) = (self.someone(), self.game.players[self.seat]);
        let mut path = match home == me && self.rng.bool() {
            true => String::from("game/t"),
            false => path::join(&path::home(home), "game/t"),
        };
        for _ in 0..self.pick(&[0, 1, 1, 1, 2, 2, 3]) {
            path += self.pick(&["/a", "/ab"]);
        }
        if self.rng.u8(..40) == 0 {
            path += self.pick(&["/", "//a", ".x", "/@-_"]);
        }
        path
    }

    fn permissions(&mut self) -> String {
        let me = self.game.players[self.seat];
        let entry = |player: &mut Self, index| {
            let domain = if index == 0 && player.rng.u8(..6) > 0 { me } else { player.someone() };
            format!("{}{domain}|", player.pick(&['n', 'r', 'w', 'b', 'b']))
        };
        (0..self.pick(&[1, 1, 2, 2, 3, 3, 6])).map(|index| entry(self, index)).collect()
    }

    fn make_a_move(&mut self) -> Result<(), Error> {
        let slot = self.pick(&[0, 0, 1]);
        let inside = if self.rng.u8(..3) > 0 { self.open[slot] } else { 0 };
        let (game, path, token) = (self.game, self.path(), self.pick(&["p", "q"]));
        let (kind, payload) = match self.rng.u8(..100) {
            0..22 => (Kind::Write, format!("{path}|{}", self.pick(&["", "v", "w", "a|b|"]))),
            22..28 => (Kind::Mkdir, path + "|"),
            // The C daemon takes itself for corrupt when a removal meets an outdated list of names.
            28..35 if !self.stale.contains(&inside) => (Kind::Rm, path + "|"),
            35..41 => (Kind::Directory, path + "|"),
            41..43 => (Kind::DirectoryPart, path + "|0|"),
            43..47 => (Kind::GetPerms, path + "|"),
            47..61 if game.has_permissions() => (Kind::SetPerms, path + "|" + &self.permissions()),
            61..66 if game.has_watches() => (Kind::Watch, format!("{path}|{token}|")),
            66..70 if game.has_watches() => (Kind::Unwatch, format!("{path}|{token}|")),
            70..90 if game.has_transactions() => {
                let ending = self.pick(&["T|", "T|", "T|", "F|"]);
                return self.begin_or_end(slot, ending);
            }
            90 => {
                (self.pick(&[Kind::GetDomainPath, Kind::Release]), format!("{}|", self.someone()))
            }
            91 => (self.pick(&[Kind::WatchEvent, Kind::Control, Kind::Rm]), "|".into()),
            92 if self.rng.u8(..4) == 0 => {
                self.open = [0; 2];
                self.record(0, Kind::ResetWatches, "|")?.ok();
                return self.watch_baton();
            }
            _ => (Kind::Read, path + "|"),
        };
        // The C daemon lets a transaction conflict on a node that it was refused; Xoar does not.
        if self.record(inside, kind, &payload)? == Err(Errno::Denied) && inside != 0 {
            self.begin_or_end(slot, "F|")?;
        }
        Ok(())
    }

    fn begin_or_end(&mut self, slot: usize, ending: &str) -> Result<(), Error> {
        self.open[slot] = match self.open[slot] {
            0 => {
                let id = self.record(0, Kind::TransactionStart, "|")?.unwrap_or_default();
                id.trim_end_matches('|').parse().map_err(|_| Error::BadReply)?
            }
            id => self.record(id, Kind::TransactionEnd, ending).map(|_| 0)?,
        };
        Ok(())
    }

    fn record(
        &mut self,
        id: u32,
        kind: Kind,
        payload: &str,
    ) -> Result<Result<String, Errno>, Error> {
        let reply = ask(self.client, id, kind, payload)?;
        self.stale.extend(self.used.iter().filter(|&&other| other != id));
        self.used.extend((id != 0).then_some(id));
        let shown = match (&reply, kind) {
            (Err(errno), _) => errno.name(),
            // These start with a number of the store's choosing.
            (Ok(reply), Kind::TransactionStart | Kind::DirectoryPart) => {
                reply.trim_start_matches(|c: char| c.is_ascii_digit())
            }
            (Ok(reply), _) => reply,
        };
        let slot = self.open.iter().position(|&open| id != 0 && open == id);
        let place = slot.map_or("", |slot| [" in s", " in t"][slot]).to_string();
        self.transcript.push(self.anonymous(&format!("{kind:?}{place} {payload} -> {shown}")));
        Ok(reply)
    }
}
