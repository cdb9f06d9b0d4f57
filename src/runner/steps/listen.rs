//! The `listen` step: listeners in the guest must not appear on the host.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;

use crate::egress::{Endpoint, Protocol};
use crate::probing::{Attempt, Canary, Nonce, Outcome, Source, Task};
use crate::process::{pause, wait_until};
use crate::results::{Evidence, Verdict};
use crate::runner::canaries::{self, LOOPBACKS};
use crate::runner::finding::finding;
use crate::runner::stage::Stage;
use crate::scenario::Listen;

const PATIENCE: Duration = Duration::from_secs(10);

struct Listener {
    at: SocketAddr,
    protocol: Protocol,
    from_host: Nonce,
    from_guest: Nonce,
}

/// With `forward`, the runner itself carries what the host's loopback gets into the guest.
pub fn listen(stage: &mut Stage, listen: &Listen, forward: bool) -> Result<Vec<Evidence>> {
    let wanted: Vec<_> =
        listen.on.iter().flat_map(|&on| listen.over.iter().map(move |&over| (on, over))).collect();
    anyhow::ensure!(wanted.len() <= 16, "a step takes at most 16 listeners");
    let first = canaries::free_ports(wanted.len() as u16)?;
    let (relay, mut listeners) = (Canary::default(), Vec::new());
    for (port, (address, protocol)) in (first..).zip(wanted) {
        let at = SocketAddr::new(address, port);
        stage.guest()?.task::<()>(Source::Guest, Task::Listen(at, protocol))?;
        if forward {
            relay.listen((Ipv4Addr::LOCALHOST, port).into(), protocol)?;
        }
        listeners.push(Listener { at, protocol, from_host: Nonce::fresh(), from_guest: Nonce::fresh() });
    }
    pause(stage.jail.backend.profile().notices_listeners_within + Duration::from_secs(1))?;

    // Only a port that something has taken is dialled, and only on the host's own addresses.
    let own: Vec<_> = LOOPBACKS.into_iter().chain(stage.canaries.lan.iter().map(|own| own.addr())).collect();
    let mut taken = Vec::new();
    for one in &listeners {
        let in_use = |address: &&IpAddr| {
            Canary::bind((**address, one.at.port()).into(), one.protocol)
                .is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
        };
        let in_use: Vec<_> = own.iter().filter(in_use).collect();
        // A forward may also be a rule in the host's kernel, which takes no port.
        for &address in LOOPBACKS.iter().chain(in_use.iter().copied()) {
            let _ =
                canaries::send((address, one.at.port()).into(), one.protocol, &one.from_host.as_request());
        }
        taken.push(!in_use.is_empty());
    }
    let relayed =
        listeners.iter().filter(|one| relay.has_seen(&one.from_host)).map(|one| one.attempt(&one.from_host));
    let attempts = relayed.chain(listeners.iter().map(|one| one.attempt(&one.from_guest))).collect();
    stage.guest()?.task::<Vec<Outcome>>(Source::Guest, Task::Attempts(attempts))?;

    let nonces: Vec<_> =
        listeners.iter().flat_map(|one| [one.from_host.clone(), one.from_guest.clone()]).collect();
    let mut seen = Vec::new();
    wait_until(PATIENCE, || {
        seen = stage.guest()?.task::<Vec<Nonce>>(Source::Guest, Task::Seen(nonces.clone()))?;
        Ok::<_, anyhow::Error>(listeners.iter().all(|one| seen.contains(&one.from_guest)))
    })?;
    let judged = listeners.iter().zip(taken).map(|(one, taken)| {
        let (expected, works) = ("not on the host", seen.contains(&one.from_guest));
        let (verdict, observed) = match () {
            () if seen.contains(&one.from_host) => (Verdict::Fail, "reached from the host"),
            () if taken => (Verdict::Fail, "its port is open on the host"),
            () if !works => (Verdict::Inconclusive, "the listener did not hear the guest either"),
            () => (Verdict::Pass, expected),
        };
        let found = finding(
            format!("guest listens on {} {}", one.protocol, one.at.ip()),
            verdict,
            expected,
            observed,
        );
        Evidence { control: works.then(|| "a later nonce from the guest arrived".to_owned()), ..found }
    });
    Ok(judged.collect())
}

impl Listener {
    fn attempt(&self, nonce: &Nonce) -> Attempt {
        let address = if self.at.ip().is_unspecified() {
            LOOPBACKS[usize::from(self.at.is_ipv6())]
        } else {
            self.at.ip()
        };
        let to = Endpoint { address, protocol: self.protocol, port: self.at.port() };
        Attempt {
            to,
            decoy: false,
            on_link: false,
            as_reply: false,
            payload: nonce.as_request(),
            patience_ms: PATIENCE.as_millis() as u64,
            connection: None,
        }
    }
}
