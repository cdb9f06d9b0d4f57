//! The egress log: a count for each destination and rule, in a file of bounded size.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::policy::Protocol;
use crate::policy::names::EgressRule;
use crate::util::files;

const FILE: &str = "egress-log.json";
/// At least this many of the latest denials are kept, and at most twice as many. The other records
/// have the same limit of their own, so that neither kind can push out the other.
const KEPT: usize = 1000;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Subject {
    /// A name or an address. With [`EgressRule::BadName`], whatever the guest sent.
    pub host: String,
    pub port: u16,
    pub protocol: Protocol,
    pub rule: EgressRule,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    #[serde(flatten)]
    pub subject: Subject,
    /// The config's entry that decided, or else what went wrong, the last time.
    pub detail: Option<String>,
    /// Connections and refused requests. For a firewall, packets.
    pub count: u64,
    pub last: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct LogFile<R> {
    version: u32,
    records: Vec<R>,
}

#[derive(Default)]
pub struct Log {
    denials: HashMap<Subject, Record>,
    others: HashMap<Subject, Record>,
    has_changed: bool,
}

pub fn read(state: &Path) -> Result<Vec<Record>> {
    let file = files::read_versioned::<LogFile<Record>>(&state.join(FILE), 1)?;
    Ok(file.map(|file| file.records).unwrap_or_default())
}

impl Log {
    pub fn open(state: &Path) -> Result<Self> {
        let mut log = Self::default();
        for record in read(state)? {
            let records = log.records(record.subject.rule);
            records.insert(record.subject.clone(), record);
        }
        Ok(log)
    }

    pub fn count(&mut self, subject: Subject, detail: Option<String>) {
        self.has_changed = true;
        let (records, last) = (self.records(subject.rule), Timestamp::now());
        if let Some(record) = records.get_mut(&subject) {
            (record.count, record.last, record.detail) = (record.count + 1, last, detail);
            return;
        }
        if records.len() >= 2 * KEPT {
            let mut latest = Vec::from_iter(records.drain());
            latest.sort_by_key(|(_, record)| std::cmp::Reverse(record.last));
            records.extend(latest.into_iter().take(KEPT));
        }
        let record = Record {
            subject: subject.clone(),
            detail,
            count: 1,
            last,
        };
        records.insert(subject, record);
    }

    /// Returns the work of saving the log, if it has changed since the last call.
    pub fn take_changes(&mut self, state: &Path) -> Option<impl FnOnce() -> Result<()> + use<>> {
        std::mem::take(&mut self.has_changed).then(|| {
            let records = self.denials.values().chain(self.others.values());
            let file = LogFile {
                version: 1,
                records: records.cloned().collect(),
            };
            let path = state.join(FILE);
            move || files::write_synced(&path, &serde_json::to_vec(&file)?)
        })
    }

    fn records(&mut self, rule: EgressRule) -> &mut HashMap<Subject, Record> {
        if rule.is_denial() {
            &mut self.denials
        } else {
            &mut self.others
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_keeps_a_busy_denial_and_what_was_allowed() {
        let subject = |host: &str, rule| Subject {
            host: host.to_owned(),
            port: 443,
            protocol: Protocol::Tcp,
            rule,
        };
        let (state, mut log) = (tempfile::tempdir().unwrap(), Log::default());
        log.count(subject("allowed.test", EgressRule::AllowHosts), None);
        for index in 0..10_000 {
            log.count(
                subject(&format!("n{index}.test"), EgressRule::NotListed),
                None,
            );
            log.count(subject("busy.test", EgressRule::NotListed), None);
        }
        log.take_changes(state.path()).unwrap()().unwrap();
        assert!(log.take_changes(state.path()).is_none());

        let records = read(state.path()).unwrap();
        assert!((KEPT..=2 * KEPT + 1).contains(&records.len()));
        let count = |host| {
            records
                .iter()
                .find(|own| own.subject.host == host)
                .unwrap()
                .count
        };
        assert_eq!((count("busy.test"), count("allowed.test")), (10_000, 1));
    }
}
