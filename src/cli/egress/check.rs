//! `lever egress check`: says which rule of the config decides a connection.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::cli::output::{print, print_json};
use crate::cli::{ConfigArg, TextOrJson};
use crate::config;
use crate::host::instance::Instance;
use crate::host::network::proxy_process;
use crate::policy::names::{Decision, Destination, EgressRule, HTTPS_PORT, Host};
use crate::policy::{Endpoint, Policy, Posture, Protocol, RuleAction};
use crate::util::exit::Exit;

#[derive(Args)]
pub struct CheckArgs {
    /// A name or an address. The default port is 443
    #[arg(value_name = "NAME[:PORT]", value_parser = parse_target)]
    target: CheckTarget,
    #[command(flatten)]
    config: ConfigArg,
    /// The output format
    #[arg(long, value_enum, default_value = "text")]
    format: TextOrJson,
}

#[derive(Clone)]
enum CheckTarget {
    Host(Destination),
    /// No entry of `allow_hosts` can be an IPv6 address, so only the firewall decides.
    Ipv6(SocketAddr),
}

#[derive(Serialize)]
struct Answer {
    allowed: bool,
    /// A rule of the egress log, or `open` or `firewall`.
    rule: String,
    /// The config's entry or the firewall's rule that decides.
    detail: Option<String>,
    #[serde(skip)]
    why: String,
}

pub fn run(args: CheckArgs) -> Result<Exit> {
    let config = config::load_unchecked(args.config.path().as_deref())?;
    let rules = proxy_process::rules_for(&config)?.compile();
    let policy = Instance::open(config, Default::default())?.intended_policy()?;
    let (shown, answer) = match &args.target {
        CheckTarget::Ipv6(to) => (to.to_string(), by_firewall(&policy, *to)),
        CheckTarget::Host(to) => {
            let decision = match to.host {
                Host::Address(address) => rules.decide_address(to, address.into(), &policy.on_link),
                Host::Name(_) => rules.decide(to),
            };
            (to.to_string(), by_lists(&policy, to, &decision))
        }
    };
    match args.format {
        TextOrJson::Json => print_json(&answer)?,
        TextOrJson::Text => {
            let verdict = if answer.allowed { "allowed" } else { "blocked" };
            print(&format!("{shown} is {verdict}: {}", answer.why))?;
        }
    }
    Ok(if answer.allowed {
        Exit::Ok
    } else {
        Exit::Failed
    })
}

fn by_lists(policy: &Policy, to: &Destination, decision: &Decision) -> Answer {
    let why = match (decision, &to.host) {
        (Decision::Allowed(entry), Host::Name(_)) if !entry.private => {
            format!("allow_hosts has {entry}, and the name must resolve to a public address")
        }
        (Decision::Allowed(entry), _) => format!("allow_hosts has {entry}"),
        (Decision::Denied(entry), _) => format!("deny_hosts has {entry}"),
        (Decision::Refused(EgressRule::NotListed), Host::Address(address)) => {
            return by_firewall(policy, (*address, to.port).into());
        }
        (Decision::Refused(_), Host::Name(_)) if policy.posture == Posture::Open => return open(),
        (Decision::Refused(rule), _) => rule.explain(to),
    };
    Answer {
        allowed: decision.is_allowed(),
        rule: decision.rule().to_string(),
        detail: decision.entry(),
        why,
    }
}

fn by_firewall(policy: &Policy, to: SocketAddr) -> Answer {
    let Some(rule) = policy.decide(Endpoint {
        address: to.ip(),
        protocol: Protocol::Tcp,
        port: to.port(),
    }) else {
        return open();
    };
    Answer {
        allowed: rule.target == RuleAction::Accept,
        rule: "firewall".to_owned(),
        detail: Some(rule.to_string()),
        why: format!("the firewall has the rule `{rule}`"),
    }
}

fn open() -> Answer {
    Answer {
        allowed: true,
        rule: "open".to_owned(),
        detail: None,
        why: "the jail is open to every public address".to_owned(),
    }
}

fn parse_target(text: &str) -> Result<CheckTarget, String> {
    let with_port = text.parse::<SocketAddr>();
    match with_port.or_else(|_| text.parse::<IpAddr>().map(|own| (own, HTTPS_PORT).into())) {
        Ok(to) if to.is_ipv6() => Ok(CheckTarget::Ipv6(to)),
        _ => Destination::parse(text, Some(HTTPS_PORT)).map(CheckTarget::Host),
    }
}
