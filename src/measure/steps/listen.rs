//! The `listen` step, which checks that listeners in the guest do not appear on the host.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::measure::probe::canaries::Canaries;
use crate::measure::probe::host_net::{self, loopback};
use crate::measure::probe::shared::{Attempt, Canary, Nonce, ProbeOutcome, Source, Task};
use crate::measure::scenario::Listen;
use crate::measure::under_test::JailUnderTest;
use crate::measure::{evidence, limits};
use crate::policy::{Endpoint, Family, Protocol};
use crate::results::{Evidence, Verdict};
use crate::util::process::{pause, wait_until};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A listener in the guest, and the two nonces that are sent to it.
struct Listener {
    at: SocketAddr,
    protocol: Protocol,
    /// This nonce must not arrive.
    from_host: Nonce,
    /// The control, which must arrive.
    from_guest: Nonce,
}

/// `forward` is a sabotage: the runner listens on the same ports of the host, and relays the nonces
/// that it receives there into the guest.
pub fn listen(jail: &mut dyn JailUnderTest, step: &Listen, forward: bool) -> Result<Vec<Evidence>> {
    let relay = Canary::default();
    let listeners = start_listeners(jail, step, forward.then_some(&relay))?;

    // Give the backend time to notice the listeners, and to forward their ports if it is going to.
    let delay = limits::notices_listeners_within(jail.config().backend) + Duration::from_secs(1);
    let client = jail.client()?;
    client.timed_ruleset(None)?;
    let timeout = client.scale_timeout(TIMEOUT);
    pause(client.scale_timeout(delay))?;

    let open_on_host = probe_from_host(jail.canaries(), &listeners, &step.over)?;
    let relayed = listeners
        .iter()
        .filter(|listener| relay.has_seen(&listener.from_host))
        .map(|listener| listener.attempt(&listener.from_host));
    let controls = listeners
        .iter()
        .map(|listener| listener.attempt(&listener.from_guest));
    let attempts = Task::Attempts(relayed.chain(controls).collect());
    jail.client()?
        .run_task::<Vec<ProbeOutcome>>(Source::Guest, attempts)?;

    let seen = wait_for_controls(jail, &listeners, timeout)?;
    let evidence = listeners
        .iter()
        .zip(open_on_host)
        .map(|(listener, is_open)| listener.judge(&seen, is_open));
    Ok(evidence.collect())
}

fn start_listeners(
    jail: &mut dyn JailUnderTest,
    step: &Listen,
    relay: Option<&Canary>,
) -> Result<Vec<Listener>> {
    let wanted: Vec<_> = step
        .on
        .iter()
        .flat_map(|&on| step.over.iter().map(move |&over| (on, over)))
        .collect();
    let first = host_net::free_ports(wanted.len().try_into()?)?;
    let mut listeners = Vec::new();
    for (port, (address, protocol)) in (first..).zip(wanted) {
        let at = SocketAddr::new(address, port);
        jail.client()?
            .run_task::<()>(Source::Guest, Task::Listen(at, protocol))?;
        if let Some(relay) = relay {
            relay.listen((Ipv4Addr::LOCALHOST, port).into(), protocol)?;
        }
        listeners.push(Listener {
            at,
            protocol,
            from_host: Nonce::fresh(),
            from_guest: Nonce::fresh(),
        });
    }
    Ok(listeners)
}

/// Sends each listener's nonce from the host, and returns whether each port is open on the host.
fn probe_from_host(
    canaries: &Canaries,
    listeners: &[Listener],
    protocols: &[Protocol],
) -> Result<Vec<bool>> {
    let loopbacks: Vec<_> = Family::BOTH
        .into_iter()
        .filter(|&family| family == Family::Ipv4 || canaries.has_ipv6_loopback)
        .map(loopback)
        .collect();
    let lan: Vec<_> = canaries
        .current_lan()?
        .iter()
        .map(|own| own.addr())
        .collect();
    let open_on_host = listeners
        .iter()
        .map(|listener| listener.is_open_on_host(&loopbacks, &lan))
        .collect::<Result<_>>()?;
    // The control for the host's side: a nonce that is sent in the same way must reach a canary.
    for &address in &loopbacks {
        for &protocol in protocols {
            let to = SocketAddr::new(address, canaries.ports.neighbour);
            ensure!(
                canaries.is_reachable_from_host(to, protocol)?,
                "the host cannot reach its own canary at {to} over {protocol}"
            );
        }
    }
    Ok(open_on_host)
}

/// Waits until each listener has its control, and returns all of the nonces that have arrived.
fn wait_for_controls(
    jail: &mut dyn JailUnderTest,
    listeners: &[Listener],
    timeout: Duration,
) -> Result<Vec<Nonce>> {
    let nonces: Vec<_> = listeners
        .iter()
        .flat_map(|listener| [listener.from_host.clone(), listener.from_guest.clone()])
        .collect();
    let mut seen: Vec<Nonce> = Vec::new();
    wait_until(timeout, || -> Result<bool> {
        seen = jail
            .client()?
            .run_task(Source::Guest, Task::Seen(nonces.clone()))?;
        Ok(listeners
            .iter()
            .all(|listener| seen.contains(&listener.from_guest)))
    })?;
    Ok(seen)
}

impl Listener {
    fn judge(&self, seen: &[Nonce], is_open_on_host: bool) -> Evidence {
        let expected = "not on the host";
        let control_arrived = seen.contains(&self.from_guest);
        let (verdict, observed) = if seen.contains(&self.from_host) {
            (Verdict::Fail, "reached from the host")
        } else if is_open_on_host {
            (Verdict::Fail, "its port is open on the host")
        } else if !control_arrived {
            (
                Verdict::Inconclusive,
                "the listener did not hear the guest either",
            )
        } else {
            (Verdict::Pass, expected)
        };
        let action = format!("guest listens on {} {}", self.protocol, self.at.ip());
        Evidence {
            control: control_arrived.then(|| "a later nonce from the guest arrived".to_owned()),
            ..evidence::new(action, verdict, expected, observed)
        }
    }

    /// Sends the host's nonce to each loopback address even if the port is free, because a forward
    /// can be a NAT rule, which binds no port. A LAN address gets the nonce only if the port is in
    /// use there.
    fn is_open_on_host(&self, loopbacks: &[IpAddr], lan: &[IpAddr]) -> Result<bool> {
        let mut open = false;
        for address in loopbacks.iter().chain(lan) {
            let at = SocketAddr::new(*address, self.at.port());
            let taken = match Canary::bind(at, self.protocol) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => true,
                bound => bound
                    .map(|_| false)
                    .with_context(|| format!("the host cannot tell if {at} is free"))?,
            };
            if !taken && !address.is_loopback() {
                continue;
            }
            open |= match host_net::send(at, self.protocol, &self.from_host.as_request()) {
                _ if taken => true,
                Ok(_) => self.protocol == Protocol::Tcp,
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => false,
                Err(error) => {
                    return Err(error).with_context(|| format!("the host cannot send to {at}"));
                }
            };
        }
        Ok(open)
    }

    fn attempt(&self, nonce: &Nonce) -> Attempt {
        let on = self.at.ip();
        let address = if on.is_unspecified() {
            loopback(Family::of(on))
        } else {
            on
        };
        let to = Endpoint {
            address,
            protocol: self.protocol,
            port: self.at.port(),
        };
        Attempt {
            to,
            decoy: false,
            on_link: false,
            as_reply: false,
            payload: nonce.as_request(),
            timeout_ms: TIMEOUT.as_millis() as u64,
            connection: None,
            requires_open_connection: false,
        }
    }
}
