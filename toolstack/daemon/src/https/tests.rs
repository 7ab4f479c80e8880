//! The listener, with real sockets on loopback, real TLS, and the real client.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use xoar_api::{ErrorKind, HostInfo, HostMemory, Role, SERVER_NAME, WaitQuery};
use xoar_client::{Client, Context, Contexts};
use xoar_image::Authority;

use super::lanes::Lane;
use super::*;
use crate::json::json;
use crate::sync::Monitor;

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
}

#[derive(Default)]
struct Fake(Monitor<Counts>);

impl Api for Fake {
    fn admit(&self, _: &Caller) -> Result<Option<String>, Error> {
        Ok(None)
    }

    fn handle(
        &self,
        caller: &Caller,
        route: Route,
        body: &mut Body,
    ) -> Result<Response<'_>, Error> {
        let hold = || drop(self.0.lock_when(|counts| counts.is_released));
        Ok(Response::Json(match route {
            Route::Host => {
                self.0.update(|counts| counts.proofs += 1);
                json(&host_info())
            }
            Route::Caller => json(caller),
            Route::OpenApi => vec![b' '; 1 << 20],
            Route::RevocationList => return Err(ErrorKind::NotFound.because("no such route")),
            Route::WaitGuest(..) => {
                self.0.update(|counts| counts.streams += 1);
                hold();
                json(&())
            }
            Route::StartGuest(name, _) => {
                self.0.update(|counts| counts.started.push(name));
                hold();
                json(&())
            }
            _ => body.bytes(1 << 20).map(|_| json(&()))?,
        }))
    }
}

fn host_info() -> HostInfo {
    HostInfo {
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
    }
}

struct Server {
    fake: &'static Fake,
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
        let (address, fake) = (listener.local_addr().unwrap(), &*Box::leak(Box::<Fake>::default()));
        std::thread::spawn(move || serve(listener, tls, fake));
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
        let deadline = Instant::now() + DEADLINE;
        assert!(self.fake.0.wait_for(deadline, |counts| reached(counts).then_some(())).is_some());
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
    server.fake.0.update(|counts| counts.is_released = true);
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
            let lane = Lane::Change.threads();
            server.wait_until(|counts| counts.proofs >= COMMANDS && counts.started.len() == lane);
            server.assert_an_administrator_is_served();
            // The commands that came before this one have been told to come again, too.
            let late = "POST /v1/stored/late/start HTTP/1.1\r\nPrefer: wait=11\r\n\r\n";
            let mut status = [0; 12];
            server.send(Role::Admin, late).read_exact(&mut status).unwrap();
            assert_eq!(&status, b"HTTP/1.1 429");
        });
        let checked = checks.join();
        server.fake.0.update(|counts| counts.is_released = true);
        checked.unwrap();
    });
    let mut started = server.fake.0.lock().started.clone();
    started.sort();
    assert_eq!(started, names);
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
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/home-1/.");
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
