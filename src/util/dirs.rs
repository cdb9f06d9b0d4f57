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

/// Lever's directory in [`base_dir`].
pub fn user_dir(variable: &str, under_home: &str) -> Result<PathBuf> {
    Ok(base_dir(variable, under_home)?.join("lever"))
}

/// `$VARIABLE` if the variable holds an absolute path, and otherwise `~/UNDER_HOME`.
pub fn base_dir(variable: &str, under_home: &str) -> Result<PathBuf> {
    Ok(match std::env::var_os(variable).map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => std::env::home_dir()
            .with_context(|| format!("there is no home directory; set HOME or {variable}"))?
            .join(under_home),
    })
}
