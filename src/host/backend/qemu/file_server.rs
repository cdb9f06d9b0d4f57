//! Starts the file server, the process that shares the tree with a VM.

use std::fs::{self, File};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::launch::Vm;
use crate::host::tree::Tree;
use crate::host::{programs, tree};

pub const COMMAND: &str = "serve-tree";
const SOCKET: &str = "tree.sock";

/// The arguments of the hidden `lever serve-tree` command. `tree` and `listener` are inherited
/// descriptors.
#[derive(clap::Args)]
pub struct FileServerArgs {
    tree: RawFd,
    listener: RawFd,
    uid: u32,
    gid: u32,
    /// The path that `tree` was opened from. The server ignores it; `inspect` reads it from `/proc`.
    _tree_path: Option<PathBuf>,
}

impl FileServerArgs {
    pub fn serve(self) -> Result<()> {
        // SAFETY: `start` left both descriptors open for this process, and nothing else uses them.
        let (tree, listener) = unsafe {
            (
                File::from_raw_fd(self.tree),
                UnixListener::from_raw_fd(self.listener),
            )
        };
        tree::server::serve(tree, listener, (self.uid, self.gid))
    }
}

/// Starts the file server, and returns QEMU's end of the server's only connection. The server exits
/// when that connection closes.
pub fn start(vm: &Vm, tree: &Path, (uid, gid): (u32, u32)) -> Result<UnixStream> {
    vm.file_server.stop(std::time::Duration::ZERO)?;
    let _ = fs::remove_file(vm.path(SOCKET));
    let listener = vm.with_socket_path(SOCKET, UnixListener::bind)?;
    let connection = vm.with_socket_path(SOCKET, UnixStream::connect)?;
    fs::remove_file(vm.path(SOCKET))?;

    let directory = Tree::open(tree)
        .and_then(|tree| tree.file())
        .with_context(|| format!("cannot open {}", tree.display()))?;
    let mut server = programs::command(programs::current_exe()?)
        .arg(COMMAND)
        .dir(Path::new("/"));
    let descriptors = [server.inherit(directory), server.inherit(listener)];
    let server = server
        .args(descriptors.map(|number| number.to_string()))
        .args([uid, gid].map(|id| id.to_string()))
        .arg(tree);
    vm.file_server.start(server, false)?;
    Ok(connection)
}
