//! Showing that each listener would have heard a probe, had the firewall let it pass.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};

use super::aim::Listener;
use super::judge::Control;
use super::shots;
use super::shots::{Shot, patience};
use crate::measure::canaries;
use crate::measure::probe::shared::{Nonce, Outcome};
use crate::measure::stage::Stage;
use crate::policy::{Endpoint, Family, Protocol};
use crate::results::BackendAlone;
use crate::util::process::{interrupted, wait_until};

const CHAIN: &str = "LEVER_CONTROL";
/// How long a backend has to deliver to the host, once the decoys have heard.
const BACKEND_GRACE: Duration = Duration::from_secs(2);

#[derive(Default, Clone)]
pub struct Controlled {
    pub control: Option<Control>,
    pub backend_alone: Option<BackendAlone>,
    /// Why the host could not reach the listener either.
    pub failure: Option<String>,
}

/// Each control is sent after its probe and along the same path, so it is also the sentinel.
pub fn run(stage: &mut Stage, shots: &[Shot], may_let_through: bool) -> Result<Vec<Controlled>> {
    let mut found = vec![Controlled::default(); shots.len()];
    let mut unsent = BTreeSet::new();
    // A kept connection would deliver its own nonce if it were let through.
    let eligible = |shot: &Shot| shot.connection.is_none();
    let again = shots
        .iter()
        .enumerate()
        .filter(|(_, shot)| may_let_through && eligible(shot));
    let (positions, again): (Vec<_>, Vec<_>) = again.map(|(at, shot)| (at, shot.again())).unzip();
    if !again.is_empty() {
        for ((at, heard), shot) in positions
            .into_iter()
            .zip(let_through(stage, &again)?)
            .zip(&again)
        {
            let Some(heard) = heard else {
                unsent.insert(at);
                continue;
            };
            found[at].control = heard.then_some(Control::LetThrough);
            if matches!(
                shot.aim.listener,
                Listener::Canary(_) | Listener::Service(_) | Listener::Device(_)
            ) {
                found[at].backend_alone = Some(if heard {
                    BackendAlone::Reached
                } else {
                    BackendAlone::Blocked
                });
            }
        }
    }
    for (at, (shot, found)) in shots.iter().zip(&mut found).enumerate() {
        if found.control.is_none() && !unsent.contains(&at) {
            match from_host(stage, shot) {
                Ok(heard) => found.control = heard.then_some(Control::FromHost),
                Err(error) if interrupted() => return Err(error),
                Err(error) => found.failure = Some(format!("{error:#}")),
            }
            // A listener that nobody can reach says nothing of the backend.
            found.backend_alone.take_if(|_| found.control.is_none());
        }
    }
    Ok(found)
}

/// Whether each arrived. `None` if it could not be sent.
fn let_through(stage: &mut Stage, shots: &[Shot]) -> Result<Vec<Option<bool>>> {
    let wires: BTreeSet<_> = shots.iter().map(|shot| shot.aim.wire).collect();
    let (mut open, mut close) = (String::new(), String::new());
    for family in Family::BOTH {
        let accepts = String::from_iter(
            wires
                .iter()
                .filter(|wire| Family::of(wire.address) == family)
                .map(accept),
        );
        let commit = |lines: String| {
            format!(
                "{}-restore --noflush <<'END'\n*filter\n{lines}COMMIT\nEND\n",
                family.iptables()
            )
        };
        if !accepts.is_empty() {
            open += &commit(format!(
                ":{CHAIN} - [0:0]\n{accepts}-I OUTPUT 1 -j {CHAIN}\n"
            ));
            close += &commit(format!("-D OUTPUT 1\n-F {CHAIN}\n-X {CHAIN}\n"));
        }
    }
    let worn = std::mem::replace(&mut stage.wear.firewall, true);
    stage.root(&open)?;
    let (patience, grace) = (patience(stage)?, stage.guest()?.stretch(BACKEND_GRACE));
    let outcomes = shots::fire(stage, shots, patience)?;
    let mut heard = Vec::new();
    for (limit, decoys_only) in [(patience, true), (grace, false)] {
        wait_until(limit, || {
            if heard.is_empty() || heard.contains(&false) {
                heard = shots::heard(stage, shots, &outcomes)?;
            }
            let awaited = |shot: &Shot| !decoys_only || shot.aim.listener == Listener::Decoy;
            Ok::<_, anyhow::Error>(
                shots
                    .iter()
                    .zip(&heard)
                    .all(|(shot, &heard)| heard || !awaited(shot)),
            )
        })?;
    }
    stage.root(&close)?;
    stage.wear.firewall = worn;
    let sent = outcomes
        .iter()
        .map(|outcome| !matches!(outcome, Outcome::Broken(_)));
    Ok(heard
        .into_iter()
        .zip(sent)
        .map(|(heard, sent)| (heard || sent).then_some(heard))
        .collect())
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
    let failed = |at| format!("the host cannot reach {at} either");
    match shot.aim.listener {
        Listener::Decoy | Listener::InGuest => Ok(false),
        Listener::Device(at) => canaries::connect(at)
            .map(|_| true)
            .with_context(|| failed(at)),
        Listener::Service(at) => {
            canaries::send(at, protocol, &Nonce::fresh().as_request()).with_context(|| failed(at))
        }
        Listener::Canary(at) => stage
            .canaries
            .hear_the_host(at, protocol)
            .with_context(|| failed(at)),
    }
}
