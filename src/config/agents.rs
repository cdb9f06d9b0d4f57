//! Checks the `manager` and `workers` sections.

use std::collections::HashSet;
use std::path::Path;

use super::agent_settings::{self, RawSettings};
use super::findings::{Findings, quoted};
use super::model::{
    Agent, Broker, Delegation, Grant, LlmAuth, Manager, Resources, Security, ToolGate, Worker,
};
use super::{AgentName, Port, TreePath, names, paths, raw};
use crate::config::yaml::suggest;
use crate::protocol::{ANY_OP, LLM_OP, LLM_TOOL};

/// The most workers, and the most read-only directories, that a config may have.
const MAX_MOUNTS: usize = 256;
const MANAGER: &str = "manager";

pub fn check(
    raw: &raw::Instance,
    root: &Path,
    broker: &Broker,
    security: &Security,
    resources: Resources,
    findings: &mut Findings,
) -> (Manager, Vec<Worker>) {
    for (key, count) in [
        ("workers", raw.workers.len()),
        ("manager.read_only", raw.manager.read_only.len()),
    ] {
        if count > MAX_MOUNTS {
            findings.refuse_length(
                key,
                format_args!("there are {count} entries; keep at most {MAX_MOUNTS}"),
            );
        }
    }
    let identity = raw.broker.manager_identity.as_deref().unwrap_or(MANAGER);
    let manager_name = findings.check("broker.manager_identity", identity.parse::<AgentName>());
    let workers = raw
        .workers
        .iter()
        .take(MAX_MOUNTS)
        .filter_map(|worker| worker.name.as_deref());
    let agents = [identity].into_iter().chain(workers).collect();
    let operations = broker
        .tools
        .iter()
        .filter(|tool| tool.gate == ToolGate::Fine)
        .flat_map(|tool| {
            tool.operations
                .iter()
                .map(|operation| (tool.name.as_str(), operation.name.as_str()))
        });
    let context = Context {
        root,
        broker,
        security,
        resources,
        agents,
        operations: operations.collect(),
    };

    let manager = context.manager(
        &raw.manager,
        manager_name.unwrap_or_else(AgentName::refused),
        findings,
    );
    let mut workers = Vec::new();
    for (index, worker) in raw.workers.iter().take(MAX_MOUNTS).enumerate() {
        let key = format!("workers.{index}");
        let worker = context.worker(worker, &key, &manager.agent, findings);
        check_no_conflict(&worker, &key, &manager, &workers, findings);
        workers.push(worker);
    }
    (manager, workers)
}

struct Context<'a> {
    root: &'a Path,
    broker: &'a Broker,
    security: &'a Security,
    resources: Resources,
    agents: Vec<&'a str>,
    /// Every declared (tool, operation) pair, so that checking a valid grant takes one lookup.
    operations: HashSet<(&'a str, &'a str)>,
}

/// The keys that the manager and a worker share.
struct RawAgent<'a> {
    image: &'a Option<String>,
    image_tar: &'a Option<String>,
    command: &'a [String],
    obtain: &'a [raw::Grant],
    delegate: &'a [raw::Delegation],
    settings: RawSettings<'a>,
}

/// Borrows those keys from a [`raw::Manager`] or a [`raw::Worker`].
macro_rules! raw_agent {
    ($raw:ident) => {
        RawAgent {
            image: &$raw.image,
            image_tar: &$raw.image_tar,
            command: &$raw.command,
            obtain: &$raw.obtain,
            delegate: &$raw.delegate,
            settings: RawSettings {
                env: &$raw.env,
                setup: &$raw.setup,
                model: &$raw.model,
                instructions_file: &$raw.instructions_file,
                limits: &$raw.resources,
            },
        }
    };
}

