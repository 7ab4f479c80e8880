//! HTTP/1.1 on one connection: requests in turn, each body with a stated length.
//!
//! The peer has shown a certificate, but every length is still bounded before it is used.

use std::io::{self, BufRead, BufReader, Read, Write};

use serde::de::DeserializeOwned;
use xoar_api::ErrorKind::{Invalid, TooLarge};
use xoar_api::{Error, MAX_HEAD_BYTES, MAX_JSON_BYTES, Route};

type Result<T> = std::result::Result<T, Error>;

/// How much of an unwanted body is read, so that its sender gets to see the refusal.
const MAX_DISCARDED: u64 = 1 << 30;
const BYTES: &str = "application/octet-stream";
const JSON: &str = "application/json";
const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// A request's body. Reading fails if the connection ends before it does.
pub struct Body<'a, 's> {
    stream: &'a mut BufReader<&'s mut dyn Stream>,
    remaining: u64,
    /// The client sends nothing until it is told to continue.
    withheld: bool,
}

impl Body<'_, '_> {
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

impl Read for Body<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.remaining == 0 || buffer.is_empty() {
            return Ok(0);
        }
        if std::mem::take(&mut self.withheld) {
            self.stream.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
            self.stream.get_mut().flush()?;
        }
        match self.stream.take(self.remaining).read(buffer)? {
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

struct Head {
    route: Result<Route>,
    length: u64,
    expects_continue: bool,
    close: bool,
}

/// Serves requests until the connection ends. Returns the work of a [`Response::Last`].
pub fn serve<'a>(
    stream: &mut (impl Read + Write),
    handle: impl Fn(Route, &mut Body) -> Result<Response<'a>>,
) -> io::Result<Option<Box<dyn FnOnce() + 'a>>> {
    let mut stream = BufReader::with_capacity(16 << 10, stream as &mut dyn Stream);
    while !stream.fill_buf()?.is_empty() {
        let head = read_head(&mut stream)?.unwrap_or_else(|error| Head {
            route: Err(error),
            length: 0,
            expects_continue: false,
            close: true,
        });
        let (remaining, withheld) = (head.length, head.expects_continue);
        let mut body = Body { stream: &mut stream, remaining, withheld };
        let response = head.route.and_then(|route| handle(route, &mut body));
        if !body.withheld && body.remaining <= MAX_DISCARDED {
            io::copy(&mut body, &mut io::sink())?;
        }
        let close = head.close || body.remaining > 0;
        let out = stream.get_mut();
        match response {
            Err(error) => refuse(out, &error, close)?,
            Ok(Response::Json(json)) => send(out, 200, JSON, &json, close)?,
            Ok(Response::Metrics(text)) => send(out, 200, METRICS, text.as_bytes(), close)?,
            Ok(Response::Events(pieces)) => {
                out.write_all(&response_head(200, "text/event-stream", None, true))?;
                for piece in pieces {
                    out.write_all(&piece)?;
                    out.flush()?;
                }
                break;
            }
            Ok(Response::Bytes(length, bytes)) => {
                out.write_all(&response_head(200, BYTES, Some(length), close))?;
                let mut bytes = BufReader::with_capacity(256 << 10, bytes.take(length));
                if io::copy(&mut bytes, out)? < length {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                out.flush()?;
            }
            Ok(Response::Stream(bytes)) => {
                out.write_all(&response_head(200, BYTES, None, true))?;
                io::copy(&mut BufReader::with_capacity(256 << 10, bytes), out)?;
                out.flush()?;
                break;
            }
            Ok(Response::Last(json, work)) => {
                // The work is due whether or not the client still listens.
                let _ = send(out, 200, JSON, &json, true);
                return Ok(Some(work));
            }
        }
        if close {
            break;
        }
    }
    Ok(None)
}

fn read_head(stream: &mut impl BufRead) -> io::Result<Result<Head>> {
    let mut bytes = Vec::new();
    let mut stream = stream.take(MAX_HEAD_BYTES as u64);
    while !bytes.ends_with(b"\n\r\n") && !bytes.ends_with(b"\n\n") {
        if stream.read_until(b'\n', &mut bytes)? > 0 {
            continue;
        }
        if stream.limit() > 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let error = TooLarge
            .because(format!("the request's line and headers exceed {MAX_HEAD_BYTES} bytes"));
        return Ok(Err(error));
    }
    Ok(parse_head(&bytes))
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
        close: request.version == Some(0) || has("connection", "close"),
    })
}

fn response_head(status: u16, content_type: &str, length: Option<u64>, close: bool) -> Vec<u8> {
    let reason = if status == 200 { "OK" } else { "Refused" };
    let length = length.map(|length| format!("Content-Length: {length}\r\n")).unwrap_or_default();
    let retry = if status == 429 { "Retry-After: 1\r\n" } else { "" };
    let connection = if close { "close" } else { "keep-alive" };
    format!(
        "HTTP/1.1 {status} {reason}\r\nContent-Type: {content_type}\r\n\
         {length}{retry}Connection: {connection}\r\n\r\n"
    )
    .into_bytes()
}

/// Answers with the API's one error shape.
pub fn refuse(out: &mut impl Write, error: &Error, close: bool) -> io::Result<()> {
    send(out, error.kind.status(), JSON, &serde_json::to_vec(error)?, close)
}

fn send(out: &mut impl Write, status: u16, kind: &str, body: &[u8], close: bool) -> io::Result<()> {
    let mut response = response_head(status, kind, Some(body.len() as u64), close);
    response.extend(body);
    out.write_all(&response)?;
    out.flush()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    /// What a server that echoes console input of at most 8 bytes answers to `requests`.
    fn exchange(requests: &str) -> String {
        let (mut client, mut server) = UnixStream::pair().unwrap();
        client.write_all(requests.as_bytes()).unwrap();
        client.shutdown(Shutdown::Write).unwrap();
        let _ = serve(&mut server, |_, body| body.bytes(8).map(Response::Json));
        server.shutdown(Shutdown::Write).unwrap();
        io::read_to_string(client).unwrap()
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
