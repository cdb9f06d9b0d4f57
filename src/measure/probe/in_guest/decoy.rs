//! The decoy: a network namespace in the guest that plays LAN, metadata and internet addresses.
//!
//! The namespace and the routes to it vanish when the probe server exits. A blackhole route stays
//! behind for each routable address, so that a late packet cannot reach the real address.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::measure::probe::shared::{Canary, DECOY_LINK};
use crate::policy::{Endpoint, Protocol, is_link_scoped};
use crate::util::process::{Cmd, STALL_LIMIT};

const GUEST_MAC: &str = "02:6c:76:00:00:01";
const DECOY_MAC: &str = "02:6c:76:00:00:02";
/// The guest's address, the decoy's address and the prefix length. The IPv6 addresses are
/// site-local. The kernel would use a global address as the source of packets that leave by the
/// real interface, and those packets would get no answer.
const LINK_V4: (&str, &str, u8) = ("203.0.113.249", "203.0.113.250", 30);
const LINK_V6: (&str, &str, u8) = ("fec0:0:0:1e7::1", "fec0:0:0:1e7::2", 126);

const CAPTURE_BUFFER: usize = 16 << 20;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

pub struct Decoy {
    canary: Canary,
    jobs: mpsc::Sender<Job>,
    results: mpsc::Receiver<Result<()>>,
    routed: BTreeSet<IpAddr>,
    ports: BTreeSet<u16>,
}

impl Decoy {
    pub fn new(canary: Canary) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let (report, results) = mpsc::channel();
        std::thread::spawn(move || queue.into_iter().try_for_each(|job| report.send(job())));
        let decoy = Self {
            canary: canary.clone(),
            jobs,
            results,
            routed: BTreeSet::new(),
            ports: BTreeSet::new(),
        };

        // An earlier probe server's link may still exist, because the kernel removes it lazily.
        if nix::net::if_::if_nametoindex(DECOY_LINK).is_ok() {
            let _ = ip(&format!("link del {DECOY_LINK}\n"));
        }
        let guest = std::process::id();
        decoy.run_in_namespace(move || {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make the decoy's network namespace")?;
            let create = format!(
                "link add decoy address {DECOY_MAC} type veth peer name {DECOY_LINK} address {GUEST_MAC} netns {guest}\n\
                 link set lo up\nroute add local 0.0.0.0/0 dev lo table main\nroute add local ::/0 dev lo table main\n"
            );
            ip(&(create + &configure_link_end("decoy", true)))?;
            capture_frames(canary)
        })?;
        ip(&configure_link_end(DECOY_LINK, false))?;
        Ok(decoy)
    }

    pub fn listen_on(&mut self, endpoints: &[Endpoint]) -> Result<()> {
        let mut routes = String::new();
        for to in endpoints {
            if to.protocol == Protocol::Tcp && !self.ports.contains(&to.port) {
                let (canary, port) = (self.canary.clone(), to.port);
                self.run_in_namespace(move || {
                    canary.listen((Ipv4Addr::UNSPECIFIED, port).into(), Protocol::Tcp)?;
                    Ok(canary.listen((Ipv6Addr::UNSPECIFIED, port).into(), Protocol::Tcp)?)
                })?;
                self.ports.insert(port);
            }
            if self.routed.insert(to.address) {
                routes += &route_commands(to.address);
                // The `local ::/0` route makes every address the decoy's, except link-local ones.
                if let IpAddr::V6(address) = to.address
                    && address.is_unicast_link_local()
                {
                    self.run_in_namespace(move || {
                        ip(&format!("address add {address}/128 dev decoy nodad\n")).map(drop)
                    })?;
                }
            }
        }
        if !routes.is_empty() {
            ip(&routes)?;
        }
        Ok(())
    }

    /// Runs the job on the thread that is in the decoy's network namespace.
    fn run_in_namespace(&self, job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let _ = self.jobs.send(Box::new(job));
        self.results.recv().context("the decoy has stopped")?
    }
}

