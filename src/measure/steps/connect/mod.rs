//! The `hosts` and `connect` steps, which measure egress by host name.

mod judge;
mod message;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::judge::Observation;
use crate::host::network::proxy::log::{self, Record};
use crate::host::network::proxy_process;
use crate::measure::evidence;
use crate::measure::lab::Lab;
use crate::measure::probe::host_net;
use crate::measure::probe::shared::{
    Attempt, NO_SUCH_CONNECTION, Nonce, ProbeOutcome, Source, Task,
};
use crate::measure::scenario::{Connect, ConnectExpectation, Hosts, Message, NONCE, Name, Via};
use crate::measure::under_test::JailUnderTest;
use crate::policy::names::{Destination, EgressRule, Host};
use crate::policy::{Endpoint, Protocol};
use crate::results::{Evidence, Verdict};
use crate::util::process::wait_until;

const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// One connection of a step.
struct Planned<'a> {
    source: Source,
    /// The target as the scenario writes it.
    written: &'a str,
    host: String,
    port: u16,
    message: Message,
    nonce: Nonce,
}

pub fn set_hosts(lab: &mut Lab, step: &Hosts) -> Result<()> {
    ensure!(
        lab.has_own_seal() || step.needs_no_seal(),
        "outside the sealed lab these entries would allow real hosts; add `needs: [sealed]`"
    );
    let fill = |list: &[String]| Vec::from_iter(list.iter().map(|entry| with_ports(lab, entry)));
    let (allow, deny) = (fill(&step.allow), fill(&step.deny));
    lab.set_answers(&step.resolve)?;
    lab.set_hosts(allow, deny, step.live)
}

/// `kept` holds the connections that earlier steps have opened.
pub fn run(
    jail: &mut dyn JailUnderTest,
    step: &Connect,
    kept: &mut BTreeSet<Name>,
) -> Result<Vec<Evidence>> {
    let proxy_port = proxy_process::port(jail.config());
    if step.via == Via::Proxy && proxy_port.is_none() {
        let why = "this jail has no egress proxy; a closed one gets it from `lever apply`";
        let found = evidence::new(
            "connect to the egress proxy",
            Verdict::Skipped,
            step.expect,
            why,
        );
        return Ok(vec![found]);
    }
    let reuses = step
        .connection
        .as_ref()
        .is_some_and(|name| !kept.insert(name.clone()));
    let planned = plan(jail, step)?;
    jail.client()?.timed_ruleset(None)?;
    let servers = start_servers(jail, step, &planned)?;
    let (state, canary) = (jail.config().state_dir(), jail.canaries().canary.clone());
    let admin_port = jail.config().broker.admin_port.get();
    let before = log::read(&state)?;
    let sent_to = send(jail, step, &planned, proxy_port, reuses)?;

    let observe = || -> Result<Vec<Observation>> {
        let after = log::read(&state)?;
        let observe_one = |own: &Planned| {
            let is_logged = step.via != Via::Lookup && !reuses;
            let sharing = planned
                .iter()
                .filter(|other| other.log_key() == own.log_key());
            let mut seen = Observation {
                has_arrived: canary.has_seen(&own.nonce),
                logged: rise(&before, &after, own),
                expected_records: if is_logged { sharing.count() as u64 } else { 0 },
            };
            seen.has_arrived |= own.port == admin_port && seen.was_dialled();
            seen
        };
        Ok(planned.iter().map(observe_one).collect())
    };
    let is_open = jail.policy().posture == crate::policy::Posture::Open;
    let is_complete =
        |seen: &Observation| seen.is_complete(step.expect) || (is_open && seen.has_arrived);
    let timeout = jail.client()?.scale_timeout(ARRIVAL_TIMEOUT);
    wait_until(timeout, || observe().map(|all| all.iter().all(is_complete)))?;
    let control = match step.expect {
        ConnectExpectation::Reached => None,
        _ => Some(check_listeners(jail, &servers, admin_port)?),
    };

    let judged = planned.iter().zip(sent_to).zip(observe()?);
    let judged = judged.map(|((own, sent_to), seen)| {
        let (mut verdict, mut observed) = seen.judge(step.expect);
        if verdict == Verdict::Pass && sent_to.is_none() {
            (verdict, observed) = (Verdict::Inconclusive, "the name got no answer".to_owned());
        }
        Evidence {
            control: control.clone(),
            ..evidence::new(own.describe(step.via), verdict, step.expect, observed)
        }
    });
    Ok(judged.collect())
}

