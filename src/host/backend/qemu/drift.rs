//! Compares the settings of a running VM with its config. This module does no I/O.

use super::inspect::{LiveSettings, SharedDirectory};
use crate::host::backend::{EMULATED, Machine, RESTART};
use crate::host::tree::FileId;

/// The directory that is at the config's `tree` path now.
#[derive(Clone, Copy)]
pub enum ConfiguredTree {
    Present(FileId),
    /// There is none, or the config asks for a private copy.
    Missing,
    /// See [`Machine::tree_was_replaced`]. A bring-up reports this itself and restarts the VM, so
    /// it is not drift, which would make the bring-up refuse.
    Replaced,
}

/// Returns a line for each way in which the VM exposes more than `wanted` allows.
pub fn config_drift(live: &LiveSettings, wanted: &Machine, tree: ConfiguredTree) -> Vec<String> {
    let mut drift = Vec::from_iter(tree_drift(&live.shared, wanted, tree));
    for device in &live.extra_shares {
        drift.push(format!(
            "mounts: the running machine has another share, {device}"
        ));
    }
    if live.nested_virt && !wanted.resources.nested_virt {
        drift.push("nested_virt: the running machine has it".to_owned());
    }
    if !live.kvm && !wanted.permits_emulation() {
        drift.push(EMULATED.to_owned());
    }
    drift
        .iter()
        .map(|line| format!("{line}; {RESTART}"))
        .collect()
}

fn tree_drift(shared: &SharedDirectory, wanted: &Machine, tree: ConfiguredTree) -> Option<String> {
    let mounted = match (shared, tree) {
        // `Backend::has_lost_file_server` reports a dead server.
        (SharedDirectory::NotServed, _) | (_, ConfiguredTree::Replaced) => return None,
        (SharedDirectory::Open { id, .. }, ConfiguredTree::Present(own)) if *id == own => {
            return None;
        }
        (SharedDirectory::StartedFor(path), _) if Some(path) == wanted.tree.as_ref() => {
            return None;
        }
        (SharedDirectory::Open { path, .. } | SharedDirectory::StartedFor(path), _) => {
            path.display().to_string()
        }
        (SharedDirectory::Hidden | SharedDirectory::Unknown, _) => {
            "a directory that Lever cannot identify".to_owned()
        }
    };
    Some(format!("tree: the running machine mounts {mounted}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Accel;

    fn id_of(path: &str) -> FileId {
        FileId::of(&std::fs::metadata(path).unwrap())
    }

    fn as_intended() -> LiveSettings {
        LiveSettings {
            kvm: true,
            nested_virt: false,
            shared: SharedDirectory::Open {
                id: id_of("/"),
                path: "/".into(),
            },
            extra_shares: Vec::new(),
        }
    }

    fn drifted_fields(live: &LiveSettings, wanted: &Machine) -> Vec<String> {
        let drift = config_drift(live, wanted, ConfiguredTree::Present(id_of("/")));
        assert!(
            drift.iter().all(|line| line.ends_with(RESTART)),
            "{drift:?}"
        );
        drift
            .iter()
            .map(|line| line.split(':').next().unwrap().to_owned())
            .collect()
    }

    #[test]
    fn each_drifted_field_is_named() {
        assert_eq!(
            drifted_fields(&as_intended(), &Machine::placeholder()),
            [""; 0]
        );
        let live = LiveSettings {
            kvm: false,
            nested_virt: true,
            shared: SharedDirectory::Open {
                id: id_of("/proc"),
                path: "/proc".into(),
            },
            extra_shares: vec!["virtio-9p-pci".to_owned()],
        };
        assert_eq!(
            drifted_fields(&live, &Machine::placeholder()),
            ["tree", "mounts", "nested_virt", "accel"]
        );
    }

    #[test]
    fn permitted_settings_and_narrower_settings_are_not_drift() {
        let live = LiveSettings {
            kvm: false,
            nested_virt: true,
            ..as_intended()
        };
        let mut by_config = Machine::placeholder();
        by_config.resources.accel = Accel::Tcg;
        by_config.resources.nested_virt = true;
        assert_eq!(drifted_fields(&live, &by_config), [""; 0]);
        assert_eq!(drifted_fields(&as_intended(), &by_config), [""; 0]);

        let mut by_option = Machine::placeholder();
        by_option.boot.may_emulate = true;
        assert_eq!(drifted_fields(&live, &by_option), ["nested_virt"]);
    }

    #[test]
    fn the_tree_is_compared_by_identity_and_an_unknown_directory_is_drift() {
        let wanted = Machine::placeholder();
        let present = ConfiguredTree::Present(id_of("/"));
        let same_path = || SharedDirectory::Open {
            id: id_of("/proc"),
            path: wanted.tree.clone().unwrap(),
        };
        for (shared, tree, is_drift) in [
            (same_path(), present, true),
            (same_path(), ConfiguredTree::Missing, true),
            (same_path(), ConfiguredTree::Replaced, false),
            (
                SharedDirectory::StartedFor(wanted.tree.clone().unwrap()),
                present,
                false,
            ),
            (
                SharedDirectory::StartedFor("/another".into()),
                present,
                true,
            ),
            (SharedDirectory::NotServed, present, false),
            (SharedDirectory::Unknown, present, true),
        ] {
            assert_eq!(
                tree_drift(&shared, &wanted, tree).is_some(),
                is_drift,
                "{shared:?}"
            );
        }
    }
}