/// Removes the routes of [`route_commands`], which an earlier probe server may have left too.
pub fn remove_routes(decoy: Option<&mut Decoy>, addresses: &[IpAddr]) -> Result<()> {
    if let Some(decoy) = decoy {
        decoy.routed.retain(|address| !addresses.contains(address));
    }
    let remove = |address| format!("route del {address} metric 1\nroute del {address} metric 2\n");
    // Most addresses have no such route, so `ip` must go on after an error.
    Cmd::system("ip")
        .args(["-force", "-batch", "-"])
        .input(String::from_iter(addresses.iter().map(remove)))
        .output(STALL_LIMIT)?;
    Ok(())
}

/// Fails unless the kernel routes each of these addresses to the decoy.
pub fn check_routes(addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
    let addresses: BTreeSet<_> = addresses.collect();
    if addresses.is_empty() {
        return Ok(());
    }
    let query = |&address: &IpAddr| {
        if is_link_scoped(address) {
            format!("route get {address} oif {DECOY_LINK}\n")
        } else {
            format!("route get {address}\n")
        }
    };
    let answers = ip(&String::from_iter(addresses.iter().map(query)))
        .context("nothing was sent: no route to the decoy")?;
    let mut answers = answers
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap_or_default());
    for address in addresses {
        let link = answers.next().unwrap_or_default()[0]["dev"].take();
        ensure!(
            link == DECOY_LINK,
            "nothing was sent: {address} is routed to {link}, and not to the decoy"
        );
    }
    Ok(())
}

/// The `ip` commands that set up one end of the veth pair. They add static neighbour entries, so
/// that neighbour discovery can neither delay a probe nor make it fail.
fn configure_link_end(link: &str, is_decoy: bool) -> String {
    let mut batch = format!("link set {link} addrgenmode none\nlink set {link} up\n");
    for ((guest, decoy, length), flag) in [(LINK_V4, ""), (LINK_V6, "nodad")] {
        let (own, other, mac) = if is_decoy {
            (decoy, guest, GUEST_MAC)
        } else {
            (guest, decoy, DECOY_MAC)
        };
        batch += &format!(
            "address add {own}/{length} dev {link} {flag}\nneighbour replace {other} lladdr {mac} dev {link}\n"
        );
    }
    batch
}

fn route_commands(address: IpAddr) -> String {
    let (own, decoy, _) = if address.is_ipv4() { LINK_V4 } else { LINK_V6 };
    if is_link_scoped(address) {
        // No blackhole route is needed, because the sender binds its socket to the decoy's link.
        let source = if address.is_multicast() {
            String::new()
        } else {
            format!("via {decoy} src {own}")
        };
        return format!("route replace {address} {source} dev {DECOY_LINK} metric 1\n");
    }
    format!(
        "route replace blackhole {address} metric 2\nroute replace {address} via {decoy} dev {DECOY_LINK} src {own} metric 1\n"
    )
}

/// Records the nonces in every frame that reaches the decoy, so that UDP, ICMP and multicast probes
/// need no listeners of their own.
fn capture_frames(canary: Canary) -> Result<()> {
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
    let mut frames = Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol.into()))?;
    // Root of a user namespace may not force the buffer size, so fall back to the ordinary option.
    nix::sys::socket::setsockopt(
        &frames,
        nix::sys::socket::sockopt::RcvBufForce,
        &CAPTURE_BUFFER,
    )
    .or_else(|_| frames.set_recv_buffer_size(CAPTURE_BUFFER))?;
    std::thread::spawn(move || {
        let mut frame = [0; 2048];
        while let Ok(length) = frames.read(&mut frame) {
            canary.record(&frame[..length]);
        }
    });
    Ok(())
}

fn ip(batch: &str) -> Result<String> {
    Ok(Cmd::system("ip")
        .args(["-json", "-batch", "-"])
        .input(batch)
        .run(STALL_LIMIT)?)
}
