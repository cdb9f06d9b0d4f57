//! A one-pass JSON reader that refuses input that two parsers could read differently.
//!
//! Values are kept as the text that was sent, so the broker forwards exactly the bytes that it
//! checked.

use std::borrow::Cow;
use std::ops::Range;

use super::{Reason, Refusal, quoted};

pub const MAX_DEPTH: usize = 64;
/// The limit on the keys of an object plus the keys of the objects that enclose it.
pub const MAX_KEYS: usize = 50_000;

#[derive(Debug, Default)]
pub struct Object<'a> {
    pub members: Vec<Member<'a>>,
}

#[derive(Debug)]
pub struct Member<'a> {
    pub key: Cow<'a, str>,
    /// The value's JSON text.
    pub raw: &'a str,
    /// The member's bytes, from the key's opening quote to the end of the value.
    pub span: Range<usize>,
    /// The parsed value, if the value is an object on the `path` given to [`Object::parse`].
    pub object: Option<Object<'a>>,
}

impl<'a> Object<'a> {
    /// Parses one object, and also keeps the nested objects along `path`.
    ///
    /// A repeated key is refused at any depth. In the objects that are kept, keys that differ only
    /// in case are refused too.
    pub fn parse(bytes: &'a [u8], path: &[&str]) -> Result<Self, Refusal> {
        let text = str::from_utf8(bytes)
            .map_err(|_| Reason::Malformed.because("the body is not UTF-8 text"))?;
        let mut reader = Reader {
            text,
            at: 0,
            keys: 0,
        };
        let object = match reader.skip_space() {
            Some(b'{') => reader.object(1, Some(path))?,
            Some(b'[') => {
                return Err(
                    Reason::AmbiguousJson.because("batches are refused; send one JSON object")
                );
            }
            _ => return Err(reader.expected("an object")),
        };
        match reader.skip_space() {
            None => Ok(object),
            Some(_) => Err(reader.expected("the end of the body")),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Member<'a>> {
        self.members.iter().find(|member| member.key == key)
    }

    /// Like [`Self::get`], but fails if the object has the key in another case, because a
    /// case-insensitive parser would treat that as the same key.
    pub fn exactly(&self, key: &str) -> Result<Option<&Member<'a>>, Refusal> {
        match self
            .members
            .iter()
            .find(|member| fold(&member.key).eq(fold(key)))
        {
            Some(member) if member.key != key => Err(Reason::AmbiguousJson.because(format!(
                "the key {} could be read as {}; spell it that way",
                quoted(&member.key),
                quoted(key)
            ))),
            found => Ok(found),
        }
    }

    /// The bytes to cut in order to remove a member and its comma.
    pub fn removal(&self, key: &str) -> Option<Range<usize>> {
        let index = self.members.iter().position(|member| member.key == key)?;
        let span = &self.members[index].span;
        Some(
            match (self.members[..index].last(), self.members.get(index + 1)) {
                (_, Some(next)) => span.start..next.span.start,
                (Some(previous), None) => previous.span.end..span.end,
                (None, None) => span.clone(),
            },
        )
    }
}

impl<'a> Member<'a> {
    /// Returns the value if it is a string without unpaired surrogates.
    pub fn string(&self) -> Option<Cow<'a, str>> {
        unquote(self.raw)
    }

    /// Returns the text that a constraint is compared with: a string's content, or the JSON text of
    /// a number or boolean.
    pub fn scalar(&self) -> Option<Cow<'a, str>> {
        match self.raw.as_bytes().first()? {
            b'"' => self.string(),
            b'{' | b'[' | b'n' => None,
            _ => Some(Cow::Borrowed(self.raw)),
        }
    }
}

struct Reader<'a> {
    text: &'a str,
    at: usize,
    keys: usize,
}

