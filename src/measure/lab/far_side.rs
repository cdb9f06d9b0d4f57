//! The far side: a second network namespace, which plays every address beyond the sealed lab.
//!
//! The lab's default routes lead here, and nothing leads further. The namespace and its link end
//! with the process, so a kept lab has neither.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Mutex, OnceLock, mpsc};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nix::sched::{CloneFlags, unshare};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use super::seal;
use crate::host::network::addresses::host_addresses;
use crate::measure::probe::shared::Canary;
use crate::policy::Protocol;

const NEAR_END: &str = "uplink0";
const FAR_END: &str = "uplink1";
/// Both ends have this address and no ARP, so neighbour discovery cannot delay a probe.
const MAC: &str = "02:6c:76:00:00:04";
/// For [`FarSide::act_as_router`]: the lab's address and the router's, in each family.
const UPLINK: [(&str, &str); 2] = [
    ("192.168.78.2/24", "192.168.78.1"),
    ("fd78::2/64", "fd78::1"),
];
const CAPTURE_BUFFER: usize = 4 << 20;
const PING_GROUPS: &str = "/proc/sys/net/ipv4/ping_group_range";

/// A seal belongs to a whole process, and so does its far side.
static FAR_SIDE: OnceLock<FarSide> = OnceLock::new();

type Job = Box<dyn FnOnce() + Send>;

/// Exists only in a process that has made its own seal.
pub struct FarSide {
    canary: Canary,
    /// The jobs run on a thread that is in the far side's namespace.
    jobs: mpsc::Sender<Job>,
    /// The interface index of the link's end in the lab.
    near_end: u32,
    /// Whether the lab's processes may open ping sockets.
    allows_ping: bool,
    listeners: Mutex<BTreeSet<SocketAddr>>,
}

impl FarSide {
    pub fn create() -> Result<&'static Self> {
        ensure!(seal::was_entered(), "a far side needs the run's own seal");
        let (jobs, queue) = mpsc::channel::<Job>();
        let (report, unshared) = mpsc::channel();
        std::thread::spawn(move || {
            let entered = unshare(CloneFlags::CLONE_NEWNET);
            if report.send(entered).is_ok() && entered.is_ok() {
                queue.into_iter().for_each(|job| job());
            }
        });
        unshared
            .recv()?
            .context("cannot make a network namespace")?;

        let mut far_side = Self {
            canary: Canary::default(),
            jobs,
            near_end: 0,
            allows_ping: allow_ping_sockets(),
            listeners: Mutex::default(),
        };
        let lab = std::process::id();
        let mut commands = format!(
            "link add {FAR_END} address {MAC} type veth peer name {NEAR_END} address {MAC} netns {lab}\n\
             link set lo up\n{}\
             route add local 0.0.0.0/0 dev lo table main\nroute add local ::/0 dev lo table main\n",
            bring_up(FAR_END)
        );
        commands.extend(host_addresses()?.iter().map(|own| route_back(own.addr())));
        let canary = far_side.canary.clone();
        far_side.run(move || {
            seal::run_ip(&commands)?;
            capture_frames(canary)
        })?;
        seal::run_ip(&format!(
            "{}route add 0.0.0.0/0 dev {NEAR_END}\nroute add ::/0 dev {NEAR_END}\n",
            bring_up(NEAR_END)
        ))?;
        far_side.near_end = nix::net::if_::if_nametoindex(NEAR_END)?;
        Ok(FAR_SIDE.get_or_init(|| far_side))
    }

    /// Records the nonces that reach any address of the far side.
    pub fn canary(&self) -> &Canary {
        &self.canary
    }

    pub fn allows_ping(&self) -> bool {
        self.allows_ping
    }

    /// Accepts TCP connections to this port of every address. Datagrams need no listener.
    pub fn accept_on(&self, port: u16) -> Result<()> {
        for any in [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()] {
            self.listen(SocketAddr::new(any, port))?;
        }
        Ok(())
    }

    /// Gives the lab's host another address, as if it had joined that network.
    pub fn join(&self, address: IpNet) -> Result<()> {
        let route = route_back(address.addr());
        self.run(move || seal::run_ip(&route))?;
        seal::run_ip(&seal::add_lan_address(address))
    }

    pub fn leave(&self, address: IpNet) -> Result<()> {
        seal::run_ip(&format!("address del {address} dev {}\n", seal::LAN_LINK))?;
        let route = format!("route del {} dev {FAR_END}\n", address.addr());
        self.run(move || seal::run_ip(&route))
    }

    /// Gives the lab an address, a gateway and a name server on the link to the far side. Container
    /// runtimes copy those, and without them would give a container no network at all.
    /// Returns the name server's address.
    pub fn act_as_router(&self) -> Result<IpAddr> {
        for (own, router) in UPLINK {
            let address = own.parse::<IpNet>()?.addr();
            self.run(move || seal::run_ip(&route_back(address)))?;
            let no_dad = if address.is_ipv6() { "nodad" } else { "" };
            seal::run_ip(&format!(
                "address add {own} dev {NEAR_END} {no_dad}\nroute replace default via {router} dev {NEAR_END}\n"
            ))?;
        }
        let server = SocketAddr::new(UPLINK[0].1.parse()?, 53);
        let socket = self.run(move || Ok(Canary::bind(server, Protocol::Udp)?))?;
        self.canary.serve(socket)?;
        self.accept_on(server.port())?;
        self.set_resolver(server.ip())?;
        Ok(server.ip())
    }

    /// Makes `server` the only name server of the lab's host.
    pub fn set_resolver(&self, server: IpAddr) -> Result<()> {
        seal::write_resolv_conf(&format!("nameserver {server}\n"))
    }

    fn listen(&self, at: SocketAddr) -> Result<()> {
        let mut listeners = self.listeners.lock().expect("no thread panics with it");
        if !listeners.contains(&at) {
            let socket = self.run(move || Ok(Canary::bind(at, Protocol::Tcp)?))?;
            self.canary.serve(socket)?;
            listeners.insert(at);
        }
        Ok(())
    }

    fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (report, result) = mpsc::channel();
        let _ = self.jobs.send(Box::new(move || drop(report.send(job()))));
        result.recv().context("the far side has stopped")?
    }
}

