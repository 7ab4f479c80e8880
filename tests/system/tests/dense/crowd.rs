//! Many guests of `hello.cfg`, driven over connections that stay open. A TLS handshake for each
//! request would hide what the request costs.

use std::net::Ipv4Addr;
use std::time::Instant;
use std::{fs, thread};

use system_harness::{DEADLINE, Host, repository};
use xoar_api::{ConsoleChunk, ConsoleQuery, CreateGuest, Created, Route};
use xoar_client::{Client, Contexts};

/// How many destroys are under way at any moment.
const CONNECTIONS: usize = 16;

pub struct Crowd<'a> {
    host: &'a Host,
    client: Client,
    names: Vec<String>,
}

fn connect(host: &Host) -> Client {
    Client::new(Contexts::load(host.home()).unwrap().get(None).unwrap(), DEADLINE).unwrap()
}

impl<'a> Crowd<'a> {
    pub fn new(host: &'a Host) -> Self {
        Self { host, client: connect(host), names: Vec::new() }
    }

    /// Creates one more guest, and waits until its vif is connected.
    pub fn add(&mut self) {
        let name = format!("hello-{}", self.names.len());
        let config = fs::read_to_string(repository("configs/guests/hello.cfg")).unwrap();
        let request =
            CreateGuest { config, overrides: vec![format!("name='{name}'")], paused: false };
        let created = self.client.send::<Created>(&Route::CreateGuest, &request);
        created.unwrap_or_else(|error| panic!("{name}: {error}"));
        self.greeting(&name);
        self.names.push(name);
    }

    /// All that a guest prints at its start.
    fn greeting(&self, name: &str) -> String {
        let (mut text, start) = (String::new(), Instant::now());
        while !text.contains("Type a line") {
            assert!(start.elapsed() < DEADLINE, "{name} has stopped after {text:?}");
            let (offset, wait_ms) = (text.len() as u64, 20_000);
            let query = ConsoleQuery { offset, wait_ms, ..ConsoleQuery::default() };
            let chunk = self.client.call(&Route::ReadConsole(name.into(), query));
            let ConsoleChunk { data, .. } = chunk.unwrap_or_else(|error| panic!("{name}: {error}"));
            text += &String::from_utf8_lossy(&data);
        }
        text
    }

    /// Finds each guest's own greeting on its console, and returns the addresses in them.
    pub fn read_consoles(&self) -> Vec<Ipv4Addr> {
        let address = |name: &String| {
            let text = self.greeting(name);
            assert!(text.starts_with(&format!("Hello from {name},")), "{text}");
            let line = text.lines().find_map(|line| line.strip_prefix("I answer pings at "));
            line.and_then(|rest| rest.trim_end_matches('.').parse().ok()).expect(&text)
        };
        self.names.iter().map(address).collect()
    }

    pub fn destroy_at_once(self) {
        thread::scope(|scope| {
            for names in self.names.chunks(self.names.len().div_ceil(CONNECTIONS)) {
                scope.spawn(move || {
                    let client = connect(self.host);
                    for name in names {
                        let destroyed = client.call::<()>(&Route::DestroyGuest(name.clone()));
                        destroyed.unwrap_or_else(|error| panic!("{name}: {error}"));
                    }
                });
            }
        });
    }
}

/// Pings from a Linux guest. NetBack's timer may cost an address one try.
pub fn ping_each(host: &Host, addresses: &[Ipv4Addr]) {
    let mut pinger = host.guest("pinger").vif("bridge=xenbr0").start();
    pinger.run("ip route add 169.254.0.0/16 dev eth0").ok();
    for addresses in addresses.chunks(40) {
        let list = Vec::from_iter(addresses.iter().map(Ipv4Addr::to_string)).join(" ");
        let ping = "ping -c 1 -W 30 $ip";
        let output =
            pinger.run(&format!("for ip in {list}; do {ping} || {ping}; done | grep 'bytes from'"));
        let output = output.ok();
        let silent = addresses.iter().find(|address| !output.contains(&format!("from {address}:")));
        assert_eq!(silent, None, "{output}");
    }
}
