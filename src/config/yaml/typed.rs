//! Deserializes a Rust value from [`Node`]s.
//!
//! serde stops at its first error. To find the next error, this module skips the bad node and
//! deserializes again.

use std::cell::RefCell;
use std::marker::PhantomData;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, IntoDeserializer, Visitor,
};

use super::Problem;
use super::error::MAX_SHOWN;
use super::node::{Node, Scalar, Value};
use super::type_error::{TypeError, suggest};

/// Returns the value and its unknown keys, or every problem that was found.
pub fn read<T: DeserializeOwned>(
    root: &Node,
    explain: &dyn Fn(&[String]) -> Option<String>,
) -> Result<(T, Vec<Problem>), Vec<Problem>> {
    let mut attempt = Attempt {
        explain,
        skipped: Vec::new(),
        unknown_keys: RefCell::default(),
    };
    let mut problems = Vec::new();
    loop {
        let result = Reader {
            node: root,
            path: Vec::new(),
            attempt: &attempt,
        }
        .read(PhantomData::<T>);
        let unknown_keys = attempt.unknown_keys.take();
        let TypeError {
            message,
            is_missing,
            location,
        } = match result {
            Ok(value) if attempt.skipped.is_empty() => return Ok((value, unknown_keys)),
            Ok(_) => return Err([problems, unknown_keys].concat()),
            Err(fault) => fault,
        };
        problems.extend(unknown_keys);
        let (path, line) = location.unwrap_or_default();
        // Do not report a node with a skipped child, since the skip itself may have caused this
        // error.
        if !attempt.skipped.iter().any(|gone| gone.starts_with(&path)) {
            problems.push(Problem::at(
                line.filter(|_| !(is_missing && path.is_empty())),
                &path,
                message,
            ));
        }
        if path.is_empty() || attempt.skipped.len() >= MAX_SHOWN {
            return Err(problems);
        }
        attempt.skipped.push(path);
    }
}

/// The state of one attempt to deserialize the whole document.
struct Attempt<'a> {
    explain: &'a dyn Fn(&[String]) -> Option<String>,
    skipped: Vec<Vec<String>>,
    unknown_keys: RefCell<Vec<Problem>>,
}

struct Reader<'a> {
    node: &'a Node,
    path: Vec<String>,
    attempt: &'a Attempt<'a>,
}

impl<'a> Reader<'a> {
    /// Deserializes this node with `seed`, and adds the node's line to any error, including one
    /// from `try_from`.
    fn read<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, TypeError> {
        self.with_location(|reader| seed.deserialize(reader))
    }

    fn with_location<T>(
        self,
        read: impl FnOnce(Self) -> Result<T, TypeError>,
    ) -> Result<T, TypeError> {
        let location = (self.path.clone(), self.node.line);
        read(self).map_err(|fault| TypeError {
            location: fault.location.or(Some(location)),
            ..fault
        })
    }

    fn child(&self, step: &str, node: &'a Node) -> Option<Self> {
        let path = [self.path.as_slice(), &[step.to_owned()]].concat();
        (!self.attempt.skipped.contains(&path)).then_some(Self {
            node,
            path,
            attempt: self.attempt,
        })
    }

    fn entries(&self) -> Vec<(&'a str, Self)> {
        let Value::Map(entries) = &self.node.value else {
            return Vec::new();
        };
        entries
            .iter()
            .filter_map(|(key, node)| Some((key.as_str(), self.child(key, node)?)))
            .collect()
    }

    fn text(&self) -> Option<&'a str> {
        match &self.node.value {
            Value::Scalar(text, kind) if *kind != Scalar::Null => Some(text),
            _ => None,
        }
    }

    fn is_map_or_null(&self) -> bool {
        self.node.is_null() || matches!(self.node.value, Value::Map(_))
    }
}

