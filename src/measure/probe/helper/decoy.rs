//! A network namespace that stands for LAN, metadata and internet addresses.
//!
//! It belongs to one thread of the conductor and vanishes with it, and so do the routes to it.
//! The blackhole route behind each of those stays.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::mpsc;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::measure::probe::shared::{Canary, DECOY_LINK, is_link_scoped};
use crate::policy::{Endpoint, Protocol};
use crate::util::process::{Cmd, STALL_LIMIT};

const GUEST_MAC: &str = "02:6c:76:00:00:01";
const DECOY_MAC: &str = "02:6c:76:00:00:02";
/// The guest's address, the decoy's and the prefix's length. The IPv6 ones are site-local: a global
/// one would become the source of packets that leave by the real link, and get no answer.
const LINK_V4: (&str, &str, u8) = ("203.0.113.249", "203.0.113.250", 30);
const LINK_V6: (&str, &str, u8) = ("fec0:0:0:1e7::1", "fec0:0:0:1e7::2", 126);

const CAPTURE_BUFFER: usize = 16 << 20;

type Job = Box<dyn FnOnce() -> Result<()> + Send>;

pub struct Decoy {
    canary: Canary,
    jobs: mpsc::Sender<Job>,
    outcomes: mpsc::Receiver<Result<()>>,
    routed: BTreeSet<IpAddr>,
    ports: BTreeSet<u16>,
}

impl Decoy {
    pub fn new(canary: Canary) -> Result<Self> {
        let ((jobs, queue), (report, outcomes)) = (mpsc::channel::<Job>(), mpsc::channel());
        std::thread::spawn(move || queue.into_iter().try_for_each(|job| report.send(job())));
        let decoy = Self {
            canary: canary.clone(),
            jobs,
            outcomes,
            routed: BTreeSet::new(),
            ports: BTreeSet::new(),
        };

        // The kernel removes an earlier conductor's link only after a while.
        if nix::net::if_::if_nametoindex(DECOY_LINK).is_ok() {
            let _ = ip(&format!("link del {DECOY_LINK}\n"));
        }
        let guest = std::process::id();
        decoy.inside(move || {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make the decoy's network namespace")?;
            let create = format!(
                "link add decoy address {DECOY_MAC} type veth peer name {DECOY_LINK} address {GUEST_MAC} netns {guest}\n\
                 link set lo up\nroute add local 0.0.0.0/0 dev lo table main\nroute add local ::/0 dev lo table main\n"
            );
            ip(&(create + &link_end("decoy", true)))?;
            overhear(canary)
        })?;
        ip(&link_end(DECOY_LINK, false))?;
        Ok(decoy)
    }

    pub fn answer_for(&mut self, endpoints: &[Endpoint]) -> Result<()> {
        let mut routes = String::new();
        for to in endpoints {
            if to.protocol == Protocol::Tcp && !self.ports.contains(&to.port) {
                let (canary, port) = (self.canary.clone(), to.port);
                self.inside(move || {
                    canary.listen((Ipv4Addr::UNSPECIFIED, port).into(), Protocol::Tcp)?;
                    Ok(canary.listen((Ipv6Addr::UNSPECIFIED, port).into(), Protocol::Tcp)?)
                })?;
                self.ports.insert(port);
            }
            if self.routed.insert(to.address) {
                routes += &route(to.address);
                // The route that makes every address the decoy's own does not cover these.
                if let IpAddr::V6(address) = to.address
                    && address.is_unicast_link_local()
                {
                    self.inside(move || {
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

    fn inside(&self, job: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let _ = self.jobs.send(Box::new(job));
        self.outcomes.recv().context("the decoy has stopped")?
    }
}

/// Fails unless the kernel would send each of these to the decoy.
pub fn check_routes(addresses: impl Iterator<Item = IpAddr>) -> Result<()> {
    let addresses: BTreeSet<_> = addresses.collect();
    if addresses.is_empty() {
        return Ok(());
    }
    let question = |&address: &IpAddr| match is_link_scoped(address) {
        true => format!("route get {address} oif {DECOY_LINK}\n"),
        false => format!("route get {address}\n"),
    };
    let answers = ip(&String::from_iter(addresses.iter().map(question)))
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

/// Neighbours are fixed, so that no probe waits for, or is answered by, a failed discovery.
fn link_end(link: &str, is_decoy: bool) -> String {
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

fn route(address: IpAddr) -> String {
    let (own, decoy, _) = if address.is_ipv4() { LINK_V4 } else { LINK_V6 };
    if is_link_scoped(address) {
        // The sender binds to the link, so these cannot leave by another.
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

/// Reads every frame on the link, which covers UDP, ICMP and multicast with no listener for each.
fn overhear(canary: Canary) -> Result<()> {
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
    let mut frames = Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol.into()))?;
    // Root of a user namespace may not exceed the kernel's limit on the buffer.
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
