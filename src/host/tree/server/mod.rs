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
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use vhost::vhost_user::Error::Disconnected;
use vhost::vhost_user::Listener;
use vhost_user_backend::Error::HandleRequest;
use vhost_user_backend::VhostUserDaemon;
use virtiofsd::vhost_user::VhostUserFsBackend;
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use self::requests::SharedTree;
use crate::host::confinement;

/// Serves the first connection to `listener` until that connection closes. Call this while the
/// process has one thread, because only the calling thread and its children are confined.
pub fn serve(tree: File, listener: UnixListener, owner: (u32, u32)) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    // The guest has already applied its own umask to each mode.
    umask(Mode::empty());
    confinement::become_user(owner).context("cannot become the tree's owner")?;
    confinement::file_server(&tree).context("cannot confine the file server")?;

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
