//! HTTP/1.1, one request at a time, each body with a stated length.
//!
//! The peer has shown a certificate, but every length is still bounded before it is used.

use std::io::{self, BufReader, Read, Write};
use std::time::Duration;

use serde::de::DeserializeOwned;
use xoar_api::ErrorKind::{Invalid, TooLarge};
use xoar_api::{Error, MAX_HEAD_BYTES, MAX_JSON_BYTES, Route, WARNING_HEADER};

type Result<T> = std::result::Result<T, Error>;

/// How much of an unwanted body is read, so that its sender gets to see the refusal.
const MAX_DISCARDED: u64 = 1 << 30;
const BYTES: &str = "application/octet-stream";
const JSON: &str = "application/json";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// A request's body. Reading fails if the connection ends before it does.
pub struct Body<'a> {
    stream: &'a mut dyn Stream,
    remaining: u64,
    /// The client sends nothing until it is told to continue.
    withheld: bool,
}

impl Body<'_> {
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    pub fn bytes(&mut self, limit: u64) -> Result<Vec<u8>> {
        if self.remaining > limit {
            let length = self.remaining;
            return Err(TooLarge
                .because(format!("the body has {length} bytes and this route takes {limit}")));
        }
        let mut bytes = vec![0; self.remaining as usize];
        self.read_exact(&mut bytes).map_err(|error| Invalid.because(error))?;
        Ok(bytes)
    }

    pub fn json<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_json::from_slice(&self.bytes(MAX_JSON_BYTES)?)
            .map_err(|error| Invalid.because(format!("bad JSON body: {error}")))
    }
}

impl Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining == 0 || buffer.is_empty() {
            return Ok(0);
        }
        if std::mem::take(&mut self.withheld) {
            self.stream.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
            self.stream.flush()?;
        }
        match Read::take(&mut self.stream, self.remaining).read(buffer)? {
            0 => Err(io::Error::other("the connection ended before the body did")),
            count => {
                self.remaining -= count as u64;
                Ok(count)
            }
        }
    }
}

