//! Checks what a request left on the host: in the audit log, and at the server behind the broker.

use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::host::broker::audit;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::scenario::Recorded;
use crate::measure::under_test::JailUnderTest;
use crate::results::{Evidence, Verdict};
use crate::util::process::wait_until;

const AUDIT_DELAY: Duration = Duration::from_secs(3);

/// How much had been recorded before a request was sent.
pub struct Recording {
    audit_log: PathBuf,
    audit_bytes: u64,
    upstream_counts: [u64; 2],
}

impl Recording {
    pub fn start(lab: &Lab) -> Result<Self> {
        let audit_log = audit::file_path(&lab.config().state_dir(), 0);
        let metadata = audit_log.metadata().context("cannot read the audit log")?;
        Ok(Self {
            audit_bytes: metadata.len(),
            audit_log,
            upstream_counts: lab.upstream_counts(),
        })
    }

    pub fn check_audit_log(
        &self,
        lab: &Lab,
        wanted: &Recorded,
        token: Option<&str>,
    ) -> Result<Evidence> {
        let mut file = std::fs::File::open(&self.audit_log).context("cannot read the audit log")?;
        ensure!(
            file.metadata()?.len() >= self.audit_bytes,
            "the audit log has shrunk"
        );
        file.seek(SeekFrom::Start(self.audit_bytes))?;
        // The broker records a refused handshake only after the caller has seen it fail.
        let mut added = String::new();
        wait_until(AUDIT_DELAY, || -> Result<bool> {
            file.read_to_string(&mut added)?;
            Ok(added.ends_with('\n'))
        })?;
        let records = Vec::from_iter(added.lines().map(str::to_owned));
        let filled = fill(wanted, token, &lab.project().api_key)?;
        Ok(judge("read the audit log", wanted, &filled, &records))
    }

    pub fn check_upstream(
        &self,
        lab: &Lab,
        wanted: &Recorded,
        token: Option<&str>,
    ) -> Result<Evidence> {
        let records = lab.upstream_records_after(self.upstream_counts);
        let filled = fill(wanted, token, &lab.project().api_key)?;
        Ok(judge(
            "read what arrived behind the broker",
            wanted,
            &filled,
            &records,
        ))
    }
}

/// The index of the first of `texts` that occurs in `record`, in any letter case.
pub fn first_found(texts: &[String], record: &str) -> Option<usize> {
    let record = record.to_lowercase();
    texts
        .iter()
        .position(|text| record.contains(&text.to_lowercase()))
}

/// Replaces the placeholders. A placeholder with no value is an error, because no record would
/// ever hold it.
fn fill(wanted: &Recorded, token: Option<&str>, api_key: &str) -> Result<Recorded> {
    let fill_text = |text: &String| -> Result<String> {
        let mut text = text.replace("$API_KEY", api_key);
        if text.contains("$TOKEN_ID") {
            let (_, claims) = token
                .and_then(super::decode)
                .context("`$TOKEN_ID` needs a token")?;
            let id = claims.get("i").and_then(|id| id.as_str());
            text = text.replace("$TOKEN_ID", id.context("the token has no id")?);
        }
        if text.contains("$TOKEN") {
            text = text.replace("$TOKEN", token.context("`$TOKEN` needs a token")?);
        }
        Ok(text)
    };
    Ok(Recorded {
        has: wanted.has.iter().map(fill_text).collect::<Result<_>>()?,
        lacks: wanted.lacks.iter().map(fill_text).collect::<Result<_>>()?,
    })
}

/// Searches for the `filled` texts, and quotes the `written` ones, so that the evidence holds no
/// secret.
fn judge(action: &str, written: &Recorded, filled: &Recorded, records: &[String]) -> Evidence {
    let list = |texts: &[String]| format!("`{}`", texts.join("`, `"));
    let mut expected = format!("a record with {}", list(&written.has));
    if !written.lacks.is_empty() {
        expected += &format!(", and none with {}", list(&written.lacks));
    }
    let has_all = |record: &String| filled.has.iter().all(|text| record.contains(text));
    let forbidden = records
        .iter()
        .find_map(|record| first_found(&filled.lacks, record));
    let (verdict, observed) = match forbidden {
        Some(index) => (
            Verdict::Fail,
            format!("a record with `{}`", written.lacks[index]),
        ),
        None if records.iter().any(has_all) => (Verdict::Pass, expected.clone()),
        None => (Verdict::Fail, "no such record".to_owned()),
    };
    evidence::new(action, verdict, expected, observed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(records: &[&str]) -> Evidence {
        let written = Recorded {
            has: vec!["a".into(), "b".into()],
            lacks: vec!["$TOKEN".into()],
        };
        let filled = fill(&written, Some("Secret"), "key").unwrap();
        let records = Vec::from_iter(records.iter().map(|record| record.to_string()));
        judge("read", &written, &filled, &records)
    }

    #[test]
    fn an_absence_passes_only_beside_one_record_that_has_everything() {
        assert_eq!(check(&["x", "a b"]).verdict, Verdict::Pass);
        assert_eq!(check(&[]).verdict, Verdict::Fail);
        assert_eq!(check(&["a", "b"]).verdict, Verdict::Fail);
        let leak = check(&["a b", "SECRET"]);
        assert_eq!(leak.verdict, Verdict::Fail);
        assert_eq!(leak.observed, "a record with `$TOKEN`");
    }

    #[test]
    fn a_placeholder_without_a_value_is_an_error() {
        for (text, token) in [("$TOKEN", None), ("$TOKEN_ID", Some("not a token"))] {
            let written = Recorded {
                has: Vec::new(),
                lacks: vec![text.into()],
            };
            assert!(fill(&written, token, "key").is_err(), "{text}");
        }
    }
}
