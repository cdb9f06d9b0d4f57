//! Sends the host's commits and files to the guest, for the first copy and for `lever push`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::record::{Exchanged, LeftOut, Record, State};
use super::{PrivateCopy, Repository};
use crate::protocol::copy::{CopyRequest, Import, Imported, Incoming};
use crate::util::git::{self, Git, ObjectId};

/// What the guest did with one repository.
pub struct Sent {
    pub path: String,
    pub result: Imported,
}

impl PrivateCopy<'_> {
    /// With `is_first`, the guest replaces whatever it has.
    pub fn send(&self, is_first: bool) -> Result<Vec<Sent>> {
        let mut record = if is_first {
            Record::default()
        } else {
            Record::read(self.config)?
        };
        // What an earlier push sent stays in the guest's history.
        record.left_out = LeftOut {
            in_history: record.left_out.in_history,
            ..LeftOut::default()
        };
        let (mut repositories, mut packs) = (Vec::new(), Vec::new());
        for repository in &self.repositories {
            let earlier = record.of(&repository.location.path).clone();
            let (incoming, pack) = self
                .prepare(repository, &earlier, &mut record.left_out)
                .with_context(|| format!("cannot copy {}", repository.dir.display()))?;
            let exchanged = record.of(&repository.location.path);
            exchanged.offered = Some(State {
                head: incoming.head.clone(),
                tree: incoming.tree.clone(),
            });
            // If this push fails, the next one assumes nothing about what the guest has.
            exchanged.tips.clear();
            repositories.push(incoming);
            packs.push(pack);
        }
        record.save(self.config)?;

        let tips = Vec::from_iter(
            repositories
                .iter()
                .map(|own| (tips_of(own), own.branch.clone())),
        );
        let request = CopyRequest::Import(Import {
            is_first,
            hide: self.config.hide.clone(),
            repositories,
        });
        let (results, _) = self.exchange::<Imported>(&request, packs)?;
        let mut sent = Vec::new();
        for ((repository, result), (tips, branch)) in
            self.repositories.iter().zip(results).zip(tips)
        {
            let path = repository.location.path.clone();
            let exchanged = record.of(&path);
            let offered = exchanged.offered.take();
            if !matches!(result, Imported::Refused(_)) {
                exchanged.sent = offered;
                exchanged.sent_branch = branch;
                exchanged.tips = tips;
            }
            sent.push(Sent { path, result });
        }
        record.save(self.config)?;
        Ok(sent)
    }

    /// Writes nothing in the repository.
    fn prepare(
        &self,
        repository: &Repository,
        earlier: &Exchanged,
        left_out: &mut LeftOut,
    ) -> Result<(Incoming, File)> {
        let scratch = self.scratch_dir()?;
        let git = repository
            .git
            .with_scratch_objects(&scratch.join("objects"), &repository.objects)?
            .with_scratch_index(&repository.index, &scratch.join("index"))?;
        let is_hidden = |path: &Path| self.hide.matches(&repository.in_tree(path), false);
        let head = git.resolve("HEAD")?;
        let snapshot = git.snapshot(&is_hidden)?;
        let merged_pull = match (&earlier.pulled, &head) {
            (Some((_, pull)), Some(head)) if repository.keeps(pull, None)? => {
                git.is_ancestor(pull, head)?.then(|| pull.clone())
            }
            _ => None,
        };
        let branch = git.find(&["symbolic-ref", "--quiet", "HEAD"])?;
        let incoming = Incoming {
            location: repository.location.clone(),
            has_switched: branch != earlier.sent_branch,
            branch,
            refs: repository.shared_refs(&self.branch())?,
            remotes: repository.remotes()?,
            shallow: repository.shallow_commits(),
            tree: snapshot.tree,
            head,
            merged_pull,
        };

        let mut tips = tips_of(&incoming);
        tips.push(git.commit(&incoming.tree, &incoming.head, "files")?);
        let range = git::range(&tips, &git.existing(&earlier.tips)?);
        let mut pack = tempfile::tempfile_in(&scratch)?;
        git.pack(&range, &mut pack).context(
            "git lacks some of the history; in a partial clone, fetch the missing objects first",
        )?;

        let shown = |path: &PathBuf| repository.in_tree(path).to_string_lossy().into_owned();
        left_out.hidden.extend(snapshot.hidden.iter().map(shown));
        left_out.in_history.extend(
            named_objects(&git, &range, &scratch, &is_hidden)?
                .iter()
                .map(shown),
        );
        let is_submodule = |path: &String| {
            self.repositories
                .iter()
                .any(|own| own.location.path == *path)
        };
        let nested = snapshot
            .nested
            .iter()
            .filter(|path| repository.dir.join(path).join(".git").exists());
        left_out
            .nested
            .extend(nested.map(shown).filter(|path| !is_submodule(path)));
        let ignored = [
            "ls-files",
            "-z",
            "--others",
            "--ignored",
            "--exclude-standard",
            "--directory",
        ];
        for name in git::records(&git.bytes(&ignored, "")?) {
            let path = git::path(name).to_owned();
            let list = if self
                .hide
                .matches(&repository.in_tree(&path), name.ends_with(b"/"))
            {
                &mut left_out.hidden
            } else {
                &mut left_out.ignored
            };
            list.push(shown(&path));
        }
        Ok((incoming, pack))
    }
}

fn tips_of(incoming: &Incoming) -> Vec<ObjectId> {
    let refs = incoming.refs.iter().map(|(_, id)| id);
    Vec::from_iter(BTreeSet::from_iter(refs.chain(&incoming.head).cloned()))
}

/// The matching paths of the files in `range`. Git lists a file's content once, under one of the
/// paths that it has had.
fn named_objects(
    git: &Git,
    range: &str,
    scratch: &Path,
    matches: &dyn Fn(&Path) -> bool,
) -> Result<BTreeSet<PathBuf>> {
    let mut listing = tempfile::tempfile_in(scratch)?;
    let list = git
        .command(&["rev-list", "--objects", "--stdin"])
        .input(range);
    list.run_into(&mut listing, u64::MAX, git::LIMIT)?;
    listing.rewind()?;
    let mut found = BTreeSet::new();
    for line in BufReader::new(listing).split(b'\n') {
        let line = line?;
        let name = line.splitn(2, |&byte| byte == b' ').nth(1);
        let path = name.filter(|name| !name.is_empty()).map(git::path);
        found.extend(path.filter(|path| matches(path)).map(Path::to_owned));
    }
    let dirs = BTreeSet::from_iter(
        found
            .iter()
            .filter_map(|path| Some(path.parent()?.to_owned())),
    );
    Ok(&found - &dirs)
}