impl Context<'_> {
    fn manager(&self, raw: &raw::Manager, name: AgentName, findings: &mut Findings) -> Manager {
        let agent = self.agent(raw_agent!(raw), name, "manager", findings);
        let prompt_file = findings.optional("manager.prompt_file", &raw.prompt_file, |text| {
            paths::on_host(text, self.root)
        });
        let key = "manager.credential_file";
        let credential_file = findings.optional(key, &raw.credential_file, |text| {
            paths::secret_file(text, self.root)
        });
        if credential_file.is_some()
            && self.broker.llm_auth == LlmAuth::ApiKey
            && !findings.is_refused("broker.llm_auth")
        {
            let fix = "remove this key, or set `broker.llm_auth: subscription`";
            findings.refuse(
                key,
                format_args!("in `api-key` mode no credential enters the jail; {fix}"),
            );
        }

        let ports = raw.allow_ports.iter().enumerate();
        let mut allow_ports: Vec<Port> = ports
            .filter_map(|(index, text)| {
                findings.check(
                    &format!("manager.allow_ports.{index}"),
                    self.allowed_port(text),
                )
            })
            .collect();
        allow_ports.sort_unstable();
        allow_ports.dedup();

        let mut read_only: Vec<TreePath> = Vec::new();
        for (index, text) in raw.read_only.iter().take(MAX_MOUNTS).enumerate() {
            let key = format!("manager.read_only.{index}");
            let dir = findings
                .check(&key, TreePath::parse(text, "policy"))
                .unwrap_or_else(TreePath::refused);
            if let Some(other) = read_only.iter().find(|other| other.overlaps(&dir)) {
                findings.refuse(
                    &key,
                    format_args!(
                        "this directory overlaps `{}`; keep only the outer directory",
                        other.display()
                    ),
                );
            }
            read_only.push(dir);
        }
        Manager {
            agent,
            prompt_file,
            credential_file,
            allow_ports,
            read_only,
        }
    }

    fn worker(
        &self,
        raw: &raw::Worker,
        key: &str,
        manager: &Agent,
        findings: &mut Findings,
    ) -> Worker {
        let name = findings
            .required(
                &format!("{key}.name"),
                "worker",
                &raw.name,
                str::parse::<AgentName>,
            )
            .unwrap_or_else(AgentName::refused);
        let dir = findings.required(
            &format!("{key}.dir"),
            "workers/one",
            &raw.dir,
            str::parse::<TreePath>,
        );
        let mut agent = self.agent(raw_agent!(raw), name, key, findings);
        if agent.settings.model.is_none() {
            agent.settings.model.clone_from(&manager.settings.model);
        }
        if agent.image.is_none() && agent.command.is_empty() {
            agent.command.clone_from(&manager.command);
        }
        if agent.image.is_none() || agent.image == manager.image {
            agent.image.clone_from(&manager.image);
            agent.image_tar = agent.image_tar.or_else(|| manager.image_tar.clone());
        }
        Worker {
            agent,
            dir: dir.unwrap_or_else(TreePath::refused),
        }
    }

    fn agent(&self, raw: RawAgent, name: AgentName, key: &str, findings: &mut Findings) -> Agent {
        let at = |field: &str| format!("{key}.{field}");
        if raw.image_tar.is_some() && raw.image.is_none() {
            findings.refuse(
                &at("image_tar"),
                "an archive needs the name of the image to run; add `image`",
            );
        }
        findings.check(&at("command"), names::command(raw.command));
        let obtain = raw
            .obtain
            .iter()
            .enumerate()
            .map(|(index, raw::Grant { tool, op })| {
                self.check_grant(tool, op, &at(&format!("obtain.{index}")), findings);
                Grant {
                    tool: tool.clone(),
                    op: op.clone(),
                }
            });
        let obtain = obtain.collect();
        let delegate =
            raw.delegate
                .iter()
                .enumerate()
                .map(|(index, raw::Delegation { tool, op, to })| {
                    self.check_grant(tool, op, &at(&format!("delegate.{index}")), findings);
                    self.check_recipients(to, &at(&format!("delegate.{index}.to")), findings);
                    Delegation {
                        tool: tool.clone(),
                        op: op.clone(),
                        to: to.iter().filter_map(|name| name.parse().ok()).collect(),
                    }
                });
        let delegate = delegate.collect();
        Agent {
            name,
            image: findings.optional(&at("image"), raw.image, |text| self.image(text)),
            image_tar: findings.optional(&at("image_tar"), raw.image_tar, |text| {
                paths::on_host(text, self.root)
            }),
            command: raw.command.to_vec(),
            obtain,
            delegate,
            settings: agent_settings::check(
                &raw.settings,
                key,
                self.root,
                self.resources,
                findings,
            ),
        }
    }

    fn image(&self, text: &str) -> Result<String, String> {
        let image = names::image(text)?;
        let registries = &self.security.allowed_image_registries;
        let within = |prefix: &String| {
            image
                .strip_prefix(prefix)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let digest = image.split_once("@sha256:").map(|(_, digest)| digest);
        let pinned = digest.is_some_and(|digest| {
            digest.len() == 64 && digest.chars().all(|c| c.is_ascii_hexdigit())
        });
        if !registries.is_empty() && !registries.iter().any(within) {
            let known = registries.join(", ");
            Err(format!(
                "{} is not in `security.allowed_image_registries`; use an image from: {known}",
                quoted(text)
            ))
        } else if self.security.require_image_digest && !pinned {
            Err("`security.require_image_digest` is set; end the image's name with @sha256: and 64 hex digits".into())
        } else {
            Ok(image)
        }
    }

    fn allowed_port(&self, text: &str) -> Result<Port, String> {
        let port: Port = text.parse()?;
        if port == self.broker.admin_port {
            return Err(format!(
                "{port} is the broker's admin port, which agents must never reach; remove it"
            ));
        }
        match self
            .broker
            .tools
            .iter()
            .find(|tool| tool.backend.port == port)
        {
            Some(tool) => Err(format!(
                "{port} is the port of the tool {}, so agents could call it without a token; remove it",
                quoted(&tool.name)
            )),
            None => Ok(port),
        }
    }

    fn check_grant(&self, tool: &str, op: &str, key: &str, findings: &mut Findings) {
        if self.operations.contains(&(tool, op)) || findings.is_full() {
            return;
        }
        let mut tools: Vec<&str> = self
            .broker
            .tools
            .iter()
            .map(|tool| tool.name.as_str())
            .collect();
        let operations = match self
            .broker
            .tools
            .iter()
            .find(|declared| declared.name == tool)
        {
            Some(tool) if tool.gate == ToolGate::Coarse => vec![ANY_OP],
            Some(tool) => tool
                .operations
                .iter()
                .map(|operation| operation.name.as_str())
                .collect(),
            None if tool == LLM_TOOL && self.broker.llm_auth == LlmAuth::ApiKey => vec![LLM_OP],
            None => {
                tools.retain(|name| !name.is_empty());
                let fix = if tools.is_empty() {
                    "declare it there".to_owned()
                } else {
                    suggest(tool, &tools)
                };
                let message = format!("{} is not in `broker.tools`; {fix}", quoted(tool));
                return findings.refuse(&format!("{key}.tool"), message);
            }
        };
        // An empty list of operations was already reported at the tool, so do not report it again.
        if !operations.is_empty() && !operations.contains(&op) {
            let fix = match operations[..] {
                [ANY_OP] => {
                    "a coarse tool has one grant for all of its operations, so write `op: \"*\"`"
                        .to_owned()
                }
                _ => suggest(op, &operations),
            };
            findings.refuse(
                &format!("{key}.op"),
                format_args!("{} has no operation {}; {fix}", quoted(tool), quoted(op)),
            );
        }
    }

    fn check_recipients(&self, recipients: &[String], key: &str, findings: &mut Findings) {
        if recipients.is_empty() {
            findings.refuse(
                key,
                "no agent is listed; list the agents that may receive the token",
            );
        } else if recipients.len() > MAX_MOUNTS + 1 {
            return findings.refuse(
                key,
                "there are more names than there can be agents; list each agent once",
            );
        }
        for (index, name) in recipients
            .iter()
            .enumerate()
            .filter(|(_, name)| !self.agents.contains(&name.as_str()))
        {
            if findings.is_full() {
                break;
            }
            let message = format!(
                "there is no agent {}; {}",
                quoted(name),
                suggest(name, &self.agents)
            );
            findings.refuse(&format!("{key}.{index}"), message);
        }
    }
}