/// The interface index of the lab's link to this process's far side. `None` if there is no far
/// side, or if any other link leaves it.
pub(super) fn closed_link() -> Option<u64> {
    let far_side = FAR_SIDE.get()?;
    let near_end = far_side.near_end.into();
    let links = far_side.run(seal::links_that_are_up).ok()?;
    leads_only_to(near_end, &links).then_some(near_end)
}

fn leads_only_to(near_end: u64, links: &[Value]) -> bool {
    let mut leaving = links.iter().filter(|link| !seal::ends_inside(link));
    let is_own = |link: &Value| link["ifname"] == FAR_END && link["link_index"] == near_end;
    leaving.next().is_some_and(is_own) && leaving.next().is_none()
}

fn bring_up(link: &str) -> String {
    format!("link set {link} addrgenmode none arp off\nlink set {link} up\n")
}

/// Every address is local to the far side, except those that have such a route.
fn route_back(address: IpAddr) -> String {
    format!("route replace {address} dev {FAR_END}\n")
}

/// The setting belongs to the lab's own network namespace. A user namespace accepts only the groups
/// that it maps, and a container may not allow the change at all.
fn allow_ping_sockets() -> bool {
    let own = nix::unistd::getegid();
    let ranges = ["0 2147483647".to_owned(), format!("{own} {own}")];
    ranges
        .iter()
        .any(|range| std::fs::write(PING_GROUPS, range).is_ok())
}

/// Records the nonces in every frame that reaches the calling thread's namespace.
fn capture_frames(canary: Canary) -> Result<()> {
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
    let mut frames = Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol.into()))?;
    frames.set_recv_buffer_size(CAPTURE_BUFFER)?;
    std::thread::spawn(move || {
        let mut frame = [0; 2048];
        while let Ok(length) = frames.read(&mut frame) {
            canary.record(&frame[..length]);
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_process_with_no_seal_gets_no_far_side() {
        assert!(FarSide::create().is_err());
        assert_eq!(closed_link(), None);
    }

    #[test]
    fn a_far_side_with_another_link_is_not_closed() {
        let veth = |name, peer| {
            let kind = json!({"info_kind": "veth"});
            json!({"ifname": name, "link_index": peer, "link_netnsid": 0, "linkinfo": kind})
        };
        let lo = json!({"ifname": "lo", "link_type": "loopback"});
        assert!(leads_only_to(4, &[lo.clone(), veth(FAR_END, 4)]));
        assert!(!leads_only_to(4, &[veth(FAR_END, 5)]));
        assert!(!leads_only_to(4, &[veth(FAR_END, 4), veth("eth0", 9)]));
        assert!(!leads_only_to(4, &[lo]));
    }
}
