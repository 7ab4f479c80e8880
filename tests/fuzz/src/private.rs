//! A private application's config and paths, the guest's answers to its calls, and what the SSH
//! agent reads.

use std::sync::LazyLock;
use std::time::Duration;

use key_agent::{Frame, Key, MAX_REQUEST, Outcome};
use nanos_calls::{Address, Error, Interest, Machine, Mode, Seek, System, Wait};
use private_protocol::call::{self, Answer, Call, Status};
use private_protocol::meeting::{Notice, Offer};
use private_protocol::{Bundle, Route, normalise};
use tainted::Tainted;
use xoar_config::{Application, Source};

use crate::input::files;

const SECRET: &[u8] = b"the secret of the private file";

/// What is accepted is written as itself, and a path that has been normalised stays as it is.
pub fn text(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(application) = Application::parse(&Source::new("keys.cfg", &text)) {
        let written = Source::new("other.cfg", &application.to_config());
        assert_eq!(Application::parse(&written).ok(), Some(application));
    }
    text.parse::<Route>().iter().for_each(|it| assert_eq!(it.to_string().parse().as_ref(), Ok(it)));
    text.parse::<Offer>().iter().for_each(|it| assert_eq!(it.to_string().parse(), Ok(*it)));
    text.parse::<Notice>().iter().for_each(|it| assert_eq!(it.to_string().parse(), Ok(*it)));
    if let Some(path) = normalise(&text) {
        assert!(
            path == "/" || path.split('/').skip(1).all(|name| !["", ".", ".."].contains(&name))
        );
        assert_eq!(normalise(&path), Some(path));
    }
    let _ = (Bundle::decode(input), call::decode::<Call>(Tainted::new(input)));
}

pub fn text_seeds() -> Vec<Vec<u8>> {
    let texts = [
        "disk:/keys/*=private",
        "network:unix:/run/a=guest",
        "/a/../b//c/.",
        "1 7 9 1 2 3 4 5 6 7 8 9",
    ];
    [texts.map(Vec::from).into(), files("configs/guests", "keys.cfg"), vec![bundle().encode()]]
        .concat()
}

fn bundle() -> Bundle<'static> {
    let routes = vec!["disk:/keys/*=private".parse().expect("a route")];
    Bundle { guest: 1, routes, files: vec![("/keys/host", SECRET)] }
}

/// A guest whose answers are the input's, each with its length in one byte before it.
struct Guest<'a> {
    answers: &'a [u8],
    sessions: u64,
    is_attached: bool,
}

impl Machine for Guest<'_> {
    fn attach(&mut self, _: Duration) -> nanos_calls::Result<u64> {
        self.sessions += u64::from(!std::mem::replace(&mut self.is_attached, true));
        Ok(self.sessions)
    }

    fn session(&self) -> Option<u64> {
        self.is_attached.then_some(self.sessions)
    }

    fn exchange<'a>(
        &mut self,
        call: &[u8],
        to: &'a mut [u8],
        _: Wait,
    ) -> nanos_calls::Result<Tainted<&'a [u8]>> {
        assert!(self.is_attached && !call.windows(6).any(|it| it == b"secret" || it == b"/keys/"));
        let (length, rest) = self.answers.split_first().ok_or(Error::Silent)?;
        let answer;
        (answer, self.answers) = rest.split_at(rest.len().min((*length).into()));
        to[..answer.len()].copy_from_slice(answer);
        Ok(Tainted::new(&to[..answer.len()]))
    }

    fn hang_up(&mut self) {
        self.is_attached = false;
    }

    fn await_input(&mut self, _: Option<Duration>) -> bool {
        false
    }

    fn read_console(&mut self, _: &mut [u8]) -> usize {
        0
    }

    fn write_console(&mut self, _: &[u8]) {}
}

/// No answer gives a length or a descriptor that its call rules out, or touches a private file.
pub fn answers(input: &[u8]) {
    let system =
        &mut System::new(bundle(), Guest { answers: input, sessions: 0, is_attached: false });
    let key = system.open("/keys/host", Mode::Read).expect("a private file");
    for _ in 0..3 {
        let _ = system.stat("/tmp");
        let Ok(listener) = system.listen(Address::Unix("/run/a")) else { continue };
        let ready = system.poll(&[(listener, Interest::Read)], None).unwrap_or_default();
        assert!(ready.iter().all(|fd| *fd == listener));
        let Ok(client) = system.accept(listener) else { continue };
        assert!(client != key && client != listener);
        assert!(system.read(client, &mut [0; 8]).map_or(0, |bytes| bytes.len()) <= 8);
        assert!((1..=5).contains(&system.write(client, b"hello").unwrap_or(1)));
        let _ = (system.seek(client, Seek::End(0)), system.close(client));
    }
    assert!(system.read(key, &mut [0; 64]).expect("a private file").is(SECRET));
}

pub fn answer_seeds() -> Vec<Vec<u8>> {
    use Answer::*;
    let honest = [
        Status(self::Status::default()),
        Opened(1),
        Ready(vec![1]),
        Opened(2),
        Data,
        Written(5),
        Offset(9),
        Done,
        Failed(2),
    ];
    let framed = |answer: &Answer| {
        let mut message = Vec::new();
        call::encode(answer, if *answer == Data { b"12345678" } else { b"" }, &mut message);
        [vec![message.len() as u8], message].concat()
    };
    vec![honest.iter().flat_map(framed).collect()]
}

/// Makes a key whose seed is the same in every run, and returns its file.
fn key_file() -> Vec<u8> {
    let seed = [7; 32];
    let public = ed25519_dalek::SigningKey::from_bytes(&seed).verifying_key().to_bytes();
    let pair = ssh_key::private::Ed25519Keypair::from_bytes(
        &[seed, public].concat().try_into().expect("64 bytes"),
    );
    let key = ssh_key::PrivateKey::from(pair.expect("a key"));
    key.to_openssh(ssh_key::LineEnding::LF).expect("a file").as_bytes().into()
}

static KEY: LazyLock<Key> = LazyLock::new(|| Key::read(Tainted::new(&key_file())).expect("a key"));

/// Only a request that names the key is signed, and no reply has its seed.
pub fn agent(input: &[u8]) {
    let _ = Key::read(Tainted::new(input));
    let Frame::Whole(length) = key_agent::frame(Tainted::new(input)) else { return };
    assert!(length <= MAX_REQUEST);
    let (reply, outcome) = key_agent::answer(&KEY, Tainted::new(&input[..length]));
    assert_eq!(key_agent::frame(Tainted::new(&reply)), Frame::Whole(reply.len()));
    assert!(outcome != Outcome::Signed || input[9..].starts_with(&KEY.blob));
    assert!(!reply.windows(8).any(|it| it == [7; 8]));
}

pub fn agent_seeds() -> Vec<Vec<u8>> {
    let string = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let sign = [vec![13], string(&KEY.blob), string(b"a hash"), vec![0; 4]].concat();
    vec![string(&[11]), string(&sign), key_file()]
}
