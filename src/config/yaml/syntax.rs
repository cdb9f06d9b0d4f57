//! Parses YAML text into [`Node`]s with serde_yaml.
//!
//! serde_yaml gives either a scalar's type or its spelling, and never its position. So the text is
//! parsed twice: [`ShapePass`] gets the structure and types, and [`SpellingPass`] gets the
//! spellings. A spelling is a slice of the text, so its address gives its line.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::Problem;
use super::node::{Node, Scalar, Value};

/// The size limit after aliases are expanded. Each node counts as its text plus [`NODE_BYTES`].
const MAX_EXPANDED_BYTES: usize = 8 << 20;
const NODE_BYTES: usize = 64;
/// serde_yaml's scanner takes time quadratic in the bracket depth, before any other limit applies.
const MAX_OPEN_BRACKETS: usize = 500;
/// The first pass cannot see a number's length, so [`MAX_EXPANDED_BYTES`] would not stop many
/// aliases of a very long number.
const MAX_DIGITS: usize = 300;
const MAX_ANCHOR_TRIALS: usize = 32;
const TAGGED: &str = "tags are not supported; quote a value that starts with `!`";
const TOO_LARGE: &str =
    "the document is too large once its aliases are expanded; use fewer aliases or values";

pub fn parse(text: &str) -> Result<Node, Vec<Problem>> {
    let mut root = read(text).map_err(|problem| vec![problem])?;
    let mut problems = Vec::new();
    root.resolve_keys(&mut Vec::new(), &mut problems);
    if problems.is_empty() {
        Ok(root)
    } else {
        Err(problems)
    }
}

fn read(text: &str) -> Result<Node, Problem> {
    let lines = Lines::new(text);
    check_characters(&lines)?;
    let budget = Cell::new(MAX_EXPANDED_BYTES);
    let shape = |document| {
        ShapePass(&budget)
            .deserialize(document)
            .map_err(|error| explain(&error, text))
    };
    let documents = || serde_yaml::Deserializer::from_str(text);

    let mut all = documents();
    let (Some(first), Some(again)) = (all.next(), documents().next()) else {
        return Ok(scalar(Scalar::Null));
    };
    let mut root = shape(first)?;
    for later in all {
        if !shape(later)?.is_null() {
            return Err(second_document(text));
        }
    }
    if !root.is_null() {
        SpellingPass {
            node: &mut root,
            lines: &lines,
        }
        .deserialize(again)
        .map_err(|error| explain(&error, text))?;
    }
    check_anchors(&lines)?;
    Ok(root)
}

fn check_characters(lines: &Lines) -> Result<(), Problem> {
    let (mut open, mut digits) = (0usize, 0);
    for (offset, c) in lines.text.char_indices() {
        digits = if c.is_ascii_digit() { digits + 1 } else { 0 };
        match c {
            '[' | '{' => open += 1,
            ']' | '}' => open = open.saturating_sub(1),
            _ => {}
        }
        // YAML 1.1 ends a line at U+2028 and U+2029 but editors do not, so these characters could
        // hide a key inside a comment.
        let message = if c.is_control() && !matches!(c, '\n' | '\t')
            || matches!(c, '\u{2028}' | '\u{2029}')
        {
            format!(
                "there is a control character here (U+{:04X}); remove it",
                c as u32
            )
        } else if open > MAX_OPEN_BRACKETS {
            format!("more than {MAX_OPEN_BRACKETS} brackets are open here; close them")
        } else if digits > MAX_DIGITS {
            format!("there are more than {MAX_DIGITS} digits in a row here; shorten the number")
        } else {
            continue;
        };
        return Err(Problem::new(Some(lines.at(offset)), message));
    }
    Ok(())
}

/// Refuses an anchor that is defined twice, because serde_yaml then resolves its aliases to
/// whichever anchor is defined next.
fn check_anchors(lines: &Lines) -> Result<(), Problem> {
    let text = lines.text;
    // To tell an anchor from a `&` in a scalar or comment, replace it with `@` and parse again: `@`
    // is an error only at the start of a token.
    let is_anchor = |offset: usize| {
        let trial = format!("{}@{}", &text[..offset], &text[offset + 1..]);
        serde_yaml::Deserializer::from_str(&trial)
            .take(1)
            .any(|first| IgnoredAny::deserialize(first).is_err())
    };
    let mut last_seen = HashMap::new();
    let mut trials = 0;
    for (offset, _) in text.match_indices('&') {
        let after = &text[offset + 1..];
        let end = after
            .find(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c))
            .unwrap_or(after.len());
        let name = &after[..end];
        if name.is_empty() || text[..offset].ends_with(|c: char| c.is_alphanumeric() || c == '>') {
            continue;
        }
        let Some(earlier) = last_seen.insert(name, offset) else {
            continue;
        };
        trials += 1;
        if trials > MAX_ANCHOR_TRIALS {
            break;
        } else if !is_anchor(offset) {
            last_seen.insert(name, earlier);
        } else if is_anchor(earlier) {
            let message = format!(
                "the anchor `&{name}` is also on line {}; rename one of them",
                lines.at(earlier)
            );
            return Err(Problem::new(Some(lines.at(offset)), message));
        }
    }
    Ok(())
}

fn second_document(text: &str) -> Problem {
    let mut content = (1..).zip(text.lines()).filter(|(_, line)| {
        !line.trim().is_empty() && !line.trim_start().starts_with('#') && !line.starts_with('%')
    });
    content.next();
    let marker = content.find(|(_, line)| line.starts_with("---") || line.starts_with("..."));
    let message =
        "a second document starts here, and would be ignored; remove the `---` to join the two";
    Problem::new(marker.map(|(number, _)| number), message)
}

