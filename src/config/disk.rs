//! What the config's paths lead to. Agents write the tree, so nothing the host trusts may depend on it.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use super::findings::Findings;
use super::model::Config;
use super::paths::{self, STATE_DIR, shown};
use super::raw;

const MAX_LINKS: usize = 40;
const MAX_SECRET_BYTES: u64 = 64 << 10;
/// Programs that run whatever their first operand names.
const LAUNCHERS: [&str; 22] = [
    "bash", "bun", "dash", "deno", "env", "exec", "fish", "java", "lua", "nice", "node", "nohup", "npx",
    "perl", "php", "python", "ruby", "sh", "timeout", "uv", "uvx", "zsh",
];
const SCRIPT_EXTENSIONS: [&str; 11] =
    ["bash", "cjs", "jar", "js", "lua", "mjs", "php", "pl", "py", "rb", "sh"];

pub fn check(raw: &raw::Instance, config: &Config, findings: &mut Findings) {
    let declared = raw.tree.as_deref().and_then(|text| paths::tree(text).ok());
    let tree = declared.and_then(|declared| findings.take("tree", Tree::open(&declared, config)));

    let mut files = vec![
        ("broker.api_key_file".to_owned(), &config.broker.api_key_file, Kind::Secret),
        ("manager.credential_file".to_owned(), &config.manager.credential_file, Kind::Secret),
        ("manager.prompt_file".to_owned(), &config.manager.prompt_file, Kind::Plain),
        ("manager.image_tar".to_owned(), &config.manager.agent.image_tar, Kind::Plain),
    ];
    for (index, worker) in config.workers.iter().enumerate() {
        if worker.agent.image_tar != config.manager.agent.image_tar {
            files.push((format!("workers.{index}.image_tar"), &worker.agent.image_tar, Kind::Plain));
        }
    }
    for (key, path, kind) in files {
        let Some(path) = path else { continue };
        if let Some(tree) = &tree {
            findings.take(&key, tree.keep_out(path, &config.root));
        }
        findings.take(&key, check_file(path, kind, &config.root));
    }

    let Some(tree) = tree else { return };
    for (index, tool) in config.broker.tools.iter().enumerate() {
        for path in code_of(&tool.command, &config.root) {
            findings.take(&format!("broker.tools.{index}.command"), tree.keep_out(&path, &config.root));
        }
    }
    let read_only = config
        .manager
        .read_only
        .iter()
        .enumerate()
        .map(|(index, dir)| (format!("manager.read_only.{index}"), dir));
    let workers = config
        .workers
        .iter()
        .enumerate()
        .map(|(index, worker)| (format!("workers.{index}.dir"), &worker.dir));
    tree.check_mounts(read_only.chain(workers), findings);
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Secret,
}

/// Device and inode: the same under any spelling, also on a disk that folds letter case or accents.
type Identity = (u64, u64);

struct Tree<'a> {
    path: &'a Path,
    identity: Identity,
}

impl<'a> Tree<'a> {
    fn open(declared: &Path, config: &'a Config) -> Result<Self, String> {
        let name = declared.display();
        let found = fs::metadata(&config.tree).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                format!("`{name}` does not exist; create the directory, or correct its name")
            }
            _ => format!("`{name}` cannot be opened: {error}; make it a directory that you can read"),
        })?;
        let tree = Self { path: &config.tree, identity: identity(&found) };
        let state = real_path(&config.state_dir());
        let fault = if !found.is_dir() {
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
            .any(|dir| tree.holds(dir))
        {
            "is reached through a symbolic link inside itself, which an agent could redirect".to_owned()
        } else {
            return Ok(tree);
        };
        Err(format!("`{name}` {fault}; use a plain subdirectory that holds only the agents' files"))
    }

    fn holds(&self, real: &Path) -> bool {
        real.ancestors()
            .any(|dir| fs::symlink_metadata(dir).is_ok_and(|found| identity(&found) == self.identity))
    }

    /// Whether `path` ends in the tree, or uses a link or directory there to get anywhere else.
    fn is_on_the_way_to(&self, path: &Path) -> bool {
        route(path).iter().filter_map(|step| step.parent()).any(|dir| self.holds(dir))
            || self.holds(&real_path(path))
    }

    fn keep_out(&self, path: &Path, root: &Path) -> Result<(), String> {
        if !self.is_on_the_way_to(path) {
            return Ok(());
        }
        let place = if self.holds(&real_path(path)) { "lies inside" } else { "is reached through" };
        Err(format!(
            "`{}` {place} the tree, which agents can read and rewrite; move it out",
            shown(path, root)
        ))
    }

    /// A directory may be absent, but no part of it may be a link: an agent could have planted that.
    fn check_mounts<'d>(&self, dirs: impl Iterator<Item = (String, &'d PathBuf)>, findings: &mut Findings) {
        let mut earlier: Vec<(&Path, Identity, Vec<Identity>)> = Vec::new();
        for (key, dir) in dirs {
            let Some(chain) = findings.take(&key, self.descend(dir)) else { continue };
            let Some(&own) = chain.last().filter(|_| chain.len() == dir.iter().count()) else { continue };
            if let Some((other, ..)) =
                earlier.iter().find(|(_, last, all)| chain.contains(last) || all.contains(&own))
            {
                let (dir, other) = (dir.display(), other.display());
                findings.refuse(&key, format_args!("`{dir}` overlaps `{other}` on this disk; rename one"));
            }
            earlier.push((dir, own, chain));
        }
    }

    /// The directories that exist on the way down to `dir`.
    fn descend(&self, dir: &Path) -> Result<Vec<Identity>, String> {
        let mut chain = Vec::new();
        let mut reached = PathBuf::new();
        for part in dir {
            reached.push(part);
            let fault = match fs::symlink_metadata(self.path.join(&reached)) {
                Ok(found) if found.is_dir() => {
                    chain.push(identity(&found));
                    continue;
                }
                Ok(found) if found.is_symlink() => {
                    "is a symbolic link, which could lead to another agent's files".into()
                }
                Ok(_) => "is not a directory".to_owned(),
                Err(error) if error.kind() == ErrorKind::NotFound => break,
                Err(error) => format!("cannot be opened: {error}"),
            };
            return Err(format!("`{}` in the tree {fault}; make it a plain directory", reached.display()));
        }
        Ok(chain)
    }
}

