//! Checks `allow_hosts` and `deny_hosts`.

use std::collections::HashSet;
use std::hash::Hash;
use std::str::FromStr;

use super::findings::Findings;
use crate::policy::Posture;
use crate::policy::guest_tables::SYNTHETIC;
use crate::policy::names::{AllowEntry, DenyEntry, HostEntry, HostName, Preset, Target};

const MAX_ENTRIES: usize = 20_000;
/// Each address and each range is a route or a rule in the guest.
const MAX_ADDRESSES: usize = 256;

pub fn allowed(
    written: &[String],
    posture: Option<Posture>,
    findings: &mut Findings,
) -> Vec<AllowEntry> {
    const KEY: &str = "allow_hosts";
    let entries: Vec<AllowEntry> = parse(KEY, written, findings);
    let addresses = Vec::from_iter(entries.iter().filter_map(|entry| match entry.target {
        Target::Hosts(HostEntry::Address(address, _)) => Some(address),
        _ => None,
    }));
    limit_addresses(KEY, addresses.len(), findings);
    if let Some(address) = addresses.iter().find(|own| SYNTHETIC.contains(*own)) {
        let fix = "list the host's name in its place";
        findings.refuse(
            KEY,
            format_args!("Lever uses {address} inside the jail; {fix}"),
        );
    }
    if posture == Some(Posture::Open) && !entries.is_empty() {
        let message = "this list has no effect, because an open jail reaches the whole internet \
                       and none of your own network; set `egress: closed`";
        findings.warn(KEY, message);
        return Vec::new();
    }
    entries
}

pub fn denied(written: &[String], findings: &mut Findings) -> Vec<DenyEntry> {
    const KEY: &str = "deny_hosts";
    let entries = parse(KEY, written, findings);
    let ranges = entries
        .iter()
        .filter(|own| matches!(own, DenyEntry::Range(_)));
    limit_addresses(KEY, ranges.count(), findings);
    entries
}

/// Whether the list has the hosts of a model, for agents that call it without the broker.
pub fn lists_a_model(entries: &[AllowEntry], upstream: &str) -> bool {
    let upstream = upstream.parse::<hyper::Uri>().ok();
    let upstream = upstream.and_then(|url| url.host()?.parse::<HostName>().ok());
    entries
        .iter()
        .any(|entry| match (&entry.target, &upstream) {
            (Target::Preset(preset), _) => matches!(preset, Preset::Claude | Preset::Codex),
            (Target::Hosts(HostEntry::Names(pattern, _)), Some(name)) => pattern.matches(name),
            (Target::Hosts(_), _) => false,
        })
}

/// Leaves out an entry that means the same as an earlier one.
fn parse<T>(key: &str, written: &[String], findings: &mut Findings) -> Vec<T>
where
    T: FromStr<Err = String> + Clone + Eq + Hash,
{
    if written.len() > MAX_ENTRIES {
        let fix = "use patterns such as *.example.org";
        findings.refuse_length(
            key,
            format_args!("there are more than {MAX_ENTRIES} entries; {fix}"),
        );
        return Vec::new();
    }
    let mut seen = HashSet::new();
    let entries = written
        .iter()
        .enumerate()
        .filter_map(|(index, text)| findings.check(&format!("{key}.{index}"), text.parse::<T>()));
    entries.filter(|entry| seen.insert(entry.clone())).collect()
}

fn limit_addresses(key: &str, count: usize, findings: &mut Findings) {
    if count > MAX_ADDRESSES {
        let fix = "use names, or fewer and wider ranges";
        findings.refuse(
            key,
            format_args!("there are more than {MAX_ADDRESSES} addresses; {fix}"),
        );
    }
}