pub enum Response<'a> {
    Json(Vec<u8>),
    /// In Prometheus's text format.
    Metrics(String),
    /// Server-sent events, each piece sent as it comes. The connection ends with them.
    Events(Box<dyn Iterator<Item = Vec<u8>> + 'a>),
    /// That many bytes.
    Bytes(u64, Box<dyn Read + 'a>),
    /// Bytes that mark their own end. The connection ends with them.
    Stream(Box<dyn Read + 'a>),
    /// JSON, and work that ends the Toolstack. It starts once the connection has closed.
    Last(Vec<u8>, Box<dyn FnOnce() + 'a>),
}

/// A request's line and headers.
pub struct Head {
    pub route: Result<Route>,
    /// The length of the body.
    pub length: u64,
    /// The client sends the body only when it is told to continue.
    pub expects_continue: bool,
    /// How long the client would wait for its turn, from `Prefer: wait` of RFC 7240.
    pub patience: Option<Duration>,
    pub close: bool,
}

impl Head {
    /// The head at the start of `bytes` and its size, or `None` if more of it is to come.
    pub fn find(bytes: &[u8]) -> Option<(Self, usize)> {
        let bytes = &bytes[..bytes.len().min(MAX_HEAD_BYTES)];
        let ends =
            |size: &usize| bytes[..*size].ends_with(b"\n\r\n") || bytes[..*size].ends_with(b"\n\n");
        let (head, size) = match (2..=bytes.len()).find(ends) {
            Some(size) => (parse_head(&bytes[..size]), size),
            None if bytes.len() < MAX_HEAD_BYTES => return None,
            None => {
                let why = format!("the request's line and headers exceed {MAX_HEAD_BYTES} bytes");
                (Err(TooLarge.because(why)), bytes.len())
            }
        };
        let unclear = |error| Self {
            route: Err(error),
            length: 0,
            expects_continue: false,
            patience: None,
            close: true,
        };
        Some((head.unwrap_or_else(unclear), size))
    }
}

/// What becomes of a connection after an answer.
pub enum After<'a> {
    KeepOpen,
    Close,
    /// It is closed, and then comes the work of a [`Response::Last`].
    Last(Box<dyn FnOnce() + 'a>),
}

/// Answers one request, whose body is next in `stream`. The answer carries the `warning`.
pub fn answer<'a>(
    head: Head,
    stream: &mut (impl Read + Write),
    warning: Option<&str>,
    handle: impl FnOnce(Route, &mut Body) -> Result<Response<'a>>,
) -> io::Result<After<'a>> {
    let mut body = Body { stream, remaining: head.length, withheld: head.expects_continue };
    let response = head.route.and_then(|route| handle(route, &mut body));
    if !body.withheld && body.remaining <= MAX_DISCARDED {
        io::copy(&mut body, &mut io::sink())?;
    }
    let is_last =
        matches!(response, Ok(Response::Events(_) | Response::Stream(_) | Response::Last(..)));
    let close = head.close || body.remaining > 0 || is_last;
    let (out, headers) = (stream, Headers { close, warning });
    match response {
        Err(error) => refuse(out, &error, close)?,
        Ok(Response::Json(json)) => headers.send(out, 200, JSON, &json)?,
        Ok(Response::Metrics(text)) => headers.send(out, 200, METRICS, text.as_bytes())?,
        Ok(Response::Events(pieces)) => {
            out.write_all(&headers.encode(200, "text/event-stream", None))?;
            for piece in pieces {
                out.write_all(&piece)?;
                out.flush()?;
            }
        }
        Ok(Response::Bytes(length, bytes)) => {
            out.write_all(&headers.encode(200, BYTES, Some(length)))?;
            let mut bytes = BufReader::with_capacity(256 << 10, bytes.take(length));
            if io::copy(&mut bytes, out)? < length {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            out.flush()?;
        }
        Ok(Response::Stream(bytes)) => {
            out.write_all(&headers.encode(200, BYTES, None))?;
            io::copy(&mut BufReader::with_capacity(256 << 10, bytes), out)?;
            out.flush()?;
        }
        Ok(Response::Last(json, work)) => {
            // The work is due whether or not the client still listens.
            let _ = headers.send(out, 200, JSON, &json);
            return Ok(After::Last(work));
        }
    }
    Ok(if close { After::Close } else { After::KeepOpen })
}

fn parse_head(bytes: &[u8]) -> Result<Head> {
    let invalid = |why: &dyn std::fmt::Display| Invalid.because(format!("bad HTTP request: {why}"));
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(bytes).map_err(|error| invalid(&error))?;
    let values = |name: &'static str| {
        let named = request.headers.iter().filter(move |h| h.name.eq_ignore_ascii_case(name));
        named.map(|header| String::from_utf8_lossy(header.value))
    };
    if values("transfer-encoding").next().is_some() {
        return Err(invalid(&"a body needs a Content-Length, not a Transfer-Encoding"));
    }
    let length = match values("content-length").collect::<Vec<_>>().as_slice() {
        [] => 0,
        [length] => length.parse().map_err(|_| invalid(&"its Content-Length is no number"))?,
        _ => return Err(invalid(&"it has two Content-Length headers")),
    };
    let has = |name, value| values(name).any(|found| found.eq_ignore_ascii_case(value));
    let mut route = Route::parse(request.method.unwrap_or(""), request.path.unwrap_or(""));
    if let (Ok(Route::Events(query)), Some(id)) = (&mut route, values("last-event-id").next()) {
        query.after = Some(id.into());
    }
    Ok(Head {
        route,
        length,
        expects_continue: has("expect", "100-continue"),
        patience: values("prefer")
            .find_map(|value| value.trim().strip_prefix("wait=")?.parse::<u32>().ok())
            .map(|seconds| Duration::from_secs(seconds.into())),
        close: request.version == Some(0) || has("connection", "close"),
    })
}

/// What a response says beside its content.
struct Headers<'a> {
    close: bool,
    warning: Option<&'a str>,
}

