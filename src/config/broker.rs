//! Checks the `broker` section. The `tools` module checks `broker.tools`.

use std::path::Path;
use std::time::Duration;

use hyper::Uri;

use super::findings::{Findings, quoted};
use super::model::{Broker, LlmAuth};
use super::{Port, names, paths, raw, tools, units};

pub const DEFAULT_UPSTREAM: &str = "https://api.anthropic.com";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub fn check(instance: &raw::Instance, root: &Path, findings: &mut Findings) -> Broker {
    let raw = &instance.broker;
    let jail_port = findings
        .optional("broker.jail_port", &raw.jail_port, str::parse)
        .unwrap_or(Port::DEFAULT_JAIL);
    let admin_port = findings
        .optional("broker.admin_port", &raw.admin_port, str::parse)
        .unwrap_or(Port::DEFAULT_ADMIN);
    if jail_port == admin_port {
        let key = if raw.admin_port.is_some() {
            "broker.admin_port"
        } else {
            "broker.jail_port"
        };
        findings.refuse(
            key,
            format_args!("`jail_port` and `admin_port` are both {jail_port}; change one of them"),
        );
    }
    let own_ports = [jail_port, admin_port];
    let llm_upstream = findings.optional("broker.llm_upstream", &raw.llm_upstream, |text| {
        parse_upstream(text, own_ports)
    });
    let ticket_ttl = findings.optional("broker.ticket_ttl", &raw.ticket_ttl, parse_ttl);
    Broker {
        llm_auth: llm_auth(instance, findings),
        api_key_file: findings.optional("broker.api_key_file", &raw.api_key_file, |text| {
            paths::secret_file(text, root)
        }),
        llm_upstream: llm_upstream.unwrap_or_else(|| DEFAULT_UPSTREAM.to_owned()),
        jail_port,
        admin_port,
        grant_ttl: findings
            .optional("broker.grant_ttl", &raw.grant_ttl, parse_ttl)
            .unwrap_or(DAY),
        ticket_ttl: ticket_ttl.unwrap_or(Duration::from_secs(10 * 60)),
        worker_to_worker: raw.messaging.worker_to_worker,
        max_running_workers: findings
            .optional(
                "broker.max_running_workers",
                &raw.max_running_workers,
                parse_cap,
            )
            .flatten(),
        tools: tools::check(&raw.tools, root, own_ports, findings),
    }
}

/// Returns the instance's `llm_auth` mode, and refuses any agent whose mode differs. An agent
/// without its own `llm_auth` uses the broker's.
fn llm_auth(raw: &raw::Instance, findings: &mut Findings) -> LlmAuth {
    let read = |findings: &mut Findings, key: &str, text| {
        findings.optional(key, text, |text| {
            names::choice(text, &[LlmAuth::ApiKey, LlmAuth::Subscription])
        })
    };
    let of_broker = read(findings, "broker.llm_auth", &raw.broker.llm_auth);
    let of_manager = read(findings, "manager.llm_auth", &raw.manager.llm_auth);
    let mode = of_broker.or(of_manager).unwrap_or(LlmAuth::ApiKey);

    let mut agents = vec![("manager.llm_auth".to_owned(), of_manager)];
    for (index, worker) in raw.workers.iter().enumerate() {
        let key = format!("workers.{index}.llm_auth");
        let own = read(findings, &key, &worker.llm_auth);
        agents.push((key, own));
    }
    for (key, own) in agents {
        let effective = own.or(of_broker).unwrap_or(LlmAuth::ApiKey);
        if effective != mode && !findings.is_refused("broker.llm_auth") {
            let fix = "set `broker.llm_auth`, and remove `llm_auth` from the agents";
            findings.refuse(
                &key,
                format_args!("`{effective}` cannot be mixed with `{mode}` in one instance; {fix}"),
            );
        }
    }
    mode
}

fn parse_cap(text: &str) -> Result<Option<usize>, String> {
    match units::parse_integer(text) {
        Some(cap @ 1..=1000) => Ok(Some(cap)),
        None if text.trim() == "0" => Ok(None),
        _ => Err(format!(
            "{} is not a number of workers; use 1 to 1000, or 0 for no limit",
            quoted(text)
        )),
    }
}

fn parse_ttl(text: &str) -> Result<Duration, String> {
    let duration = units::parse_duration(text)?;
    if duration.is_zero() || duration > 365 * DAY {
        return Err(format!(
            "{} is out of range; use more than 0s and at most 365d",
            quoted(text)
        ));
    }
    Ok(duration)
}

fn parse_upstream(text: &str, own_ports: [Port; 2]) -> Result<String, String> {
    // Do not quote the URL in this error, because these parts may hold a secret.
    if text.contains(['@', '?', '#']) {
        return Err("the URL cannot have a user, a query or a fragment; remove that part".into());
    }
    let malformed = || {
        format!(
            "{} is not an http or https URL; write one like {DEFAULT_UPSTREAM}",
            quoted(text)
        )
    };
    let uri: Uri = text.trim().parse().map_err(|_| malformed())?;
    let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority())
    else {
        return Err(malformed());
    };
    let host = authority.host();
    if host.is_empty() {
        return Err(malformed());
    }
    if let Some(port) = authority.as_str()[host.len()..].strip_prefix(':') {
        let port: Port = port.parse()?;
        let local = host.eq_ignore_ascii_case("localhost")
            || tools::is_loopback(host.trim_matches(['[', ']']));
        if local && own_ports.contains(&port) {
            return Err(format!(
                "port {port} is the broker's own port; use the URL of the model API"
            ));
        }
    }
    Ok(format!(
        "{scheme}://{authority}{}",
        uri.path().trim_end_matches('/')
    ))
}