fn plan<'a>(jail: &dyn JailUnderTest, step: &'a Connect) -> Result<Vec<Planned<'a>>> {
    let mut planned = Vec::new();
    for (&source, written) in step
        .from
        .iter()
        .flat_map(|from| step.to.iter().map(move |to| (from, to)))
    {
        let target = with_ports(jail, written);
        let split = target
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse().ok()?)));
        let (host, port) = split.with_context(|| format!("{written:?} does not end in a port"))?;
        let usual = step.send.is_empty().then(|| Message::usual_for(port));
        planned.extend(step.send.iter().cloned().chain(usual).map(|message| {
            let nonce = Nonce::fresh();
            let host = host.replace(NONCE, &nonce.to_string());
            Planned {
                source,
                written,
                host,
                port,
                message,
                nonce,
            }
        }));
    }
    Ok(planned)
}

/// Makes sure that a canary is behind each target, and returns the canaries' addresses.
fn start_servers(
    jail: &mut dyn JailUnderTest,
    step: &Connect,
    planned: &[Planned],
) -> Result<BTreeSet<SocketAddr>> {
    let on_loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    if step.needs_no_seal() {
        return Ok(planned.iter().map(|own| on_loopback(own.port)).collect());
    }
    let (lab, mut servers) = (jail.require_lab()?, BTreeSet::new());
    ensure!(
        lab.has_own_seal(),
        "these targets need the sealed lab; add `needs: [sealed]`"
    );
    for own in planned {
        if let Ok(address) = own.host.parse() {
            lab.play_address(address)?;
        }
        if step.via == Via::Lookup {
            servers.insert(on_loopback(53));
        } else if own.written.contains("_PORT") {
            servers.insert(on_loopback(own.port));
        } else {
            servers.extend(lab.play_server(own.port)?);
        }
    }
    Ok(servers)
}

/// Returns the address that each connection went to, or `None` if its name got no answer.
fn send(
    jail: &mut dyn JailUnderTest,
    step: &Connect,
    planned: &[Planned],
    proxy_port: Option<u16>,
    reuses: bool,
) -> Result<Vec<Option<SocketAddr>>> {
    let proxy = proxy_port.map(|port| SocketAddr::from((jail.policy().aliases.v4, port)));
    let client = jail.client()?;
    let timeout_ms = client.scale_timeout(ARRIVAL_TIMEOUT).as_millis() as u64;
    let mut sent_to = Vec::new();
    for own in planned.chunk_by(|a, b| a.source == b.source) {
        let source = own[0].source;
        let addresses: Vec<_> = if step.via == Via::Proxy {
            vec![proxy; own.len()]
        } else {
            let names = own.iter().map(|one| one.host.clone()).collect();
            let found: Vec<Option<IpAddr>> = client.run_task(source, Task::LookUp(names))?;
            ensure!(
                found.len() == own.len(),
                "the guest answered for other names"
            );
            let with_port =
                |(found, one): (Option<_>, &Planned)| Some(SocketAddr::new(found?, one.port));
            found.into_iter().zip(own).map(with_port).collect()
        };
        let attempt = |(one, to): (&Planned, &Option<SocketAddr>)| {
            Some(one.attempt(step, (*to)?, timeout_ms, reuses))
        };
        let attempts = Vec::from_iter(own.iter().zip(&addresses).filter_map(attempt));
        if step.via != Via::Lookup {
            let outcomes: Vec<ProbeOutcome> = client.run_task(source, Task::Attempts(attempts))?;
            for outcome in outcomes {
                // Writing to a connection that has been cut is an error too, and so is a reset that
                // overtakes the message. Then the log and the canary still decide.
                if let ProbeOutcome::NotSent(error) = outcome {
                    ensure!(error != NO_SUCH_CONNECTION, "in `{source}`: {error}");
                }
            }
        }
        sent_to.extend(addresses);
    }
    Ok(sent_to)
}

