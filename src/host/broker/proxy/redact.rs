//! Masks a secret in a body as the body streams.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Frame;

use crate::protocol::http::{Body, BoxError};

/// Only this many leading bytes of the secret decide whether the end of a chunk is held back. If
/// the whole secret decided, an agent that can get its own text echoed could guess the secret byte
/// by byte from where chunks end.
const PREFIX: usize = 4;
/// The length of `\u002f`, the longest way to write one byte.
const LONGEST_ESCAPE: usize = 6;

/// A secret of printable ASCII without spaces. It is found both verbatim and with its punctuation
/// JSON-escaped or percent-escaped.
#[derive(Clone)]
pub struct Secret(Arc<[u8]>);

/// How the secret may be escaped. Each encoding is tried separately, because a secret that contains
/// `\` or `%` can itself look like an escape.
#[derive(Clone, Copy)]
enum Encoding {
    Json,
    Percent,
    Plain,
}

const ENCODINGS: [Encoding; 3] = [Encoding::Json, Encoding::Percent, Encoding::Plain];

#[derive(PartialEq)]
enum Match {
    /// The text starts with a match of this many bytes.
    Whole(usize),
    /// The text matches so far, but ends before the match is complete.
    Partial,
    None,
}

/// Masks a stream of chunks. Each byte of a match becomes `*`, so the stream keeps its length.
struct Filter {
    secret: Secret,
    held: Vec<u8>,
}

struct Masked {
    /// `None` after the source body has ended.
    source: Option<Body>,
    filter: Filter,
}

impl Secret {
    /// `None` if the text is empty, or is not printable ASCII with no spaces.
    pub fn new(text: &str) -> Option<Self> {
        let valid = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        valid.then(|| Self(text.as_bytes().into()))
    }

    pub fn occurs_in(&self, text: &[u8]) -> bool {
        (0..text.len()).any(|start| self.length_at(&text[start..]).is_some())
    }

    /// Masks the secret in a body. Also drops the body's trailers, which could contain the secret
    /// too.
    pub fn mask(&self, body: Body) -> Body {
        Masked {
            source: Some(body),
            filter: Filter {
                secret: self.clone(),
                held: Vec::new(),
            },
        }
        .boxed_unsync()
    }

    /// If `text` starts with the secret in any encoding, returns the length of the match.
    fn length_at(&self, text: &[u8]) -> Option<usize> {
        if self.0[0].is_ascii_alphanumeric() && text[0] != self.0[0] {
            return None;
        }
        ENCODINGS
            .iter()
            .find_map(|encoding| match encoding.match_start(&self.0, text) {
                Match::Whole(length) => Some(length),
                _ => None,
            })
    }

    /// Returns the first offset at which the secret could start and continue in the next chunk, or
    /// the length of `text`.
    fn unfinished_from(&self, text: &[u8]) -> usize {
        let longest = self.0.len() * LONGEST_ESCAPE;
        let word = text
            .iter()
            .rev()
            .take(longest)
            .take_while(|byte| byte.is_ascii_graphic())
            .count();
        let prefix = &self.0[..self.0.len().min(PREFIX)];
        let could_begin = |rest| {
            ENCODINGS
                .iter()
                .any(|encoding| encoding.match_start(prefix, rest) != Match::None)
        };
        (text.len() - word..text.len())
            .find(|&start| could_begin(&text[start..]))
            .unwrap_or(text.len())
    }
}

impl Encoding {
    fn match_start(self, wanted: &[u8], text: &[u8]) -> Match {
        let mut length = 0;
        for &byte in wanted {
            match self.match_byte(byte, &text[length..]) {
                Match::Whole(size) => length += size,
                other => return other,
            }
        }
        Match::Whole(length)
    }

