//! The listener, with real sockets on loopback, real TLS, and the real client.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use xoar_api::body::{Body, Call, Download, IntoReply, Metrics, Reply};
use xoar_api::{Caller, Error, ErrorKind, HostInfo, HostMemory, MAX_HEAD_BYTES, Role, Route};
use xoar_api::{SERVER_NAME, WaitQuery};
use xoar_client::{Client, Context, Contexts};
use xoar_image::Authority;

use crate::queues::Queue;
use crate::{Service, Tls, listen, serve};

/// It only bounds a failing test, and is less than a silent connection is given.
const DEADLINE: Duration = Duration::from_secs(100);

#[derive(Default)]
struct Counts {
    streams: usize,
    /// How many times a command has asked for the host's description, which precedes a change.
    proofs: usize,
    started: Vec<String>,
    /// Until then, long polls and the starts of guests do not end.
    is_released: bool,
    is_revoked: bool,
    is_powered_off: bool,
}

#[derive(Default)]
struct Fake(Arc<Mutex<Counts>>, Arc<Condvar>);

impl Fake {
    fn update(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut self.0.lock().unwrap());
        self.1.notify_all();
    }
}

impl Service for Fake {
    fn admit(&self, _: &Caller) -> Result<Option<String>, Error> {
        let is_revoked = self.0.lock().unwrap().is_revoked;
        if is_revoked { Err(ErrorKind::Forbidden.because("revoked")) } else { Ok(None) }
    }

    fn handle(&self, call: &mut Call, route: Route, body: Body) -> Result<Reply, Error> {
        let hold = || drop(self.1.wait_while(self.0.lock().unwrap(), |it| !it.is_released));
        match route {
            Route::Host => {
                self.update(|counts| counts.proofs += 1);
                return Ok(host_info().into_reply());
            }
            Route::Caller => return Ok(call.caller.clone().into_reply()),
            Route::OpenApi => return Ok(Metrics(" ".repeat(1 << 20)).into_reply()),
            Route::RevocationList => return Err(ErrorKind::NotFound.because("no such route")),
            Route::WriteConsole(..) => {
                return Ok(String::from_utf8(body.read_up_to(8)?).unwrap().into_reply());
            }
            Route::ImportVolume(..) => return Ok(body.read_up_to(4 << 20)?.len().into_reply()),
            // The disk fails after the first 3 MiB.
            Route::ExportVolume(..) => {
                let disk = io::repeat(7).take(3 << 20).chain(std::fs::File::open("/").unwrap());
                return Ok(Download::reading(disk).into_reply());
            }
            Route::Power => {
                let fake = Self(self.0.clone(), self.1.clone());
                call.afterwards =
                    Some(Box::new(move || fake.update(|it| it.is_powered_off = true)));
            }
            Route::WaitGuest(..) => {
                self.update(|counts| counts.streams += 1);
                hold();
            }
            Route::StartGuest(name, _) | Route::DestroyGuest(name) if name != "web" => {
                self.update(|counts| counts.started.push(name));
                hold();
            }
            _ => drop(body.read_up_to(1 << 20)?),
        }
        Ok(().into_reply())
    }
}

fn host_info() -> HostInfo {
    HostInfo {
        cpu_features: String::new(),
        host: String::new(),
        toolstack: String::new(),
        toolstack_restarts: 0,
        host_controls: true,
        xoar_version: String::new(),
        xen_version: String::new(),
        xen_source: String::new(),
        boot_id: String::new(),
        uptime_ns: 0,
        wallclock_ns: 0,
        nr_cpus: 1,
        virt_caps: Vec::new(),
        boot_retired: true,
        memory: HostMemory {
            total_kib: 0,
            free_kib: 0,
            service_kib: 0,
            snapshot_kib: 0,
            boot_kib: 0,
            image_kib: 0,
        },
        max_guests: None,
        max_guest_memory_mib: None,
        audit: None,
        image: None,
    }
}

