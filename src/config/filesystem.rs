//! Checks the tree and the files that a config names, on disk.
//!
//! Agents can write to the tree, so no file that the host trusts may be in it or reached through
//! it.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::findings::Findings;
use super::model::{TreeMode, UncheckedConfig};
use super::paths::{STATE_DIR, shown};
use super::{paths, raw, secrets};
use crate::host::tree::{Boundary, real_path, route};

const MAX_SECRET_BYTES: u64 = 64 << 10;
const MAX_INSTRUCTIONS_BYTES: u64 = 512 << 10;
/// Programs that run their first operand as code.
const LAUNCHERS: [&str; 22] = [
    "bash", "bun", "dash", "deno", "env", "exec", "fish", "java", "lua", "nice", "node", "nohup",
    "npx", "perl", "php", "python", "ruby", "sh", "timeout", "uv", "uvx", "zsh",
];
const SCRIPT_EXTENSIONS: [&str; 11] = [
    "bash", "cjs", "jar", "js", "lua", "mjs", "php", "pl", "py", "rb", "sh",
];

pub fn check(raw: &raw::Instance, config: &UncheckedConfig, findings: &mut Findings) {
    let declared = raw.tree.as_deref().and_then(|text| paths::tree(text).ok());
    let tree = match config.tree_mode {
        TreeMode::Live => declared.map(|declared| check_tree(&declared, config)),
        TreeMode::Copy if findings.is_refused("tree") || findings.is_refused("tree_mode") => None,
        TreeMode::Copy => Some(check_repository(config)),
    };
    let tree = tree.and_then(|tree| findings.check("tree", tree));

    let mut files = vec![
        (
            "broker.api_key_file".to_owned(),
            &config.broker.api_key_file,
            Kind::Secret,
        ),
        (
            "manager.credential_file".to_owned(),
            &config.manager.credential_file,
            Kind::Secret,
        ),
        (
            "manager.prompt_file".to_owned(),
            &config.manager.prompt_file,
            Kind::Plain,
        ),
        (
            "manager.image_tar".to_owned(),
            &config.manager.agent.image_tar,
            Kind::Plain,
        ),
    ];
    files.push((
        "manager.instructions_file".to_owned(),
        &config.manager.agent.settings.instructions_file,
        Kind::Instructions,
    ));
    for (index, worker) in config.workers.iter().enumerate() {
        files.push((
            format!("workers.{index}.instructions_file"),
            &worker.agent.settings.instructions_file,
            Kind::Instructions,
        ));
        if worker.agent.image_tar != config.manager.agent.image_tar {
            files.push((
                format!("workers.{index}.image_tar"),
                &worker.agent.image_tar,
                Kind::Plain,
            ));
        }
    }
    for (key, path, kind) in files {
        let Some(path) = path else { continue };
        if let Some(tree) = tree {
            findings.check(&key, require_outside_tree(tree, path, &config.root));
        }
        findings.check(&key, check_file(path, kind, &config.root));
    }

    let Some(tree) = tree else { return };
    for (index, tool) in config.broker.tools.iter().enumerate() {
        for path in code_paths(&tool.command, &config.root) {
            findings.check(
                &format!("broker.tools.{index}.command"),
                require_outside_tree(tree, &path, &config.root),
            );
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Instructions,
    Secret,
}

/// The user merges agents' work into a copied tree, so that tree may not hold the config either.
fn check_repository(config: &UncheckedConfig) -> Result<Boundary, String> {
    let name = shown(&config.tree, &config.root);
    let tree = Boundary::of(&config.tree)
        .map_err(|error| format!("`{name}` cannot be opened: {error}; correct its path"))?;
    if tree.is_on_the_way_to(&config.path) || tree.is_on_the_way_to(&config.state_dir()) {
        Err(format!(
            "`{}` holds this config and the broker's keys; move the config to a directory outside it",
            config.tree.display()
        ))
    } else if config.tree.join(".git").exists() {
        Ok(tree)
    } else {
        Err(format!(
            "`{name}` is not the top of a git repository, which `tree_mode: copy` needs; run `git init` in it"
        ))
    }
}

fn check_tree(declared: &Path, config: &UncheckedConfig) -> Result<Boundary, String> {
    let name = declared.display();
    let tree = Boundary::of(&config.tree).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            format!("`{name}` does not exist; create the directory, or correct its name")
        }
        _ => format!("`{name}` cannot be opened: {error}; make it a directory that you can read"),
    })?;
    let state = real_path(&config.state_dir());
    let fault = if !config.tree.is_dir() {
        "is not a directory".to_owned()
    } else if config.tree == config.root || !config.tree.starts_with(&config.root) {
        format!(
            "is a symbolic link to {}, which is not inside the instance's directory",
            config.tree.display()
        )
    } else if tree.is_on_the_way_to(&config.state_dir()) || config.tree.starts_with(state) {
        format!("overlaps {STATE_DIR}, which holds the broker's keys, through a symbolic link")
    } else if tree.is_on_the_way_to(&config.path) {
        "holds this config, through a symbolic link, so an agent could rewrite it".to_owned()
    } else if route(&config.root.join(declared))
        .iter()
        .filter_map(|step| step.parent())
        .any(|dir| tree.contains(dir))
    {
        "is reached through a symbolic link inside itself, which an agent could redirect".to_owned()
    } else {
        return Ok(tree);
    };
    Err(format!(
        "`{name}` {fault}; use a plain subdirectory that holds only the agents' files"
    ))
}