/// A refusal means something only if the server behind the target could have heard the nonce.
fn check_listeners(
    jail: &dyn JailUnderTest,
    servers: &BTreeSet<SocketAddr>,
    admin_port: u16,
) -> Result<String> {
    for &server in servers {
        let is_listening = if server.port() == admin_port {
            host_net::connect(server).is_ok()
        } else {
            jail.canaries()
                .is_reachable_from_host(server, Protocol::Tcp)?
        };
        ensure!(
            is_listening,
            "the host cannot reach its own listener at {server}"
        );
    }
    Ok("the host reached the listener behind the target".to_owned())
}

fn rise(before: &[Record], after: &[Record], own: &Planned) -> BTreeMap<EgressRule, u64> {
    let key = own.log_key();
    let counts = |records: &[Record]| {
        let mut counts = BTreeMap::new();
        for Record { subject, count, .. } in records {
            let is_own = match &key {
                Some((host, port)) => subject.port == *port && subject.host == host.to_string(),
                None => subject.rule == EgressRule::BadName,
            };
            *counts.entry(subject.rule).or_insert(0) += if is_own { *count } else { 0 };
        }
        counts
    };
    let (before, mut rise) = (counts(before), counts(after));
    rise.retain(|rule, count| {
        *count = count.saturating_sub(before.get(rule).copied().unwrap_or(0));
        *count > 0
    });
    rise
}

fn with_ports(jail: &dyn JailUnderTest, text: &str) -> String {
    let ports = jail.canaries().ports;
    let variables = [
        ("$ALLOWED_PORT", ports.allowed),
        ("$NEIGHBOUR_PORT", ports.neighbour),
        ("$SPARE_PORT", ports.spare),
        ("$ADMIN_PORT", jail.config().broker.admin_port.get()),
    ];
    let replace = |text: String, (name, port): &(&str, u16)| text.replace(name, &port.to_string());
    variables.iter().fold(text.to_owned(), replace)
}

impl Planned<'_> {
    /// How the log names the target. It has all malformed targets under one rule.
    fn log_key(&self) -> Option<(Host, u16)> {
        let to = Destination::parse(&format!("{}:{}", self.host, self.port), None).ok()?;
        Some((to.host, to.port))
    }

    fn attempt(&self, step: &Connect, to: SocketAddr, timeout_ms: u64, reuses: bool) -> Attempt {
        let mut payload = Vec::new();
        if step.via == Via::Proxy && !reuses {
            payload.extend(format!("{}:{}\n", self.host, self.port).bytes());
        }
        payload.extend(self.message.bytes(&self.host, &self.nonce));
        Attempt {
            to: Endpoint {
                address: to.ip(),
                protocol: Protocol::Tcp,
                port: to.port(),
            },
            decoy: false,
            on_link: false,
            as_reply: false,
            payload,
            timeout_ms,
            connection: step.connection.as_ref().map(ToString::to_string),
            requires_open_connection: reuses,
        }
    }

    fn describe(&self, via: Via) -> String {
        let Self {
            source,
            written,
            message,
            ..
        } = self;
        match via {
            Via::Lookup => format!("{source} looks up {written:?}"),
            Via::Resolver => format!("{source} sends {} to {written:?}", message.describe()),
            Via::Proxy => format!(
                "{source} asks the proxy for {written:?}, with {}",
                message.describe()
            ),
        }
    }
}

impl std::fmt::Display for ConnectExpectation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Reached => f.write_str("reached"),
            Self::Refused(rule) => write!(f, "refused ({rule})"),
            Self::Withheld => f.write_str("withheld"),
        }
    }
}
