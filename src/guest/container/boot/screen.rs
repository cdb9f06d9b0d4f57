//! Parses the terminal escape sequences in an agent's output.

use std::collections::BTreeMap;

const ESCAPE: u8 = 0x1b;
const BRACKETED_PASTE: u16 = 2004;
/// More rows and columns than a real terminal has.
const SCREEN_SIZE: u16 = 400;
/// The terminal modes to restore for a new viewer: cursor keys, cursor visibility, mouse and focus
/// reporting, the alternate screen, and bracketed paste.
const MODES: [u16; 9] = [1, 25, 1000, 1002, 1003, 1004, 1006, 1049, BRACKETED_PASTE];

/// The terminal modes that the program has set. They are tracked separately, because the sequences
/// that set them may have left the scrollback.
#[derive(Default)]
pub struct Modes {
    set: BTreeMap<u16, char>,
    /// The start of a sequence that the next read will finish.
    unfinished: Vec<u8>,
}

impl Modes {
    pub fn note(&mut self, output: &[u8]) {
        let output = [&std::mem::take(&mut self.unfinished), output].concat();
        for piece in split_sequences(&output) {
            if matches!(
                piece,
                [ESCAPE] | [ESCAPE, b'['] | [ESCAPE, b'[', .., ..0x40]
            ) && piece.len() < 64
            {
                self.unfinished = piece.to_vec();
            }
            if let [ESCAPE, b'[', b'?', numbers @ .., state @ (b'h' | b'l')] = piece {
                let numbers = str::from_utf8(numbers)
                    .unwrap_or_default()
                    .split(';')
                    .flat_map(str::parse);
                self.set.extend(
                    numbers
                        .filter(|mode| MODES.contains(mode))
                        .map(|mode| (mode, char::from(*state))),
                );
            }
        }
    }

    pub fn has_bracketed_paste(&self) -> bool {
        self.set.get(&BRACKETED_PASTE) == Some(&'h')
    }

    /// Returns the sequences that set each mode that differs from a terminal's default.
    pub fn sequences(&self) -> String {
        let differs = |(mode, state): &(&u16, &char)| (**state == 'h') != (**mode == 25);
        self.set
            .iter()
            .filter(differs)
            .map(|(mode, state)| format!("\x1b[?{mode}{state}"))
            .collect()
    }
}

/// Returns text that resets the modes that a full-screen program sets, and shows why the viewer is
/// being disconnected.
pub fn detach_sequence(why: &str) -> String {
    let modes = "\x1b[?1l\x1b[?1047l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[?2026l\x1b[?2031l";
    format!("{modes}\x1b[<u\x1b[>4m\x1b[?25h\x1b[0m\r\n\x1b[J[{why}]\r\n")
}

/// Removes terminal queries from output that will be replayed. The viewer's terminal would answer
/// an old query, and the agent would receive the answer as typed input.
pub fn without_queries(output: &[u8]) -> Vec<u8> {
    let asks = |piece: &&[u8]| {
        matches!(
            piece,
            [ESCAPE, b']' | b'P' | b'_', ..]
                | [ESCAPE, b'[', .., b'n' | b'c' | b't']
                | [ESCAPE, b'[', .., b'$', b'p']
                | [ESCAPE, b'[', b'>', .., b'q']
                | [ESCAPE, b'[', b'?', b'u']
        )
    };
    split_sequences(output)
        .filter(|piece| !asks(piece))
        .flatten()
        .copied()
        .collect()
}

/// Returns the output without escape sequences.
pub fn plain(output: &[u8]) -> String {
    let text = split_sequences(output).flat_map(|piece| match piece {
        [ESCAPE, b'[', .., b'C' | b'G'] => b" ",
        [ESCAPE, ..] | [b'\r'] => &[][..],
        _ => piece,
    });
    String::from_utf8_lossy(&Vec::from_iter(text.copied())).into_owned()
}

/// Like [`plain`], but if a full-screen program is running, its part is the screen that it has drawn.
pub fn readable(output: &[u8]) -> String {
    let (mut start, mut offset) = (None, 0);
    for piece in split_sequences(output) {
        match piece {
            b"\x1b[?1049l" => start = None,
            // The start of the program may have left the log, so placing the cursor counts too.
            b"\x1b[?1049h" | [ESCAPE, b'[', b'1'..=b'9', .., b'H'] => {
                start = start.or(Some(offset))
            }
            _ => {}
        }
        offset += piece.len();
    }
    let (before, drawn) = output.split_at(start.unwrap_or(offset));
    let mut terminal = vt100::Parser::new(SCREEN_SIZE, SCREEN_SIZE, 0);
    terminal.process(drawn);
    plain(before) + "\n" + &terminal.screen().contents()
}

/// Splits output into pieces, each of which is one escape sequence or one other byte.
fn split_sequences(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = match rest {
            [] => return None,
            [ESCAPE, b'[', tail @ ..] => tail
                .iter()
                .position(|byte| (0x40..0x7f).contains(byte))
                .map(|at| at + 3),
            [ESCAPE, b']' | b'P' | b'_', ..] => rest
                .windows(2)
                .position(|pair| matches!(pair, [_, 7] | [ESCAPE, b'\\']))
                .map(|at| at + 2),
            [ESCAPE, b'(' | b')', _, ..] => Some(3),
            [ESCAPE, _, ..] => Some(2),
            _ => Some(1),
        };
        rest.split_off(..end.unwrap_or(rest.len()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_screen_program_reads_as_its_last_screen() {
        let output = b"before\r\n\x1b[?1049h\x1b[2;1Hworking\x1b[1;1Htitle\x1b[2;1Hdone\x1b[K";
        assert_eq!(readable(output), "before\n\ntitle\ndone");
        assert_eq!(readable(b"\x1b[1mone\r\ntwo"), "one\ntwo\n");
    }

    #[test]
    fn only_modes_that_are_still_set_are_set_again() {
        let mut modes = Modes::default();
        modes.note(b"\x1b[?1049;2004h\x1b[?25l\x1b[?9999h");
        modes.note(b"a\x1b[?1049l");
        assert_eq!(
            (modes.sequences().as_str(), modes.has_bracketed_paste()),
            ("\x1b[?25l\x1b[?2004h", true)
        );
    }

    #[test]
    fn a_mode_is_noted_wherever_a_read_splits_it() {
        let output = b"a\x1b[?2004hb";
        for at in 0..output.len() {
            let mut modes = Modes::default();
            modes.note(&output[..at]);
            modes.note(&output[at..]);
            assert!(modes.has_bracketed_paste(), "{at}");
        }
    }

    #[test]
    fn a_replay_keeps_colour_and_drops_queries() {
        let output =
            b"\x1b[1ma\x1b[6n\x1b]11;?\x07b\x1b[>0q\x1b[?2026$p\x1b]52;c;?\x1b\\c\r\n\x1b[";
        assert_eq!(without_queries(output), b"\x1b[1mabc\r\n\x1b[");
        assert_eq!(plain(output), "abc\n");
    }
}