struct Server {
    fake: Arc<Fake>,
    address: SocketAddr,
    home: tempfile::TempDir,
}

impl Server {
    /// It has the clients `admin` and `viewer`, each in a folder of that name.
    fn new() -> Self {
        let home = tempfile::tempdir().unwrap();
        let authority = Authority::create(home.path(), "host", "admin").unwrap();
        authority.issue("viewer", Role::ReadOnly, &home.path().join("viewer")).unwrap();
        Self::with(home, "admin")
    }

    fn with(home: tempfile::TempDir, authority: &str) -> Self {
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let read = |name| std::fs::read_to_string(home.path().join(authority).join(name)).unwrap();
        let [ca, certificate, key] = ["ca.pem", "server.pem", "server.key"].map(read);
        let tls = Tls::new(&vm_settings::Tls { ca, certificate, key }).unwrap();
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let (address, fake) = (listener.local_addr().unwrap(), Arc::<Fake>::default());
        let service = fake.clone();
        std::thread::spawn(move || serve(listener, tls, service));
        Self { fake, address, home }
    }

    fn client(&self, folder: impl AsRef<Path>, patience: Duration) -> Client {
        let credentials = self.home.path().join(folder);
        Client::new(&Context { address: self.address.to_string(), credentials }, patience).unwrap()
    }

    /// Starts a handshake with any certificate and any key, below the home.
    fn session(&self, certificate: &str, key: &str) -> StreamOwned<ClientConnection, TcpStream> {
        let path = |name| self.home.path().join(name);
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(path("admin/ca.pem")).unwrap()).unwrap();
        #[allow(deprecated, reason = "ring has no post-quantum algorithms, but is light to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let key = PrivateKeyDer::from_pem_file(path(key)).unwrap();
        let own = CertifiedKey::new(
            vec![CertificateDer::from_pem_file(path(certificate)).unwrap()],
            provider.key_provider.load_private_key(key).unwrap(),
        );
        let config = (ClientConfig::builder_with_provider(provider))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        let session = ClientConnection::new(config.into(), SERVER_NAME.try_into().unwrap());
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        StreamOwned::new(session.unwrap(), socket)
    }

    /// Sends `text` as a client of that role, and reads nothing.
    fn send(&self, role: Role, text: &str) -> StreamOwned<ClientConnection, TcpStream> {
        let own = if role == Role::Admin { "admin/admin" } else { "viewer/client" };
        let mut stream = self.session(&format!("{own}.pem"), &format!("{own}.key"));
        while stream.conn.is_handshaking() {
            stream.conn.complete_io(&mut stream.sock).unwrap();
        }
        // The host may have refused the connection.
        let _ = stream.write_all(text.as_bytes()).and_then(|()| stream.flush());
        stream
    }

    #[track_caller]
    fn wait_until(&self, reached: impl Fn(&Counts) -> bool) {
        let Fake(counts, changed) = &*self.fake;
        let waited =
            changed.wait_timeout_while(counts.lock().unwrap(), DEADLINE, |it| !reached(it));
        assert!(!waited.unwrap().1.timed_out());
    }

    /// Sends `requests` as an administrator, and returns all that comes until the host hangs up.
    fn exchange(&self, requests: &str) -> String {
        io::read_to_string(self.send(Role::Admin, requests)).unwrap()
    }

    #[track_caller]
    fn assert_an_administrator_is_served(&self) {
        let client = self.client("admin", DEADLINE);
        client.call::<()>(&Route::Guests).unwrap();
        client.call::<()>(&Route::DestroyGuest("web".into())).unwrap();
    }
}

