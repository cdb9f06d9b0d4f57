//! Collects the lab's rulesets and logs for `--out`, with secrets redacted.

use super::Lab;
use crate::host::broker::audit;
use crate::measure::Logs;
use crate::measure::under_test::JailUnderTest;
use crate::util::text;

impl Lab {
    /// Appends the guest's current rules and counters to `ruleset.txt`.
    pub fn save_ruleset(&mut self, heading: &str) {
        if self.artifacts.is_none() || self.dirty.halted {
            return;
        }
        let rules = self
            .client()
            .and_then(|client| {
                client.run_as_root("ip6tables-save -c; iptables-save -c", &Default::default())
            })
            .unwrap_or_else(|error| format!("{error:#}\n"));
        self.append_artifact("ruleset.txt", &format!("### {heading}\n{rules}"));
    }

    /// Returns all artifacts, and removes the lab unless it is kept.
    pub fn into_logs(mut self) -> Logs {
        self.save_logs();
        self.artifacts.take().unwrap_or_default()
    }

    /// Appends the whole console log and audit log, so call this only once for each VM, at its end.
    pub(super) fn save_logs(&mut self) {
        if self.artifacts.is_none() {
            return;
        }
        let console = self.jail.backend.profile().console;
        let audit = audit::file_path(&self.jail.config.state_dir(), 0);
        for (name, path) in [("console.log", console), ("audit.jsonl", Some(audit))] {
            if let Some(bytes) = path.and_then(|path| std::fs::read(path).ok()) {
                self.append_artifact(name, &String::from_utf8_lossy(&bytes));
            }
        }
    }

    fn append_artifact(&mut self, name: &str, text: &str) {
        let text = text::lines(&self.redact(text)) + "\n";
        if let Some(artifacts) = &mut self.artifacts {
            *artifacts.entry(name.to_owned()).or_default() += &text;
        }
    }
}
