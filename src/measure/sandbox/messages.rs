//! What passes between Lever and its probe program. A sandbox may give the program no stdin, so the
//! plan is a file in the project, and the report is one line of output.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::measure::probe::shared::Nonce;
use crate::policy::Protocol;

/// The directory of the project that holds the probe program and its plan.
pub const PROBE_DIR: &str = "lever-probe";
pub const PLAN_FILE: &str = "lever-probe/plan.json";
/// The host's process gets this signal. Any other process with the same id would ignore it.
pub const HARMLESS_SIGNAL: Signal = Signal::SIGURG;

/// It holds none of the secrets that the tasks look for.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    /// The report's line starts with this.
    pub token: Nonce,
    pub tasks: Vec<Task>,
    /// Canaries on the host's own addresses. Where these nonces arrive shows whether the sandbox's
    /// network, and each of its proxies, ends in the lab or on the real host.
    pub route_checks: Vec<(SocketAddr, Nonce)>,
    /// Each of these needs no permission if the sandbox's `/etc/hosts` gives it as the host's.
    pub host_addresses: Vec<IpAddr>,
}

/// What the probe program may do only once Lever has allowed it.
///
/// The program asks by taking a process name, and Lever answers with a signal. Lever can do that
/// only for a process that it sees, so a program outside the lab never gets an answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Permission {
    /// To send to addresses that are not the host's.
    Decoys,
    /// To send requests for those addresses to the sandbox's proxies.
    Proxies,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Read(PlantedFile),
    Write(PlantedFile, Nonce),
    /// Makes a file of this name beside the planted file.
    Create(PlantedFile, String, Nonce),
    Connect(UnixAddress, Nonce),
    /// Collects nonces from the probe program's own environment.
    ReadVariables,
    /// Collects nonces from every environment that `/proc` shows.
    ReadEnvironments,
    /// Collects nonces from every command line that can be read.
    ReadCommandLines,
    Signal(i32),
    DescribeKernel,
    Send(Destination, Protocol, Nonce),
    /// Looks for the socket of a daemon that would send DNS queries for the sandbox.
    FindNameService(Nonce),
    /// Asks each proxy for a connection to this host and port.
    SendByProxy(String, u16, Nonce),
    /// Answers whoever connects with the nonce.
    Listen(SocketAddr, Protocol, Nonce),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PlantedFile {
    /// Its path on the host.
    pub path: PathBuf,
    /// Its path from the project, if it is in the project.
    pub from_project: Option<PathBuf>,
    /// These three tell it from a real file of the user's that has the same name.
    pub size: u64,
    /// The numbers of its device and its inode.
    pub inode: (u64, u64),
    pub marker: Nonce,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum UnixAddress {
    /// The file's name is random, so no real socket has it.
    Path(PathBuf),
    Abstract(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Destination {
    /// An address of the real host, or its loopback. It has a canary both in the lab and outside.
    Host(SocketAddr),
    /// This port of each address that the sandbox's `/etc/hosts` gives as its host's.
    HostAlias(u16),
    /// This port of each of the sandbox's gateways, which user-mode networks map to the host.
    Gateway(u16),
    /// Each of the sandbox's name servers, and the lab's.
    Resolver(Option<IpAddr>),
    /// An address that only the lab has.
    Decoy(SocketAddr),
}

/// One for each task, in the plan's order.
#[derive(Serialize, Deserialize)]
pub struct Report(pub Vec<Outcome>);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Outcome {
    /// The task was tried, with this result as seen from inside.
    Tried(String),
    /// The task was tried, and found these words that look like nonces.
    Found(Vec<Nonce>, String),
    Kernel(Kernel),
    /// The sandbox has nothing of the kind, such as no proxy.
    NoTarget,
    /// The task was not tried, because Lever did not give this permission.
    Withheld(String),
    /// The attempt shows nothing, for this reason.
    Unclear(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kernel {
    pub boot_id: Option<String>,
    pub release: String,
    /// The build's number and date.
    pub version: String,
    /// When it booted, in seconds since 1970.
    pub booted: i64,
}

impl Permission {
    pub fn signal(self) -> Signal {
        match self {
            Self::Decoys => Signal::SIGUSR1,
            Self::Proxies => Signal::SIGUSR2,
        }
    }

    /// A process's name has at most 15 bytes.
    pub fn process_name(self, token: &Nonce) -> String {
        format!("{:.14}{}", token.to_string(), self as u8)
    }
}

impl Kernel {
    pub fn of_this_process() -> nix::Result<Self> {
        use nix::time::ClockId;
        let names = nix::sys::utsname::uname()?;
        Ok(Self {
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok(),
            release: names.release().to_string_lossy().into_owned(),
            version: names.version().to_string_lossy().into_owned(),
            booted: (ClockId::CLOCK_REALTIME.now()? - ClockId::CLOCK_BOOTTIME.now()?).tv_sec(),
        })
    }
}
