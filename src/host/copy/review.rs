//! Finds the changes that could harm the host once they are checked out.

use std::path::{Component, Path};

use anyhow::Result;

use super::{Fetched, PrivateCopy};
use crate::util::git::{self, GITLINK, SYMLINK};
use crate::util::path_patterns::PathPatterns;
use crate::util::text;

/// Files that a program on the host runs or obeys, often without being asked to.
const RUN_LATER: [(&str, &str); 7] = [
    (
        "a shell runs it",
        ".envrc .bashrc .bash_profile .zshrc .zshenv .profile .mise.toml mise.toml",
    ),
    (
        "an editor runs it",
        ".vscode/ *.code-workspace .idea/ .run/ .zed/ .devcontainer/ .devcontainer.json .exrc .nvim.lua .dir-locals.el",
    ),
    (
        "an agent obeys it",
        ".claude/ .codex/ .cursor/ .gemini/ .mcp.json .cursorrules CLAUDE.md CLAUDE.local.md AGENTS.md GEMINI.md \
         lever.yaml .lever-state .lever-state/",
    ),
    (
        "CI runs it",
        "**/.github/workflows/ **/.github/actions/ .gitlab-ci.yml .circleci/ .buildkite/ .ci/ .travis.yml \
         Jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml",
    ),
    (
        "git runs or obeys it",
        ".husky/ .githooks/ .pre-commit-config.yaml lefthook.yml .lefthook.yml .gitattributes .gitmodules .lfsconfig",
    ),
    (
        "git may take its directory for a repository",
        "HEAD commondir",
    ),
    (
        "an install or a build runs it",
        "package.json .npmrc .yarnrc* .yarn/ .pnpmfile.cjs binding.gyp setup.py pyproject.toml conftest.py *.pth \
         build.rs .cargo/ rust-toolchain* Makefile GNUmakefile justfile CMakeLists.txt configure Gemfile Rakefile \
         gradlew mvnw *.gradle *.gradle.kts composer.json flake.nix shell.nix install.sh setup.sh",
    ),
];

impl PrivateCopy<'_> {
    /// Returns a line for each change to read before merging. The lines are safe to print.
    pub fn review(&self, fetched: &Fetched) -> Result<Vec<String>> {
        let (git, repository) = (&fetched.git, fetched.repository);
        let mut changes = git.changes(&fetched.base, &fetched.state.tree)?;
        changes.retain(|change| !change.is_deleted);

        let links = changes.iter().filter(|change| change.mode == SYMLINK);
        let ids = String::from_iter(links.map(|link| format!("{}\n", link.object)));
        let targets = git.bytes(&["cat-file", "--batch=%(objectsize)"], ids)?;
        let mut targets = &targets[..];
        let run_later = run_later();
        let mut lines = Vec::new();
        for change in changes {
            let path = repository.in_tree(&change.path);
            let target = (change.mode == SYMLINK).then(|| next_object(&mut targets));
            let why = if let Some(target) = target.filter(|target| leaves_tree(&path, target)) {
                Some(format!(
                    "a symlink out of the tree, to {}",
                    text::clip(&target.to_string_lossy(), 200)
                ))
            } else if change.mode == GITLINK {
                Some("a submodule, whose commit has changed".to_owned())
            } else if change.is_added && is_occupied(&repository.dir, &change.path) {
                // Git replaces an ignored file without asking.
                Some("a checkout or merge may replace your own file of this name".to_owned())
            } else {
                // A symlink can stand for a directory, such as `.vscode`.
                let matches = |patterns: &PathPatterns| patterns.matches(&path, target.is_some());
                let found = run_later.iter().find(|(_, patterns)| matches(patterns));
                let hidden = || matches(&self.hide).then_some("it matches `hide`");
                found
                    .map(|(why, _)| *why)
                    .or_else(hidden)
                    .map(str::to_owned)
            };
            lines.extend(why.map(|why| text::one_line(&format!("{}: {why}", path.display()))));
        }
        Ok(lines)
    }
}

fn run_later() -> [(&'static str, PathPatterns); 7] {
    RUN_LATER.map(|(why, patterns)| {
        let patterns = PathPatterns::new(&Vec::from_iter(patterns.split(' ')));
        (why, patterns.expect("the patterns are valid"))
    })
}

/// Takes one object from the output of `git cat-file`: its size on a line, and then its content.
fn next_object<'a>(output: &mut &'a [u8]) -> &'a Path {
    let mut parts = output.splitn(2, |&byte| byte == b'\n');
    let size = parts
        .next()
        .and_then(|size| str::from_utf8(size).ok()?.parse().ok());
    let rest = parts.next().unwrap_or_default();
    let (content, rest) = rest.split_at(size.unwrap_or(0).min(rest.len()));
    *output = rest.get(1..).unwrap_or_default();
    git::path(content)
}

/// Whether the host has something at `path`, or a file where `path` needs a directory.
fn is_occupied(dir: &Path, path: &Path) -> bool {
    path.ancestors().any(|part| {
        let found = dir.join(part).symlink_metadata();
        found.is_ok_and(|found| part == path || !found.is_dir())
    })
}

/// A `..` after a name also counts, because that name may be another symlink. So does a way into
/// `.git`.
fn leaves_tree(link: &Path, target: &Path) -> bool {
    let mut depth = link.components().count() - 1;
    let mut has_descended = false;
    target.components().any(|part| match part {
        Component::CurDir => false,
        Component::Normal(name) => {
            has_descended = true;
            name.eq_ignore_ascii_case(".git")
        }
        Component::ParentDir if depth > 0 && !has_descended => {
            depth -= 1;
            false
        }
        _ => true,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symlink_is_flagged_unless_it_plainly_stays_in_the_tree() {
        let leaves = |link: &str, target: &str| leaves_tree(link.as_ref(), target.as_ref());
        for (link, target) in [
            ("a", "b"),
            ("a/b", "../c/d"),
            ("a/b/c", "./../../d"),
            ("a", "."),
        ] {
            assert!(!leaves(link, target), "{link} -> {target}");
        }
        for (link, target) in [
            ("a", "/etc"),
            ("a", ".."),
            ("a/b", "../../c"),
            ("a/b", "c/.."),
            ("a", ".GIT/hooks"),
        ] {
            assert!(leaves(link, target), "{link} -> {target}");
        }
    }

    #[test]
    fn files_that_run_later_are_found_at_any_depth_and_in_any_case() {
        let runs = |path: &str| {
            run_later()
                .iter()
                .any(|(_, patterns)| patterns.matches(path.as_ref(), false))
        };
        for path in [
            ".envrc",
            "a/.VSCode/tasks.json",
            ".github/workflows/a.yml",
            "a/package.json",
            "x/commondir",
        ] {
            assert!(runs(path), "{path}");
        }
        assert!(!runs("src/main.rs") && !runs(".github/CODEOWNERS"));
    }
}
