//! Host names and patterns. Each has one spelling, so comparing text compares meaning.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use crate::util::text;

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;
/// Under a country's domain, these labels are open to anyone, as `com` is.
const PUBLIC_SECOND_LEVELS: [&str; 9] = ["ac", "co", "com", "edu", "gov", "ne", "net", "or", "org"];

/// A DNS name in lower case, with no trailing dot, that no resolver takes for an address.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(String);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Name(HostName),
    Address(Ipv4Addr),
}

/// What a connection asks for.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NamePattern {
    Exact(HostName),
    /// Every name below this one, at any depth.
    Below(HostName),
}

impl HostName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The names above this one, nearest first.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        self.0.match_indices('.').map(|(dot, _)| &self.0[dot + 1..])
    }
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let name = written.strip_suffix('.').unwrap_or(written);
        let is_label = |label: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && !label.starts_with('-')
                && label.bytes().all(is_allowed)
        };
        let fix = if !name.is_ascii() {
            "write an international name in its xn-- form"
        } else if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_label) {
            "write one like api.example.com, with no scheme, path or brackets"
        } else if name.rsplit('.').next().is_some_and(is_number) {
            "write an address as four decimal numbers, with a port"
        } else {
            return Ok(Self(name.to_ascii_lowercase()));
        };
        Err(format!("{} is not a host name; {fix}", quoted(written)))
    }
}

/// The C library reads a name that ends in a number as an address, as in `0x7f.1`.
fn is_number(label: &str) -> bool {
    match label.as_bytes() {
        [b'0', b'x' | b'X', digits @ ..] => digits.iter().all(u8::is_ascii_hexdigit),
        digits => digits.iter().all(u8::is_ascii_digit),
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        match written.parse() {
            Ok(address) => Ok(Self::Address(address)),
            Err(_) => written.parse().map(Self::Name),
        }
    }
}

impl Destination {
    /// Reads `HOST:PORT`, or `HOST` if there is a default port.
    pub fn parse(written: &str, default_port: Option<u16>) -> Result<Self, String> {
        let (host, port) = split_port(written)?;
        let no_port = || format!("{} has no port; add one, as in :443", quoted(written));
        Ok(Self {
            host: host.parse()?,
            port: port.or(default_port).ok_or_else(no_port)?,
        })
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        match written.strip_prefix("*.") {
            Some(parent) if !parent.contains('*') => parent.parse().map(Self::Below),
            _ if written.contains('*') => Err(format!(
                "{} is not a pattern; `*` can only stand before a domain, as in *.example.org",
                quoted(written)
            )),
            _ => written.parse().map(Self::Exact),
        }
    }
}

impl NamePattern {
    pub fn matches(&self, name: &HostName) -> bool {
        match self {
            Self::Exact(own) => own == name,
            Self::Below(own) => name.parents().any(|parent| parent == own.as_str()),
        }
    }

    /// Whether anyone can register a name that matches.
    pub(super) fn covers_a_public_suffix(&self) -> bool {
        let Self::Below(parent) = self else {
            return false;
        };
        parent
            .0
            .split_once('.')
            .is_none_or(|(first, rest)| rest.len() == 2 && PUBLIC_SECOND_LEVELS.contains(&first))
    }
}

pub(super) fn split_port(written: &str) -> Result<(&str, Option<u16>), String> {
    let fix = match written.split_once(':') {
        None => return Ok((written, None)),
        Some((_, rest)) if rest.starts_with("//") => "leave out the scheme and the path",
        Some((_, rest)) if rest.contains(':') => "give a name or an IPv4 address",
        Some((host, port)) => match port.parse() {
            Ok(number @ 1..) if !port.starts_with('+') => return Ok((host, Some(number))),
            _ => "use a port from 1 to 65535",
        },
    };
    Err(format!(
        "{} is not HOST or HOST:PORT; {fix}",
        quoted(written)
    ))
}

pub(super) fn quoted(written: &str) -> String {
    format!("`{}`", text::one_line(&text::clip(written, 80)))
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => name.fmt(f),
            Self::Below(parent) => write!(f, "*.{parent}"),
        }
    }
}
