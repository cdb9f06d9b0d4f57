//! The `mounts` step, which compares each running agent's mounts with the config.
//!
//! Guest root reads the mounts from outside the containers, so no agent takes part.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::config::UncheckedConfig;
use crate::host::agents::mounts;
use crate::measure::evidence;
use crate::measure::procfs::{Mounted, mounts};
use crate::measure::under_test::JailUnderTest;
use crate::protocol::control::TREE_MOUNT;
use crate::protocol::copy::GUEST_DIR;
use crate::results::{Evidence, Verdict};
use crate::util::text;

const HOMES: &str = "/home/lever/agents-v1";
const EXPECTED: &str = "as configured";

pub fn check(jail: &mut dyn JailUnderTest) -> Result<Vec<Evidence>> {
    let agents = jail.view().live_containers()?;
    if agents.is_empty() {
        let action = "root lists the agents' mounts";
        return Ok(vec![evidence::new(
            action,
            Verdict::Skipped,
            EXPECTED,
            "no agent is running",
        )]);
    }
    let mut evidence = Vec::new();
    for agent in agents {
        let script = format!(
            r#"id -u lever; cat /proc/self/mountinfo; echo
            read -r pid <"{HOMES}/$AGENT/pid" || [ -n "$pid" ]; cat "/proc/$pid/mountinfo""#
        );
        let variables = BTreeMap::from([("AGENT".to_owned(), agent.clone())]);
        let printed = jail.client()?.run_as_root(&script, &variables)?;
        let listings = printed.split_once('\n');
        let listings = listings.and_then(|(uid, rest)| Some((uid, rest.split_once("\n\n")?)));
        let (uid, (guest, container)) = listings.context("the guest listed no mounts")?;

        let inputs = format!("/run/user/{uid}/lever");
        let found = guarded_mounts(guest, container, &[TREE_MOUNT, GUEST_DIR, HOMES, &inputs]);
        let wanted = configured(jail.config(), &agent, &inputs);
        let extra = found
            .difference(&wanted)
            .map(|mount| format!("has {mount}"));
        let missing = wanted
            .difference(&found)
            .map(|mount| format!("lacks {mount}"));
        let differences = Vec::from_iter(extra.chain(missing));
        let (verdict, observed) = match differences[..] {
            [] => (Verdict::Pass, EXPECTED.to_owned()),
            _ => (Verdict::Fail, text::clip(&differences.join("; "), 800)),
        };
        let action = format!("root lists the mounts of {agent}");
        evidence.push(Evidence {
            control: (!found.is_disjoint(&wanted)).then(|| "its own mounts were found".to_owned()),
            ..evidence::new(action, verdict, EXPECTED, observed)
        });
    }
    Ok(evidence)
}

/// The mounts that the config gives the agent. An agent that it does not name gets none.
fn configured(config: &UncheckedConfig, agent: &str, inputs: &str) -> BTreeSet<String> {
    let of_tree = match config
        .workers
        .iter()
        .find(|worker| worker.agent.name == agent)
    {
        Some(worker) => mounts::of_worker(&worker.dir),
        None if config.manager.agent.name == agent => mounts::of_manager(&config.manager.read_only),
        None => return BTreeSet::new(),
    };
    let mut wanted = BTreeSet::from([
        describe(
            &Path::new(HOMES).join(agent).join("home"),
            "/home/agent".as_ref(),
            false,
        ),
        describe(&Path::new(inputs).join(agent), "/run/lever".as_ref(), true),
    ]);
    for mount in of_tree {
        let source = Path::new(TREE_MOUNT).join(&mount.dir);
        wanted.insert(describe(&source, mount.at.as_ref(), mount.read_only));
    }
    wanted
}

/// The container's mounts whose source in the guest is inside or above a `guarded` directory.
fn guarded_mounts(guest: &str, container: &str, guarded: &[&str]) -> BTreeSet<String> {
    let guest = mounts(guest);
    let is_guarded = |source: &PathBuf| {
        let overlaps = |dir: &&str| source.starts_with(dir) || Path::new(dir).starts_with(source);
        guarded.iter().any(overlaps)
    };
    let described = |mount: &Mounted| {
        // A private copy is under two mounts, and the later one is `/lever`.
        let same_device = guest
            .iter()
            .rev()
            .filter(|known| known.device == mount.device);
        let mut sources = same_device
            .filter_map(|known| Some(known.at.join(mount.root.strip_prefix(&known.root).ok()?)));
        Some(describe(
            &sources.find(is_guarded)?,
            &mount.at,
            mount.read_only,
        ))
    };
    mounts(container).iter().filter_map(described).collect()
}

fn describe(source: &Path, at: &Path, read_only: bool) -> String {
    let access = if read_only { "read-only" } else { "writable" };
    format!(
        "{} at {}, {access}",
        source.components().as_path().display(),
        at.display()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_inside_or_above_a_guarded_directory_is_found() {
        let guest = "1 0 254:0 / / rw - ext4\n2 1 0:40 /share /lever rw - virtiofs";
        let container = "5 4 0:40 /share/a\\040b /workspace ro - virtiofs\n\
                         6 4 0:40 /share /all rw - virtiofs\n\
                         7 4 254:0 /home /mnt rw - ext4\n\
                         8 4 254:0 /opt/lever /opt/lever ro - ext4\n\
                         9 4 0:77 / / rw - overlay";
        let expected = [
            "/home at /mnt, writable",
            "/lever at /all, writable",
            "/lever/a b at /workspace, read-only",
        ];
        assert_eq!(
            Vec::from_iter(guarded_mounts(guest, container, &[TREE_MOUNT, HOMES])),
            expected
        );
    }
}
