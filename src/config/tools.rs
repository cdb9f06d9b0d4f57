//! Checks the `broker.tools` list.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use super::findings::{Findings, quoted};
use super::model::{Operation, Tool, ToolBackend, ToolGate};
use super::{Port, names, paths, raw};
use crate::config::yaml::suggest;

const MAX_TOOLS: usize = 256;

/// Checks every tool. `broker_ports` are the broker's jail port and admin port.
pub fn check(
    raw: &[raw::Tool],
    root: &Path,
    broker_ports: [Port; 2],
    findings: &mut Findings,
) -> Vec<Tool> {
    if raw.len() > MAX_TOOLS {
        findings.refuse_length(
            "broker.tools",
            format_args!("there are {} tools; keep at most {MAX_TOOLS}", raw.len()),
        );
    }
    let mut tools: Vec<Tool> = Vec::new();
    for (index, raw) in raw.iter().take(MAX_TOOLS).enumerate() {
        let key = format!("broker.tools.{index}");
        let tool = check_tool(raw, &key, root, findings);
        if tools
            .iter()
            .any(|other| other.name.eq_ignore_ascii_case(&tool.name))
        {
            let message = format!(
                "another tool is named {}; rename one of them",
                quoted(&tool.name)
            );
            findings.refuse(&format!("{key}.name"), message);
        }
        let port = tool.backend.port;
        // External tools may share a port, because one server can serve several under different
        // paths.
        let same_port = tools.iter().find(|other| {
            other.backend.port == port
                && other.backend.host == tool.backend.host
                && !(other.external && tool.external)
        });
        if broker_ports.contains(&port) && tool.backend.may_be_on_this_host() {
            findings.refuse(
                &format!("{key}.backend"),
                format_args!("port {port} is the broker's own port; use another port"),
            );
        } else if let Some(same_port) = same_port {
            let message = format!(
                "port {port} is taken by the tool {}; use another port",
                quoted(&same_port.name)
            );
            findings.refuse(&format!("{key}.backend"), message);
        }
        tools.push(tool);
    }
    tools
}

/// Whether `host` is a loopback IP address. A name never counts, because it could resolve to any
/// address.
pub fn is_loopback(host: &str) -> bool {
    host.parse::<IpAddr>()
        .is_ok_and(|address| address.to_canonical().is_loopback())
}

impl ToolBackend {
    pub fn may_be_on_this_host(&self) -> bool {
        let host = self.host.as_str();
        is_loopback(host)
            || host == "localhost"
            || host
                .parse::<IpAddr>()
                .is_ok_and(|address| address.is_unspecified())
    }
}

fn check_tool(raw: &raw::Tool, key: &str, root: &Path, findings: &mut Findings) -> Tool {
    let at = |field: &str| format!("{key}.{field}");
    findings.required(&at("name"), "db", &raw.name, names::tool);
    let backend = findings.required(&at("backend"), "127.0.0.1:3201", &raw.backend, |text| {
        parse_backend(text, raw)
    });
    let gate = findings.optional(&at("gate"), &raw.gate, |text| {
        names::choice(text, &[ToolGate::Fine, ToolGate::Coarse])
    });
    let gate = gate.unwrap_or(ToolGate::Fine);
    let coarse = gate == ToolGate::Coarse;

    let contradictions = [
        (
            raw.external && !raw.command.is_empty(),
            "command",
            "the broker does not run an external tool; remove this key or `external`",
        ),
        (
            !raw.external && raw.command.is_empty(),
            "command",
            "the broker has nothing to run; add `command`, or `external: true` if you run the tool",
        ),
        (
            !raw.external && raw.allow_non_loopback,
            "allow_non_loopback",
            "only an external tool can be on another machine; remove this key",
        ),
        (
            !raw.external && coarse,
            "gate",
            "only an external tool can be `coarse`; remove this key",
        ),
        (
            coarse && !raw.operations.is_empty(),
            "operations",
            "a coarse tool allows every operation, listed or not; remove this key or `gate`",
        ),
        (
            coarse && !raw.allowed_values.is_empty(),
            "allowed_values",
            "a coarse tool takes any arguments; remove this key or `gate`",
        ),
        (
            !coarse && raw.operations.is_empty() && !findings.is_refused(&at("gate")),
            "operations",
            "no operation is listed, so the tool cannot be called; list its operations, as in `operations: [{ name: read }]`",
        ),
    ];
    for (_, field, message) in contradictions.into_iter().filter(|(found, ..)| *found) {
        findings.refuse(&at(field), message);
    }
    let operations = operations(&raw.operations, &at("operations"), findings);
    check_allowed_values(raw, &at("allowed_values"), findings);
    Tool {
        name: raw.name.clone().unwrap_or_default(),
        command: findings
            .check(&at("command"), command(&raw.command, root))
            .unwrap_or_default(),
        external: raw.external,
        gate,
        backend: backend.unwrap_or(ToolBackend {
            host: String::new(),
            port: Port::refused(),
            path: String::new(),
        }),
        operations,
        allowed_values: raw.allowed_values.clone(),
    }
}

