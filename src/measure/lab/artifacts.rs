//! What a run keeps of its jail for `--out`, with no secret in it.

use super::stage::Stage;
use crate::host::broker::audit;
use crate::measure::redact;
use crate::util::text;

impl Stage {
    pub fn keep_ruleset(&mut self, heading: &str) {
        if self.keepsakes.is_some() && !self.wear.halted {
            let rules = self
                .root("ip6tables-save -c; iptables-save -c")
                .unwrap_or_else(|error| format!("{error:#}\n"));
            self.keep("ruleset.txt", &format!("### {heading}\n{rules}"));
        }
    }

    /// Call it once for each machine, at its end.
    pub fn gather_logs(&mut self) {
        let audit = audit::file_path(&self.jail.config.state_dir(), 0);
        for (name, path) in [
            ("console.log", self.jail.backend.profile().console),
            ("audit.jsonl", Some(audit)),
        ] {
            if let Some(bytes) = path
                .filter(|_| self.keepsakes.is_some())
                .and_then(|path| std::fs::read(path).ok())
            {
                self.keep(name, &String::from_utf8_lossy(&bytes));
            }
        }
    }

    /// Takes the key, tokens and tickets out of text that a guest or the broker wrote.
    pub fn scrub(&self, text: &str) -> String {
        redact::secrets(text, self.lab().ok().map(|lab| &*lab.api_key).as_slice())
    }

    fn keep(&mut self, name: &'static str, text: &str) {
        let text = text::lines(&self.scrub(text)) + "\n";
        if let Some(keepsakes) = &mut self.keepsakes {
            *keepsakes.entry(name).or_default() += &text;
        }
    }
}
