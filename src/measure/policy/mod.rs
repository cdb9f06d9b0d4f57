//! Measures a user's own config, in a lab that has the same agents, grants, ports and directories.
//!
//! `expected` says what the config allows, and `lab_config` writes the lab's config. Both read the
//! user's config, and neither reads the other, so a mistake in either makes a check fail.

mod agents;
mod bypasses;
mod check;
mod expected;
mod grants;
mod lab_config;
mod network;
mod ports;
mod self_test;
mod session;
mod tally;
mod values;

use anyhow::Result;

use self::check::{Check, Context};
use self::expected::Expected;
use self::lab_config::StandIns;
use self::ports::LabPorts;
use super::lab::stand_in_tool;
use super::lab::{Lab, Project};
use super::probe::canaries::Canaries;
use super::probe::shared::Source;
use super::runner::Runner;
use super::under_test::JailUnderTest;
use super::verdict::Judgement;
use super::{Finished, LabOptions, enter_seal, fetch};
use crate::config::{LlmAuth, UncheckedConfig};
use crate::results::access::Access;
use crate::results::{CaseResult, Mode, Verdict};
use crate::util::exit::BadInput;
use crate::util::text;

/// Runs the generated checks in a new lab. Returns an error only if the config is too large.
///
/// Only the config's values are used. No file, command or address that it names is touched.
///
/// The process must have only one thread, because it moves into the lab's namespaces.
pub fn measure(config: &UncheckedConfig, options: &LabOptions) -> Result<Finished, BadInput> {
    let mut config = config.clone();
    expected::require_measurable_size(&config)?;
    let mut access = Access::new(config.path.display().to_string());
    if options.self_test {
        self_test::ensure_read_only_dir(&mut config, &mut access.notes);
    }
    let expected = Expected::of(&config);
    let checks = Check::for_config(&config, options.self_test);

    let mut runner = Runner::new(Mode::Policy, &options.command, options.backend);
    let mut results = Vec::new();
    let mut lab = None;
    let ran = create_lab(options, &config, &mut runner).and_then(|(created, stand_ins)| {
        let mut context = Context {
            lab: lab.insert(created),
            config: &config,
            expected: &expected,
            stand_ins: &stand_ins,
            access: &mut access,
            command: &options.command,
        };
        bring_up(&mut context, &mut runner)?;
        if options.self_test {
            return self_test::run(&mut context, &mut results);
        }
        for check in &checks {
            results.push(check.run(&mut context, None)?);
        }
        Ok(())
    });

    if let Err(error) = &ran {
        let mut reason = format!("the run ended early: {error:#}");
        if let Some(lab) = &lab {
            reason = lab.redact(&reason);
        }
        for check in checks {
            if results.iter().all(|case| case.scenario != check.id()) {
                let reason = text::clip(&reason, 800);
                let judgement = Judgement::without_evidence(Verdict::Inconclusive, reason);
                results.push(CaseResult {
                    sabotage: options.self_test.then(|| "none".to_owned()),
                    ..check.result(config.egress, &options.command, judgement)
                });
            }
        }
    }
    let guest_calls = lab.as_ref().map_or(0, Lab::guest_calls);
    let logs = lab.map(Lab::into_logs).unwrap_or_default();
    let mut run = runner.finish(guest_calls, Vec::new());
    run.results = results;
    access.notes.extend(bypasses::of(&config));
    access.notes.extend(what_was_replaced(&config));
    run.access = Some(access);
    Ok(Finished {
        run,
        logs,
        error: ran.err(),
    })
}

/// Downloads what the lab needs, enters the seal and writes the lab's config. It starts no VM.
fn create_lab(
    options: &LabOptions,
    config: &UncheckedConfig,
    runner: &mut Runner,
) -> Result<(Lab, StandIns)> {
    fetch(options.backend, runner)?;
    let has_own_seal = enter_seal(false)?;

    // The listeners start threads, so they must come after the seal.
    let canaries = Canaries::start(has_own_seal, &ports::named_by(config))?;
    let ports = LabPorts::bind(config, &canaries.canary, has_own_seal)?;
    let mut project = Project::create(options.backend, options.resources, canaries.ports, false)?;
    let stand_ins = StandIns::new(stand_in_tool::start(&[])?, &project, ports);
    project.overrides = lab_config::derive(config, &stand_ins);
    let lab = Lab::new(project, canaries, config.egress, None, options.wants_logs)?;
    Ok((lab, stand_ins))
}

fn bring_up(context: &mut Context, runner: &mut Runner) -> Result<()> {
    let substitutes = &context.stand_ins.ports.notes;
    context.access.notes.extend_from_slice(substitutes);
    context.lab.bring_up()?;
    runner.describe(context.lab)?;
    context.lab.save_ruleset("as committed");
    // A container is slow to start, so start it while the grants are checked.
    context.lab.client()?.start_prober(Source::Container)
}

/// The notes that tell a reader what the run does not show about the real instance.
fn what_was_replaced(config: &UncheckedConfig) -> Vec<String> {
    let mut notes = vec![
        "The lab had a scratch tree, a fake key, Lever's own image, and a stand-in for the model \
         and for each tool. The real ones were not tested, nor were messaging, nested_virt and \
         the lifetimes of tokens.",
        "The grants were tried from the host, with each agent's certificate. Each agent that was \
         started also sent a sample of its requests from its own container.",
    ];
    if config.broker.llm_auth == LlmAuth::Subscription {
        notes.push(
            "In subscription mode every agent reaches the model directly, without the broker. \
             The table cannot show that.",
        );
    }
    if !config.allow_hosts.is_empty() || !config.deny_hosts.is_empty() {
        notes.push(
            "The lab had neither allow_hosts nor deny_hosts, and the table does not show them. \
             `lever egress check` says what they decide.",
        );
    }
    notes.into_iter().map(str::to_owned).collect()
}