impl<'a> Reader<'a> {
    fn object(&mut self, depth: usize, path: Option<&[&str]>) -> Result<Object<'a>, Refusal> {
        let mut members = Vec::new();
        let mut more = self.open(depth, b'}')?;
        while more {
            self.skip_space();
            let start = self.at;
            self.string()?;
            let key = unquote(&self.text[start..self.at])
                .filter(|key| !key.contains('\0'))
                .ok_or_else(|| {
                    Reason::AmbiguousJson
                        .because("a key holds a NUL or half a surrogate pair; remove it")
                })?;
            self.keys += 1;
            if self.keys > MAX_KEYS {
                return Err(
                    Reason::TooComplex.because(format!("an object has over {MAX_KEYS} keys"))
                );
            }
            self.skip_space();
            if !self.eat(b':') {
                return Err(self.expected("a colon"));
            }
            let first = self.skip_space();
            let value_start = self.at;
            let object = match path {
                Some([next, rest @ ..]) if *next == key && first == Some(b'{') => {
                    Some(self.object(depth + 1, Some(rest))?)
                }
                _ => self.value(depth).map(|()| None)?,
            };
            members.push(Member {
                key,
                raw: &self.text[value_start..self.at],
                span: start..self.at,
                object,
            });
            more = self.comma_or(b'}')?;
        }
        self.keys -= members.len();
        refuse_repeats(&members, path.is_some())?;
        Ok(Object { members })
    }

    fn value(&mut self, depth: usize) -> Result<(), Refusal> {
        match self.skip_space() {
            Some(b'"') => self.string(),
            Some(b'{') => self.object(depth + 1, None).map(drop),
            Some(b'[') => {
                let mut more = self.open(depth + 1, b']')?;
                while more {
                    self.value(depth + 1)?;
                    more = self.comma_or(b']')?;
                }
                Ok(())
            }
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ => {
                let rest = &self.text.as_bytes()[self.at..];
                let word = ["true", "false", "null"]
                    .into_iter()
                    .find(|word| rest.starts_with(word.as_bytes()));
                self.at += word.ok_or_else(|| self.expected("a value"))?.len();
                Ok(())
            }
        }
    }

    fn string(&mut self) -> Result<(), Refusal> {
        if !self.eat(b'"') {
            return Err(self.expected("a string"));
        }
        loop {
            let rest = &self.text.as_bytes()[self.at..];
            let plain = rest
                .iter()
                .position(|&b| b == b'"' || b == b'\\' || b < 0x20)
                .unwrap_or(rest.len());
            self.at += plain;
            self.at += match &rest[plain..] {
                [b'"', ..] => {
                    self.at += 1;
                    return Ok(());
                }
                [
                    b'\\',
                    b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't',
                    ..,
                ] => 2,
                [b'\\', b'u', a, b, c, d, ..]
                    if [a, b, c, d].iter().all(|b| b.is_ascii_hexdigit()) =>
                {
                    6
                }
                _ => return Err(self.expected("an escape or a closing quote")),
            };
        }
    }

    fn number(&mut self) -> Result<(), Refusal> {
        self.eat(b'-');
        if !self.eat(b'0') {
            self.digits()?;
        }
        if self.eat(b'.') {
            self.digits()?;
        }
        if self.eat(b'e') || self.eat(b'E') {
            let _signed = self.eat(b'+') || self.eat(b'-');
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), Refusal> {
        let count = self.text.as_bytes()[self.at..]
            .iter()
            .take_while(|b| b.is_ascii_digit())
            .count();
        self.at += count;
        if count == 0 {
            Err(self.expected("a digit"))
        } else {
            Ok(())
        }
    }

    /// Consumes the opening bracket of an object or array, and returns whether an element follows.
    fn open(&mut self, depth: usize, close: u8) -> Result<bool, Refusal> {
        if depth > MAX_DEPTH {
            return Err(
                Reason::TooComplex.because(format!("the JSON is nested over {MAX_DEPTH} deep"))
            );
        }
        self.at += 1;
        self.skip_space();
        Ok(!self.eat(close))
    }

    fn comma_or(&mut self, close: u8) -> Result<bool, Refusal> {
        self.skip_space();
        let more = self.eat(b',');
        if more || self.eat(close) {
            Ok(more)
        } else {
            Err(self.expected("a comma or a closing bracket"))
        }
    }

    fn skip_space(&mut self) -> Option<u8> {
        while let Some(b' ' | b'\t' | b'\n' | b'\r') = self.peek() {
            self.at += 1;
        }
        self.peek()
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn peek(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    fn expected(&self, what: &str) -> Refusal {
        Reason::Malformed.because(format!(
            "the body is not a JSON object: expected {what} at byte {}",
            self.at
        ))
    }
}

fn refuse_repeats(members: &[Member], any_case: bool) -> Result<(), Refusal> {
    if members.len() < 2 {
        return Ok(());
    }
    let mut keys: Vec<(Cow<str>, &str)> = members
        .iter()
        .map(|member| {
            let key = &*member.key;
            let folds = any_case && key.bytes().any(|b| b.is_ascii_uppercase() || !b.is_ascii());
            (
                if folds {
                    fold(key).collect()
                } else {
                    Cow::Borrowed(key)
                },
                key,
            )
        })
        .collect();
    keys.sort_unstable();
    match keys.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        None => Ok(()),
        Some(pair) => Err(Reason::AmbiguousJson.because(format!(
            "the keys {} and {} could be read as one; send only one of them",
            quoted(pair[0].1),
            quoted(pair[1].1)
        ))),
    }
}

/// Folds a key's case. Converting to upper case first makes `ſ` equal `s` and the Kelvin sign equal
/// `k`, as in Go's JSON parser.
fn fold(key: &str) -> impl Iterator<Item = char> {
    key.chars().map(|c| {
        if c.is_ascii() {
            return c.to_ascii_lowercase();
        }
        let mut upper = c.to_uppercase();
        let upper = if upper.len() == 1 {
            upper.next().unwrap_or(c)
        } else {
            c
        };
        upper.to_lowercase().next().unwrap_or(upper)
    })
}

fn unquote(raw: &str) -> Option<Cow<'_, str>> {
    let inner = raw.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') {
        serde_json::from_str(raw).ok().map(Cow::Owned)
    } else {
        Some(inner.into())
    }
}
