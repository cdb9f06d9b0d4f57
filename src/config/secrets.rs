//! Reads an API key or a token from a file, in the formats that people commonly use.

use std::path::Path;

use anyhow::{Context, Result, anyhow};

/// The variables that may hold the secret in a `.env` file.
const VARIABLES: [&str; 2] = ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"];

pub fn read_secret(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(&text)
        .map(str::to_owned)
        .map_err(|fault| anyhow!("{} {fault}", path.display()))
}

/// Accepts the secret alone, in quotes, or as a line of a `.env` file. The error never quotes
/// `text`.
pub fn parse(text: &str) -> Result<&str, &'static str> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let lines = Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with('#')));
    let assignments = lines
        .iter()
        .filter_map(|line| line.trim_start_matches("export ").split_once('='));
    let assigned = assignments
        .filter(|(name, _)| VARIABLES.contains(&name.trim()))
        .map(|(_, value)| value.trim());
    let value = match (&Vec::from_iter(assigned)[..], &lines[..]) {
        ([value], _) => *value,
        ([], [line]) if !is_assignment(line) => line,
        _ => "",
    };
    let unquoted = ['"', '\'']
        .into_iter()
        .find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
    let is_plain = |secret: &&str| {
        secret.bytes().all(|byte| byte.is_ascii_graphic()) && !secret.starts_with(['"', '\''])
    };
    let secret = Some(unquoted.unwrap_or(value))
        .filter(|secret| !secret.is_empty())
        .filter(is_plain);
    secret.ok_or("does not hold one secret; it should contain only the key or token, on one line")
}

/// Whether a line looks like `NAME=value`. Trailing `=` signs are ignored, since base64 ends in
/// them.
fn is_assignment(line: &str) -> bool {
    let name = line
        .trim_end_matches('=')
        .split_once('=')
        .map(|(name, _)| name);
    name.is_some_and(|name| {
        name.bytes()
            .all(|byte| byte.is_ascii_uppercase() || byte == b'_')
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn common_formats_are_read_and_ambiguous_files_are_refused() {
        for text in [
            "sk-1==",
            "\u{feff}sk-1==\r\n",
            "'sk-1=='",
            "ANTHROPIC_API_KEY=sk-1==",
            "# work\nOTHER=2\nexport ANTHROPIC_API_KEY=\"sk-1==\"\n",
        ] {
            assert_eq!(super::parse(text), Ok("sk-1=="), "{text}");
        }
        for text in [
            "",
            "sk 1",
            "sk-1\nsk-2",
            "OTHER=2",
            "ANTHROPIC_API_KEY=",
            "\"sk-1",
            "ANTHROPIC_API_KEY=1\nANTHROPIC_API_KEY=2",
        ] {
            assert!(super::parse(text).is_err(), "{text}");
        }
    }
}
