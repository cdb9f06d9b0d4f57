//! Carries one request to `lever-agent copy` in the guest, and its reply back.

use std::fs::File;
use std::io::{BufReader, Seek};

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;

use super::PrivateCopy;
use crate::host::instance::Instance;
use crate::protocol::agents::WORKSPACE;
use crate::protocol::control::{AS_USER, TREE_MOUNT};
use crate::protocol::copy::{self, COPIED_MARKER, CopyRequest, GUEST_DIR};
use crate::util::git;
use crate::util::process::{Cmd, Error};
use crate::util::text::shell_words;

/// The most that the guest may send in one reply.
const MAX_REPLY_BYTES: u64 = 1 << 30;

pub trait Link {
    /// A command that reads `request` from stdin, and prints the reply.
    fn command(&self, request: &CopyRequest) -> Result<Cmd>;
}

impl Link for Instance {
    /// The container has the guest's own programs, the tree, and no network. The first copy needs
    /// no container, because no agent has touched the tree yet.
    fn command(&self, request: &CopyRequest) -> Result<Cmd> {
        let (access, then) = match request {
            CopyRequest::Export(_) => ("ro", String::new()),
            CopyRequest::Import(_) => (
                "rw",
                format!(" && sync -f {TREE_MOUNT} && : >{COPIED_MARKER} && sync {GUEST_DIR}"),
            ),
        };
        let helper = self.helper_path()?;
        let run = match request {
            CopyRequest::Import(import) if import.is_first => {
                format!("{AS_USER} {helper} copy {TREE_MOUNT}")
            }
            _ => format!(
                "{AS_USER} podman run --rm --interactive --network=none --log-driver=none \
                 --security-opt=no-new-privileges --volume=/usr:/usr:ro --volume={helper}:/lever-agent:ro \
                 --volume={TREE_MOUNT}:{WORKSPACE}:{access} --rootfs {GUEST_DIR}/root:O \
                 /lever-agent copy {WORKSPACE}"
            ),
        };
        // If Lever is killed, its request goes on in the guest. The next one must wait for it.
        let lock = "exec 9>/run/lever-copy.lock; flock 9";
        let run = shell_words(run.split(' '));
        self.root_shell(&format!("cd /; {lock}\n{run} 9>&-{then}"), false)
    }
}

impl PrivateCopy<'_> {
    pub(super) fn exchange<T: DeserializeOwned>(
        &self,
        request: &CopyRequest,
        packs: Vec<File>,
    ) -> Result<(Vec<T>, Vec<File>)> {
        let mut input = tempfile::tempfile_in(&self.scratch)?;
        copy::write_message(&mut input, request, packs)?;
        input.rewind()?;
        let mut reply = tempfile::tempfile_in(&self.scratch)?;
        let command = self.link.command(request)?.input_file(input);
        match command.run_into(&mut reply, MAX_REPLY_BYTES, git::LIMIT) {
            Err(Error::TooMuchOutput { .. }) => bail!(
                "the jail's work is over 1 GiB; delete its large files, or add them to .gitignore there"
            ),
            Err(Error::Failed { message, .. }) => bail!("the jail's git failed: {message}"),
            done => done?,
        }
        reply.rewind()?;
        let (answers, packs): (Vec<T>, _) =
            copy::read_message(&mut BufReader::new(reply), &self.scratch)
                .context("the guest's answer is not valid")?;
        anyhow::ensure!(
            answers.len() == self.repositories.len(),
            "the guest did not answer for each repository"
        );
        Ok((answers, packs))
    }
}
