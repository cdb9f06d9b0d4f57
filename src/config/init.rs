//! Creates a new instance for `lever init`.

use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::model::{BackendKind, Config};
use super::paths::STATE_DIR;
use super::{FILE_NAME, give_to_unprivileged_owner, load, names};
use crate::config::yaml;
use crate::util::exit::BadInput;

const STARTER: &str = include_str!("starter.yaml");
const PROMPT: &str = "Look through your working directory, and describe what you find.\n";

/// Creates an instance in `dir` and loads its config. Existing files are kept.
pub fn init(dir: &Path, name: Option<&str>, backend: Option<BackendKind>) -> Result<Config> {
    let name = name
        .map(names::name)
        .transpose()
        .map_err(|fault| BadInput::new(format!("--name: {fault}")))?;
    let path = dir.join(FILE_NAME);
    if path.symlink_metadata().is_ok() {
        let fix = "edit it, or choose another directory";
        return Err(BadInput::new(format!("{} exists already; {fix}", path.display())).into());
    }
    let tree = dir.join("workspace");
    let tree_is_new = tree.symlink_metadata().is_err();
    if let Some(file) = [dir, &tree]
        .into_iter()
        .find(|path| path.exists() && !path.is_dir())
    {
        let fix = "move it, or choose another directory";
        return Err(BadInput::new(format!("{} is not a directory; {fix}", file.display())).into());
    }
    let cannot_write = |path: &Path| {
        format!(
            "cannot write {}; check free space and permissions",
            path.display()
        )
    };
    fs::create_dir_all(&tree).with_context(|| cannot_write(&tree))?;
    if tree_is_new {
        give_to_unprivileged_owner(&tree)?;
    }

    let name = name.unwrap_or_else(|| name_from_dir(dir));
    let text = STARTER
        .replace(
            "BACKEND",
            &backend.unwrap_or_else(default_backend).to_string(),
        )
        .replace("NAME", yaml::to_string(&name)?.trim_end());
    let (prompt, gitignore) = (dir.join("prompt.md"), dir.join(".gitignore"));
    if prompt.symlink_metadata().is_err() {
        create(&prompt, PROMPT).with_context(|| cannot_write(&prompt))?;
    }
    add_state_to_gitignore(&gitignore).with_context(|| cannot_write(&gitignore))?;
    // Write the config last: `init` refuses to run once it exists, and an interrupted run must be
    // repeatable.
    create(&path, &text).with_context(|| cannot_write(&path))?;
    load(Some(&path))
}

/// Derives a valid instance name from the directory's name.
pub fn name_from_dir(dir: &Path) -> String {
    let real = dir.canonicalize().unwrap_or_default();
    let own = real
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_ascii_lowercase();
    let words: Vec<&str> = own
        .split(|c: char| !c.is_ascii_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    let name: String = words.join("-").chars().take(40).collect();
    names::name(name.trim_end_matches('-')).unwrap_or_else(|_| "default".to_owned())
}

pub fn default_backend() -> BackendKind {
    if cfg!(target_os = "linux") {
        BackendKind::Qemu
    } else if crate::host::programs::find("orb").is_some() {
        BackendKind::Orbstack
    } else {
        BackendKind::Lima
    }
}

/// Writes a new file atomically. Fails if the file exists.
fn create(path: &Path, text: &str) -> io::Result<()> {
    let dir = path.parent().unwrap_or(Path::new("."));
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(dir)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    fs::File::open(dir)?.sync_all()
}

fn add_state_to_gitignore(gitignore: &Path) -> io::Result<()> {
    let old = match fs::read(gitignore) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        read => read?,
    };
    if String::from_utf8_lossy(&old)
        .lines()
        .any(|line| line.trim_end().trim_matches('/') == STATE_DIR)
    {
        return Ok(());
    }
    let start = if old.is_empty() || old.ends_with(b"\n") {
        ""
    } else {
        "\n"
    };
    let mut file = OpenOptions::new()
        .create(true)
        .append(true)
        .open(gitignore)?;
    file.write_all(format!("{start}{STATE_DIR}/\n").as_bytes())?;
    file.sync_all()
}
