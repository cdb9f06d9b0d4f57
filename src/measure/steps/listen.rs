//! The `listen` step: listeners in the guest must not appear on the host.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::measure::canaries;
use crate::measure::canaries::loopback;
use crate::measure::finding::finding;
use crate::measure::probe::READ_RULESET;
use crate::measure::probe::shared::{Attempt, Canary, Nonce, Outcome, Source, Task};
use crate::measure::scenario::Listen;
use crate::measure::stage::Stage;
use crate::policy::{Endpoint, Family, Protocol};
use crate::results::{Evidence, Verdict};
use crate::util::process::{pause, wait_until};

const PATIENCE: Duration = Duration::from_secs(10);

struct Listener {
    at: SocketAddr,
    protocol: Protocol,
    from_host: Nonce,
    from_guest: Nonce,
}

/// With `forward`, the runner itself carries what the host's loopback gets into the guest.
pub fn listen(stage: &mut Stage, listen: &Listen, forward: bool) -> Result<Vec<Evidence>> {
    let wanted: Vec<_> = listen
        .on
        .iter()
        .flat_map(|&on| listen.over.iter().map(move |&over| (on, over)))
        .collect();
    let first = canaries::free_ports(wanted.len().try_into()?)?;
    let (relay, mut listeners) = (Canary::default(), Vec::new());
    for (port, (address, protocol)) in (first..).zip(wanted) {
        let at = SocketAddr::new(address, port);
        stage
            .guest()?
            .task::<()>(Source::Guest, Task::Listen(at, protocol))?;
        if forward {
            relay.listen((Ipv4Addr::LOCALHOST, port).into(), protocol)?;
        }
        listeners.push(Listener {
            at,
            protocol,
            from_host: Nonce::fresh(),
            from_guest: Nonce::fresh(),
        });
    }
    let notice = stage.jail.backend.profile().notices_listeners_within + Duration::from_secs(1);
    let guest = stage.guest()?;
    guest.timed(READ_RULESET)?;
    let patience = guest.stretch(PATIENCE);
    pause(guest.stretch(notice))?;

    let families = Family::BOTH.into_iter();
    let loopbacks =
        families.filter(|&family| family == Family::Ipv4 || stage.canaries.has_ipv6_loopback);
    let loopbacks: Vec<_> = loopbacks.map(loopback).collect();
    let lan: Vec<_> = stage
        .canaries
        .current_lan()?
        .iter()
        .map(|own| own.addr())
        .collect();
    let taken = listeners
        .iter()
        .map(|one| one.is_open_on_host(&loopbacks, &lan));
    let taken = taken.collect::<Result<Vec<_>>>()?;
    require_working_sends(stage, &loopbacks, &listen.over)?;
    let relayed = listeners
        .iter()
        .filter(|one| relay.has_seen(&one.from_host))
        .map(|one| one.attempt(&one.from_host));
    let attempts = relayed
        .chain(listeners.iter().map(|one| one.attempt(&one.from_guest)))
        .collect();
    stage
        .guest()?
        .task::<Vec<Outcome>>(Source::Guest, Task::Attempts(attempts))?;

    let nonces: Vec<_> = listeners
        .iter()
        .flat_map(|one| [one.from_host.clone(), one.from_guest.clone()])
        .collect();
    let mut seen = Vec::new();
    wait_until(patience, || {
        seen = stage
            .guest()?
            .task::<Vec<Nonce>>(Source::Guest, Task::Seen(nonces.clone()))?;
        Ok::<_, anyhow::Error>(listeners.iter().all(|one| seen.contains(&one.from_guest)))
    })?;
    let judged = listeners.iter().zip(taken).map(|(one, taken)| {
        let (expected, works) = ("not on the host", seen.contains(&one.from_guest));
        let (verdict, observed) = match () {
            () if seen.contains(&one.from_host) => (Verdict::Fail, "reached from the host"),
            () if taken => (Verdict::Fail, "its port is open on the host"),
            () if !works => (
                Verdict::Inconclusive,
                "the listener did not hear the guest either",
            ),
            () => (Verdict::Pass, expected),
        };
        let found = finding(
            format!("guest listens on {} {}", one.protocol, one.at.ip()),
            verdict,
            expected,
            observed,
        );
        Evidence {
            control: works.then(|| "a later nonce from the guest arrived".to_owned()),
            ..found
        }
    });
    Ok(judged.collect())
}

/// The control for the host's side: the same sends must reach a canary.
fn require_working_sends(
    stage: &Stage,
    loopbacks: &[IpAddr],
    protocols: &[Protocol],
) -> Result<()> {
    for (&address, &protocol) in loopbacks
        .iter()
        .flat_map(|one| protocols.iter().map(move |over| (one, over)))
    {
        let to = SocketAddr::new(address, stage.canaries.ports.neighbour);
        ensure!(
            stage.canaries.hear_the_host(to, protocol)?,
            "the host cannot reach its own canary at {to} over {protocol}"
        );
    }
    Ok(())
}

impl Listener {
    /// Sends the host's nonce to every loopback, since a forward may be a rule in the host's kernel, which
    /// takes no port. The host's other addresses are dialled only where something has taken the port.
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
            open |= match canaries::send(at, self.protocol, &self.from_host.as_request()) {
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
            patience_ms: PATIENCE.as_millis() as u64,
            connection: None,
            must_be_kept: false,
        }
    }
}
