//! Finds the host that an HTTP/1 request is for, and where the next one begins. The guest writes
//! it, so whatever a server could read in another way is malformed here.

use httparse::{EMPTY_HEADER, Request, Status};

use crate::inspection::Flaw::{self, Incomplete, Malformed};

const MAX_HEADERS: usize = 128;
const END_OF_LINE: &[u8] = b"\r\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    Sized(u64),
    Chunked,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Head<'a> {
    /// Without its port.
    pub host: &'a [u8],
    pub size: usize,
    pub body: Body,
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
    let text = str::from_utf8(digits).ok().filter(|it| it.chars().all(|c| c.is_digit(radix)))?;
    u64::from_str_radix(text, radix).ok().filter(|number| *number < 1 << 60)
}

impl<'a> Head<'a> {
    pub fn parse(stream: &'a [u8]) -> Result<Self, Flaw> {
        let mut headers = [EMPTY_HEADER; MAX_HEADERS];
        let mut request = Request::new(&mut headers);
        match request.parse(stream) {
            Ok(Status::Complete(size)) => Self::read(&request, &stream[..size]).ok_or(Malformed),
            Ok(Status::Partial) => Err(Incomplete),
            Err(_) => Err(Malformed),
        }
    }

    fn read(request: &Request<'_, 'a>, text: &[u8]) -> Option<Self> {
        // Its value is `None` if it is there twice.
        let sole = |name: &str| {
            let mut all = request.headers.iter().filter(|it| it.name.eq_ignore_ascii_case(name));
            all.next().map(|first| all.next().is_none().then_some(first.value.trim_ascii()))
        };
        let (authority, target) = (sole("host")??, request.path?.as_bytes());
        // A whole URL in the first line would take the place of the header.
        let path = target
            .strip_prefix(b"http://")
            .map_or(Some(target), |it| it.strip_prefix(authority))?;
        let has_plain_lines =
            text.split_inclusive(|byte| *byte == b'\n').all(|it| it.ends_with(END_OF_LINE));
        let is_request = !request.method?.eq_ignore_ascii_case("CONNECT")
            && (path.starts_with(b"/") || target == b"*");
        let body = match (sole("content-length"), sole("transfer-encoding"), request.version?) {
            (None, None, _) => Body::Sized(0),
            (Some(length), None, _) => Body::Sized(number(length?, 10)?),
            (None, Some(Some(coding)), 1) if coding.eq_ignore_ascii_case(b"chunked") => {
                Body::Chunked
            }
            _ => return None,
        };
        let host = match authority.iter().position(|byte| *byte == b':') {
            Some(colon) => number(&authority[colon + 1..], 10).map(|_| &authority[..colon])?,
            None => authority,
        };
        (has_plain_lines && is_request).then_some(Self { host, size: text.len(), body })
    }
}

/// Reads the line that gives a chunk's size. Returns its length, and that size. It takes no extension.
pub fn chunk(stream: &[u8]) -> Result<(usize, u64), Flaw> {
    let digits = stream.iter().take_while(|byte| byte.is_ascii_hexdigit()).count();
    let end = end_of_line(&stream[digits..])?;
    Ok((digits + end, number(&stream[..digits], 16).ok_or(Malformed)?))
}

/// Reads what must follow a chunk, and returns its length. So the last one has no trailer.
pub fn end_of_line(stream: &[u8]) -> Result<usize, Flaw> {
    match stream {
        _ if stream.starts_with(END_OF_LINE) => Ok(END_OF_LINE.len()),
        _ if END_OF_LINE.starts_with(stream) => Err(Incomplete),
        _ => Err(Malformed),
    }
}
