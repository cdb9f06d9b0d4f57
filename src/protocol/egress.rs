//! What the guest's resolver sends to the egress proxy: one line, `HOST:PORT`, and then the
//! connection's own bytes. The proxy sends nothing of its own first.

use crate::policy::names::Destination;

/// The longest name, a trailing dot, a port and the line feed.
pub const MAX_LINE_BYTES: usize = 261;

pub fn opening_line(to: &Destination) -> String {
    format!("{to}\n")
}

/// `line` is without its line feed.
pub fn parse_opening_line(line: &[u8]) -> Option<Destination> {
    Destination::parse(str::from_utf8(line).ok()?, None).ok()
}
