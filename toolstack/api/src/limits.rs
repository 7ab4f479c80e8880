//! The limits on one request and one connection.

/// The most bytes in a request's line and headers.
pub const MAX_HEAD_BYTES: usize = 8 << 10;
/// The most bytes in a JSON body.
pub const MAX_JSON_BYTES: u64 = 256 << 10;
/// The most bytes in one write to a console or a screen.
pub const MAX_CONSOLE_WRITE_BYTES: u64 = 4 << 10;
/// The longest that one request waits for an event. Longer waits are cut to this.
pub const MAX_WAIT_MS: u64 = 60_000;
/// How long a connection may be silent before the Toolstack closes it.
pub const IDLE_SECONDS: u64 = 120;
