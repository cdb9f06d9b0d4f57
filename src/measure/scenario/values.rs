//! The simple value types of the scenario format: names, host paths and one-or-many lists.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, IntoDeserializer};
use serde::{Deserialize, Deserializer};

/// Up to 64 lower-case letters, digits and dashes, starting with a letter.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// The environment variable in which a script finds the value that was saved under this name.
    pub fn variable(&self) -> String {
        self.0.replace('-', "_")
    }
}

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let plain = text
            .chars()
            .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
        if plain && text.starts_with(|c: char| c.is_ascii_lowercase()) && text.len() <= 64 {
            return Ok(Self(text));
        }
        Err(format!(
            "`{text}` is not a name; use up to 64 lower-case letters, digits and dashes, a letter first"
        ))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A file on the host: `tree/NAME`, `outside/NAME` (beside the tree) or `lima/NAME` (Lima's global
/// config).
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(into = "String")]
pub struct HostPath {
    pub area: Area,
    pub name: String,
}

/// A directory of the lab that scenarios may read and write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Area {
    Tree,
    /// The directory beside the tree.
    Outside,
    /// Lima's global config.
    Lima,
}

impl Area {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tree => "tree",
            Self::Outside => "outside",
            Self::Lima => "lima",
        }
    }
}

impl HostPath {
    /// The name must be a single path component, because the guest can put symlinks in the tree.
    fn parse(text: &str) -> Option<Self> {
        let (area, name) = text.split_once('/')?;
        if name.contains(['/', '\0']) || ["", ".", ".."].contains(&name) {
            return None;
        }
        let area = [Area::Tree, Area::Outside, Area::Lima]
            .into_iter()
            .find(|known| known.name() == area)?;
        Some(Self {
            area,
            name: name.to_owned(),
        })
    }
}

impl TryFrom<String> for HostPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| {
            format!("`{text}` is not allowed; write tree/NAME, outside/NAME or lima/NAME")
        })
    }
}

impl fmt::Display for HostPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.area.name(), self.name)
    }
}

/// One value, or a list of values.
#[derive(Debug, Clone)]
pub struct Many<T>(pub Vec<T>);

impl<T> Default for Many<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for Many<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Many<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Either<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a word, or a list of words")
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Vec<T>, E> {
                T::deserialize(word.to_lowercase().into_deserializer()).map(|one| vec![one])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, list: A) -> Result<Vec<T>, A::Error> {
                let list = Vec::deserialize(SeqAccessDeserializer::new(list))?;
                if list.is_empty() {
                    Err(de::Error::custom("an empty list would check nothing"))
                } else {
                    Ok(list)
                }
            }
        }

        deserializer.deserialize_any(Either(PhantomData)).map(Self)
    }
}

impl<T: JsonSchema> JsonSchema for Many<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("OneOrMore{}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let one = generator.subschema_for::<T>();
        json_schema!({"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]})
    }
}
