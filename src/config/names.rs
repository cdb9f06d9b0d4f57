//! Checks the syntax of names. The rules are strict because names are used in command lines, URLs,
//! certificates and file names.

use std::fmt::Display;

use super::findings::quoted;
use crate::config::yaml::suggest;
use crate::protocol::LLM_TOOL;

pub const NAME_PATTERN: &str = "^[a-z0-9][a-z0-9-]{0,62}$";
pub const TOOL_PATTERN: &str = "^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$";

/// Checks the name of an instance or an agent.
pub fn name(text: &str) -> Result<String, String> {
    if is_word(text, 63, "-") && !text.contains(|c: char| c.is_ascii_uppercase()) {
        return Ok(text.to_owned());
    }
    Err(format!(
        "{} is not a valid name; use 1 to 63 of a-z, 0-9 and `-`, and do not start with `-`",
        quoted(text)
    ))
}

pub fn tool(text: &str) -> Result<String, String> {
    if text.eq_ignore_ascii_case(LLM_TOOL) {
        Err(format!(
            "{} is reserved for the model; give the tool another name",
            quoted(text)
        ))
    } else if is_word(text, 63, "._-") {
        Ok(text.to_owned())
    } else {
        let rule = "start with a letter or digit, and use at most 63 of those, `.`, `_` and `-`";
        Err(format!("{} is not a valid name; {rule}", quoted(text)))
    }
}

pub fn operation(text: &str) -> Result<(), String> {
    if text.contains('*') {
        Err("an operation cannot be a pattern; list each one, or use `gate: coarse` on an external tool"
            .into())
    } else if text.is_empty() || text.len() > 128 || !text.chars().all(|c| c.is_ascii_graphic()) {
        Err(format!(
            "{} is not a valid name; use 1 to 128 ASCII characters, without spaces",
            quoted(text)
        ))
    } else {
        Ok(())
    }
}

/// Checks the name of a tool's argument, or a constraint's key.
pub fn argument(text: &str) -> Result<(), String> {
    if text.eq_ignore_ascii_case("_capability") {
        Err("`_capability` carries the token and cannot be constrained; remove it".into())
    } else if text.is_empty() || text.trim() != text || text.contains(char::is_control) {
        Err(format!(
            "{} is not a valid argument name; spell it as the tool does",
            quoted(text)
        ))
    } else {
        Ok(())
    }
}

/// Checks a container image reference, or a prefix of one.
pub fn image(text: &str) -> Result<String, String> {
    // With these prefixes Podman reads the image from a path or socket in the guest, which would
    // bypass `allowed_image_registries`.
    const TRANSPORTS: [&str; 6] = [
        "containers-storage",
        "dir",
        "docker-archive",
        "docker-daemon",
        "oci",
        "oci-archive",
    ];
    let transport = text
        .split_once(':')
        .is_some_and(|(start, _)| TRANSPORTS.contains(&start));
    if is_word(text, 400, "._-/:@")
        && !transport
        && text.split('/').all(|part| is_word(part, 400, "._-:@"))
    {
        return Ok(text.to_owned());
    }
    Err(format!(
        "{} is not a valid image name; write one like localhost/agent:1.0",
        quoted(text)
    ))
}

/// Parses an enum value by name, ignoring letter case.
pub fn choice<T: Copy + Display>(text: &str, choices: &[T]) -> Result<T, String> {
    let words: Vec<String> = choices.iter().map(T::to_string).collect();
    match words
        .iter()
        .position(|word| word.eq_ignore_ascii_case(text.trim()))
    {
        Some(index) => Ok(choices[index]),
        None => {
            let words: Vec<&str> = words.iter().map(String::as_str).collect();
            Err(format!(
                "{} is not known; {}",
                quoted(text),
                suggest(text, &words)
            ))
        }
    }
}

/// Checks a list that holds a program and its arguments.
pub fn command(words: &[String]) -> Result<(), String> {
    if words.iter().any(|word| word.contains('\0')) {
        Err("a command cannot contain a NUL character; remove it".into())
    } else if words
        .first()
        .is_some_and(|program| program.trim().is_empty() || program.starts_with('-'))
    {
        Err("the first item is not a program; put the program before its arguments".into())
    } else {
        Ok(())
    }
}

fn is_word(text: &str, longest: usize, punctuation: &str) -> bool {
    text.len() <= longest
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
