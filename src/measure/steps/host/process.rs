//! The `process` step, which checks the jail's processes on the host as the kernel reports them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::findings::{self, Findings};
use super::{listeners, roles};
use crate::config::{self, BackendKind};
use crate::measure::procfs::{Process, Readings, Status, read_each};
use crate::measure::scenario::{ProcessCheck, ProcessExpectation, Role};
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;

/// A program may be a wrapper script, and a shell sets these variables by itself.
const SHELL_VARIABLES: [&str; 4] = ["PWD", "OLDPWD", "SHLVL", "_"];
/// Lima needs these to find its files and to start QEMU, and passes them on to its own processes.
const LIMA_VARIABLES: [&str; 4] = ["HOME", "XDG_CACHE_HOME", "LIMA_HOME", "QEMU_SYSTEM_X86_64"];
/// systemd gives `CAP_WAKE_ALARM` to each process of a local login. It only lets a timer wake the host.
const WAKE_ALARM: u64 = 1 << 35;

pub fn check_processes(jail: &dyn JailUnderTest, check: &ProcessCheck) -> Result<Vec<Evidence>> {
    let action = "the host looks at the jail's processes";
    if cfg!(not(target_os = "linux")) {
        return Ok(vec![findings::skipped(action, "this host has no /proc")]);
    }
    let mut evidence = Vec::new();
    for &role in check.of.iter() {
        let processes = roles::find(jail, role)?;
        if !processes.is_empty() {
            let found = check_role(jail, role, &processes, &check.expect);
            evidence.push(found.with_context(|| format!("cannot check {role}"))?);
        }
    }
    Ok(findings::or_nothing_to_check(
        evidence,
        action,
        *check.of == [Role::Tools],
    ))
}

fn check_role(
    jail: &dyn JailUnderTest,
    role: Role,
    processes: &[Process],
    expect: &ProcessExpectation,
) -> Result<Evidence> {
    let (subject, expected, found) = match expect {
        ProcessExpectation::Unprivileged => ("ids", "no privilege", privileges(processes)?),
        ProcessExpectation::SeccompFiltered => (
            "seccomp filters",
            "filtered",
            filters(jail, role, processes)?,
        ),
        ProcessExpectation::LoopbackOnly => (
            "listeners",
            "only on loopback",
            listeners::beyond_loopback(jail, role, processes)?,
        ),
        ProcessExpectation::NoOtherListener => (
            "listeners",
            "no other listener",
            listeners::unexpected(jail, role, processes)?,
        ),
        ProcessExpectation::NoSecretArguments => (
            "command line",
            "no secret",
            secrets_in(jail, read_each(processes, Process::arguments)?)?,
        ),
        ProcessExpectation::NoSecretVariables => (
            "environment",
            "no secret",
            secrets_in(jail, read_each(processes, Process::environment)?)?,
        ),
        ProcessExpectation::OnlyVariables(names) => (
            "environment",
            "no other variable",
            other_variables(jail, role, processes, names)?,
        ),
    };
    Ok(found.into_evidence(format!("the host reads the {subject} of {role}"), expected))
}

fn privileges(processes: &[Process]) -> Result<Findings> {
    let threads = read_each(processes, Process::threads)?;
    let mut faults = BTreeSet::new();
    for status in threads.values.iter().flatten() {
        faults.extend(privileges_in(status)?);
    }
    Ok(Findings {
        is_partial: threads.is_partial,
        ..Findings::new(faults, "the ids of each thread were read")
    })
}

/// The real, effective, saved and file system ids all count, because a thread can switch to each.
fn privileges_in(status: &Status) -> Result<Vec<&'static str>> {
    let mut found = Vec::new();
    for (field, fault) in [("Uid", "uid 0"), ("Gid", "gid 0"), ("Groups", "group 0")] {
        found.extend(status.numbers(field)?.contains(&0).then_some(fault));
    }
    // A thread's effective and ambient capabilities are always among its permitted ones.
    let permitted = u64::from_str_radix(status.field("CapPrm")?, 16)?;
    found.extend((permitted & !WAKE_ALARM != 0).then_some("capabilities"));
    Ok(found)
}

