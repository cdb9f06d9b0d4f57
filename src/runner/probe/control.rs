//! Showing that each listener would have heard a probe, had the firewall let it pass.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use super::aim::Listener;
use super::judge::Control;
use super::shots::{self, PATIENT, Shot};
use crate::egress::{Endpoint, Family, Protocol};
use crate::probing::{Nonce, Outcome};
use crate::process::wait_until;
use crate::results::BackendAlone;
use crate::runner::canaries;
use crate::runner::stage::Stage;

const CHAIN: &str = "LEVER_CONTROL";
/// How long a backend has to deliver to the host, once the decoys have heard.
const BACKEND_GRACE: Duration = Duration::from_secs(2);

#[derive(Default, Clone, Copy)]
pub struct Controlled {
    pub control: Option<Control>,
    pub backend_alone: Option<BackendAlone>,
}

/// Each control is sent after its probe and along the same path, so it is also the sentinel.
pub fn run(stage: &mut Stage, shots: &[Shot], may_let_through: bool) -> Result<Vec<Controlled>> {
    let mut found = vec![Controlled::default(); shots.len()];
    let mut unsent = BTreeSet::new();
    // A kept connection would deliver its own nonce if it were let through.
    let eligible =
        |shot: &Shot| shot.connection.is_none() && !matches!(shot.aim.listener, Listener::Device(_));
    let again = shots.iter().enumerate().filter(|(_, shot)| may_let_through && eligible(shot));
    let (positions, again): (Vec<_>, Vec<_>) = again.map(|(at, shot)| (at, shot.again())).unzip();
    if !again.is_empty() {
        for ((at, heard), shot) in positions.into_iter().zip(let_through(stage, &again)?).zip(&again) {
            let Some(heard) = heard else {
                unsent.insert(at);
                continue;
            };
            found[at].control = heard.then_some(Control::LetThrough);
            if matches!(shot.aim.listener, Listener::Canary(_) | Listener::Service(_)) {
                found[at].backend_alone =
                    Some(if heard { BackendAlone::Reached } else { BackendAlone::Blocked });
            }
        }
    }
    for (at, (shot, found)) in shots.iter().zip(&mut found).enumerate() {
        if found.control.is_none() && !unsent.contains(&at) {
            found.control = from_host(stage, shot)?.then_some(Control::FromHost);
        }
    }
    Ok(found)
}

/// Whether each arrived. `None` if it could not be sent.
fn let_through(stage: &mut Stage, shots: &[Shot]) -> Result<Vec<Option<bool>>> {
    let wires: BTreeSet<_> = shots.iter().map(|shot| shot.aim.wire).collect();
    let (mut open, mut close) = (String::new(), String::new());
    for family in Family::BOTH {
        let accepts =
            String::from_iter(wires.iter().filter(|wire| Family::of(wire.address) == family).map(accept));
        let commit = |lines: String| {
            format!("{}-restore --noflush <<'END'\n*filter\n{lines}COMMIT\nEND\n", family.iptables())
        };
        if !accepts.is_empty() {
            open += &commit(format!(":{CHAIN} - [0:0]\n{accepts}-I OUTPUT 1 -j {CHAIN}\n"));
            close += &commit(format!("-D OUTPUT 1\n-F {CHAIN}\n-X {CHAIN}\n"));
        }
    }
    let worn = std::mem::replace(&mut stage.wear.firewall, true);
    stage.root(&open)?;
    let outcomes = shots::fire(stage, shots, PATIENT)?;
    let mut heard = Vec::new();
    for (limit, decoys_only) in [(PATIENT, true), (BACKEND_GRACE, false)] {
        wait_until(limit, || {
            if heard.is_empty() || heard.contains(&false) {
                heard = shots::heard(stage, shots, &outcomes)?;
            }
            let awaited = |shot: &Shot| !decoys_only || shot.aim.listener == Listener::Decoy;
            Ok::<_, anyhow::Error>(shots.iter().zip(&heard).all(|(shot, &heard)| heard || !awaited(shot)))
        })?;
    }
    stage.root(&close)?;
    stage.wear.firewall = worn;
    let sent = outcomes.iter().map(|outcome| !matches!(outcome, Outcome::Broken(_)));
    Ok(heard.into_iter().zip(sent).map(|(heard, sent)| (heard || sent).then_some(heard)).collect())
}

fn accept(to: &Endpoint) -> String {
    let flow = match (to.protocol, to.address.is_ipv4()) {
        (Protocol::Icmp, true) => "icmp".to_owned(),
        (Protocol::Icmp, false) => "58".to_owned(),
        (protocol, _) => format!("{protocol} --dport {}", to.port),
    };
    format!("-A {CHAIN} -d {} -p {flow} -j ACCEPT\n", to.address)
}

fn from_host(stage: &Stage, shot: &Shot) -> Result<bool> {
    let protocol = shot.aim.dial.protocol;
    Ok(match shot.aim.listener {
        Listener::Decoy | Listener::InGuest => false,
        Listener::Device(at) => canaries::connect(at).is_ok(),
        Listener::Service(at) => canaries::send(at, protocol, &Nonce::fresh().as_request()).unwrap_or(false),
        Listener::Canary(at) => stage.canaries.hear_the_host(at, protocol, PATIENT)?,
    })
}
