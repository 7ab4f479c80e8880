//! What an API client sends: the bytes of a connection, a request line, and JSON bodies.

use std::cell::Cell;
use std::fmt::Debug;
use std::io::{self, Read, Write};

use api_http::Response;
use serde::{Serialize, de::DeserializeOwned};
use xoar_api::{Attach, CloneVolume, CreateGuest, CreateVolume, Power, ResizeVolume, Route};
use xoar_config::{Disk, Guest, Source, Vif};

const BODY_LIMIT: u64 = 64;

struct Connection<'a> {
    requests: &'a [u8],
    /// How many bytes arrive at a time.
    step: usize,
    responses: Vec<u8>,
}

impl Read for Connection<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = buffer.len().min(self.step);
        self.requests.read(&mut buffer[..most])
    }
}

impl Write for Connection<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.responses.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The responses are whole, and do not depend on how the requests were cut into packets.
pub fn connection(requests: &[u8]) {
    let [whole, cut] = [usize::MAX, 7].map(|step| {
        let (mut connection, served) =
            (Connection { requests, step, responses: vec![] }, Cell::new(0));
        let _ = api_http::serve(&mut connection, |_, body| {
            let bytes = body.bytes(BODY_LIMIT)?;
            assert!(bytes.len() as u64 <= BODY_LIMIT);
            served.set(served.get() + 1);
            Ok(Response::Json(bytes))
        });
        assert_eq!(count_successes(&connection.responses), served.get());
        connection.responses
    });
    assert_eq!(whole, cut);
}

fn count_successes(mut responses: &[u8]) -> usize {
    let mut count = 0;
    while !responses.is_empty() {
        let mut headers = [httparse::EMPTY_HEADER; 8];
        let mut response = httparse::Response::new(&mut headers);
        let head = response.parse(responses).unwrap().unwrap();
        let length = response.headers.iter().find(|header| header.name == "Content-Length");
        let length = length.map_or(0, |it| str::from_utf8(it.value).unwrap().parse().unwrap());
        count += usize::from(response.code == Some(200));
        responses = &responses[head + length..];
    }
    count
}

pub fn connection_seeds() -> Vec<Vec<u8>> {
    let requests = "GET /v1/host HTTP/1.1\r\nHost: x\r\n\r\n\
        POST /v1/guests HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}\
        POST /v2/guests HTTP/1.1\r\nContent-Length: 4\r\n\r\nbody\
        GET /v1/guests HTTP/1.1\r\nConnection: close\r\n\r\n";
    vec![requests.into(), b"POST /v1/guests HTTP/1.0\nTransfer-Encoding: chunked\n\n".into()]
}

/// The client's line for a route means that route again.
pub fn route(line: &[u8]) {
    let line = String::from_utf8_lossy(line);
    let (method, target) = line.split_once(' ').unwrap_or_default();
    if let Ok(route) = Route::parse(method, target) {
        let (again, target) = route.request_line();
        assert!(again == method && target.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(Route::parse(method, &target), Ok(route));
    }
}

pub fn route_seeds() -> Vec<Vec<u8>> {
    let lines = [
        "GET /v1/guests/a%20b/console?serial=3&offset=10&wait_ms=5&type=pv",
        "GET /v1/store?path=%2Flocal",
        "DELETE /v1/guests/7/vifs/00:16:3e:00:00:01",
        "POST /v1/services/netback/restart",
        "POST /v1/volumes/data/resize?backend=blkback",
        "POST /v1/host/power",
    ];
    lines.map(Into::into).into()
}

/// Each body that is accepted means the same when it is written again, and the text in it is read
/// as the Toolstack reads it.
pub fn body(input: &[u8]) {
    fn read<T: DeserializeOwned + Serialize + PartialEq + Debug>(input: &[u8]) -> Option<T> {
        let value: T = serde_json::from_slice(input).ok()?;
        assert_eq!(
            serde_json::from_value::<T>(serde_json::to_value(&value).unwrap()).unwrap(),
            value
        );
        Some(value)
    }
    if let Some(CreateGuest { config, overrides, .. }) = read(input)
        && let Ok(guest) = Guest::parse(&Source::new("config", &config), &overrides)
        && guest.value.runnable().is_ok()
    {
        assert!(guest.value.memory() > 0 && guest.value.vcpu_count() > 0);
    }
    if let Some(Attach { spec, .. }) = read(input) {
        let _ = spec.parse::<Vif>().map(|vif| vif.runnable());
        let _ = spec.parse::<Disk>().map(|disk| (disk.number(), disk.runnable()));
    }
    read::<CreateVolume>(input);
    read::<ResizeVolume>(input);
    read::<CloneVolume>(input);
    read::<Power>(input);
}

pub fn body_seeds() -> Vec<Vec<u8>> {
    let bodies = [
        r#"{"config":"name='a'\nkernel='k'\nmemory=64\nvif=['']","overrides":["vcpus=2"],"paused":true}"#,
        r#"{"spec":"bridge=xenbr0,mac=00:16:3e:00:00:01,ip=10.0.0.1,rate=10Mb/s"}"#,
        r#"{"spec":"format=raw,vdev=xvdb1,access=ro,target=data"}"#,
        r#"{"name":"data","size_bytes":1048576}"#,
        r#"{"action":"reboot","grace_ms":1000}"#,
    ];
    bodies.map(Into::into).into()
}
