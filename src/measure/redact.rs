//! Removes secrets from text that is saved or shared.

use crate::protocol::token;
use crate::util::crypto;

const MARK: &str = "[secret]";

/// Replaces with `[secret]` each string in `known`, anything that looks like a broker token or
/// ticket, and the user name and password in any URL.
pub fn secrets(text: &str, known: &[&str]) -> String {
    let text = known
        .iter()
        .filter(|secret| !secret.is_empty())
        .fold(text.to_owned(), |text, secret| text.replace(secret, MARK));
    let is_secret = |word: &str| {
        let ticket = word.len() == crypto::digest(b"").len()
            && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        ticket || word.contains(token::PREFIX)
    };
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_';
    let mut redacted = String::new();
    for piece in text.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        redacted += if is_secret(word) { MARK } else { word };
        redacted += &piece[word.len()..];
    }
    redacted
        .split_inclusive("://")
        .enumerate()
        .map(without_login)
        .collect()
}

/// Redacts a leading `user:password@`. The first piece is left alone, as no `://` precedes it.
fn without_login((position, piece): (usize, &str)) -> String {
    let authority = piece
        .split(|c: char| c == '/' || c.is_whitespace())
        .next()
        .unwrap_or_default();
    match authority.rfind('@').filter(|_| position > 0) {
        Some(at) => format!("{MARK}{}", &piece[at..]),
        None => piece.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_secrets_are_replaced() {
        let text = format!(
            "a@b key=hunter2! http://me:p@ss@proxy:3128/x@y {} {}x",
            "ab".repeat(32),
            super::token::PREFIX
        );
        assert_eq!(
            super::secrets(&text, &["hunter2", ""]),
            "a@b key=[secret]! http://[secret]@proxy:3128/x@y [secret] [secret]"
        );
    }
}