    /// Matches one byte of the secret. Encoders escape only punctuation, so letters and digits must
    /// match verbatim.
    fn match_byte(self, wanted: u8, text: &[u8]) -> Match {
        let [high, low] =
            [wanted >> 4, wanted & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)]);
        let escapes: &[&[u8]] = match (self, text.first()) {
            (_, None) => return Match::Partial,
            (Self::Json, Some(b'\\')) => &[&[b'\\', b'u', b'0', b'0', high, low], &[b'\\', wanted]],
            (Self::Percent, Some(b'%')) => &[&[b'%', high, low]],
            (_, Some(&first)) => {
                return if first == wanted {
                    Match::Whole(1)
                } else {
                    Match::None
                };
            }
        };
        let agrees = |escape: &[u8]| {
            escape
                .iter()
                .zip(text)
                .all(|(a, b)| a.eq_ignore_ascii_case(b))
        };
        match escapes
            .iter()
            .find(|escape| wanted.is_ascii_punctuation() && agrees(escape))
        {
            Some(escape) if escape.len() <= text.len() => Match::Whole(escape.len()),
            Some(_) => Match::Partial,
            None => Match::None,
        }
    }
}

impl Filter {
    /// Takes the next chunk, and returns what can be sent now.
    fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut text = std::mem::take(&mut self.held);
        text.extend_from_slice(chunk);
        for start in 0..text.len() {
            if let Some(length) = self.secret.length_at(&text[start..]) {
                text[start..start + length].fill(b'*');
            }
        }
        self.held = text.split_off(self.secret.unfinished_from(&text));
        text
    }
}

impl hyper::body::Body for Masked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        while let Some(source) = &mut self.source {
            // On an error the held bytes are never sent, since they may be most of the secret.
            let text = match ready!(Pin::new(source).poll_frame(cx)).transpose()? {
                Some(frame) => self.filter.push(&frame.into_data().unwrap_or_default()),
                None => {
                    self.source = None;
                    std::mem::take(&mut self.filter.held)
                }
            };
            if !text.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(text.into()))));
            }
        }
        Poll::Ready(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(secret: &str) -> Filter {
        Filter {
            secret: Secret::new(secret).unwrap(),
            held: Vec::new(),
        }
    }

    #[test]
    fn each_spelling_is_masked_in_chunks_of_any_size() {
        for (secret, spelling) in [
            ("sk-a/b+c=", "sk-a/b+c="),
            ("sk-a/b+c=", r"sk-a\/b\u002Bc\u003d"),
            ("sk-a/b+c=", "sk%2da%2Fb%2Bc%3D"),
            ("/abcdef", r"\/abcdef"),
            (r#"a\\b"%25c"#, r#"a\\b"%25c"#),
            (r#"a\\b"%25c"#, r#"a\\\\b\"%25c"#),
            (r#"a\\b"%25c"#, "a%5C%5Cb%22%2525c"),
        ] {
            let text = format!("é sk-{spelling}{spelling} sk-a {spelling}");
            for size in 1..=text.len() {
                let mut filter = filter(secret);
                let mut sent: Vec<u8> = text
                    .as_bytes()
                    .chunks(size)
                    .flat_map(|chunk| filter.push(chunk))
                    .collect();
                sent.extend(filter.held);
                let wanted = text.replace(spelling, &"*".repeat(spelling.len()));
                assert_eq!(
                    String::from_utf8(sent).unwrap(),
                    wanted,
                    "{spelling} in chunks of {size}"
                );
            }
        }
    }

    #[test]
    fn what_is_held_back_is_bounded_and_reveals_only_the_prefix() {
        let sent = |chunk: &str| {
            String::from_utf8(filter("sk-ant-secret").push(chunk.as_bytes())).unwrap()
        };
        assert_eq!([sent("a sk-ant-s"), sent("a sk-ant-X")], ["a ", "a "]);
        for chunk in [
            "data: sk-ant-s\n\n",
            "a sk-X",
            "a \\",
            &format!("sk-a{}", "x".repeat(100)),
        ] {
            assert_eq!(sent(chunk), chunk);
        }
    }
}