#[test]
fn streams_up_to_their_limit_leave_commands_alone_and_one_more_is_refused() {
    let (server, mut open) = (Server::new(), Vec::new());
    for role in [Role::ReadOnly, Role::Admin] {
        let poll = "GET /v1/guests/web/exit?wait_ms=60000 HTTP/1.1\r\n\r\n";
        open.extend((0..role.max_streams()).map(|_| server.send(role, poll)));
        server.wait_until(|counts| counts.streams == open.len());
    }
    server.assert_an_administrator_is_served();
    let poll = Route::WaitGuest("web".into(), WaitQuery { serial: None, wait_ms: 1 });
    let refusal = server.client("admin", DEADLINE).call::<()>(&poll).unwrap_err().to_string();
    assert!(refusal.starts_with("administrators have 400 streams open"), "{refusal}");
    server.fake.update(|counts| counts.is_released = true);
}

#[test]
fn peers_that_stall_at_any_step_shut_no_administrator_out() {
    let server = Server::new();
    let mut silent = Vec::from_iter((0..600).map(|_| TcpStream::connect(server.address).unwrap()));
    let mut stalled = Vec::new();
    for _ in 0..100 {
        let mut stream = server.session("admin/admin.pem", "admin/admin.key");
        stream.conn.write_tls(&mut stream.sock).unwrap();
        stalled.push(stream);
    }
    for role in [Role::ReadOnly, Role::Admin] {
        let unread = "GET /v1/openapi.json HTTP/1.1\r\n\r\n".repeat(16);
        stalled.extend((0..12).map(|_| server.send(role, &unread)));
        for text in [
            "",
            "GET /v1/gue",
            "DELETE /v1/guests/web HTTP/1.1\r\nContent-Length: 9\r\n\r\n{",
            "POST /v1/guests HTTP/1.1\r\nContent-Length: 99999\r\n\r\n{",
            "POST /v1/guests HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n",
        ] {
            stalled.extend((0..60).map(|_| server.send(role, text)));
        }
    }
    server.assert_an_administrator_is_served();
    server.client("admin", DEADLINE).send::<()>(&Route::CreateGuest, &"config").unwrap();
    server.client("viewer", DEADLINE).call::<()>(&Route::Guests).unwrap();
    silent[0].set_read_timeout(Some(DEADLINE)).unwrap();
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0, "the oldest stranger has made room");
}

#[test]
fn a_burst_waits_its_turn_and_each_command_is_carried_out_once() {
    const COMMANDS: usize = 300;
    let server = Server::new();
    let names = Vec::from_iter((0..COMMANDS).map(|number| format!("g{number:03}")));
    std::thread::scope(|scope| {
        for name in &names {
            let start = Route::StartGuest(name.clone(), Default::default());
            let client = server.client("admin", DEADLINE);
            scope.spawn(move || client.call::<()>(&start).unwrap());
        }
        let checks = scope.spawn(|| {
            let threads = Queue::Change.threads();
            server
                .wait_until(|counts| counts.proofs >= COMMANDS && counts.started.len() == threads);
            server.assert_an_administrator_is_served();
            // The commands that came before this one have been told to come again, too.
            let late = "POST /v1/stored/late/start HTTP/1.1\r\nPrefer: wait=11\r\n\r\n";
            let mut status = [0; 12];
            server.send(Role::Admin, late).read_exact(&mut status).unwrap();
            assert_eq!(&status, b"HTTP/1.1 429");
        });
        let checked = checks.join();
        server.fake.update(|counts| counts.is_released = true);
        checked.unwrap();
    });
    let mut started = server.fake.0.lock().unwrap().started.clone();
    started.sort();
    assert_eq!(started, names);
}

#[test]
fn a_thousand_destroys_at_once_share_sixteen_threads_and_each_is_carried_out() {
    const COMMANDS: usize = 1000;
    let server = Server::new();
    let destroy = |number| format!("DELETE /v1/guests/g{number} HTTP/1.0\r\n\r\n");
    let commands = Vec::from_iter((0..COMMANDS).map(|it| server.send(Role::Admin, &destroy(it))));
    server.client("admin", DEADLINE).call::<()>(&Route::Guests).unwrap();
    server.wait_until(|counts| counts.started.len() == Queue::Stop.threads());
    server.fake.update(|counts| counts.is_released = true);
    for command in commands {
        assert_eq!(statuses(&io::read_to_string(command).unwrap()), ["200"]);
    }
    assert_eq!(server.fake.0.lock().unwrap().started.len(), COMMANDS);
}

