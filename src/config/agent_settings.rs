//! Checks the keys that set up an agent's container.

use std::collections::BTreeMap;
use std::path::Path;

use super::findings::{Findings, quoted};
use super::model::{AgentSettings, Resources};
use super::{paths, raw, units};
use crate::protocol::control::Limits;

/// Linux limits one argument or variable to 128 KiB, and all of them to about 2 MiB.
const MAX_TEXT_BYTES: usize = 64 << 10;
const MIN_MEMORY_MIB: u64 = 512;
/// Lever sets these itself, along with every variable that starts with `LEVER_`.
const RESERVED: [&str; 5] = [
    "HOME",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_BASE_URL",
    "CLAUDE_CODE_OAUTH_TOKEN",
];

pub struct RawSettings<'a> {
    pub env: &'a BTreeMap<String, String>,
    pub setup: &'a Option<String>,
    pub model: &'a Option<String>,
    pub instructions_file: &'a Option<String>,
    pub limits: &'a raw::Limits,
}

/// `key` is the agent's section, and `vm` is what the whole VM has.
pub fn check(
    raw: &RawSettings,
    key: &str,
    root: &Path,
    vm: Resources,
    findings: &mut Findings,
) -> AgentSettings {
    let at = |field: &str| format!("{key}.{field}");
    for (name, value) in raw.env {
        findings.check(&at(&format!("env.{name}")), variable(name, value));
    }
    let env_bytes = raw.env.iter().map(|(name, value)| name.len() + value.len());
    if env_bytes.sum::<usize>() > MAX_TEXT_BYTES {
        findings.refuse(
            &at("env"),
            "the variables are over 64 KiB; move some to a file",
        );
    }
    let memory = |text: &str| units::parse_mib(text, MIN_MEMORY_MIB..=vm.memory_mib);
    let cpu = |text: &str| match units::parse_millicpus(text)? {
        share if share <= vm.cpus * 1000 => Ok(share),
        _ => Err(format!(
            "{} is more than the VM's {} CPUs; lower it, or raise `cpus`",
            quoted(text),
            vm.cpus
        )),
    };
    let instructions = |text: &str| paths::on_host(text, root);
    AgentSettings {
        env: raw.env.clone(),
        setup: findings.optional(&at("setup"), raw.setup, setup),
        model: findings.optional(&at("model"), raw.model, model),
        instructions_file: findings.optional(
            &at("instructions_file"),
            raw.instructions_file,
            instructions,
        ),
        limits: Limits {
            memory_mib: findings.optional(&at("resources.memory"), &raw.limits.memory, memory),
            millicpus: findings.optional(&at("resources.cpu"), &raw.limits.cpu, cpu),
        },
    }
}

fn variable(name: &str, value: &str) -> Result<(), String> {
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_name {
        Err(format!(
            "{} is not the name of a variable; use letters, digits and `_`",
            quoted(name)
        ))
    } else if RESERVED.contains(&name) || name.starts_with("LEVER_") {
        Err(format!(
            "Lever controls {name}; remove it. The model API's key and URL go under `broker`"
        ))
    } else if value.contains('\0') {
        Err("a variable cannot hold a NUL; remove it".to_owned())
    } else {
        Ok(())
    }
}

fn setup(text: &str) -> Result<String, String> {
    if text.trim().is_empty() || text.contains('\0') || text.len() > MAX_TEXT_BYTES {
        return Err("write a shell command of at most 64 KiB, like `npm ci`".to_owned());
    }
    Ok(text.to_owned())
}

fn model(text: &str) -> Result<String, String> {
    if (1..=256).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(text.to_owned());
    }
    Err(format!(
        "{} is not a model; write its id or alias, like `opus`",
        quoted(text)
    ))
}