impl Headers<'_> {
    fn encode(&self, status: u16, content_type: &str, length: Option<u64>) -> Vec<u8> {
        let reason = if status == 200 { "OK" } else { "Refused" };
        let length = length.map(|bytes| format!("Content-Length: {bytes}\r\n")).unwrap_or_default();
        let retry = if status == 429 { "Retry-After: 1\r\n" } else { "" };
        let warning = self.warning.map(|text| format!("{WARNING_HEADER}: {text}\r\n"));
        let warning = warning.unwrap_or_default();
        let connection = if self.close { "close" } else { "keep-alive" };
        format!(
            "HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\n\
             {length}{retry}{warning}Connection: {connection}\r\n\r\n"
        )
        .into_bytes()
    }

    fn send(&self, out: &mut impl Write, status: u16, kind: &str, body: &[u8]) -> io::Result<()> {
        let mut response = self.encode(status, kind, Some(body.len() as u64));
        response.extend(body);
        out.write_all(&response)?;
        out.flush()
    }
}

/// Answers with the API's one error shape.
pub fn refuse(out: &mut impl Write, error: &Error, close: bool) -> io::Result<()> {
    let body = serde_json::to_vec(error)?;
    Headers { close, warning: None }.send(out, error.kind.status(), JSON, &body)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The requests that are left, and the responses so far.
    struct Wire<'a>(&'a [u8], Vec<u8>);

    impl Read for Wire<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer)
        }
    }

    impl Write for Wire<'_> {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.1.write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// What a server that echoes console input of at most 8 bytes answers to `requests`.
    fn exchange(requests: &str) -> String {
        let mut wire = Wire(requests.as_bytes(), Vec::new());
        while let Some((head, size)) = Head::find(wire.0) {
            wire.0 = &wire.0[size..];
            let after = answer(head, &mut wire, None, |_, body| body.bytes(8).map(Response::Json));
            if !matches!(after, Ok(After::KeepOpen)) {
                break;
            }
        }
        String::from_utf8(wire.1).unwrap()
    }

    fn statuses(responses: &str) -> Vec<&str> {
        responses.split("HTTP/1.1 ").skip(1).map(|response| &response[..3]).collect()
    }

    fn post(headers: &str, body: &str) -> String {
        format!("POST /v1/guests/a/console HTTP/1.1\r\n{headers}\r\n\r\n{body}")
    }

    #[test]
    fn a_refused_body_is_not_read_as_the_next_request() {
        let inner = "GET /v1/host HTTP/1.1\r\n\r\n";
        let first = post(&format!("Content-Length: {}", inner.len()), inner);
        let responses = exchange(&(first + &post("content-length: 2", "hi")));
        assert_eq!(statuses(&responses), ["413", "200"]);
        assert!(responses.ends_with("hi"));
    }

    #[test]
    fn a_client_that_waits_is_refused_before_it_sends() {
        let expect = |length| format!("Expect: 100-continue\r\nContent-Length: {length}");
        assert_eq!(statuses(&exchange(&post(&expect(1u64 << 40), ""))), ["413"]);
        assert_eq!(statuses(&exchange(&post(&expect(2), "hi"))), ["100", "200"]);
    }

    #[test]
    fn unclear_framing_is_refused_and_ends_the_connection() {
        for headers in [
            "Transfer-Encoding: chunked",
            "Content-Length: -1",
            "Content-Length: 0\r\nContent-Length: 2",
        ] {
            let responses = exchange(&post(headers, "GET /v1/host HTTP/1.1\r\n\r\n"));
            assert_eq!(statuses(&responses), ["400"], "{headers}");
        }
    }

    #[test]
    fn a_long_head_and_an_unknown_route_get_the_usual_error() {
        let long = exchange(&post(&format!("X: {}", "x".repeat(MAX_HEAD_BYTES)), ""));
        assert!(long.contains(r#""kind":"too_large""#), "{long}");
        assert!(exchange("GET /v2/host HTTP/1.1\r\n\r\n").contains(r#""kind":"not_found""#));
    }
}
