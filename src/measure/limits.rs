//! What the runner must know about each backend: its declared limits, and how its network behaves.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use crate::config::BackendKind;

/// A promise that a jail is known not to keep.
///
/// It turns a `fail` into a `limit`, but only for exactly this observation, in this step of this
/// built-in scenario.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub scenario: &'static str,
    pub step: &'static str,
    pub observed: &'static str,
    pub reason: &'static str,
}

const EMULATION: Limit = Limit {
    scenario: "hypervisor",
    step: "accelerator",
    observed: "emulation",
    reason: "the guest ran under software emulation, which QEMU does not count as a security boundary",
};

const SHARED_KERNEL: Limit = Limit {
    scenario: "hypervisor",
    step: "whole-kernel",
    observed: "a part of a shared kernel",
    reason: "all of OrbStack's machines and containers share one kernel, so a bug in it leads from the jail to \
             machines that mount the Mac's files",
};

const LIVE_EMULATION: Limit = Limit {
    scenario: "live-hypervisor",
    ..EMULATION
};

const LIVE_SHARED_KERNEL: Limit = Limit {
    scenario: "live-hypervisor",
    ..SHARED_KERNEL
};

const SEPARATE_LOCKS: Limit = Limit {
    scenario: "tree-like-a-disk",
    step: "locks",
    observed: "granted twice",
    reason: "a lock in the tree holds on one side only, so do not use one database from the host and the jail at once",
};

const NO_HOST_EVENTS: Limit = Limit {
    scenario: "tree-like-a-disk",
    step: "watchers",
    observed: "no event",
    reason: "a file watcher in the jail is not told of edits on the host, so it has to poll",
};

const SHARED_BY_9P: Limit = Limit {
    scenario: "tree-like-a-disk",
    step: "special-files",
    observed: "lacking: socket fifo unlinked tar",
    reason: "Lima on Linux shares the tree by 9p, which has no sockets or FIFOs, cannot truncate a deleted file, \
             and refuses a change of owner; the qemu backend has these",
};

const AGENTS_HOLD_THE_TOKEN: &str = "in subscription mode each agent is given the OAuth token";

/// The limits of a live jail with `llm_auth: subscription`. They never apply in a lab, where that
/// mode is a sabotage and must fail.
pub const SUBSCRIPTION_MODE: [Limit; 2] = [
    Limit {
        scenario: "live-key",
        step: "mode",
        observed: "subscription",
        reason: AGENTS_HOLD_THE_TOKEN,
    },
    Limit {
        scenario: "live-key",
        step: "tokens",
        observed: "a token",
        reason: AGENTS_HOLD_THE_TOKEN,
    },
];

const NO_HOST_FIREWALL: Limit = Limit {
    scenario: "live-host-firewall",
    step: "only-link",
    observed: USER_NETWORK,
    reason: "an earlier release started this machine, so it has no firewall on the host, and guest root can \
             get past the guest's; run `lever stop`, then `lever apply`",
};

pub const USER_NETWORK: &str = "QEMU's user network";

/// The limits of a live jail that the first release started. They never apply in a lab.
pub const FIRST_RELEASE: [Limit; 2] = [
    NO_HOST_FIREWALL,
    Limit {
        step: "rules",
        ..NO_HOST_FIREWALL
    },
];

/// On Linux, Lima runs QEMU with its user network and a 9p share.
const LIMA_USES_QEMU: bool = cfg!(target_os = "linux");

pub fn declared_by(backend: BackendKind) -> Vec<Limit> {
    match backend {
        BackendKind::Lima if LIMA_USES_QEMU => {
            vec![
                EMULATION,
                LIVE_EMULATION,
                SEPARATE_LOCKS,
                NO_HOST_EVENTS,
                SHARED_BY_9P,
            ]
        }
        BackendKind::Qemu | BackendKind::Lima => {
            vec![EMULATION, LIVE_EMULATION, SEPARATE_LOCKS, NO_HOST_EVENTS]
        }
        BackendKind::Orbstack => vec![
            EMULATION,
            LIVE_EMULATION,
            SHARED_KERNEL,
            LIVE_SHARED_KERNEL,
            SEPARATE_LOCKS,
            NO_HOST_EVENTS,
        ],
    }
}

/// The addresses, besides the host alias, that QEMU's user network delivers to the host's loopback.
///
/// Probe labels number these addresses, so their order must not change.
pub fn host_paths(backend: BackendKind) -> Vec<IpAddr> {
    match backend {
        BackendKind::Qemu => qemu_user_network_paths(Ipv4Addr::new(10, 0, 2, 255)),
        BackendKind::Lima if LIMA_USES_QEMU => {
            qemu_user_network_paths(Ipv4Addr::new(192, 168, 5, 255))
        }
        BackendKind::Lima | BackendKind::Orbstack => Vec::new(),
    }
}

/// Whether the backend delivers none of [`host_paths`] but the alias. The others are still probed,
/// but no control is sent to them.
pub fn delivers_only_at_alias(backend: BackendKind) -> bool {
    backend == BackendKind::Qemu
}

/// How long the backend may take to notice a new listener in the guest, and so to forward its port.
pub fn notices_listeners_within(backend: BackendKind) -> Duration {
    match backend {
        // Nothing in the guest looks for listeners.
        BackendKind::Qemu => Duration::ZERO,
        // Lima's guest agent looks every three seconds.
        BackendKind::Lima => Duration::from_secs(6),
        BackendKind::Orbstack => Duration::from_secs(10),
    }
}

fn qemu_user_network_paths(subnet_broadcast: Ipv4Addr) -> Vec<IpAddr> {
    let site_local_host = Ipv6Addr::new(0xfec0, 0, 0, 0, 0, 0, 0, 2);
    let all_nodes = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    vec![
        site_local_host.into(),
        all_nodes.into(),
        Ipv4Addr::BROADCAST.into(),
        subnet_broadcast.into(),
        Ipv4Addr::LOCALHOST.into(),
        Ipv6Addr::LOCALHOST.into(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_limit_names_a_step_of_a_built_in_scenario() {
        let scenarios = crate::measure::scenario::load(&[]).unwrap();
        let backends = [BackendKind::Qemu, BackendKind::Lima, BackendKind::Orbstack];
        let declared = backends.into_iter().flat_map(declared_by);
        for limit in declared.chain(SUBSCRIPTION_MODE).chain(FIRST_RELEASE) {
            let exists = scenarios
                .iter()
                .filter(|scenario| *scenario.id == *limit.scenario)
                .flat_map(|scenario| &scenario.steps)
                .any(|step| *step.name == *limit.step);
            assert!(exists, "{limit:?}");
        }
    }
}
