//! Checks that the container's mounts are the directories that the host asked for.
//!
//! podman follows symlinks in a mount's source, and an agent can add a symlink after any earlier
//! check. An existing mount cannot be redirected, so this check runs inside the container, before
//! any of the agent's code.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::protocol::agents::Mount;

struct Mounted<'a> {
    device: &'a str,
    root: PathBuf,
    read_only: bool,
}

/// Fails unless each mount in `wanted` is in place. `guest` is text from the guest's `mountinfo`,
/// and `own` is the container's.
pub fn check(wanted: &[Mount], guest: &str, own: &str) -> Result<()> {
    let tree = topmost(guest, "/lever").context("the tree is not mounted in the guest")?;
    for Mount { dir, at, read_only } in wanted {
        let is_expected = |found: Mounted| {
            found.device == tree.device
                && found.root == tree.root.join(dir)
                && (found.read_only || !read_only)
        };
        ensure!(
            topmost(own, at).is_some_and(is_expected),
            "what is mounted at {at} is not /lever/{dir}; make that a plain directory, and start again"
        );
    }
    Ok(())
}

fn topmost<'a>(mountinfo: &'a str, at: &str) -> Option<Mounted<'a>> {
    mountinfo
        .lines()
        .rev()
        .find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, _, device, root, point, options, ..] if unescaped(point) == Path::new(at) => {
                Some(Mounted {
                    device,
                    root: unescaped(root),
                    read_only: options.starts_with("ro"),
                })
            }
            _ => None,
        })
}

/// Decodes a path from `mountinfo`. Other escapes stay encoded, and a deleted directory gets a
/// backslash, so neither can match: a config's paths contain no backslash or control character.
fn unescaped(path: &str) -> PathBuf {
    path.replace("\\040", " ")
        .replace("\\043", "#")
        .replace("//deleted", "\\deleted")
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_expected_directory_of_the_tree_passes() {
        let passes = |own: &str| {
            let wanted = [Mount {
                dir: "a b".into(),
                at: "/workspace".into(),
                read_only: true,
            }];
            check(&wanted, "1 0 0:40 /share /lever rw - 9p lever rw", own).is_ok()
        };
        let right = "7 5 0:40 /share/a\\040b /workspace ro,nosuid - 9p lever rw";
        assert!(passes(right));
        for (from, to) in [
            ("0:40", "254:0"),
            ("/a\\040b", ""),
            ("040b", "040b//deleted"),
            (" ro,", " rw,"),
        ] {
            let wrong = right.replace(from, to);
            assert!(
                !passes(&wrong) && !passes(&format!("{right}\n{wrong}")),
                "{wrong}"
            );
        }
        assert!(!passes(""));
    }
}
