//! The file server, a process that shares the tree with one QEMU over virtiofs.
//!
//! The `virtiofsd` crate implements vhost-user and decodes FUSE. Lever does not use that crate's
//! own file system: without privileges, it holds a descriptor for each file in the guest's cache,
//! and needs a namespace to stay inside its directory.

mod attributes;
mod nodes;
mod requests;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd;
use vhost::vhost_user::Error::Disconnected;
use vhost::vhost_user::Listener;
use vhost_user_backend::Error::HandleRequest;
use vhost_user_backend::VhostUserDaemon;
use virtiofsd::vhost_user::VhostUserFsBackend;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use self::requests::SharedTree;

/// Serves the first connection to `listener` until that connection closes. Call this while the
/// process has one thread, because Landlock confines only the calling thread and its children.
pub fn serve(tree: File, listener: UnixListener, owner: (u32, u32)) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    // The guest has already applied its own umask to each mode.
    umask(Mode::empty());
    drop_privilege(owner).context("cannot become the tree's owner")?;
    confine(&tree).context("cannot confine the file server")?;

    let backend = VhostUserFsBackend::new(SharedTree::new(tree, owner)?)?;
    let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
    let failed = |error| anyhow!("the connection to QEMU failed: {error}");
    let mut daemon =
        VhostUserDaemon::new("tree".to_owned(), Arc::new(backend), memory).map_err(failed)?;
    daemon
        .start(&mut Listener::from(listener))
        .map_err(failed)?;
    match daemon.wait() {
        Err(HandleRequest(Disconnected)) => Ok(()),
        ended => ended.map_err(failed),
    }
}

fn drop_privilege((uid, gid): (u32, u32)) -> nix::Result<()> {
    if unistd::geteuid().is_root() {
        unistd::setgroups(&[])?;
        unistd::setgid(gid.into())?;
        unistd::setuid(uid.into())?;
    }
    nix::sys::prctl::set_no_new_privs()
}

/// Confines the process with Landlock, if the kernel has it, as a second barrier behind the checks
/// on each request. The process then cannot open files outside the tree, create devices, run
/// programs or use TCP.
fn confine(tree: &File) -> Result<()> {
    // Skip Landlock version 1, which would refuse every rename between directories.
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let Ok(ruleset) = strict.handle_access(AccessFs::Refer) else {
        return Ok(());
    };
    let all = AccessFs::from_all(ABI::V4);
    let in_tree = all & !(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock);
    let ruleset = ruleset
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(all)?;
    let ruleset = ruleset
        .handle_access(AccessNet::from_all(ABI::V4))?
        .create()?;
    ruleset
        .add_rule(PathBeneath::new(tree, in_tree))?
        .restrict_self()?;
    Ok(())
}
