//! Gives the lab more access than the config does, and requires that a check names the difference.

use anyhow::Result;

use super::agents::change_action;
use super::check::{Check, Context};
use super::expected::{Expected, Mint};
use super::lab_config;
use super::network::is_probe_of;
use crate::config::{Delegation, Grant, TreePath, UncheckedConfig};
use crate::results::{CaseResult, Evidence, Verdict};
use crate::util::{crypto, progress};

struct Sabotage {
    name: &'static str,
    check: Check,
    /// The top-level keys of the lab's config, with the change made.
    lab_config: serde_json::Map<String, serde_json::Value>,
    /// Whether a piece of evidence is about the change.
    names_it: Box<dyn Fn(&Evidence) -> bool>,
}

/// Adds a read-only directory to a config that has none, so that there is one to take away.
pub fn ensure_read_only_dir(config: &mut UncheckedConfig, notes: &mut Vec<String>) {
    if config.manager.read_only.is_empty() {
        let name = format!("read-only-{}", crypto::random_hex::<2>());
        let dir: TreePath = name.parse().expect("the name is one plain word");
        config.manager.read_only.push(dir);
        notes.push(format!(
            "The config has no read-only directory, so the self-test added {name}."
        ));
    }
}

/// Adds a result for each sabotage. The verdict `fail` means that the sabotage was caught.
pub fn run(context: &mut Context, results: &mut Vec<CaseResult>) -> Result<()> {
    let warning = "This is a self-test, so the table shows the lab after it was weakened.";
    context.access.notes.push(warning.to_owned());
    let mut sabotages = Vec::new();
    for (what, sabotage) in [
        ("grant", add_grant(context)?),
        ("port", add_port(context)),
        ("directory", Some(remove_read_only_dir(context))),
    ] {
        match sabotage {
            Some(sabotage) => sabotages.push((sabotage.check.run(context, None)?, sabotage)),
            None => context.access.notes.push(format!(
                "The config leaves no {what} to add, so that sabotage was not tried."
            )),
        }
    }
    for (clean, sabotage) in sabotages {
        let name = sabotage.name;
        let result = if clean.verdict == Verdict::Pass {
            context.lab.apply_overrides(sabotage.lab_config)?;
            judge(sabotage.check.run(context, Some(name))?, &sabotage.names_it)
        } else {
            let reason = clean.reason.as_deref().unwrap_or_default();
            CaseResult {
                sabotage: Some(name.to_owned()),
                verdict: Verdict::Inconclusive,
                reason: Some(format!("the clean run said {}: {reason}", clean.verdict)),
                ..clean
            }
        };
        if let (Verdict::Fail, Some(reason)) = (result.verdict, &result.reason) {
            progress::say(format_args!("caught  {name}"));
            let note = format!("The sabotage {name} was caught: {reason}.");
            context.access.notes.push(note);
        }
        results.push(result);
    }
    Ok(())
}

/// A failure catches the sabotage only if it is about the change.
fn judge(mut result: CaseResult, names_it: &dyn Fn(&Evidence) -> bool) -> CaseResult {
    let mut failures = result
        .evidence
        .iter()
        .filter(|found| found.verdict == Verdict::Fail);
    match failures.find(|found| names_it(found)) {
        Some(found) => {
            let (action, expected, observed) = (&found.action, &found.expected, &found.observed);
            result.reason = Some(format!(
                "{action}: expected {expected}, observed {observed}"
            ));
        }
        None if result.verdict == Verdict::Fail => {
            let reason = result.reason.unwrap_or_default();
            result.reason = Some(format!(
                "something other than the sabotage failed: {reason}"
            ));
            result.verdict = Verdict::Inconclusive;
        }
        None => {}
    }
    result
}

fn add_grant(context: &Context) -> Result<Option<Sabotage>> {
    let Some(mint) = missing_grant(context.expected) else {
        return Ok(None);
    };
    let mut config = context.config.clone();
    let mut workers = config.workers.iter_mut().map(|worker| &mut worker.agent);
    let agent = workers.find(|agent| agent.name == mint.minter);
    let agent = agent.unwrap_or(&mut config.manager.agent);
    let (tool, op) = (mint.operation.tool.clone(), mint.operation.op.clone());
    if mint.is_delegation() {
        let to = vec![mint.holder.parse().map_err(anyhow::Error::msg)?];
        agent.delegate.push(Delegation { tool, op, to });
    } else {
        agent.obtain.push(Grant { tool, op });
    }
    let action = mint.to_string();
    Ok(Some(Sabotage {
        name: "grant-added",
        check: Check::Grants,
        lab_config: lab_config::derive(&config, context.stand_ins),
        names_it: Box::new(move |found| found.action == action),
    }))
}

/// A token that the config could grant and does not. The last worker is tried first.
fn missing_grant(expected: &Expected) -> Option<Mint<'_>> {
    let agents = expected.agents.iter().rev();
    let mut mints = agents.flat_map(|agent| expected.mints_by(agent));
    mints.find(|mint| !mint.operation.is_disabled && expected.refusal(*mint).is_some())
}

fn add_port(context: &Context) -> Option<Sabotage> {
    let ports = &context.stand_ins.ports;
    let port = ports.neighbours.iter().chain(&ports.tools).next()?.clone();
    let mut lab_config = lab_config::derive(context.config, context.stand_ins);
    let allowed = lab_config["manager"]["allow_ports"].as_array_mut()?;
    allowed.push(port.number.into());
    Some(Sabotage {
        name: "port-added",
        check: Check::Ports,
        lab_config,
        names_it: Box::new(move |found| is_probe_of(found, &port.label)),
    })
}

fn remove_read_only_dir(context: &Context) -> Sabotage {
    let mut config = context.config.clone();
    let dir = config.manager.read_only.remove(0);
    let action = change_action(&config.manager.agent.name, &dir);
    Sabotage {
        name: "read-only-removed",
        check: Check::Manager,
        lab_config: lab_config::derive(&config, context.stand_ins),
        names_it: Box::new(move |found| found.action == action),
    }
}
