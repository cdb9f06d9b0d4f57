//! Finds Lever's per-user directories, by the XDG base directory rules.

use std::path::PathBuf;

use anyhow::{Context, Result};

/// `$XDG_DATA_HOME/lever`, by default `~/.local/share/lever`.
pub fn data_dir() -> Result<PathBuf> {
    user_dir("XDG_DATA_HOME", ".local/share")
}

/// `$XDG_STATE_HOME/lever`, by default `~/.local/state/lever`.
pub fn state_dir() -> Result<PathBuf> {
    user_dir("XDG_STATE_HOME", ".local/state")
}

/// `$VARIABLE/lever` if the variable holds an absolute path, and otherwise `~/UNDER_HOME/lever`.
pub fn user_dir(variable: &str, under_home: &str) -> Result<PathBuf> {
    let base = match std::env::var_os(variable).map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => std::env::home_dir()
            .with_context(|| format!("there is no home directory; set HOME or {variable}"))?
            .join(under_home),
    };
    Ok(base.join("lever"))
}
