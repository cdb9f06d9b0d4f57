//! Confines the host's processes that handle what the guest sends: QEMU, the file server and the
//! network process.
//!
//! Each gets a seccomp filter, and Landlock rules if the kernel has Landlock. Both apply only to the
//! calling thread and to what it starts afterwards, so a process confines itself while it has one
//! thread.

mod call_filter;
mod file_rules;
mod installation;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use nix::unistd;

use self::call_filter::CallFilter;
use self::file_rules::FileRules;
pub use self::file_rules::landlock_version;
use crate::util::process::Cmd;

/// Switches to this uid and gid if the process is root, and forbids it to gain privileges.
pub fn become_user((uid, gid): (u32, u32)) -> nix::Result<()> {
    if unistd::geteuid().is_root() {
        unistd::setgroups(&[])?;
        unistd::setgid(gid.into())?;
        unistd::setuid(uid.into())?;
    }
    nix::sys::prctl::set_no_new_privs()
}

/// Leaves the calling process the tree and the descriptors that it has. This is a second barrier,
/// behind the file server's checks on each request.
pub fn file_server(tree: &File) -> Result<()> {
    FileRules::for_file_server(tree)?.enforce()?;
    Ok(CallFilter::for_file_server()?.enforce()?)
}

/// Leaves the calling process the descriptors that it has, and outgoing TCP, UDP and ping sockets.
/// It cannot open a file, bind a port, or start a thread or a program.
pub fn network_process() -> Result<()> {
    FileRules::for_network_process()?.enforce()?;
    Ok(CallFilter::for_network_process()?.enforce()?)
}

/// Makes `command`, which runs the QEMU at `program`, confine itself before `exec`. QEMU may reopen
/// the files that `command` inherits, so call this after the last [`Cmd::inherit`].
pub fn qemu(mut command: Cmd, program: &Path) -> Result<Cmd> {
    let rules = FileRules::for_qemu(&installation::paths(program)?, command.inherited())?;
    let filter = CallFilter::for_qemu()?;
    // SAFETY: each `enforce` makes only system calls, on memory that the closure owns.
    unsafe {
        command.before_exec(move || {
            rules.enforce()?;
            filter.enforce()
        });
    }
    Ok(command)
}