/// Makes the program's path absolute, unless it is a bare name.
fn command(words: &[String], root: &Path) -> Result<Vec<String>, String> {
    names::command(words)?;
    let mut words = words.to_vec();
    if let Some(program) = words.first_mut().filter(|program| program.contains('/')) {
        let path = paths::on_host(program, root)?.into_os_string();
        *program = path
            .into_string()
            .map_err(|_| "the program's path is not UTF-8; move it")?;
    }
    Ok(words)
}

fn parse_backend(text: &str, tool: &raw::Tool) -> Result<ToolBackend, String> {
    let malformed = || {
        format!(
            "{} is not ADDRESS:PORT; write one like 127.0.0.1:3201",
            quoted(text)
        )
    };
    let rest = text.trim().strip_prefix("http://").unwrap_or(text.trim());
    if rest.contains("://") {
        return Err(
            "the broker speaks plain HTTP to tools; write ADDRESS:PORT, like 127.0.0.1:3201".into(),
        );
    }
    let (authority, path) = rest
        .find('/')
        .map_or((rest, "/"), |slash| rest.split_at(slash));
    let (host, port) = authority.rsplit_once(':').ok_or_else(malformed)?;
    let host = match host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
    {
        Some(address) => address
            .parse::<Ipv6Addr>()
            .map_err(|_| malformed())?
            .to_canonical()
            .to_string(),
        None if !host.is_empty()
            && host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) =>
        {
            host.to_ascii_lowercase()
        }
        None => return Err(malformed()),
    };
    let port = port.parse::<Port>()?;
    if path.contains('#')
        || !path.is_ascii()
        || path.parse::<hyper::http::uri::PathAndQuery>().is_err()
    {
        Err(format!(
            "{} is not a valid URL path; write one like /mcp",
            quoted(path)
        ))
    } else if path != "/" && !tool.external {
        Err(format!(
            "only an external tool can have a path; remove {}",
            quoted(path)
        ))
    } else if is_loopback(&host) || tool.allow_non_loopback {
        Ok(ToolBackend {
            host,
            port,
            path: path.to_owned(),
        })
    } else if host == "localhost" {
        Err(format!(
            "a name can resolve to any address; write 127.0.0.1:{port} or \"[::1]:{port}\""
        ))
    } else {
        Err(format!(
            "{} is not a loopback address, so agents would reach another machine through the broker; \
             use 127.0.0.1, or set `allow_non_loopback: true` on an external tool",
            quoted(&host)
        ))
    }
}

fn operations(raw: &[raw::Operation], key: &str, findings: &mut Findings) -> Vec<Operation> {
    let mut seen = HashSet::new();
    let mut operations = Vec::new();
    for (
        index,
        raw::Operation {
            name,
            caveat_param,
            params,
        },
    ) in raw.iter().enumerate()
    {
        let at = |field: &str| format!("{key}.{index}.{field}");
        findings.check(&at("name"), names::operation(name));
        if !seen.insert(name) {
            findings.refuse(
                &at("name"),
                format_args!("{} is listed twice; keep one", quoted(name)),
            );
        }
        for word in caveat_param
            .iter()
            .flat_map(|(key, argument)| [key, argument])
        {
            findings.check(&at("caveat_param"), names::argument(word));
        }
        for word in params.iter().flatten() {
            findings.check(&at("params"), names::argument(word));
        }
        operations.push(Operation {
            name: name.clone(),
            caveat_param: caveat_param.clone(),
            params: params.clone(),
        });
    }
    operations
}

/// Checks the keys of `allowed_values`. A misspelled key would leave the real argument
/// unrestricted.
fn check_allowed_values(tool: &raw::Tool, key: &str, findings: &mut Findings) {
    let declared = tool
        .operations
        .iter()
        .flat_map(|op| op.caveat_param.keys().chain(op.params.iter().flatten()));
    let mut declared: Vec<&str> = declared.map(String::as_str).collect();
    declared.sort_unstable();
    declared.dedup();
    let all_declared = !declared.is_empty() && tool.operations.iter().all(|op| op.params.is_some());
    let near = |name: &str, known: &str| {
        known.eq_ignore_ascii_case(name)
            || (4..=64).contains(&name.len())
                && known.len() <= 64
                && strsim::damerau_levenshtein(name, known) == 1
    };
    for (name, values) in &tool.allowed_values {
        let key = format!("{key}.{name}");
        findings.check(&key, names::argument(name));
        if values.is_empty() {
            findings.refuse(
                &key,
                "no value is listed; list the allowed ones, or remove the key to allow any",
            );
        }
        if declared.binary_search(&name.as_str()).is_ok() || findings.is_full() {
            continue;
        }
        let message = "no operation has this key in its `params` or `caveat_param`";
        // Searching for a near match is slow, so stop once no more warnings can be shown.
        let is_misspelt =
            !findings.remarks_are_full() && declared.iter().any(|known| near(name, known));
        if all_declared || is_misspelt {
            findings.refuse(
                &key,
                format_args!("{message}; {}", suggest(name, &declared)),
            );
        } else {
            let fix = "list each operation's arguments in its `params`";
            findings.warn(
                &key,
                format_args!(
                    "{message}, so a misspelling would leave the real argument unrestricted; {fix}"
                ),
            );
        }
    }
}
