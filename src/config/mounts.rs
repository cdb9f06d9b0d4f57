//! Checks the directories of the tree that agents' containers mount.
//!
//! Agents can replace these directories, so a problem here blocks only the affected agent's start.

use std::path::Path;

use super::model::UncheckedConfig;
use crate::host::tree::{FileId, Tree};

pub struct MountFault {
    /// The config's key, such as `workers.0.dir`.
    pub key: String,
    pub agent: super::AgentName,
    pub message: String,
}

/// Returns the directories that cannot be mounted. A directory may be missing, but its path may not
/// contain a symlink, and no two directories may overlap on this filesystem.
pub fn mount_faults(config: &UncheckedConfig) -> Vec<MountFault> {
    let Some(Ok(tree)) = config.live_tree().map(Tree::open) else {
        return Vec::new();
    };
    let read_only = config.manager.read_only.iter().enumerate();
    let read_only = read_only.map(|(index, dir)| {
        (
            format!("manager.read_only.{index}"),
            &config.manager.agent,
            dir,
        )
    });
    let workers = config.workers.iter().enumerate();
    let workers =
        workers.map(|(index, worker)| (format!("workers.{index}.dir"), &worker.agent, &worker.dir));

    let mut faults = Vec::new();
    let mut earlier: Vec<(&Path, FileId, Vec<FileId>)> = Vec::new();
    for (key, agent, dir) in read_only.chain(workers) {
        let mut note = |message| {
            faults.push(MountFault {
                key: key.clone(),
                agent: agent.name.clone(),
                message,
            })
        };
        let Ok(chain) = tree.descend(dir).map_err(|fault| note(fault.to_string())) else {
            continue;
        };
        let Some(&own) = chain.last().filter(|_| chain.len() == dir.iter().count()) else {
            continue;
        };
        if let Some((other, ..)) = earlier
            .iter()
            .find(|(_, last, all)| chain.contains(last) || all.contains(&own))
        {
            note(format!(
                "`{}` overlaps `{}` on this filesystem; rename one of them",
                dir.display(),
                other.display()
            ));
        }
        earlier.push((dir, own, chain));
    }
    faults
}

/// Fails if this agent's directories cannot be mounted.
pub fn require_mounts(config: &UncheckedConfig, agent: &str) -> anyhow::Result<()> {
    match mount_faults(config)
        .into_iter()
        .find(|fault| fault.agent == agent)
    {
        Some(fault) => Err(crate::util::exit::BadInput::new(format!(
            "cannot start {agent}: {}",
            fault.message
        ))
        .into()),
        None => Ok(()),
    }
}
