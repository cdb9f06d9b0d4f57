//! Adds verified work to the user's repository, as one branch.

use std::io::Seek;

use anyhow::{Result, ensure};

use super::record::Record;
use super::{Fetched, PrivateCopy};
use crate::util::git::{self, ObjectId};

pub struct Pulled {
    /// The commits on the branch that the user's `HEAD` lacks.
    pub commits: usize,
    /// Whether the last of them holds uncommitted work.
    pub has_uncommitted: bool,
}

impl PrivateCopy<'_> {
    /// Returns `None` if there is nothing to bring. The working tree, the index and `HEAD` stay as
    /// they are.
    pub fn pull(&self, fetched: &Fetched) -> Result<Option<Pulled>> {
        let (repository, state) = (fetched.repository, &fetched.state);
        let name = format!("refs/heads/{}", self.branch());
        let mut record = Record::read(self.config)?;
        let exchanged = record.of(&repository.location.path);
        if !fetched.is_new {
            return Ok(None);
        }
        let committed = fetched.git.tree_of(state.head.as_ref())?;
        let commit = match state.head.as_ref().filter(|_| committed == state.tree) {
            Some(head) => head.clone(),
            None => {
                fetched
                    .git
                    .commit(&state.tree, &state.head, "Uncommitted work from the jail")?
            }
        };
        let old = repository.git.resolve(&name)?;
        let foreign = old
            .as_ref()
            .filter(|old| !exchanged.branch_tips.contains(old));
        self.require_replaceable(fetched, &name, foreign, &commit)?;

        exchanged
            .branch_tips
            .retain(|tip| Some(tip) == old.as_ref());
        exchanged.branch_tips.push(commit.clone());
        record.save(self.config)?;
        self.add_objects(fetched, &commit)?;
        let old = old.as_ref().map_or("", ObjectId::as_str);
        let update = [
            "update-ref",
            "--no-deref",
            "--create-reflog",
            "-m",
            "lever pull",
        ];
        repository
            .git
            .run(&[&update[..], &[&name, commit.as_str(), old]].concat())?;
        record.of(&repository.location.path).pulled = Some((state.clone(), commit.clone()));
        record.save(self.config)?;

        let range = git::range([&commit], &repository.git.resolve("HEAD")?);
        let commits = repository
            .git
            .bytes(&["rev-list", "--count", "--stdin"], range)?;
        Ok(Some(Pulled {
            commits: String::from_utf8(commits)?.trim().parse()?,
            has_uncommitted: Some(&commit) != state.head.as_ref(),
        }))
    }

    /// `foreign` is the branch's commit, if no pull put it there.
    fn require_replaceable(
        &self,
        fetched: &Fetched,
        name: &str,
        foreign: Option<&ObjectId>,
        new: &ObjectId,
    ) -> Result<()> {
        let (repository, branch) = (fetched.repository, self.branch());
        ensure!(
            repository.git.resolve("refs/heads/lever")?.is_none(),
            "git cannot have both the branches lever and {branch}; rename yours with `git branch -m lever NEW-NAME`"
        );
        ensure!(
            !repository.is_using(name)?,
            "{branch} is checked out, and a pull changes no working tree; switch to another branch"
        );
        let Some(old) = foreign else { return Ok(()) };
        ensure!(
            fetched.git.is_ancestor(old, new)? || repository.keeps(old, Some(name))?,
            "{branch} in {} has commits that the jail lacks; keep them with `git branch -m {branch} NEW-NAME`",
            repository.dir.display()
        );
        Ok(())
    }

    /// Copies only the objects that `commit` needs and the repository lacks.
    fn add_objects(&self, fetched: &Fetched, commit: &ObjectId) -> Result<()> {
        let git = &fetched.repository.git;
        let branches = git.refs(&["refs/heads"])?;
        let range = git::range([commit], branches.iter().map(|(_, id)| id));
        let mut pack = tempfile::tempfile_in(&self.scratch)?;
        fetched.git.pack(&range, &mut pack)?;
        pack.rewind()?;
        git.unpack(pack, &[])
    }
}