fn check_file(path: &Path, kind: Kind, root: &Path) -> Result<(), String> {
    let name = shown(path, root);
    let unreadable = |error: io::Error| match error.kind() {
        ErrorKind::NotFound => format!("`{name}` does not exist; create the file, or correct its path"),
        _ => format!("`{name}` cannot be read: {error}; check its path and permissions"),
    };
    let found = fs::metadata(path).map_err(unreadable)?;
    if !found.is_file() {
        return Err(format!("`{name}` is not a regular file; name one"));
    }
    fs::File::open(path).map_err(unreadable)?;
    let mode = found.mode() & 0o777;
    if kind == Kind::Plain {
        Ok(())
    } else if mode & 0o077 != 0 {
        let argument = crate::text::shell_word(&name);
        Err(format!("`{name}` is open to other users (mode {mode:04o}); run `chmod 600 {argument}`"))
    } else if found.nlink() > 1 {
        Err(format!("`{name}` has another hard link, which could be in the tree; replace it with a copy"))
    } else if found.len() > MAX_SECRET_BYTES {
        Err(format!("`{name}` is over 64 KiB; name a file that holds only the secret"))
    } else if fs::read(path).map_err(unreadable)?.trim_ascii().is_empty() {
        Err(format!("`{name}` is empty; put the secret in it"))
    } else {
        Ok(())
    }
}

/// The paths that a command runs as code, as far as its words tell. Its data may well be in the tree.
fn code_of(command: &[String], root: &Path) -> Vec<PathBuf> {
    let Some((program, arguments)) = command.split_first() else { return Vec::new() };
    let mut code = vec![PathBuf::from(program)];
    if !program.contains('/') {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let found = std::env::split_paths(&search)
            .map(|dir| root.join(dir).join(program))
            .find(|path| path.is_file());
        code = found.into_iter().collect();
    }
    let mut launching = is_launcher(program);
    for argument in arguments {
        // An argument may be a path with spaces, a line of shell, or a flag with its value.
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
                code.extend(paths::on_host(&word.trim_start_matches("-m").replace('.', "/"), root));
            }
        }
        let modifier =
            argument.starts_with(|c: char| c == '-' || c.is_ascii_digit()) || argument.contains('=');
        launching &= modifier || argument == "run" || is_launcher(argument);
    }
    code
}

fn is_launcher(program: &str) -> bool {
    let name = program.rsplit('/').next().unwrap_or(program);
    LAUNCHERS.contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
}

/// Each directory entry that opening the absolute `path` would look up, in order, under its real parent.
fn route(path: &Path) -> Vec<PathBuf> {
    follow(path).0
}

/// As [`Path::canonicalize`], but the end of the path need not exist.
fn real_path(path: &Path) -> PathBuf {
    follow(path).1
}

fn follow(path: &Path) -> (Vec<PathBuf>, PathBuf) {
    let (mut steps, mut here, mut links) = (Vec::new(), PathBuf::new(), 0);
    let mut ahead = path.to_owned();
    loop {
        let mut parts = ahead.components();
        let Some(part) = parts.next() else { return (steps, here) };
        let mut rest = parts.as_path().to_owned();
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = here.pop(),
            Component::RootDir | Component::Prefix(_) => here.push(part),
            Component::Normal(name) => {
                here.push(name);
                steps.push(here.clone());
                if let Some(target) = fs::read_link(&here).ok().filter(|_| links < MAX_LINKS) {
                    links += 1;
                    here.pop();
                    rest = target.join(rest);
                }
            }
        }
        ahead = rest;
    }
}

fn identity(found: &Metadata) -> Identity {
    (found.dev(), found.ino())
}
