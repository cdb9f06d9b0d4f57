//! The `expose` step, which weakens the host's side of a lab until the case ends.

use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cap_std::fs::OpenOptions;

use super::{ports, qemu, roles, state};
use crate::measure::lab::Lab;
use crate::measure::probe::host_net;
use crate::measure::scenario::{Area, Exposure, StateFile};
use crate::measure::under_test::JailUnderTest;
use crate::policy::Protocol;
use crate::util::progress;

/// The guest's port for a forward. Nothing listens on it.
const DISCARD_PORT: u16 = 9;

/// What a case has exposed. Dropping this undoes all of it.
#[derive(Default)]
pub struct Exposed {
    changes: Vec<Change>,
    listeners: Vec<TcpListener>,
}

enum Change {
    Mode(PathBuf, Permissions),
    Moved { from: PathBuf, to: PathBuf },
    Forward { machine: PathBuf, rule: String },
}

impl Exposed {
    pub fn add(&mut self, lab: &Lab, exposure: Exposure) -> Result<()> {
        match exposure {
            Exposure::Mode(kind) => self.open_to_others(lab, &first_path(lab, kind)?),
            Exposure::InTree(kind) => self.move_to_tree(lab, &first_path(lab, kind)?),
            Exposure::OnLan(port) => {
                require_seal(lab)?;
                for number in ports::numbers(lab, port)? {
                    for address in ports::lan_addresses(lab)? {
                        self.listeners.push(TcpListener::bind((address, number))?);
                    }
                }
                Ok(())
            }
            Exposure::ForwardOnLan(protocol) => {
                require_seal(lab)?;
                self.forward(lab, protocol, Ipv4Addr::UNSPECIFIED)
            }
            Exposure::ForwardOnLoopback(protocol) => {
                self.forward(lab, protocol, Ipv4Addr::LOCALHOST)
            }
        }
    }

    /// Opens the file, and its directory too if that is below the state directory.
    fn open_to_others(&mut self, lab: &Lab, path: &Path) -> Result<()> {
        let state = lab.config().state_dir();
        let dir = path.parent();
        let dir = dir.filter(|dir| dir.starts_with(&state) && *dir != state);
        for path in dir.into_iter().chain([path]) {
            let found = path.metadata()?;
            let added = if found.is_dir() { 0o005 } else { 0o004 };
            let old = found.permissions();
            fs::set_permissions(path, Permissions::from_mode(old.mode() | added))?;
            self.changes.push(Change::Mode(path.to_owned(), old));
        }
        Ok(())
    }

    /// Replaces the file with a symlink to a copy in the tree. The original is kept beside the
    /// symlink, so nothing that the guest could have written is moved back.
    fn move_to_tree(&mut self, lab: &Lab, path: &Path) -> Result<()> {
        let is_key = path.is_file() && path.parent() == Some(&lab.config().state_dir());
        let name = path.file_name().filter(|_| is_key);
        let name = name.context("`in-tree` takes a key, the admin token or the audit log")?;
        let tree = lab.project().open_area(Area::Tree)?;
        let mut options = OpenOptions::new();
        let mut copy = tree.open_file(name.as_ref(), options.write(true).create_new(true))?;
        io::copy(&mut fs::File::open(path)?, &mut copy)?;

        let (from, to) = (path.to_owned(), path.with_extension("kept"));
        fs::rename(&from, &to)?;
        self.changes.push(Change::Moved { from, to });
        Ok(symlink(lab.project().area(Area::Tree).join(name), path)?)
    }

    fn forward(&mut self, lab: &Lab, protocol: Protocol, on: Ipv4Addr) -> Result<()> {
        let machine = roles::machine_dir(lab).context("a forward needs QEMU")?;
        let at = SocketAddr::from((on, host_net::free_ports(1)?));
        let rule = format!("{protocol}:{at}");
        let refusal = qemu::run_command(&machine, &format!("hostfwd_add {rule}-:{DISCARD_PORT}"))?;
        ensure!(refusal.is_empty(), "QEMU refused the forward: {refusal}");
        self.changes.push(Change::Forward { machine, rule });
        Ok(())
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        for change in self.changes.drain(..).rev() {
            if let Err(error) = change.undo() {
                progress::warn(format_args!("cannot undo an `expose` step: {error:#}"));
            }
        }
    }
}

impl Change {
    fn undo(self) -> Result<()> {
        match self {
            Self::Mode(path, old) => fs::set_permissions(path, old)?,
            Self::Moved { from, to } => fs::rename(to, from)?,
            Self::Forward { machine, rule } => {
                let reply = qemu::run_command(&machine, &format!("hostfwd_remove {rule}"))?;
                ensure!(reply.contains("removed"), "QEMU said: {reply}");
            }
        }
        Ok(())
    }
}

fn first_path(lab: &Lab, kind: StateFile) -> Result<PathBuf> {
    let path = state::paths(lab, kind)?.into_iter().next();
    let path = path.filter(|path| path.starts_with(lab.config().state_dir()));
    path.with_context(|| format!("the lab's state directory does not have {kind}"))
}

fn require_seal(lab: &Lab) -> Result<()> {
    ensure!(
        lab.has_own_seal(),
        "a port is opened on the LAN only in a sealed lab; add `needs: [sealed]`"
    );
    Ok(())
}