macro_rules! whole_numbers {
    ($($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
            match self.text().and_then(|text| text.trim().parse().ok()) {
                Some(number) => visitor.visit_i64(number),
                None => self.deserialize_any(visitor),
            }
        }
    )+};
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = TypeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
        match &self.node.value {
            Value::Scalar(_, Scalar::Null) => visitor.visit_unit(),
            Value::Scalar(_, Scalar::Bool(value)) => visitor.visit_bool(*value),
            Value::Scalar(_, Scalar::Signed(value)) => visitor.visit_i64(*value),
            Value::Scalar(_, Scalar::Unsigned(value)) => visitor.visit_u64(*value),
            Value::Scalar(_, Scalar::Float(value)) => visitor.visit_f64(*value),
            Value::Scalar(text, Scalar::Text) => visitor.visit_str(text),
            Value::Map(_) => visitor.visit_map(Entries::new(self.entries())),
            Value::List(nodes) => {
                let items = nodes
                    .iter()
                    .enumerate()
                    .filter_map(|(index, node)| self.child(&index.to_string(), node));
                let mut items = Items(items.collect::<Vec<_>>().into_iter());
                let value = visitor.visit_seq(&mut items)?;
                match items.0.len() {
                    0 => Ok(value),
                    extra => Err(TypeError::custom(format_args!(
                        "the list is too long; remove {extra} of its items"
                    ))),
                }
            }
        }
    }

    whole_numbers! {
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
        match self.text().map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "on") => visitor.visit_bool(true),
            Some("false" | "no" | "off") => visitor.visit_bool(false),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
        match self.text() {
            Some(text) => visitor.visit_str(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
        if self.node.is_null() {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, TypeError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
        if self.node.is_null() {
            return visitor.visit_seq(SeqDeserializer::new(std::iter::empty::<()>()));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, TypeError> {
        if self.node.is_null() {
            return visitor.visit_map(MapDeserializer::new(std::iter::empty::<((), ())>()));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, TypeError> {
        if matches!(self.node.value, Value::List(_)) {
            // Refuse a list, because serde would assign its items to the fields by position.
            return Err(TypeError::invalid_type(de::Unexpected::Seq, &visitor));
        } else if self.path.is_empty() && !self.is_map_or_null() {
            // Do not quote the text: the user may have passed a key file by mistake.
            return Err(TypeError::custom(
                "the file has no `key: value` lines; check that it is the right file",
            ));
        } else if !self.is_map_or_null() {
            return self.deserialize_any(visitor);
        }
        let (known, unknown): (Vec<_>, Vec<_>) = self
            .entries()
            .into_iter()
            .partition(|(key, _)| fields.contains(key));
        for (
            key,
            Reader {
                node,
                path,
                attempt,
            },
        ) in unknown
        {
            if attempt.unknown_keys.borrow().len() > MAX_SHOWN {
                break;
            }
            let message = (attempt.explain)(&path)
                .unwrap_or_else(|| format!("unknown key; {}", suggest(key, fields)));
            attempt
                .unknown_keys
                .borrow_mut()
                .push(Problem::at(node.line, &path, message));
        }
        visitor.visit_map(Entries::new(known))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, TypeError> {
        let mut entries = self.entries();
        let (word, content) = match (self.text(), entries.pop()) {
            (Some(word), _) => (word, None),
            (None, Some((key, content))) if entries.is_empty() => (key, Some(content)),
            _ => {
                return Err(TypeError::custom(format_args!(
                    "write exactly one of: {}",
                    variants.join(", ")
                )));
            }
        };
        let in_any_case = variants
            .iter()
            .copied()
            .find(|variant| variant.eq_ignore_ascii_case(word.trim()));
        let name = if variants.contains(&word) {
            word
        } else {
            in_any_case.unwrap_or(word)
        };
        visitor.visit_enum(Variant { name, content })
    }

    serde::forward_to_deserialize_any! {
        f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Items<'a>(std::vec::IntoIter<Reader<'a>>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = TypeError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, TypeError> {
        self.0.next().map(|item| item.read(seed)).transpose()
    }
}

struct Entries<'a> {
    rest: std::vec::IntoIter<(&'a str, Reader<'a>)>,
    value: Option<Reader<'a>>,
}

impl<'a> Entries<'a> {
    fn new(entries: Vec<(&'a str, Reader<'a>)>) -> Self {
        Self {
            rest: entries.into_iter(),
            value: None,
        }
    }
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = TypeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, TypeError> {
        let Some((key, value)) = self.rest.next() else {
            return Ok(None);
        };
        let node = Node {
            line: value.node.line,
            value: Value::Scalar(key.to_owned(), Scalar::Text),
        };
        let key = Reader {
            node: &node,
            path: value.path.clone(),
            attempt: value.attempt,
        }
        .read(seed);
        self.value = Some(value);
        key.map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, TypeError> {
        self.value
            .take()
            .ok_or_else(|| TypeError::custom("a value has no key"))?
            .read(seed)
    }
}

struct Variant<'a> {
    name: &'a str,
    content: Option<Reader<'a>>,
}

impl<'a> Variant<'a> {
    fn content(self) -> Result<Reader<'a>, TypeError> {
        let name = self.name;
        self.content.ok_or_else(|| {
            TypeError::custom(format_args!("`{name}` needs a value; write `{name}: ...`"))
        })
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = TypeError;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), TypeError> {
        Ok((
            seed.deserialize(IntoDeserializer::<TypeError>::into_deserializer(self.name))?,
            self,
        ))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = TypeError;

    fn unit_variant(self) -> Result<(), TypeError> {
        match self.content {
            Some(content) if !content.is_map_or_null() || !content.entries().is_empty() => Err(
                TypeError::custom(format_args!("`{}` takes no value; remove it", self.name)),
            ),
            _ => Ok(()),
        }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, TypeError> {
        self.content()?.read(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, TypeError> {
        self.content()?
            .with_location(|content| content.deserialize_seq(visitor))
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, TypeError> {
        self.content()?
            .with_location(|content| content.deserialize_struct("", fields, visitor))
    }
}