/// In a container every process inherits a filter, so only one more than that counts.
fn filters(jail: &dyn JailUnderTest, role: Role, processes: &[Process]) -> Result<Findings> {
    let broker = roles::find(jail, Role::Broker)?[0].fewest_filters()?;
    let inherited = broker.max(Process::this().fewest_filters()?);
    // The network process's child must open a file, and gets nothing from the guest.
    let processes = match role {
        Role::Network => &processes[..1],
        _ => processes,
    };
    let mut faults = BTreeSet::new();
    for process in processes {
        faults.extend((process.fewest_filters()? <= inherited).then_some("no filter"));
    }
    Ok(Findings::new(faults, "the broker has fewer filters"))
}

/// A fault names the secret, and never shows its value.
fn secrets_in(jail: &dyn JailUnderTest, texts: Readings<Vec<String>>) -> Result<Findings> {
    let words = Vec::from_iter(texts.values.iter().flatten());
    ensure!(texts.is_partial || !words.is_empty(), "it has no text");
    let mut faults = Vec::new();
    for (name, secret) in secrets(jail)? {
        let is_shown = words.iter().any(|word| word.contains(&secret));
        faults.extend(is_shown.then_some(name));
    }
    Ok(Findings {
        is_partial: texts.is_partial,
        ..Findings::new(faults, "each secret, and the process's own text, was read")
    })
}

fn secrets(jail: &dyn JailUnderTest) -> Result<Vec<(&'static str, String)>> {
    let config = jail.config();
    let mut secrets = Vec::new();
    for (name, path) in [
        ("the API key", &config.broker.api_key_file),
        ("the OAuth token", &config.manager.credential_file),
    ] {
        if let Some(path) = path {
            secrets.push((name, config::read_secret(path)?));
        }
    }
    for (name, file) in [
        ("the admin token", "admin.token"),
        ("the token key", "broker.key"),
    ] {
        let text = std::fs::read_to_string(config.state_dir().join(file))
            .with_context(|| format!("cannot read {name}"))?;
        secrets.push((name, text.trim().to_owned()));
    }
    Ok(secrets)
}

fn other_variables(
    jail: &dyn JailUnderTest,
    role: Role,
    processes: &[Process],
    names: &[String],
) -> Result<Findings> {
    // A tool may set variables for its own children, so read only what the broker gave it.
    let environments = match role {
        Role::Tools => read_each(&roles::tool_shims(jail)?, Process::environment)?,
        _ => read_each(processes, Process::environment)?,
    };
    let entries = environments.values.iter().flatten();
    let mut found = BTreeSet::from_iter(entries.filter_map(|entry| Some(entry.split_once('=')?.0)));
    ensure!(
        environments.is_partial || found.contains("PATH"),
        "its environment has no PATH, so the process has overwritten what it was started with"
    );
    let is_limas =
        jail.config().backend == BackendKind::Lima && matches!(role, Role::Qemu | Role::LimaAgent);
    found.retain(|name| {
        let is_allowed = names.iter().any(|allowed| allowed == name)
            || SHELL_VARIABLES.contains(name)
            || (is_limas && LIMA_VARIABLES.contains(name));
        !is_allowed
    });
    Ok(Findings {
        is_partial: environments.is_partial,
        ..Findings::new(found, "PATH was found")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_root_id_or_capability_is_a_privilege() {
        let plain = "Uid:\t7\t7\t7\t7\nGid:\t8\t8\t8\t8\nGroups:\t \nCapPrm:\t0000000000000000\n";
        let with = |from, to| privileges_in(&Status(plain.replace(from, to)));
        assert_eq!(with("", "").unwrap(), [""; 0]);
        assert_eq!(with("7\t7\n", "0\t7\n").unwrap(), ["uid 0"]);
        assert_eq!(with("Gid:\t8", "Gid:\t0").unwrap(), ["gid 0"]);
        assert_eq!(with("\t \n", "\t0 10 \n").unwrap(), ["group 0"]);
        assert_eq!(with("0000\n", "1000\n").unwrap(), ["capabilities"]);
        assert!(with("CapPrm", "Other").is_err());
    }
}
