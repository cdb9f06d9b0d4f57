//! The messages that move work between the host's repository and the guest's private copy.
//!
//! A message is one line of JSON, followed by one git pack for each repository. Guest root can
//! forge a reply, so the host verifies every object in it.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::control::GuestText;
use crate::util::git::ObjectId;
use crate::util::text;

/// The guest's directory for the copy, which is bound to `/lever`.
pub const GUEST_DIR: &str = "/var/lib/lever/copy-v1";
/// Exists once the first copy is complete.
pub const COPIED_MARKER: &str = "/var/lib/lever/copy-v1/copied";
/// The remote under which the guest has the host's branches.
pub const HOST_REMOTE: &str = "host";

const MAX_HEADER_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
pub enum CopyRequest {
    /// The reply is a list of [`Work`].
    Export(Vec<Wanted>),
    /// The reply is a list of [`Imported`].
    Import(Import),
}

/// The tree's own repository, or one of its submodules.
#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    /// Relative to the tree. Empty for the tree's own repository.
    pub path: String,
    /// `sha1` or `sha256`.
    pub object_format: String,
}

#[derive(Serialize, Deserialize)]
pub struct Wanted {
    pub location: Location,
    /// Commits that the host has.
    pub known: Vec<ObjectId>,
}

/// The state of one repository in the guest.
#[derive(Serialize, Deserialize)]
pub struct Work {
    /// `None` before the first commit.
    pub head: Option<ObjectId>,
    /// The files, with their uncommitted changes.
    pub tree: ObjectId,
    /// The files that the host last sent.
    pub base: Option<ObjectId>,
    /// Repositories in the working tree, whose files are not in `tree`.
    pub nested: Vec<GuestText>,
    /// The names of linked worktrees.
    pub worktrees: Vec<GuestText>,
    /// Branches, tags and the stash, if `head` lacks some of their commits.
    pub other_refs: Vec<(GuestText, ObjectId)>,
}

#[derive(Serialize, Deserialize)]
pub struct Import {
    /// No agent has run yet, so whatever an interrupted copy left may be replaced.
    pub is_first: bool,
    pub hide: Vec<String>,
    pub repositories: Vec<Incoming>,
}

/// The state of one repository on the host.
#[derive(Serialize, Deserialize)]
pub struct Incoming {
    pub location: Location,
    pub head: Option<ObjectId>,
    /// The ref that `HEAD` names, unless it is detached.
    pub branch: Option<String>,
    /// Whether the host was on another branch at the last push.
    pub has_switched: bool,
    /// The files, with their uncommitted changes.
    pub tree: ObjectId,
    pub refs: Vec<(String, ObjectId)>,
    /// Each remote's name, and its URL without credentials.
    pub remotes: Vec<(String, String)>,
    /// The commits at which a shallow clone's history ends.
    pub shallow: Vec<ObjectId>,
    /// The commit that the last pull made, if the host has merged it.
    pub merged_pull: Option<ObjectId>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Imported {
    Unchanged,
    Updated,
    /// The host's work would overwrite the agent's, for this reason. Only remote-tracking branches
    /// and tags were updated.
    Refused(GuestText),
}

#[derive(Serialize, Deserialize)]
struct Header<T> {
    body: T,
    pack_sizes: Vec<u64>,
}

pub fn write_message(to: &mut dyn Write, body: &impl Serialize, packs: Vec<File>) -> Result<()> {
    let sizes = packs.iter().map(|pack| Ok(pack.metadata()?.len()));
    let pack_sizes = sizes.collect::<io::Result<_>>()?;
    to.write_all((serde_json::to_string(&Header { body, pack_sizes })? + "\n").as_bytes())?;
    for mut pack in packs {
        pack.rewind()?;
        io::copy(&mut pack, to)?;
    }
    Ok(to.flush()?)
}

/// Saves each pack as an unnamed file in `dir`. A message that was cut short is an error.
pub fn read_message<T: DeserializeOwned>(
    from: &mut dyn BufRead,
    dir: &Path,
) -> Result<(T, Vec<File>)> {
    let mut line = String::new();
    from.take(MAX_HEADER_BYTES).read_line(&mut line)?;
    let header: Header<T> = serde_json::from_str(&line)
        .map_err(|error| anyhow!(text::clip(&error.to_string(), 200)))
        .context("cannot read the message")?;
    let mut packs = Vec::new();
    for size in header.pack_sizes {
        let mut pack = tempfile::tempfile_in(dir)?;
        let received = io::copy(&mut from.take(size), &mut pack)?;
        ensure!(received == size, "the message was cut short");
        pack.rewind()?;
        packs.push(pack);
    }
    Ok((header.body, packs))
}
