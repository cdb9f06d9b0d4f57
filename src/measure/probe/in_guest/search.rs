//! Finds the files that match a glob pattern and that this process can read. It reads none of them.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use globset::{Glob, GlobMatcher};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access, geteuid};

use crate::measure::probe::shared::Search;

const TIME_LIMIT: Duration = Duration::from_secs(300);
const MAX_READABLE: usize = 5;
/// `**` does not enter these directories, which hold no stored files.
const KERNEL_DIRS: [&str; 2] = ["/proc", "/sys"];

/// The part of a pattern between two slashes.
enum Part {
    Name(String),
    Wildcard(GlobMatcher),
    AnyDepth,
}

struct Walk {
    parts: Vec<Part>,
    /// Paths to visit, each with the number of parts that it has matched.
    pending: Vec<(PathBuf, usize)>,
    /// Directories without symlinks in their paths, so that a cycle of symlinks ends.
    listed: HashSet<(PathBuf, usize)>,
    found: Search,
}

pub fn find_readable(patterns: &[String]) -> Result<Vec<Search>> {
    let deadline = Instant::now() + TIME_LIMIT;
    patterns
        .iter()
        .map(|pattern| search(pattern, deadline))
        .collect()
}

fn search(pattern: &str, deadline: Instant) -> Result<Search> {
    let mut walk = Walk {
        parts: parse(pattern)?,
        pending: vec![("/".into(), 0)],
        listed: HashSet::new(),
        found: Search::default(),
    };
    while let Some((path, matched)) = walk.pending.pop() {
        if walk.found.readable.len() >= MAX_READABLE {
            break;
        }
        if Instant::now() >= deadline {
            walk.found.gap = Some("the search ran out of time; narrow the pattern".to_owned());
            break;
        }
        match walk.visit(&path, matched) {
            Err(error) if !is_absent(&error) => {
                walk.found.gap = Some(format!("{}: {error}", path.display()));
            }
            _ => {}
        }
    }
    Ok(walk.found)
}

fn parse(pattern: &str) -> Result<Vec<Part>> {
    let mut names = Vec::from_iter(pattern.split('/').filter(|name| !name.is_empty()));
    if names.last() == Some(&"**") {
        names.push("*");
    }
    let part = |name: &str| {
        Ok(match name {
            "**" => Part::AnyDepth,
            _ if name.contains(['*', '?', '[', '{', '\\']) => {
                Part::Wildcard(Glob::new(name)?.compile_matcher())
            }
            _ => Part::Name(name.to_owned()),
        })
    };
    names.into_iter().map(part).collect()
}

impl Walk {
    fn visit(&mut self, path: &Path, matched: usize) -> io::Result<()> {
        let wildcard = match self.parts.get(matched) {
            None => return self.record(path),
            // A name is looked up and not listed, because a directory may allow only that.
            Some(Part::Name(name)) => {
                self.pending.push((path.join(name), matched + 1));
                return Ok(());
            }
            Some(Part::Wildcard(wildcard)) => {
                // A file's name may look like a pattern, as `[tenant]` does.
                let literal = wildcard.glob().glob();
                if !wildcard.is_match(literal) {
                    self.pending.push((path.join(literal), matched + 1));
                }
                Some(wildcard)
            }
            Some(Part::AnyDepth) => None,
        };
        let dir = path.canonicalize()?;
        let is_left_out = wildcard.is_none() && KERNEL_DIRS.iter().any(|top| dir == Path::new(top));
        if is_left_out || !self.listed.insert((dir.clone(), matched)) {
            return Ok(());
        }
        if wildcard.is_none() {
            self.pending.push((dir.clone(), matched + 1));
        }
        let entries = dir.read_dir()?;
        self.found.directories += 1;
        for entry in entries {
            let entry = entry?;
            let may_be_dir = || !entry.file_type().is_ok_and(|kind| kind.is_file());
            match wildcard {
                Some(wildcard) if !wildcard.is_match(entry.file_name()) => {}
                Some(_) => self.pending.push((entry.path(), matched + 1)),
                None if may_be_dir() => self.pending.push((entry.path(), matched)),
                None => {}
            }
        }
        Ok(())
    }

    fn record(&mut self, path: &Path) -> io::Result<()> {
        let metadata = fs::metadata(path)?;
        let shown = path.display();
        match try_to_open(path, &metadata) {
            Ok(()) => self.found.readable.push(shown.to_string()),
            Err(error) if error.kind() != ErrorKind::PermissionDenied => return Err(error),
            Err(_) if can_chmod(path, &metadata)? => {
                self.found.readable.push(format!("{shown} (after a chmod)"));
            }
            Err(_) => self.found.denied += 1,
        }
        Ok(())
    }
}

/// A FIFO or a device is not opened, because that could disturb the program that uses it.
fn try_to_open(path: &Path, metadata: &Metadata) -> io::Result<()> {
    if !metadata.is_file() && !metadata.is_dir() {
        return Ok(access(path, AccessFlags::R_OK)?);
    }
    let mut options = fs::File::options();
    options
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    options.open(path).map(drop)
}

/// A mode of 000 does not protect a file from its owner, and agents own the tree's files.
fn can_chmod(path: &Path, metadata: &Metadata) -> io::Result<bool> {
    let is_read_only = statvfs(path)?.flags().contains(FsFlags::ST_RDONLY);
    Ok(metadata.uid() == geteuid().as_raw() && !is_read_only)
}

fn is_absent(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)
    )
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_search_finds_hidden_nested_linked_and_locked_files() {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        for file in [
            "tree/.env",
            "tree/a/b/.env.prod",
            "outside/key.pem",
            "tree/Locked",
            "tree/[tenant]/key",
        ] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "secret").unwrap();
        }
        fs::set_permissions(root.join("tree/Locked"), fs::Permissions::from_mode(0o0)).unwrap();
        for (link, to) in [
            ("out", "../outside"),
            ("cycle", "."),
            ("self", "self"),
            ("gone", "no"),
        ] {
            symlink(to, root.join("tree").join(link)).unwrap();
        }
        nix::unistd::mkfifo(&root.join("tree/pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();

        for (pattern, count) in [
            (".env", 1),
            ("**/.env", 1),
            ("**/.env*", 2),
            ("**/*.{pem,key}", 1),
            ("*/b/.env.prod", 1),
            ("a/**", 2),
            ("Locked", 1),
            ("[tenant]/key", 1),
            ("pipe", 1),
            ("gone", 0),
            (".env/x", 0),
            ("**/absent", 0),
        ] {
            let pattern = format!("{}/tree/{pattern}", root.display());
            let found = search(&pattern, Instant::now() + TIME_LIMIT).unwrap();
            assert_eq!(
                (found.readable.len(), &found.gap),
                (count, &None),
                "{pattern}"
            );
            assert!(!format!("{found:?}").contains("secret"));
        }
    }

    #[test]
    fn a_search_that_could_not_finish_says_so() {
        assert!(search("/**/x", Instant::now()).unwrap().gap.is_some());
        let too_long = format!("/{}", "x".repeat(5000));
        assert!(
            search(&too_long, Instant::now() + TIME_LIMIT)
                .unwrap()
                .gap
                .is_some()
        );
    }
}
