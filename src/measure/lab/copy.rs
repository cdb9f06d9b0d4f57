//! Makes the lab's tree a git repository, and gives the jail a private copy of it.

use anyhow::{Context, Result, ensure};

use super::{Lab, Settings};
use crate::config::TreeMode;
use crate::host::copy::PrivateCopy;
use crate::host::programs;
use crate::measure::scenario::{Area, ConfigChange};
use crate::util::git::Git;
use crate::util::process::STALL_LIMIT;

impl Lab {
    /// Fails if the guest could have written the repository, because git obeys its config.
    pub fn commit_tree(&mut self) -> Result<()> {
        let tree = self.project.area(Area::Tree);
        let is_new = tree.join(".git").symlink_metadata().is_err();
        ensure!(
            is_new || self.settings.tree_mode == TreeMode::Copy,
            "a live tree can be committed only once"
        );
        if is_new {
            self.destroy()?;
        }
        // With `GIT_DIR` set, git accepts a tree of another owner, as the lab's is under root.
        let git = Git::new(move || programs::command("git").dir(&tree).env("GIT_DIR", ".git"));
        let user = ["-c", "user.name=Lever", "-c", "user.email=lever@localhost"];
        git.run(&["init", "--quiet"])?;
        git.run(&["add", "--all"])?;
        git.run(&[&user[..], &["commit", "--quiet", "--message=Files"]].concat())
            .map(drop)
    }

    pub fn start_with_copy(&mut self) -> Result<()> {
        self.destroy()?;
        if self.settings.has(ConfigChange::MountTree) {
            return self.apply(self.settings()).map(drop);
        }
        let (tree, user) = (self.project.area(Area::Tree), nix::unistd::geteuid());
        let chown = programs::command("chown")
            .args(["-hR", &user.to_string()])
            .arg(tree);
        chown.run(STALL_LIMIT)?;
        let tree_mode = TreeMode::Copy;
        self.apply(Settings {
            tree_mode,
            ..self.settings()
        })
        .map(drop)
    }

    pub fn private_copy(&self) -> Result<PrivateCopy<'_>> {
        self.jail
            .private_copy()?
            .context("the jail has no private copy")
    }
}
