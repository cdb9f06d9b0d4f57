//! The `expose` step, which weakens the host's side of a lab until the case ends.

use std::fs::{self, Permissions};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cap_std::fs::OpenOptions;
use serde_json::json;

use super::unconfined::UnconfinedQemu;
use super::{link, ports, qemu, roles, state};
use crate::host::network::host_firewall::HostFirewall;
use crate::measure::lab::Lab;
use crate::measure::probe::host_net;
use crate::measure::scenario::{Area, Exposure, StateFile};
use crate::measure::under_test::JailUnderTest;
use crate::policy::{Endpoint, Protocol};
use crate::util::progress;

/// The guest's port for a forward. Nothing listens on it.
const DISCARD_PORT: u16 = 9;
/// QEMU's ids for a second network backend, and for its port on the hub.
const SECOND_LINK: &str = "second";
const SECOND_PORT: &str = "second-port";

/// What a case has exposed. Dropping this undoes all of it.
#[derive(Default)]
pub struct Exposed {
    changes: Vec<Change>,
    listeners: Vec<TcpListener>,
    /// The far ends of second links. Nothing reads them.
    links: Vec<UnixStream>,
    unconfined: Option<UnconfinedQemu>,
}

enum Change {
    Mode(PathBuf, Permissions),
    Moved { from: PathBuf, to: PathBuf },
    Forward { machine: PathBuf, rule: String },
    Descriptor { machine: PathBuf, name: String },
    Backend { machine: PathBuf, id: &'static str },
    Exception(HostFirewall),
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
            Exposure::SecondLink => self.add_link(lab),
            Exposure::HostException => self.add_exception(lab),
            Exposure::UnconfinedQemu => self.replace_monitor(lab),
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
        if !roles::has_user_network(lab)? {
            return self.pass_listener(machine, protocol, on);
        }
        let at = SocketAddr::from((on, host_net::free_ports(1)?));
        let rule = format!("{protocol}:{at}");
        let refusal = qemu::run_command(&machine, &format!("hostfwd_add {rule}-:{DISCARD_PORT}"))?;
        ensure!(refusal.is_empty(), "QEMU refused the forward: {refusal}");
        self.changes.push(Change::Forward { machine, rule });
        Ok(())
    }

    /// A QEMU without a user network cannot make a socket, but it can be given one.
    fn pass_listener(&mut self, machine: PathBuf, protocol: Protocol, on: Ipv4Addr) -> Result<()> {
        let listener: OwnedFd = match protocol {
            Protocol::Tcp => TcpListener::bind((on, 0))?.into(),
            Protocol::Udp => UdpSocket::bind((on, 0))?.into(),
            Protocol::Icmp => bail!("nothing listens for icmp; use tcp or udp"),
        };
        let name = format!("listener-{}", self.changes.len());
        qemu::pass_descriptor(&machine, &name, listener.as_raw_fd())?;
        self.changes.push(Change::Descriptor { machine, name });
        Ok(())
    }

    fn add_link(&mut self, lab: &Lab) -> Result<()> {
        let machine = roles::machine_dir(lab).context(qemu::NO_QEMU)?;
        let (ours, qemus_end) = UnixStream::pair()?;
        self.links.push(ours);
        qemu::pass_descriptor(&machine, SECOND_LINK, qemus_end.as_raw_fd())?;
        let link = json!({"type": "socket", "fd": SECOND_LINK});
        let port = json!({"type": "hubport", "hubid": 0, "netdev": SECOND_LINK});
        for (id, mut backend) in [(SECOND_LINK, link), (SECOND_PORT, port)] {
            backend["id"] = id.into();
            qemu::ask(&machine, "netdev_add", backend)?;
            let machine = machine.clone();
            self.changes.push(Change::Backend { machine, id });
        }
        Ok(())
    }

    /// Opens a canary's port of the host's loopback.
    fn add_exception(&mut self, lab: &Lab) -> Result<()> {
        let firewall = link::firewall(lab)?;
        let mut rules = firewall.status()?.rules;
        rules.exceptions.push(Endpoint {
            address: lab.view().profile().usual_aliases.v4.into(),
            protocol: Protocol::Tcp,
            port: lab.canaries().ports.neighbour,
        });
        firewall.set_rules(&rules)?;
        self.changes.push(Change::Exception(firewall));
        Ok(())
    }

    /// Nothing can lift a process's confinement, so another QEMU answers in place of the lab's.
    fn replace_monitor(&mut self, lab: &Lab) -> Result<()> {
        ensure!(self.unconfined.is_none(), "the monitor is already replaced");
        let machine = roles::machine_dir(lab).context(qemu::NO_QEMU)?;
        let other = UnconfinedQemu::start(qemu::owner(lab)?)?;
        let other = self.unconfined.insert(other).dir().join(qemu::MONITOR);
        let monitor = machine.join(qemu::MONITOR);
        let (from, to) = (monitor.clone(), monitor.with_extension("kept"));
        fs::rename(&from, &to)?;
        self.changes.push(Change::Moved { from, to });
        Ok(symlink(other, monitor)?)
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
            Self::Descriptor { machine, name } => {
                qemu::ask(&machine, "closefd", json!({"fdname": name}))?;
            }
            Self::Backend { machine, id } => {
                qemu::ask(&machine, "netdev_del", json!({"id": id}))?;
            }
            Self::Exception(firewall) => {
                let mut rules = firewall.status()?.rules;
                rules.exceptions.clear();
                firewall.set_rules(&rules)?;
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
