//! Compares what a first-party tool posts to `/register` with the tool's config.

use crate::config::Tool;
use crate::host::broker::auth::rules::{address, argument_for};
use crate::protocol::{Registration, quoted};

/// Describes the first claim in the registration that the config does not allow, if there is one.
pub fn find_mismatch(tool: &Tool, registration: &Registration) -> Option<String> {
    let backend = address(&tool.backend);
    let claimed = registration
        .backend
        .trim_start_matches("http://")
        .trim_end_matches('/');
    if claimed != backend && claimed != format!("{backend}{}", tool.backend.path) {
        return Some(format!(
            "the backend is {backend}, not {}",
            quoted(&registration.backend)
        ));
    }
    if registration.first_party == Some(false) {
        return Some(format!("{} is a first-party tool", tool.name));
    }
    for offered in registration.operations.iter().flatten() {
        let Some(declared) = tool
            .operations
            .iter()
            .find(|operation| operation.name == offered.name)
        else {
            return Some(format!(
                "the operation {} is not declared",
                quoted(&offered.name)
            ));
        };
        let mut mappings = offered.caveat_param.iter().flatten();
        if let Some((key, name)) =
            mappings.find(|(key, name)| argument_for(Some(declared), key) != *name)
        {
            return Some(format!(
                "caveat_param does not map {} to {}",
                quoted(key),
                quoted(name)
            ));
        }
    }
    registration
        .allowed_values
        .iter()
        .flatten()
        .find_map(|(key, values)| {
            let allowed = tool.allowed_values.get(key)?;
            let extra = values.iter().find(|value| !allowed.contains(value))?;
            Some(format!(
                "allowed_values does not list {} for {}",
                quoted(extra),
                quoted(key)
            ))
        })
}
