//! The width, wrapping and colour of a report in a terminal.

use std::env;
use std::io::IsTerminal;

use tabled::grid::util::string::get_char_width;

use crate::util::text;

#[derive(Debug, Clone, Copy)]
pub struct Style {
    pub(super) color: bool,
    pub(super) width: usize,
}

/// The colour class of a status word. Colour is never the only signal: the word says the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Good,
    Caution,
    Bad,
    Quiet,
}

impl Style {
    /// The style for files and logs.
    pub const PLAIN: Self = Self {
        color: false,
        width: 80,
    };

    pub fn for_stdout() -> Self {
        let no_color = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let dumb = env::var_os("TERM").is_none_or(|term| term == "dumb");
        let columns = env::var("COLUMNS")
            .ok()
            .and_then(|columns| columns.parse().ok());
        let terminal =
            || terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0.into());
        Self {
            color: std::io::stdout().is_terminal() && !no_color && !dumb,
            width: columns
                .or_else(terminal)
                .unwrap_or(Self::PLAIN.width)
                .max(40),
        }
    }

    pub(super) fn paint(self, tone: Tone, word: &str) -> String {
        if self.color {
            format!("{}{word}{RESET}", tone.escape())
        } else {
            word.to_owned()
        }
    }

    /// Writes `lead`, then `raw` escaped and wrapped. Later lines are indented by `lead`'s width.
    pub(super) fn wrap_after(self, lead: &str, raw: &str) -> String {
        let indent = width(lead);
        let lines = wrap(
            &text::one_line(raw),
            self.width.saturating_sub(indent).max(20),
        );
        format!("{lead}{}\n", lines.join(&format!("\n{:indent$}", "")))
    }

    /// Like [`Self::wrap_after`], with a coloured word as the lead.
    pub(super) fn headline(self, tone: Tone, word: &str, raw: &str) -> String {
        self.wrap_after(&format!("{word}  "), raw)
            .replacen(word, &self.paint(tone, word), 1)
    }
}

pub const RESET: &str = "\x1b[0m";

impl Tone {
    pub fn escape(self) -> &'static str {
        match self {
            Self::Good => "\x1b[32m",
            Self::Caution => "\x1b[33m",
            Self::Bad => "\x1b[1;31m",
            Self::Quiet => "\x1b[2m",
        }
    }
}

pub fn width(line: &str) -> usize {
    line.chars().map(get_char_width).sum()
}

/// Wraps at spaces, and also breaks a word that is too long. Otherwise the terminal would wrap
/// untrusted text to the left margin, where it could pass for a line of Lever's own.
pub fn wrap(text: &str, limit: usize) -> Vec<String> {
    let (mut lines, mut line, mut used) = (Vec::new(), String::new(), 0);
    for word in text.split(' ') {
        if used > 0 && used + 1 + width(word) > limit {
            lines.push(std::mem::take(&mut line));
            used = 0;
        } else if used > 0 {
            line.push(' ');
            used += 1;
        }
        for c in word.chars() {
            if used + get_char_width(c) > limit {
                lines.push(std::mem::take(&mut line));
                used = 0;
            }
            line.push(c);
            used += get_char_width(c);
        }
    }
    lines.push(line);
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_keeps_every_character_within_the_limit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let text: String = (0..rng.usize(..200))
                .map(|_| ['a', 'é', '界', '-', ' '][rng.usize(..5)])
                .collect();
            let limit = rng.usize(2..40);
            let lines = wrap(&text, limit);
            assert!(lines.iter().all(|line| width(line) <= limit), "{lines:?}");
            assert_eq!(lines.concat().replace(' ', ""), text.replace(' ', ""));
        }
    }
}
