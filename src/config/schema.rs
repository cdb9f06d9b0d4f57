//! Generates the JSON Schema of `lever.yaml` from the types in `raw`.

use serde_json::Value;

use super::raw;

/// Returns the JSON Schema of `lever.yaml`. It uses draft 7, which editors support best.
pub fn schema() -> Value {
    let settings = schemars::generate::SchemaSettings::draft07()
        .with(|settings| settings.inline_subschemas = true);
    settings
        .into_generator()
        .into_root_schema_for::<raw::Instance>()
        .to_value()
}
