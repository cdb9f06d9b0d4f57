//! One entry of `allow_hosts` or `deny_hosts`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;

use super::host::{Destination, Host, NamePattern, quoted, split_port};
use super::{HTTP_PORT, HTTPS_PORT};
use crate::policy::AddressClass;
use crate::util::text;

const PRIVATE: &str = "private:";

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct AllowEntry {
    pub target: Target,
    /// The target may be on the user's own network, or on the host.
    pub private: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Target {
    Preset(Preset),
    Hosts(HostEntry),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HostEntry {
    /// With no port, ports 80 and 443.
    Names(NamePattern, Option<u16>),
    Address(Ipv4Addr, u16),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Preset {
    Github,
    DockerHub,
    Claude,
    Codex,
    Npm,
    Pypi,
    Crates,
    Go,
    Debian,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum DenyEntry {
    Names(NamePattern),
    Range(IpNet),
}

const PRESETS: [(Preset, &str); 9] = [
    (Preset::Github, "github"),
    (Preset::DockerHub, "docker-hub"),
    (Preset::Claude, "claude"),
    (Preset::Codex, "codex"),
    (Preset::Npm, "npm"),
    (Preset::Pypi, "pypi"),
    (Preset::Crates, "crates"),
    (Preset::Go, "go"),
    (Preset::Debian, "debian"),
];

impl AllowEntry {
    /// The shortest entry that allows `to`.
    pub fn for_destination(to: &Destination, private: bool) -> Self {
        let entry = match &to.host {
            Host::Address(address) => HostEntry::Address(*address, to.port),
            Host::Name(name) => {
                let is_usual = [HTTP_PORT, HTTPS_PORT].contains(&to.port);
                let needs_port = !is_usual || name.parents().next().is_none();
                HostEntry::Names(
                    NamePattern::Exact(name.clone()),
                    needs_port.then_some(to.port),
                )
            }
        };
        Self {
            target: Target::Hosts(entry),
            private,
        }
    }
}

impl FromStr for AllowEntry {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let lower = written.to_ascii_lowercase();
        let marked = lower.strip_prefix(PRIVATE);
        let (private, rest) = (marked.is_some(), marked.unwrap_or(&lower));
        // A word with no dot and no port is a preset, so that a misspelt preset is noticed.
        if !rest.contains(['.', ':', '*']) {
            let target = Target::Preset(rest.parse()?);
            return Ok(Self { target, private });
        }
        let entry = rest.parse()?;
        if let HostEntry::Address(address, _) = entry {
            check_address(address, private, rest)?;
        }
        let target = Target::Hosts(entry);
        Ok(Self { target, private })
    }
}

fn check_address(address: Ipv4Addr, private: bool, written: &str) -> Result<(), String> {
    match AddressClass::of(address.into(), &[]) {
        AddressClass::Forbidden => Err(format!(
            "{address} is a metadata or reserved address, which can never be allowed; remove it"
        )),
        _ if address.is_loopback() => Err(format!(
            "in the jail, {address} is the jail itself; list the host's port in manager.allow_ports"
        )),
        AddressClass::Private if !private => Err(format!(
            "{address} is a private address; if you mean that, write {PRIVATE}{written}"
        )),
        _ => Ok(()),
    }
}

impl HostEntry {
    /// One host that this entry covers, on each of the entry's ports.
    pub fn examples(&self) -> Vec<Destination> {
        let (host, port) = match self {
            Self::Address(address, port) => (Ok(Host::Address(*address)), Some(*port)),
            Self::Names(NamePattern::Exact(name), port) => (Ok(Host::Name(name.clone())), *port),
            Self::Names(NamePattern::Below(parent), port) => (format!("x.{parent}").parse(), *port),
        };
        let ports = port.map_or(vec![HTTP_PORT, HTTPS_PORT], |port| vec![port]);
        let on_port = |port| {
            Some(Destination {
                host: host.clone().ok()?,
                port,
            })
        };
        ports.into_iter().filter_map(on_port).collect()
    }

    pub fn allows_port(&self, port: u16) -> bool {
        match *self {
            Self::Names(_, None) => port == HTTP_PORT || port == HTTPS_PORT,
            Self::Names(_, Some(own)) | Self::Address(_, own) => port == own,
        }
    }
}

impl FromStr for HostEntry {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let (host, port) = split_port(written)?;
        if let Ok(address) = host.parse() {
            let no_port = || format!("an address needs a port; write one like {address}:443");
            return Ok(Self::Address(address, port.ok_or_else(no_port)?));
        }
        let too_wide = || {
            format!(
                "{} would allow anyone's server; name a domain, as in *.example.org, or use \
                 `egress: open`",
                quoted(written)
            )
        };
        if host == "*" {
            return Err(too_wide());
        }
        let pattern: NamePattern = host.parse()?;
        if pattern.covers_a_public_suffix() {
            return Err(too_wide());
        }
        Ok(Self::Names(pattern, port))
    }
}

impl FromStr for Preset {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        if let Some(&(preset, _)) = PRESETS.iter().find(|(_, name)| *name == written) {
            return Ok(preset);
        }
        let names = PRESETS.map(|(_, name)| name);
        let fix = match text::nearest(written, names) {
            Some(near) => format!("did you mean `{near}`?"),
            None => format!("the presets are {}.", names.join(", ")),
        };
        Err(format!(
            "{} is not a preset; {fix} A host name with no dot needs a port",
            quoted(written)
        ))
    }
}

impl FromStr for DenyEntry {
    type Err = String;

    fn from_str(written: &str) -> Result<Self, String> {
        let range = written.parse::<IpNet>();
        let range = range.or_else(|_| written.parse::<IpAddr>().map(IpNet::from));
        match range {
            Ok(range) if range.prefix_len() == 0 => Err(format!(
                "{range} is every address; use `egress: closed` for that"
            )),
            Ok(range) => Ok(Self::Range(range.trunc())),
            Err(_) if written.contains([':', '/']) => Err(format!(
                "{} is neither a name nor a range; write one like *.example.org or 192.0.2.0/24, \
                 with no port",
                quoted(written)
            )),
            Err(_) if written.to_ascii_lowercase().parse::<Preset>().is_ok() => Err(format!(
                "{} is a preset, which cannot be denied; list the names",
                quoted(written)
            )),
            Err(_) => written.parse().map(Self::Names),
        }
    }
}

impl fmt::Display for AllowEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.private { PRIVATE } else { "" };
        match &self.target {
            Target::Preset(preset) => write!(f, "{prefix}{preset}"),
            // Without a dot, this would read back as a preset.
            Target::Hosts(HostEntry::Names(NamePattern::Exact(name), None))
                if name.parents().next().is_none() =>
            {
                write!(f, "{prefix}{name}.")
            }
            Target::Hosts(entry) => write!(f, "{prefix}{entry}"),
        }
    }
}

impl fmt::Display for HostEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // Without its dot, this name would read back as the prefix.
            Self::Names(NamePattern::Exact(name), Some(port)) if name.as_str() == "private" => {
                write!(f, "{name}.:{port}")
            }
            Self::Names(pattern, None) => pattern.fmt(f),
            Self::Names(pattern, Some(port)) => write!(f, "{pattern}:{port}"),
            Self::Address(address, port) => write!(f, "{address}:{port}"),
        }
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let own = PRESETS.iter().find(|(preset, _)| preset == self);
        f.write_str(own.ok_or(fmt::Error)?.1)
    }
}

impl fmt::Display for DenyEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            // Without a dot, this could read back as a preset.
            Self::Names(NamePattern::Exact(name)) if name.parents().next().is_none() => {
                write!(f, "{name}.")
            }
            Self::Names(pattern) => pattern.fmt(f),
            Self::Range(range) => range.fmt(f),
        }
    }
}
