//! What the kernel mounted, against what the host meant.
//!
//! The runtime follows links in a mount's source, and an agent can plant one after any check. A mount
//! that exists cannot be redirected, so this is checked in the container, before any of the agent's code runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::protocol::agents::Mount;

struct Mounted<'a> {
    device: &'a str,
    root: PathBuf,
    read_only: bool,
}

/// `guest` and `own` are lines of the guest's and the container's `mountinfo`.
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

/// Other escapes stay, and so match nothing: a config's paths have no backslash or control character.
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
