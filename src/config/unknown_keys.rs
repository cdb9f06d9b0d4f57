//! Explains a key that is unsupported or in the wrong section, rather than misspelled.

use serde_json::Value;

use super::schema::schema;

/// The Go Lever's keys that this program does not support, by section.
const UNSUPPORTED: [(&str, &[&str]); 4] = [
    (
        "",
        &[
            "remote",
            "operator",
            "shared_folders",
            "guest_kernel",
            "guest_profile",
            "tree_backup",
            "ssh",
        ],
    ),
    ("manager", &["claude_settings", "after_compact_note"]),
    (
        "workers",
        &["claude_settings", "after_compact_note", "recyclable"],
    ),
    ("broker", &["auto_reenrol"]),
];

/// Explains the unknown key at `path`, if it is unsupported or misplaced.
pub fn explain(path: &[String]) -> Option<String> {
    let (key, parents) = path.split_last()?;
    let parents: Vec<&str> = parents
        .iter()
        .map(String::as_str)
        .filter(|step| step.parse::<usize>().is_err())
        .collect();
    let parent = parents.join(".");
    if UNSUPPORTED
        .iter()
        .any(|(map, keys)| *map == parent && keys.contains(&key.as_str()))
    {
        return Some("this key of the Go Lever is unsupported here; remove it".to_owned());
    }
    // At the top level, this is far more likely a misspelling of `cpus`.
    if parent.is_empty() && key == "cpu" {
        return None;
    }
    let places: Vec<String> = known_keys()
        .iter()
        .filter(|(_, known)| known == key)
        .map(|(map, _)| {
            if map.is_empty() {
                "at the top level".to_owned()
            } else {
                format!("under `{map}`")
            }
        })
        .collect();
    (!places.is_empty()).then(|| {
        format!(
            "this key belongs {}; move it, or check its indentation",
            places.join(" or ")
        )
    })
}

/// Every valid key, as (dotted path of its section, key).
fn known_keys() -> &'static [(String, String)] {
    static KEYS: std::sync::OnceLock<Vec<(String, String)>> = std::sync::OnceLock::new();
    KEYS.get_or_init(|| {
        let mut keys = Vec::new();
        collect_keys(&schema(), "", &mut keys);
        keys
    })
}

fn collect_keys(schema: &Value, map: &str, keys: &mut Vec<(String, String)>) {
    let properties = schema
        .get("items")
        .unwrap_or(schema)
        .get("properties")
        .and_then(Value::as_object);
    for (key, child) in properties.into_iter().flatten() {
        keys.push((map.to_owned(), key.clone()));
        collect_keys(child, format!("{map}.{key}").trim_start_matches('.'), keys);
    }
}
