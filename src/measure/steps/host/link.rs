//! Checks that the guest's only network is the network process, and that the process has the
//! config's rules.

use anyhow::{Context, Result, ensure};

use super::findings::{self, Findings};
use super::{qemu, roles};
use crate::config::BackendKind;
use crate::host::network::host_firewall::{self, HostFirewall};
use crate::host::network::messages::{HostRules, Status};
use crate::measure::limits;
use crate::measure::scenario::Role;
use crate::measure::under_test::JailUnderTest;
use crate::results::Evidence;

/// The entries of `info network` for the hub, the link and the guest's card, as `NAMES` and `TYPE`.
const INTENDED: [(&str, &str); 2] = [("link-port: link", "socket"), ("net: ", "nic")];
const HUB: &str = "hub 0";

pub fn check_only_link(jail: &dyn JailUnderTest) -> Result<Evidence> {
    let action = "the host asks QEMU where the guest's frames go";
    check(jail, action, "only to the network process", |status| {
        let dir = roles::machine_dir(jail).context(qemu::NO_QEMU)?;
        let faults = faults_in(&qemu::run_command(&dir, "info network")?);
        // The process exits when its link closes. So if it has had frames, it is on QEMU's link.
        ensure!(
            !faults.is_empty() || status.counters.frames > 0,
            "the network process has had no frame from the guest"
        );
        let control = "QEMU listed the link, and the process has had frames from it";
        Ok(Findings::new(faults, control))
    })
}

pub fn check_rules(jail: &dyn JailUnderTest) -> Result<Evidence> {
    let action = "the host reads the network process's rules";
    check(jail, action, "the config's rules", |status| {
        let faults = differences(&status.rules, &host_firewall::rules_for(jail.config()));
        Ok(Findings::new(faults, "the process reported its rules"))
    })
}

/// The client of the jail's network process. The process may not exist.
pub fn firewall(jail: &dyn JailUnderTest) -> Result<HostFirewall> {
    let dir = roles::machine_dir(jail).context(qemu::NO_QEMU)?;
    Ok(HostFirewall::new(&dir))
}

/// Fails if the machine has no network process, and otherwise lets `inspect` judge.
fn check(
    jail: &dyn JailUnderTest,
    action: &str,
    expected: &str,
    inspect: impl Fn(Status) -> Result<Findings>,
) -> Result<Evidence> {
    if jail.config().backend != BackendKind::Qemu {
        let reason = "this backend has no firewall on the host";
        return Ok(findings::skipped(action, reason));
    }
    let found = if roles::has_user_network(jail)? {
        Findings::new([limits::USER_NETWORK], "")
    } else if roles::find(jail, Role::Network).is_err() {
        Findings::new([host_firewall::DEAD_MESSAGE], "")
    } else {
        inspect(firewall(jail)?.status()?)?
    };
    Ok(found.into_evidence(action, expected))
}

/// Each line of `listing` is a hub's heading, or a backend or a card with its details. A port of a
/// hub starts with a backslash and the port's name.
fn faults_in(listing: &str) -> Vec<String> {
    let mut missing = Vec::from(INTENDED);
    let mut faults = Vec::new();
    for line in listing.lines().map(str::trim).filter(|line| *line != HUB) {
        let (names, details) = line.split_once(": index=").unwrap_or((line, ""));
        let kind = details.split(',').find_map(|x| x.strip_prefix("type="));
        let is_line = |&(start, own_kind): &(&str, &str)| {
            let on_hub = names.strip_prefix("\\ ");
            on_hub.is_some_and(|names| names.starts_with(start)) && kind == Some(own_kind)
        };
        match missing.iter().position(is_line) {
            Some(index) => drop(missing.remove(index)),
            None => faults.push(format!("also {}", names.trim_start_matches("\\ "))),
        }
    }
    faults.extend(
        missing
            .iter()
            .map(|(_, kind)| format!("no {kind} on the hub")),
    );
    faults
}

fn differences(live: &HostRules, wanted: &HostRules) -> Vec<String> {
    let HostRules {
        posture,
        ports,
        denied,
        exceptions,
    } = live;
    let mut found = Vec::new();
    found.extend((*posture != wanted.posture).then(|| format!("the {posture} posture")));
    found.extend((*ports != wanted.ports).then(|| "other ports".to_owned()));
    found.extend((*denied != wanted.denied).then(|| "other denied ranges".to_owned()));
    found.extend((*exceptions != wanted.exceptions).then(|| "an exception".to_owned()));
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Posture;

    const LINK: &str = " \\ link-port: link: index=0,type=socket,socket: fd=4\r\n";
    const CARD: &str = " \\ net: virtio-net-pci.0: index=0,type=nic,model=virtio-net-pci\r\n";

    #[test]
    fn anything_but_one_card_and_one_link_on_one_hub_is_a_fault() {
        let faults = |lines: &[&str]| faults_in(&format!("hub 0\r\n{}", lines.concat()));
        assert_eq!(faults(&[LINK, CARD]), [""; 0]);
        assert_eq!(faults(&[CARD]), ["no socket on the hub"]);
        assert_eq!(faults(&[LINK, LINK, CARD]), ["also link-port: link"]);
        assert_eq!(faults(&[LINK, "hub 1\r\n", CARD]), ["also hub 1"]);
        let unplugged = "x: index=0,type=user,net=10.0.2.0\r\n";
        assert_eq!(faults(&[LINK, CARD, unplugged]), ["also x"]);
        assert_eq!(
            faults(&[&LINK.replace("type=socket", "type=user"), CARD]),
            ["also link-port: link", "no socket on the hub"]
        );
        assert_eq!(faults_in("").len(), 2);
    }

    #[test]
    fn a_wider_posture_and_another_port_are_each_named() {
        let wanted = HostRules::closed();
        assert_eq!(differences(&wanted, &wanted), [""; 0]);
        let live = HostRules {
            posture: Posture::Open,
            ports: vec![80],
            ..HostRules::closed()
        };
        assert_eq!(
            differences(&live, &wanted),
            ["the open posture", "other ports"]
        );
    }
}
