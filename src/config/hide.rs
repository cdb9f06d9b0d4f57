//! Checks the `hide` key.

use super::findings::{Findings, quoted};
use super::model::TreeMode;
use crate::util::path_patterns::PathPatterns;

/// The entry that stands for [`DEFAULTS`].
const DEFAULTS_ENTRY: &str = "defaults";
const DEFAULTS: [&str; 24] = [
    ".env*",
    "*.pem",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.jks",
    "*.keystore",
    "id_rsa*",
    "id_dsa*",
    "id_ecdsa*",
    "id_ed25519*",
    "credentials",
    // A directory of this name usually holds source code.
    "!credentials/",
    "credentials.json",
    "credentials.toml",
    ".git-credentials",
    ".netrc",
    ".npmrc",
    ".pgpass",
    ".pypirc",
    "*.tfstate*",
    ".aws/",
    ".ssh/",
    ".lever-state/",
];
const MAX_PATTERNS: usize = 1000;

pub fn check(raw: &Option<Vec<String>>, mode: TreeMode, findings: &mut Findings) -> Vec<String> {
    let defaults = || DEFAULTS.map(str::to_owned).to_vec();
    let written = match (raw, mode) {
        (None, TreeMode::Live) => return Vec::new(),
        (None, TreeMode::Copy) => return defaults(),
        (Some(written), _) => written,
    };
    if mode == TreeMode::Live {
        let fix = "set `tree_mode: copy`, or remove this key";
        findings.refuse(
            "hide",
            format_args!("nothing can be hidden in a live tree; {fix}"),
        );
    }
    if written.len() > MAX_PATTERNS {
        findings.refuse_length("hide", format_args!("keep at most {MAX_PATTERNS} patterns"));
        return Vec::new();
    }
    // The last pattern that matches decides, so the defaults go first and cannot undo the user's.
    let mut patterns = Vec::new();
    for (index, text) in written.iter().enumerate() {
        if text == DEFAULTS_ENTRY {
            patterns.splice(..0, defaults());
        } else {
            patterns.extend(findings.check(&format!("hide.{index}"), pattern(text)));
        }
    }
    patterns
}

/// Refuses the spellings that git accepts and that would hide nothing.
fn pattern(text: &str) -> Result<String, String> {
    let body = text.strip_prefix('!').unwrap_or(text);
    let fault = if body.trim().is_empty() || body.starts_with(['#', ' ']) {
        "is blank, or starts with `#` or a space".to_owned()
    } else if body.contains(char::is_control) {
        "has a control character".to_owned()
    } else if body.starts_with("~/") || body.split('/').any(|part| [".", ".."].contains(&part)) {
        "has `~`, `.` or `..` as a directory".to_owned()
    } else if let Err(error) = PathPatterns::new(&[text]) {
        format!("is not a pattern ({error})")
    } else {
        return Ok(text.to_owned());
    };
    Err(format!(
        "{} {fault}; write it as in .gitignore, like `*.sql` or `/config/prod.yaml`",
        quoted(text)
    ))
}
