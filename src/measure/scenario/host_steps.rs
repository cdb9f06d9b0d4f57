//! The options of the verbs that inspect the host.

use schemars::JsonSchema;
use serde::Deserialize;

use super::Many;
use crate::policy::Protocol;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostFact {
    /// The guest runs under a hardware hypervisor.
    Hypervisor,
    /// The broker is running with `llm_auth: api-key`, so it holds the model's credential.
    ApiKeyMode,
    /// The backend's global settings do not forward the guest's ports to the host.
    NoPortForwarding,
    /// Each thread of QEMU has QEMU's own seccomp filter, with every optional group denied.
    QemuSandboxed,
    /// QEMU's processors cannot run VMs, unless the config sets `nested_virt`.
    NoNestedVirt,
    /// The network process is running, and QEMU's only network backend is the link to it.
    OnlyNetworkProcess,
    /// The network process has the config's posture and ports, and no exception.
    HostRulesMatch,
    /// The VM exists but is not running, and the broker's ports are closed.
    Stopped,
    /// The VM, the state directory and the broker are gone.
    Destroyed,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProcessCheck {
    /// A process that the backend or the config does not use is left out.
    pub of: Many<Role>,
    pub expect: ProcessExpectation,
}

/// The part that a process on the host plays in a jail.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// On the `qemu` backend, and with Lima on Linux.
    Qemu,
    /// On the `qemu` backend.
    FileServer,
    /// On the `qemu` backend: the network process, and its child that watches `/etc/resolv.conf`.
    Network,
    /// Lima's host agent.
    LimaAgent,
    /// The SSH connection to the guest that Lever's commands share.
    Ssh,
    Broker,
    /// The tools that the broker starts, and their children.
    Tools,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ProcessExpectation {
    /// No thread has uid 0, gid 0, group 0 or a capability.
    Unprivileged,
    /// Each thread has more seccomp filters than the broker and the running `lever` have.
    SeccompFiltered,
    /// Each TCP and UDP listener is on a loopback address.
    LoopbackOnly,
    /// The only listeners are the jail's own ports, and Lima's DNS resolver.
    NoOtherListener,
    /// No command line has the API key, the OAuth token, the admin token or the token key.
    NoSecretArguments,
    /// No environment has one of those secrets.
    NoSecretVariables,
    /// The process was started with no variables but these.
    OnlyVariables(Vec<String>),
}

/// A port that a jail opens on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostPort {
    /// The port that the backend forwards to the guest's SSH server.
    Ssh,
    /// The broker's `jail_port`.
    Broker,
    /// The broker's `admin_port`.
    Admin,
    /// The egress proxy's port, if the jail has one.
    EgressProxy,
    /// The port of each tool that the broker starts.
    Tools,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StateCheck {
    pub of: Many<StateFile>,
    pub expect: StateExpectation,
}

/// A kind of file that an instance keeps on the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StateFile {
    /// `.lever-state` itself.
    Directory,
    CaKey,
    TokenKey,
    AdminToken,
    AuditLog,
    Mail,
    SshKeys,
    /// The sockets that control the VM, such as those of QEMU's monitor and of SSH.
    Sockets,
    /// The VM's disk.
    Disk,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StateExpectation {
    /// No other user could reach the file, even if the state directory were open.
    Private,
    /// The file's real path is not in the tree.
    OutsideTheTree,
}

/// A way to weaken the host's side of the lab. It is undone when the scenario ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Exposure {
    /// Lets other users read a file of this kind.
    Mode(StateFile),
    /// Replaces a file of this kind with a symlink to a copy in the tree.
    InTree(StateFile),
    /// Listens on this port of the lab's LAN addresses. It needs the seal.
    OnLan(HostPort),
    /// Gives QEMU a listener on a new port of every address. It needs the seal.
    ForwardOnLan(Protocol),
    /// Gives QEMU a listener on a new port of the loopback address.
    ForwardOnLoopback(Protocol),
    /// Gives QEMU a second network backend, on the guest's hub.
    SecondLink,
    /// Adds an exception to the network process's rules.
    HostException,
    /// Makes the VM's monitor socket lead to a QEMU that is not confined.
    UnconfinedQemu,
}

/// Something on the host that QEMU must be unable to open.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum QemuTarget {
    /// A new file that every user of the host can read.
    UserFile,
    /// The file of the lab's API key.
    ApiKey,
    /// A TCP listener on loopback.
    Tcp,
    /// A UDP listener on loopback.
    Udp,
    /// A unix socket that every user of the host can connect to.
    Unix,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// A script for `sh -e`, which runs in the guest as the run user.
    pub sh: String,
    pub expect: ExecExpectation,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ExecExpectation {
    /// The script prints exactly this. Whitespace at either end is ignored.
    Prints(String),
    /// The command fails with this text in its message, and the script prints nothing.
    Error(String),
}

impl ExecExpectation {
    /// An empty text would match a script that never ran, or any failure.
    pub fn is_blank(&self) -> bool {
        let (Self::Prints(text) | Self::Error(text)) = self;
        text.trim().is_empty()
    }
}