fn explain(error: &serde_yaml::Error, text: &str) -> Problem {
    let message = error.to_string();
    if message.contains(TOO_LARGE) || message.starts_with("repetition limit") {
        return Problem::new(None, TOO_LARGE);
    }
    let line = error.location().map(|location| location.line());
    if message.contains(TAGGED) {
        return Problem::new(line, TAGGED);
    }
    let written = line
        .and_then(|line| text.lines().nth(line.saturating_sub(1)))
        .unwrap_or_default();
    // A key followed by a no-break space continues onto the next line, so serde_yaml reports the
    // wrong line.
    let no_break_space =
        (1..)
            .zip(text.lines())
            .take(line.unwrap_or(0))
            .find_map(|(number, written)| {
                written
                    .split('#')
                    .next()?
                    .contains('\u{a0}')
                    .then_some(number)
            });
    let fix = if message.starts_with("recursion limit") {
        "nest less deeply, and use no alias inside its own anchor"
    } else if written.trim_start_matches(' ').starts_with('\t') {
        "indent with spaces, not tabs"
    } else if written.trim_start().starts_with("```") {
        "remove the Markdown fences around the text"
    } else if let Some(number) = no_break_space {
        &format!("replace the no-break space on line {number} with a plain one")
    } else if message.contains("alias") || message.contains("unknown anchor") {
        "quote a value that starts with `*`, or define the anchor above"
    } else {
        "check the indentation, brackets and quotes here and on the line above"
    };
    Problem::new(line, format!("not valid YAML: {message}; {fix}"))
}

fn scalar(kind: Scalar) -> Node {
    Node {
        line: None,
        value: Value::Scalar(String::new(), kind),
    }
}

struct Lines<'t> {
    text: &'t str,
    breaks: Vec<usize>,
}

impl<'t> Lines<'t> {
    fn new(text: &'t str) -> Self {
        Self {
            text,
            breaks: text.match_indices('\n').map(|(offset, _)| offset).collect(),
        }
    }

    fn at(&self, offset: usize) -> usize {
        self.breaks
            .partition_point(|&line_break| line_break < offset)
            + 1
    }

    fn of_slice(&self, slice: &str) -> Option<usize> {
        let offset = slice
            .as_ptr()
            .addr()
            .checked_sub(self.text.as_ptr().addr())?;
        (offset <= self.text.len()).then(|| self.at(offset))
    }
}

/// The first pass, which builds the nodes. It holds the number of bytes left in the size limit.
#[derive(Clone, Copy)]
struct ShapePass<'b>(&'b Cell<usize>);

impl ShapePass<'_> {
    fn charge<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        self.0.set(
            self.0
                .get()
                .checked_sub(bytes)
                .ok_or_else(|| E::custom(TOO_LARGE))?,
        );
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for ShapePass<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        self.charge(NODE_BYTES)?;
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($method:ident($($name:tt: $type:ty)?) => $kind:expr;)+) => {$(
        fn $method<E>(self $(, $name: $type)?) -> Result<Node, E> {
            Ok(scalar($kind))
        }
    )+};
}

impl<'de> Visitor<'de> for ShapePass<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_scalars! {
        visit_unit() => Scalar::Null;
        visit_none() => Scalar::Null;
        visit_bool(value: bool) => Scalar::Bool(value);
        visit_i64(value: i64) => Scalar::Signed(value);
        visit_u64(value: u64) => Scalar::Unsigned(value);
        visit_f64(value: f64) => Scalar::Float(value);
        visit_i128(_: i128) => Scalar::Text;
        visit_u128(_: u128) => Scalar::Text;
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Node, E> {
        self.charge(text.len()).map(|()| scalar(Scalar::Text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(self)? {
            items.push(item);
        }
        Ok(Node {
            line: None,
            value: Value::List(items),
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            self.charge(key.len())?;
            entries.push((key, map.next_value_seed(self)?));
        }
        Ok(Node {
            line: None,
            value: Value::Map(entries),
        })
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, _: A) -> Result<Node, A::Error> {
        Err(de::Error::custom(TAGGED))
    }
}

/// The second pass, which adds the spelling and the line to each node of the first pass.
struct SpellingPass<'a> {
    node: &'a mut Node,
    lines: &'a Lines<'a>,
}

impl<'de> DeserializeSeed<'de> for SpellingPass<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.node.value {
            Value::Scalar(..) => deserializer.deserialize_str(self),
            Value::List(_) | Value::Map(_) => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for SpellingPass<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the value that was here before")
    }

    fn visit_borrowed_str<E: de::Error>(self, written: &'de str) -> Result<(), E> {
        self.node.line = self.lines.of_slice(written);
        self.visit_str(written)
    }

    fn visit_str<E: de::Error>(self, written: &str) -> Result<(), E> {
        if let Value::Scalar(text, _) = &mut self.node.value {
            written.clone_into(text);
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        if let Value::List(items) = &mut self.node.value {
            for node in items.iter_mut() {
                list.next_element_seed(SpellingPass {
                    node,
                    lines: self.lines,
                })?;
            }
            self.node.line = items.first().and_then(|item| item.line);
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        if let Value::Map(entries) = &mut self.node.value {
            for (_, node) in entries.iter_mut() {
                let mut key = scalar(Scalar::Text);
                map.next_key_seed(SpellingPass {
                    node: &mut key,
                    lines: self.lines,
                })?;
                map.next_value_seed(SpellingPass {
                    node,
                    lines: self.lines,
                })?;
                node.line = key.line.or(node.line);
            }
            self.node.line = entries.first().and_then(|(_, node)| node.line);
        }
        Ok(())
    }
}