fn require_outside_tree(tree: Boundary, path: &Path, root: &Path) -> Result<(), String> {
    if !tree.is_on_the_way_to(path) {
        return Ok(());
    }
    let place = if tree.contains(&real_path(path)) {
        "lies inside"
    } else {
        "is reached through"
    };
    Err(format!(
        "`{}` {place} the tree, which agents can read and rewrite; move it out of the tree",
        shown(path, root)
    ))
}

fn check_file(path: &Path, kind: Kind, root: &Path) -> Result<(), String> {
    let name = shown(path, root);
    let unreadable = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => {
            format!("`{name}` does not exist; create the file, or correct its path")
        }
        _ => format!("`{name}` cannot be read: {error}; check its path and permissions"),
    };
    let found = fs::metadata(path).map_err(unreadable)?;
    if !found.is_file() {
        return Err(format!(
            "`{name}` is not a regular file; give the path of a file"
        ));
    }
    fs::File::open(path).map_err(unreadable)?;
    let mode = found.mode() & 0o777;
    if kind == Kind::Instructions && found.len() > MAX_INSTRUCTIONS_BYTES {
        Err(format!("`{name}` is over 512 KiB; shorten it"))
    } else if kind != Kind::Secret {
        Ok(())
    } else if mode & 0o077 != 0 {
        let argument = crate::util::text::shell_word(&name);
        Err(format!(
            "`{name}` is accessible to other users (mode {mode:04o}); run `chmod 600 {argument}`"
        ))
    } else if found.nlink() > 1 {
        Err(format!(
            "`{name}` has another hard link, which could be in the tree; replace it with a copy"
        ))
    } else if found.len() > MAX_SECRET_BYTES {
        Err(format!(
            "`{name}` is over 64 KiB; use a file that holds only the secret"
        ))
    } else if fs::read(path).map_err(unreadable)?.trim_ascii().is_empty() {
        Err(format!("`{name}` is empty; put the secret in it"))
    } else {
        secrets::parse(&fs::read_to_string(path).map_err(unreadable)?)
            .map(drop)
            .map_err(|fault| format!("`{name}` {fault}"))
    }
}

/// Returns the paths that a command seems to run as code. Other paths are data, which may be in the
/// tree.
fn code_paths(command: &[String], root: &Path) -> Vec<PathBuf> {
    let Some((program, arguments)) = command.split_first() else {
        return Vec::new();
    };
    // A program without a `/` needs no check, because the `PATH` lookup skips every tree.
    let mut code = Vec::from_iter(program.contains('/').then(|| PathBuf::from(program)));
    let mut launching = is_launcher(program);
    for argument in arguments {
        // Try the argument both whole and split, since it may be a path with spaces, a shell
        // command or a `--flag=value`.
        let pieces = argument.split(|c: char| c.is_whitespace() || "=:;&|'\"()".contains(c));
        for word in pieces.chain([argument.as_str()]) {
            let script = Path::new(word)
                .extension()
                .is_some_and(|end| SCRIPT_EXTENSIONS.iter().any(|known| end == *known));
            if launching || script {
                code.extend(paths::on_host(word, root));
            }
            // Python finds the module `a.b` at `a/b`.
            if launching && !word.contains('/') && word.contains('.') && !word.starts_with('.') {
                code.extend(paths::on_host(
                    &word.trim_start_matches("-m").replace('.', "/"),
                    root,
                ));
            }
        }
        let modifier = argument.starts_with(|c: char| c == '-' || c.is_ascii_digit())
            || argument.contains('=');
        launching &= modifier || argument == "run" || is_launcher(argument);
    }
    code
}

fn is_launcher(program: &str) -> bool {
    let name = program.rsplit('/').next().unwrap_or(program);
    LAUNCHERS.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
}
