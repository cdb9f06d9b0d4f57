//! A YAML document as plain data, with aliases expanded and a line on each node.

use super::Problem;

const MERGE_KEY: &str = "<<";

#[derive(Debug, Clone)]
pub struct Node {
    /// For a value in a map, the line of its key.
    pub line: Option<usize>,
    pub value: Value,
}

#[derive(Debug, Clone)]
pub enum Value {
    /// The text as written, and the type that YAML gives it.
    Scalar(String, Scalar),
    List(Vec<Node>),
    Map(Vec<(String, Node)>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scalar {
    Null,
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Text,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Scalar(_, Scalar::Null))
    }

    pub fn child(&self, step: &str) -> Option<&Self> {
        match &self.value {
            Value::Scalar(..) => None,
            Value::List(items) => items.get(step.parse::<usize>().ok()?),
            Value::Map(entries) => entries
                .iter()
                .find(|(key, _)| key == step)
                .map(|(_, child)| child),
        }
    }

    pub fn line_of(&self, path: &[&str]) -> Option<usize> {
        let (step, rest) = path.split_first()?;
        let child = self.child(step)?;
        child.line_of(rest).or(child.line)
    }

    /// Refuses repeated keys, and merges each `<<` into its map. The map's own keys take
    /// precedence.
    pub fn resolve_keys(&mut self, path: &mut Vec<String>, problems: &mut Vec<Problem>) {
        match &mut self.value {
            Value::Scalar(..) => {}
            Value::List(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    path.push(index.to_string());
                    item.resolve_keys(path, problems);
                    path.pop();
                }
            }
            Value::Map(entries) => {
                let mut seen = std::collections::HashMap::new();
                for (key, child) in entries.iter_mut() {
                    path.push(key.clone());
                    if let Some(earlier) = seen.insert(key.clone(), child.line) {
                        let earlier = earlier
                            .map(|line| format!(" (also on line {line})"))
                            .unwrap_or_default();
                        let message = format!("this key is repeated{earlier}; keep one of them");
                        problems.push(Problem::at(child.line, path, message));
                    }
                    child.resolve_keys(path, problems);
                    path.pop();
                }
                let Some(position) = entries.iter().position(|(key, _)| key == MERGE_KEY) else {
                    return;
                };
                let (_, merged) = entries.remove(position);
                let line = merged.line;
                let sources = if let Value::List(sources) = merged.value {
                    sources
                } else {
                    vec![merged]
                };
                for source in sources {
                    if let Value::Map(more) = source.value {
                        entries.extend(
                            more.into_iter()
                                .filter(|(key, _)| seen.insert(key.clone(), None).is_none()),
                        );
                    } else {
                        problems.push(Problem::at(
                            line,
                            path,
                            "`<<` takes a map or a list of maps, as in `<<: *name`",
                        ));
                    }
                }
            }
        }
    }
}
