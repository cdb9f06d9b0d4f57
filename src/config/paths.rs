//! Checks the syntax of paths. The `filesystem` module checks what they point to.

use std::path::{Component, Path, PathBuf};

use super::findings::quoted;

pub const STATE_DIR: &str = ".lever-state";
/// A file in the state directory. It exists once a bring-up has started a VM.
pub const SHARE_RECORD: &str = "share.json";

/// Resolves a path on the host. `~/` is the home directory, and a relative path starts at `root`.
pub fn on_host(text: &str, root: &Path) -> Result<PathBuf, String> {
    require_printable(text)?;
    let path = match text.strip_prefix("~/") {
        Some(rest) => {
            let home = std::env::home_dir().filter(|home| home.is_absolute());
            home.ok_or("there is no home directory for `~`; set HOME, or write the full path")?
                .join(rest.trim_start_matches('/'))
        }
        None => root.join(text),
    };
    Ok(path.components().collect())
}

/// Like [`on_host`], but refuses a key that was pasted in place of its file's path.
pub fn secret_file(text: &str, root: &Path) -> Result<PathBuf, String> {
    if text.starts_with("sk-ant-") {
        return Err(
            "this looks like the secret itself; put it in a file with mode 0600, and write that file's path here"
                .into(),
        );
    }
    on_host(text, root)
}

/// Checks the `tree` key, which is relative to the instance's directory.
pub fn tree(text: &str) -> Result<PathBuf, String> {
    let path = subdirectory(text, "the instance's directory", "workspace")?;
    if path.iter().any(|part| part.eq_ignore_ascii_case(STATE_DIR)) {
        return Err(format!(
            "{STATE_DIR} holds the broker's keys; name another directory, like `workspace`"
        ));
    }
    Ok(path)
}

/// Whether one path equals or contains the other. Letter case is ignored, as it is on macOS.
pub fn overlap(a: &Path, b: &Path) -> bool {
    let lowercase = |part: &std::ffi::OsStr| part.to_string_lossy().to_lowercase();
    a.iter()
        .zip(b)
        .all(|(a, b)| a == b || lowercase(a) == lowercase(b))
}

/// Formats a path as the config would spell it: relative to `root` if it is inside `root`.
pub fn shown(path: &Path, root: &Path) -> String {
    path.strip_prefix(root)
        .unwrap_or(path)
        .display()
        .to_string()
}

/// Checks that `text` is a relative path strictly below `base`, and removes its `.` components.
pub fn subdirectory(text: &str, base: &str, example: &str) -> Result<PathBuf, String> {
    require_printable(text)?;
    let path: PathBuf = Path::new(text)
        .components()
        .filter(|part| *part != Component::CurDir)
        .collect();
    let fault = if path.has_root() || path.starts_with("~") {
        "is an absolute path".to_owned()
    } else if path.components().any(|part| part == Component::ParentDir) {
        "contains `..`".to_owned()
    } else if text.contains('\\') {
        "has `\\` in place of `/`".to_owned()
    } else if path.as_os_str().is_empty() {
        format!("is the whole of {base}")
    } else {
        return Ok(path);
    };
    Err(format!(
        "{} {fault}; name a subdirectory of {base}, like `{example}`",
        quoted(text)
    ))
}

fn require_printable(text: &str) -> Result<(), String> {
    if text.trim().is_empty() {
        Err("the path is empty; write a path".into())
    } else if text.contains(char::is_control) {
        Err(format!(
            "{} contains a control character; remove it",
            quoted(text)
        ))
    } else {
        Ok(())
    }
}
