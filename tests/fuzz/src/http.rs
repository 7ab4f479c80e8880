//! The bytes of an API client's connection.

use std::cell::Cell;
use std::io::{self, Read, Write};

use api_http::{After, Head, Response};

const BODY_LIMIT: u64 = 64;

struct Connection<'a> {
    requests: &'a [u8],
    /// How many bytes arrive at a time.
    step: usize,
    responses: Vec<u8>,
}

impl Connection<'_> {
    /// Looks for a head each time that more bytes arrive.
    fn next_head(&mut self) -> Option<Head> {
        let all = self.requests.len();
        let mut arrived = (0..all).step_by(self.step).chain([all]);
        let (head, size) = arrived.find_map(|count| Head::find(&self.requests[..count]))?;
        self.requests = &self.requests[size..];
        Some(head)
    }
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
        while let Some(head) = connection.next_head() {
            let after = api_http::answer(head, &mut connection, None, |_, body| {
                let bytes = body.bytes(BODY_LIMIT)?;
                assert!(bytes.len() as u64 <= BODY_LIMIT);
                served.set(served.get() + 1);
                Ok(Response::Json(bytes))
            });
            if !matches!(after, Ok(After::KeepOpen)) {
                break;
            }
        }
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

pub fn seeds() -> Vec<Vec<u8>> {
    let requests = "GET /v1/host HTTP/1.1\r\nHost: x\r\n\r\n\
        POST /v1/guests HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n{}\
        POST /v2/guests HTTP/1.1\r\nContent-Length: 4\r\n\r\nbody\
        GET /v1/guests HTTP/1.1\r\nConnection: close\r\n\r\n";
    vec![requests.into(), b"POST /v1/guests HTTP/1.0\nTransfer-Encoding: chunked\n\n".into()]
}