fn statuses(responses: &str) -> Vec<&str> {
    responses.split("HTTP/1.").skip(1).map(|response| &response[2..5]).collect()
}

/// A write to a console, which the fake echoes if it has at most 8 bytes.
fn post(headers: &str, body: &str) -> String {
    format!("POST /v1/guests/a/console HTTP/1.1\r\n{headers}\r\n\r\n{body}")
}

const LAST: &str = "GET /v1/guests HTTP/1.1\r\nConnection: close\r\n\r\n";

#[test]
fn a_refused_body_is_not_read_as_the_next_request() {
    let server = Server::new();
    for inner in [LAST.into(), LAST.repeat(2000)] {
        let first = post(&format!("Content-Length: {}", inner.len()), &inner);
        let responses = server.exchange(&(first + &post("content-length: 2", "hi") + LAST));
        assert_eq!(statuses(&responses), ["413", "200", "200"]);
        assert!(responses.contains("\"hi\""));
    }
}

#[test]
fn a_chunked_body_is_taken_whole_and_held_to_the_routes_limit() {
    let server = Server::new();
    let chunked = |body| server.exchange(&(post("Transfer-Encoding: chunked", body) + LAST));
    assert!(chunked("2\r\nab\r\n1\r\nc\r\n0\r\n\r\n").contains("\"abc\""));
    assert_eq!(statuses(&chunked("9\r\n123456789\r\n0\r\n\r\n")), ["413", "200"]);
    assert_eq!(statuses(&chunked("no number\r\n")), ["400"]);

    let head = "PUT /v1/volumes/a/content HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n";
    let chunks = |count| format!("{head}{}", format!("3e8\r\n{:1000}\r\n", "").repeat(count));
    assert!(server.exchange(&(chunks(3000) + "0\r\n\r\n" + LAST)).contains("3000000"));
    assert!(server.exchange(&(chunks(5000) + "0\r\n\r\n" + LAST)).contains("has over 4194304"));
}

#[test]
fn a_body_that_is_cut_short_in_either_direction_is_an_error() {
    let server = Server::new();
    for framing in ["Content-Length: 99999\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\nffff\r\n"] {
        let request = format!("PUT /v1/volumes/a/content HTTP/1.1\r\n{framing}{:20000}", "");
        let mut stream = server.send(Role::Admin, &request);
        stream.conn.send_close_notify();
        stream.flush().unwrap();
        assert!(io::read_to_string(stream).unwrap().contains("ended before the body did"));
    }
    let export = Route::ExportVolume("a".into(), Default::default());
    let mut download = server.client("admin", DEADLINE).download(&export).unwrap();
    assert!(io::copy(&mut download, &mut io::sink()).is_err());
}

#[test]
fn a_client_that_waits_is_refused_before_it_sends() {
    let server = Server::new();
    let expect = |length| format!("Expect: 100-continue\r\nContent-Length: {length}");
    assert_eq!(statuses(&server.exchange(&post(&expect(1u64 << 40), ""))), ["413"]);
    assert_eq!(statuses(&server.exchange(&(post(&expect(2), "hi") + LAST))), ["100", "200", "200"]);
}

#[test]
fn unclear_framing_is_refused_and_ends_the_connection() {
    let server = Server::new();
    for headers in
        ["Transfer-Encoding: gzip", "Content-Length: -1", "Content-Length: 0\r\nContent-Length: 2"]
    {
        assert_eq!(statuses(&server.exchange(&post(headers, LAST))), ["400"], "{headers}");
    }
}

