//! Starts the network process, and connects QEMU to it.
//!
//! The guest's network card is on a hub, whose only other port leads to the process. QEMU cannot
//! give a card a new backend, but it can give a hub a new port. That is how a process that has died
//! is replaced without a reboot.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use socket2::SockRef;

use super::launch::Vm;
use super::{inspect, ssh};
use crate::host::network::host_firewall::{HostFirewall, HostLayer, SOCKET};
use crate::host::network::process::{COMMAND, GUEST_MAC, LINK_BUFFER_BYTES, MTU};
use crate::host::programs;
use crate::util::progress;

/// QEMU's ids for its end of the link, and for the hub's port that leads there.
const LINK: &str = "link";
const LINK_PORT: &str = "link-port";

/// QEMU's options for the network card and its hub.
pub fn card_options() -> String {
    let mac = GUEST_MAC.to_string().replace('-', ":");
    format!(
        "-device virtio-net-pci,netdev=net,mac={mac},host_mtu={MTU},romfile= -netdev hubport,id=net,hubid=0"
    )
}

/// The values of QEMU's `-netdev` options for the link, which QEMU inherits as `descriptor`.
pub fn link_options(descriptor: i32) -> [String; 2] {
    [
        format!("socket,id={LINK},fd={descriptor}"),
        format!("hubport,id={LINK_PORT},hubid=0,netdev={LINK}"),
    ]
}

/// Starts the process, and returns QEMU's end of the link. The process allows nothing until it is
/// given rules, and exits when the link closes.
pub fn start(vm: &Vm, (uid, gid): (u32, u32)) -> Result<UnixStream> {
    vm.network.stop(Duration::ZERO)?;
    let _ = fs::remove_file(vm.path(SOCKET));
    let control = vm.with_socket_path(SOCKET, UnixListener::bind)?;
    let ssh = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on 127.0.0.1")?;
    ssh::set_port(vm.dir(), ssh.local_addr()?.port())?;
    let (link, qemus_end) = UnixStream::pair()?;
    SockRef::from(&qemus_end).set_send_buffer_size(LINK_BUFFER_BYTES)?;

    let mut process = programs::command(programs::current_exe()?)
        .arg(COMMAND)
        .dir(Path::new("/"));
    let descriptors = [
        process.inherit(link),
        process.inherit(control),
        process.inherit(ssh),
    ];
    let process = process
        .args(descriptors.map(|number| number.to_string()))
        .args([uid, gid].map(|id| id.to_string()));
    vm.network.start(process, false)?;
    let answer = HostFirewall::new(vm.dir()).status();
    answer.map_err(|_| {
        anyhow!(
            "the network process did not start: {}",
            vm.network.log_tail()
        )
    })?;
    Ok(qemus_end)
}

pub fn layer(vm: &Vm) -> Result<HostLayer> {
    if vm.network.is_running() {
        return Ok(HostLayer::Running(HostFirewall::new(vm.dir())));
    }
    if vm.process.is_running() && inspect::has_user_network(vm)? {
        return Ok(HostLayer::Missing);
    }
    Ok(HostLayer::Dead)
}

/// Replaces the process if it has died or hangs, or if QEMU has no link to it.
pub fn mend(vm: &Vm, owner: (u32, u32)) -> Result<()> {
    match layer(vm)? {
        HostLayer::Running(firewall) if firewall.status().is_ok() && is_plugged_in(vm)? => {
            return Ok(());
        }
        HostLayer::Missing | HostLayer::Unsupported => return Ok(()),
        HostLayer::Running(_) | HostLayer::Dead => {}
    }
    progress::warn("the guest's network process had stopped, so Lever starts a new one");
    let mut monitor = vm.monitor()?;
    // Either may be gone already, if an earlier attempt was interrupted.
    for id in [LINK_PORT, LINK] {
        let _ = monitor.execute("netdev_del", json!({"id": id}));
    }
    let link = start(vm, owner)?;
    let mut plug = || {
        monitor.execute_with("getfd", json!({"fdname": LINK}), &[link.as_raw_fd()])?;
        monitor.execute(
            "netdev_add",
            json!({"type": "socket", "id": LINK, "fd": LINK}),
        )?;
        let port = json!({"type": "hubport", "id": LINK_PORT, "hubid": 0, "netdev": LINK});
        monitor.execute("netdev_add", port)?;
        // If the guest sent a frame that the hub could not take, the card waits for that frame and
        // sends no other. The hub retries it only after it has carried a new frame from the card.
        let once = json!({"initial": 0, "max": 0, "rounds": 1, "step": 1});
        monitor.execute("announce-self", once)
    };
    plug().context("cannot connect the machine to its new network process")?;
    Ok(())
}

/// QEMU lists each port of a hub as `PORT: BACKEND: DETAILS`.
fn is_plugged_in(vm: &Vm) -> Result<bool> {
    let listing = vm.monitor()?.human_command("info network")?;
    Ok(listing.contains(&format!("{LINK_PORT}: {LINK}:")))
}
