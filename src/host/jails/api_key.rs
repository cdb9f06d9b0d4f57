//! Finds the model API key for a jail that `lever run` made, and keeps it on the host.

use anyhow::{Result, anyhow};

use crate::config::{self, LlmAuth, UncheckedConfig, generated};
use crate::util::exit::BadInput;
use crate::util::{dirs, files};

/// The name of a jail's key beside its config, and of the typed key in the user's state directory.
const FILE: &str = "api-key";
const VARIABLE: &str = "ANTHROPIC_API_KEY";

/// Gives the jail the key in `ANTHROPIC_API_KEY`. If that is not set, a jail with no key gets the
/// one that the user typed earlier, or else the one that `ask` returns.
///
/// A config that names a key file of the user's own is left alone.
pub fn provide(
    config: &UncheckedConfig,
    ask: impl FnOnce() -> Result<Option<String>>,
) -> Result<()> {
    let (own, named) = (config.root.join(FILE), &config.broker.api_key_file);
    if config.broker.llm_auth != LlmAuth::ApiKey || named.iter().any(|named| *named != own) {
        return Ok(());
    }
    let variable = |name| {
        std::env::var(name)
            .ok()
            .filter(|value| !value.trim().is_empty())
    };
    let (saved, typed) = (
        config::read_secret(&own).ok(),
        dirs::state_dir()?.join(FILE),
    );
    let key = if let Some(text) = variable(VARIABLE) {
        // A key for a gateway must go to that gateway.
        if let Some(url) = variable("ANTHROPIC_BASE_URL").filter(|_| named.is_none()) {
            generated::set(&config.path, "broker.llm_upstream", url.into())?;
        }
        parse(&text, VARIABLE)?
    } else if let Some(key) = saved.clone().or(config::read_secret(&typed).ok()) {
        key
    } else if let Some(text) = ask()? {
        let key = parse(&text, "what you typed")?;
        files::write_synced(&typed, key.as_bytes())?;
        key
    } else {
        return Ok(());
    };
    if saved.as_ref() != Some(&key) {
        files::write_synced(&own, key.as_bytes())?;
    }
    if named.is_none() {
        generated::set(&config.path, "broker.api_key_file", FILE.into())?;
    }
    Ok(())
}

fn parse(text: &str, source: &str) -> Result<String> {
    let key = config::parse_secret(text)
        .map_err(|fault| anyhow!(BadInput::new(format!("{source} {fault}"))))?;
    Ok(key.to_owned())
}