#[test]
fn a_long_head_and_an_unknown_route_get_the_usual_error() {
    let server = Server::new();
    let long = |bytes| server.exchange(&post(&format!("X: {}", "x".repeat(bytes)), ""));
    assert!(long(MAX_HEAD_BYTES).contains(r#""kind":"too_large""#));
    assert_eq!(statuses(&long(1 << 20)), ["431"]);
    assert!(server.exchange("GET /v2/host HTTP/1.0\r\n\r\n").contains(r#""kind":"not_found""#));
}

#[test]
fn a_revocation_ends_a_connection_that_is_open() {
    let server = Server::new();
    let mut stream = server.send(Role::Admin, "GET /v1/host HTTP/1.1\r\n\r\n");
    server.wait_until(|counts| counts.proofs == 1);
    server.fake.update(|counts| counts.is_revoked = true);
    stream.write_all(&b"GET /v1/host HTTP/1.1\r\n\r\n".repeat(2)).unwrap();
    assert_eq!(statuses(&io::read_to_string(stream).unwrap()), ["200", "403"]);
}

#[test]
fn work_that_ends_the_toolstack_follows_its_answer() {
    let server = Server::new();
    assert_eq!(statuses(&server.exchange("POST /v1/host/power HTTP/1.1\r\n\r\n")), ["200"]);
    server.wait_until(|counts| counts.is_powered_off);
}

#[test]
fn the_authority_is_known_by_its_key_and_not_by_its_certificate() {
    let server = Server::new();
    Authority::create(server.home.path(), "host", "other").unwrap();
    let whoami = |certificate, key| {
        let mut stream = server.session(certificate, key);
        stream.write_all(b"GET /v1/caller HTTP/1.0\r\n\r\n")?;
        io::read_to_string(stream)
    };
    assert!(whoami("admin/ca.pem", "admin/ca.key").unwrap().contains(r#""is_authority":true"#));
    let admin = whoami("admin/admin.pem", "admin/admin.key").unwrap();
    assert!(admin.contains(r#""is_authority":false"#));
    for (certificate, key) in [
        ("admin/ca.pem", "admin/admin.key"),
        ("admin/server.pem", "admin/server.key"),
        ("other/ca.pem", "other/ca.key"),
        ("other/admin.pem", "other/admin.key"),
    ] {
        let failure = whoami(certificate, key).unwrap_err().to_string();
        assert!(failure.contains("alert"), "{certificate}: {failure}");
    }
}

#[test]
fn the_first_releases_credentials_and_contexts_still_work() {
    let home = tempfile::tempdir().unwrap();
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../samples/home-1/.");
    assert!(
        std::process::Command::new("cp")
            .arg("-r")
            .arg(sample)
            .arg(home.path())
            .status()
            .unwrap()
            .success()
    );
    let server = Server::with(home, "credentials/toolstack");
    let contexts = Contexts::load(server.home.path()).unwrap();
    assert_eq!(contexts.current(), Some("rack4"));
    // The sample's state folder was `/tmp/home-1`.
    let folder = |name| -> PathBuf {
        let context = contexts.get(Some(name)).unwrap();
        server.home.path().join(context.credentials.strip_prefix("/tmp/home-1").unwrap())
    };
    let whoami =
        |name| -> Caller { server.client(folder(name), DEADLINE).call(&Route::Caller).unwrap() };

    let authority = Authority::open(&folder("rack4")).unwrap();
    let all = authority.certificates().unwrap();
    let listed = Vec::from_iter(all.iter().map(|it| (it.name.as_str(), it.revoked)));
    assert_eq!(listed, [("admin", false), ("ci", false), ("leaver", true)]);
    for (name, certificate) in ["rack4", "ci"].into_iter().zip(&all) {
        let Caller { key_id, role, expires_s, .. } = whoami(name);
        assert_eq!((&key_id, role, expires_s), (&certificate.key_id, certificate.role, None));
    }
    let renewed = authority.renew(&all[1], Some(&folder("ci"))).unwrap();
    assert!(renewed.expires_s.is_some() && whoami("ci").expires_s == renewed.expires_s);
}
