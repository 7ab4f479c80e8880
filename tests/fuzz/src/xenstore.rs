//! XenStore, against a guest that sends any bytes and against a Logic that answers with any.
//! Neither may read or change another guest's node, or leave anything behind.

use tainted::Tainted;
use xenstore_harness::{HEAP, Host, Peer, honest, offer, request};
use xenstore_mailbox::{Command, Job, Query, Step, encode};
use xenstore_state::Role;
use xenstore_wire::{Framer, Kind, Message, Permission};

const HOSTILE: u16 = 10;
const SECRET_PATH: &str = "/local/domain/11/secret";

struct World {
    host: Host,
    toolstack: Peer,
    /// No input can hold it, unless the store gave it away.
    secret: String,
}

impl World {
    fn new(input: &[u8]) -> Self {
        let host = Host::new(HEAP);
        let toolstack = host.admit(1, Role::Toolstack { host: true }, &[]);
        let secret = format!("secret-{:08x}", crc32fast::hash(input));
        host.guest(HOSTILE, 1);
        host.guest(11, 1).write(SECRET_PATH, &secret).unwrap();
        Self { host, toolstack, secret }
    }

    /// Serves the request that waits, if any, and returns the replies without the watch events.
    fn serve(&self, logic: impl FnMut(&Job) -> Option<Tainted<Vec<u8>>>) -> Vec<Message> {
        let (mut store, mut sent) = (self.host.store(), Vec::new());
        if let Some(now) = store.next_turn() {
            assert!(store.serve_next(now, logic));
        }
        let collect = |bytes: &[u8]| {
            sent.extend_from_slice(bytes);
            Ok(bytes.len())
        };
        store.send(HOSTILE, collect).unwrap();
        assert!(!String::from_utf8_lossy(&sent).contains(&self.secret));
        let (mut messages, rest) = frame(&sent);
        assert_eq!(rest, 0, "the store sent a broken message");
        messages.retain(|message| !message.is(Kind::WatchEvent));
        messages
    }

    fn check_the_others(mut self) {
        self.host.store().remove(HOSTILE);
        assert_eq!(self.toolstack.directory("/local/domain").unwrap(), ["1", "11"]);
        assert_eq!(
            self.toolstack.directory("/local/domain/11").unwrap(),
            ["name", "domid", "secret"]
        );
        assert_eq!(self.toolstack.read_as(SECRET_PATH).unwrap(), Some(self.secret));
    }
}

/// The whole messages at the start of a stream, and how many bytes follow them.
fn frame(mut stream: &[u8]) -> (Vec<Message>, usize) {
    let (mut framer, mut messages, mut rest) = (Framer::default(), Vec::new(), stream.len());
    while let Some(part) = framer.missing().ok().and_then(|count| stream.split_off(..count)) {
        if let Some(message) = framer.push(part) {
            messages.push(message);
            rest = stream.len();
        }
    }
    (messages, rest)
}

/// The first byte says how many of the others arrive at a time.
pub fn requests(input: &[u8]) {
    let ([step], mut stream) = crate::input::split(input);
    let (world, expected, mut replies) = (World::new(input), frame(stream).0, Vec::new());
    while !stream.is_empty() {
        let (part, mut rest) = (stream.len().min(usize::from(step) + 1), stream);
        let read = |buffer: &mut [u8]| {
            let count = buffer.len().min(part - (stream.len() - rest.len()));
            buffer[..count].copy_from_slice(rest.split_off(..count).unwrap());
            count
        };
        if !receive(&world, read) {
            break;
        }
        stream = rest;
        replies.extend(world.serve(honest));
    }
    let ids = |messages: &[Message]| Vec::from_iter(messages.iter().map(|it| it.header.request));
    assert_eq!(ids(&replies), ids(&expected), "each request gets one reply, in order");
    world.check_the_others();
}

/// Whether the store still follows the stream.
fn receive(world: &World, mut read: impl FnMut(&mut [u8]) -> usize) -> bool {
    let received = world.host.store().receive(HOSTILE, |buffer| {
        let count = read(buffer);
        Ok(Tainted::new(&buffer[..count]))
    });
    received.is_ok()
}

pub fn request_seeds() -> Vec<Vec<u8>> {
    let message = |&(kind, transaction, payload): &(Kind, u32, &str)| {
        request(kind, transaction, payload.replace('|', "\0").as_bytes())
    };
    let script = [
        (Kind::Watch, 0, "data|token|"),
        (Kind::Write, 0, "data/a/b|value"),
        (Kind::TransactionStart, 0, "|"),
        (Kind::Mkdir, 1, "data/c|"),
        (Kind::SetPerms, 1, "data/a|n10|r11|"),
        (Kind::Rm, 1, "data/a/b|"),
        (Kind::TransactionEnd, 1, "T|"),
        (Kind::Directory, 0, "data|"),
        (Kind::DirectoryPart, 0, "/local/domain|0|"),
        (Kind::GetPerms, 0, "data/a|"),
        (Kind::Read, 0, "/local/domain/11/secret|"),
        (Kind::Write, 0, "/local/domain/11/secret|mine"),
        (Kind::Watch, 0, "@releaseDomain|t|"),
        (Kind::GetDomainPath, 0, "11|"),
        (Kind::IsDomainIntroduced, 0, "11|"),
        (Kind::Unwatch, 0, "data|token|"),
        (Kind::ResetWatches, 0, "|"),
    ];
    let stream: Vec<u8> = script.iter().flat_map(message).collect();
    vec![[&[255][..], &stream].concat(), [&[4][..], &stream].concat()]
}

/// Each step follows its length, in one byte.
pub fn steps(input: &[u8]) {
    let (world, mut rest) = (World::new(input), input);
    while !rest.is_empty() {
        let transaction = (rest.len() % 2) as u32;
        offer(&mut world.host.store(), HOSTILE, &request(Kind::Read, transaction, b"a\0"));
        let before = rest.len();
        let replies = world.serve(|_| {
            let length = usize::from(*rest.split_off_first()?).min(rest.len());
            rest.split_off(..length).map(|step| Tainted::new(step.to_vec()))
        });
        assert_eq!(replies.len(), 1);
        rest = &rest[usize::from(rest.len() == before)..];
    }
    world.check_the_others();
}

pub fn step_seeds() -> Vec<Vec<u8>> {
    let script = |path: &str| {
        let path = || path.to_owned();
        let steps = [
            Step::Do(Command::Watch { path: path(), token: b"t", relative: true }),
            Step::Do(Command::Begin),
            Step::Do(Command::Write(path(), b"x")),
            Step::Do(Command::Read(path())),
            Step::Do(Command::Mkdir(path() + "/below")),
            Step::Do(Command::SetPermissions(path(), vec![Permission::both(HOSTILE)])),
            Step::Ask(Query::Children { path: path(), offset: 0 }),
            Step::Reply(b"reply".into()),
            Step::Ask(Query::Permissions { path: path() }),
            Step::Do(Command::Commit),
            Step::Do(Command::Remove(path())),
            Step::Do(Command::Introduce(11)),
        ];
        steps.iter().map(encode).flat_map(|step| [vec![step.len() as u8], step].concat()).collect()
    };
    vec![script("/local/domain/10/data"), script(SECRET_PATH)]
}
