//! The network process: the only network of a `qemu` guest, and the host's firewall.
//!
//! It takes Ethernet frames from QEMU, and opens an ordinary socket on the host for each flow that
//! the policy allows. Guest root chooses every byte of those frames. So the process is confined,
//! holds no secret, has fixed limits, and logs nothing but the reason that it exits.

mod control;
mod datagram;
mod dns;
mod filter;
mod gateway;
mod host_networks;
mod link;
mod name_servers;
mod refusals;
mod relay;
mod stream;
mod wire;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::{JoinSet, LocalSet};

use self::gateway::Gateway;
use self::host_networks::HostNetworks;
pub use self::wire::{GATEWAY_V4, GATEWAY_V6, GUEST_MAC, MTU, NAME_SERVER};
use crate::host::confinement;

pub const COMMAND: &str = "serve-network";
/// The wait after a failed `accept`, which usually means that no descriptor is free.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const ADVERTISEMENT_INTERVAL: Duration = Duration::from_secs(300);
/// Lets several of the link's largest frames wait in the kernel, if the host allows as much.
pub const LINK_BUFFER_BYTES: usize = 1 << 20;

/// The arguments of the hidden `lever serve-network` command. The first three are inherited
/// descriptors.
#[derive(clap::Args)]
pub struct NetworkArgs {
    /// A stream socket to QEMU.
    link: RawFd,
    /// A listening unix socket for Lever's requests.
    control: RawFd,
    /// A listening TCP socket that leads to the guest's SSH server.
    ssh: RawFd,
    uid: u32,
    gid: u32,
}

/// Everything that the process opens before it is confined.
struct Resources {
    link: UnixStream,
    control: UnixListener,
    ssh: TcpListener,
    address_notices: socket2::Socket,
    name_server_watcher: UnixStream,
    name_servers: Vec<SocketAddr>,
}

impl NetworkArgs {
    /// Runs until the link closes. Call this while the process has one thread.
    pub fn serve(self) -> Result<()> {
        // Tokio would carry on after a panic in one task, and a guest could then fill the log.
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::exit(1);
        }));
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        confinement::become_user((self.uid, self.gid)).context("cannot become the tree's owner")?;
        // SAFETY: the process has one thread. Its parent left the three descriptors open for it,
        // and nothing else uses them.
        let resources = unsafe {
            Resources {
                name_server_watcher: name_servers::start_watcher(&[
                    self.link,
                    self.control,
                    self.ssh,
                ])?,
                name_servers: name_servers::read(),
                address_notices: host_networks::subscribe()
                    .context("cannot watch the host's addresses")?,
                link: UnixStream::from_raw_fd(self.link),
                control: UnixListener::from_raw_fd(self.control),
                ssh: TcpListener::from_raw_fd(self.ssh),
            }
        };
        confinement::network_process().context("cannot confine the network process")?;

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .enable_time()
            .build()?;
        match LocalSet::new().block_on(&runtime, run(resources, most)) {
            // QEMU has exited.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
                ) =>
            {
                Ok(())
            }
            ended => ended.context("the network process failed"),
        }
    }
}

/// Returns when any of its tasks does, so the process never runs with a part missing.
async fn run(resources: Resources, descriptors: u64) -> io::Result<()> {
    let Resources {
        link,
        control,
        ssh,
        address_notices,
        name_server_watcher,
        name_servers,
    } = resources;
    SockRef::from(&link).set_send_buffer_size(LINK_BUFFER_BYTES)?;
    link.set_nonblocking(true)?;
    control.set_nonblocking(true)?;
    ssh.set_nonblocking(true)?;
    name_server_watcher.set_nonblocking(true)?;

    let networks = HostNetworks::new(address_notices)?;
    let gateway = Rc::new(Gateway::new(
        networks,
        name_servers,
        ssh.local_addr()?.port(),
        descriptors,
    ));
    let link = Rc::new(tokio::net::UnixStream::from_std(link)?);
    let mut tasks = JoinSet::new();
    tasks.spawn_local(read_link(gateway.clone(), link.clone()));
    tasks.spawn_local(write_link(gateway.clone(), link));
    tasks.spawn_local(control::serve(gateway.clone(), control.try_into()?));
    tasks.spawn_local(stream::carry_inward(gateway.clone(), ssh.try_into()?));
    tasks.spawn_local(follow_networks(gateway.clone()));
    tasks.spawn_local(follow_name_servers(
        gateway.clone(),
        name_server_watcher.try_into()?,
    ));
    tasks.spawn_local(keep_advertising(gateway));
    tasks.join_next().await.expect("there are tasks")?
}

async fn read_link(gateway: Rc<Gateway>, link: Rc<tokio::net::UnixStream>) -> io::Result<()> {
    link::read_frames(&link, |frame| gateway.receive(frame)).await
}

async fn write_link(gateway: Rc<Gateway>, link: Rc<tokio::net::UnixStream>) -> io::Result<()> {
    gateway.output.write_to(&link).await
}

async fn follow_networks(gateway: Rc<Gateway>) -> io::Result<()> {
    gateway.host_networks.watch(|| gateway.follow_host()).await
}

async fn follow_name_servers(
    gateway: Rc<Gateway>,
    watcher: tokio::net::UnixStream,
) -> io::Result<()> {
    let mut lines = BufReader::new(watcher).lines();
    while let Some(line) = lines.next_line().await? {
        gateway.name_servers.replace(serde_json::from_str(&line)?);
    }
    Err(io::Error::other(
        "the process that watches /etc/resolv.conf has exited",
    ))
}

/// The guest forgets its IPv6 router unless it hears from it again.
async fn keep_advertising(gateway: Rc<Gateway>) -> io::Result<()> {
    loop {
        tokio::time::sleep(ADVERTISEMENT_INTERVAL).await;
        wire::services::advertise_router(&mut gateway.output.queue());
    }
}