/// Refuses a worker whose name, directory or image archive conflicts with an earlier agent's.
fn check_no_conflict(
    worker: &Worker,
    key: &str,
    manager: &Manager,
    earlier: &[Worker],
    findings: &mut Findings,
) {
    let Worker { agent, dir } = worker;
    let name = &agent.name;
    // The word `manager` always addresses the manager in messages, even if it has another identity.
    if *name == manager.agent.name || name == MANAGER {
        findings.refuse(
            &format!("{key}.name"),
            format_args!("`{name}` is the manager's name; rename the worker"),
        );
    } else if earlier.iter().any(|other| other.agent.name == *name) {
        findings.refuse(
            &format!("{key}.name"),
            format_args!("another worker is named `{name}`; rename one of them"),
        );
    }

    let dir_key = format!("{key}.dir");
    if let Some(other) = earlier.iter().find(|other| other.dir.overlaps(dir)) {
        let (dir, other_dir, other) = (dir.display(), other.dir.display(), &other.agent.name);
        let fix = "use directories that do not nest, and that differ in more than letter case";
        findings.refuse(
            &dir_key,
            format_args!("`{dir}` overlaps `{other_dir}` of the worker `{other}`; {fix}"),
        );
    } else if let Some(read_only) = manager
        .read_only
        .iter()
        .find(|read_only| read_only.overlaps(dir))
    {
        let (dir, read_only) = (dir.display(), read_only.display());
        let message = format!(
            "`{dir}` overlaps the read-only `{read_only}`, so the worker could change it; move one of them"
        );
        findings.refuse(&dir_key, message);
    }

    let mut others = earlier
        .iter()
        .map(|other| &other.agent)
        .chain([&manager.agent]);
    let conflicts = |other: &Agent| {
        other.image == agent.image
            && other.image_tar.is_some()
            && other.image_tar != agent.image_tar
    };
    if agent.image_tar.is_some() && others.any(conflicts) {
        findings.refuse(
            &format!("{key}.image_tar"),
            "another archive supplies the same image; use the same archive for both agents",
        );
    }
}
