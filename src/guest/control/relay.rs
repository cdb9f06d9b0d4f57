//! The guest's end of `lever attach` and `lever forward`.
//!
//! Both only pass bytes to a socket in a container. So they join its network namespace, which is
//! much quicker than `podman exec`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

use super::read_or_empty;
use super::run_user::RunUser;

/// Connects this terminal to the agent's console.
pub fn attach(agent: &str) -> Result<()> {
    enter_network_of(agent)?;
    crate::guest::container::boot::attach()
}

/// Connects stdin and stdout to `port` on the loopback of the agent's container.
pub fn forward(agent: &str, port: u16) -> Result<()> {
    enter_network_of(agent)?;
    let loopback = [
        IpAddr::from(Ipv4Addr::LOCALHOST),
        Ipv6Addr::LOCALHOST.into(),
    ];
    let stream = TcpStream::connect(&loopback.map(|address| SocketAddr::new(address, port))[..])?;
    stream.set_nodelay(true)?;
    let sending = stream.try_clone()?;
    std::thread::spawn(move || {
        let _ = pass_on(&mut io::stdin().lock(), &mut &sending);
        sending.shutdown(Shutdown::Write)
    });
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    Ok(pass_on(&mut &stream, &mut output)?)
}

/// Also gives up root.
fn enter_network_of(agent: &str) -> Result<()> {
    let user = RunUser::find()?.context("the guest has not been provisioned")?;
    // The input directory is on tmpfs. Without it, the pid is from an earlier boot.
    let is_started = user.inputs_dir().join(agent).is_dir();
    let pid = read_or_empty(user.agents_dir().join(agent).join("pid"))
        .trim()
        .parse::<u32>();
    let network = pid.ok().filter(|_| is_started);
    let network = network.and_then(|pid| File::open(format!("/proc/{pid}/ns/net")).ok());
    setns(
        network.context("the agent is not running")?,
        CloneFlags::CLONE_NEWNET,
    )?;
    user.drop_privileges()
}

/// Copies through `dyn`, or `io::copy` would use `splice`, which holds a pipe's lock while it waits.
fn pass_on(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    io::copy(from, to).map(drop)
}
