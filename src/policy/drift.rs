//! How a live firewall differs from a policy.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::egress::Policy;
use super::listing::{Listing, port_accept};
use super::rule::{CHAIN, Family, Rule};
use crate::policy::Posture;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Drift {
    pub family: Family,
    pub kind: DriftKind,
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum DriftKind {
    ChainMissing,
    /// The guest has booted, and no policy has been applied since.
    Guard,
    RuleAdded,
    RuleRemoved,
    RuleChanged,
    RulesReordered,
    /// A rule that `iptables -S` omits or misprints.
    HiddenRule,
    OtherPorts,
    OtherAlias,
    OtherPosture,
    JumpMissing,
    JumpDoubled,
    JumpNotFirst,
    /// The table is dormant, or `OUTPUT` is attached to no hook.
    TableInactive,
    /// The other family has the policy, and this one has another or none.
    HalfApplied,
    /// `FORWARD` has a rule, or its policy is not to drop.
    ForwardingOpen,
    /// A rule outside Lever's chains can change where a packet goes.
    RedirectingRule,
}

crate::util::text::display_as_serialized!(DriftKind);

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.kind, self.family)
    }
}

/// Empty only if both families hold exactly the policy's rules, behind a jump that is first and unique,
/// and no packet can be forwarded or redirected past them.
pub fn drift(policy: &Policy, live: &Listing) -> Vec<Drift> {
    let chains = Family::BOTH.map(|family| chain_drift(policy, live, family));
    let mut found = Vec::new();
    for (family, chain) in Family::BOTH.into_iter().zip(chains) {
        use DriftKind::{ChainMissing, Guard, HalfApplied, OtherPosture};
        let is_behind =
            matches!(chain, Some(ChainMissing | Guard | OtherPosture)) && chains.contains(&None);
        let kinds = chain
            .into_iter()
            .chain(jump_drift(live, family))
            .chain(is_behind.then_some(HalfApplied));
        found.extend(
            kinds
                .chain(bypass_drift(live, family))
                .map(|kind| Drift { family, kind }),
        );
    }
    found
}

/// The expected rules against the live ones, for each family that has drifted.
pub fn diff(policy: &Policy, live: &Listing) -> String {
    let found = drift(policy, live);
    let mut text = String::new();
    for family in Family::BOTH {
        let kinds: Vec<_> = found
            .iter()
            .filter(|one| one.family == family)
            .map(|one| one.kind.to_string())
            .collect();
        if kinds.is_empty() {
            continue;
        }
        let mut expected = vec![format!("-A OUTPUT -j {CHAIN}")];
        expected.extend(policy.rules(family).iter().map(Rule::to_string));
        // Rules after the last jump cannot let a packet past Lever's chain, so they are left out.
        let through_jumps = live.nft.jumps(family).last().copied().unwrap_or(0);
        let mut actual: Vec<_> = live.nft.chain(family, "OUTPUT")[..through_jumps]
            .iter()
            .map(ToString::to_string)
            .collect();
        actual.extend(complete_lines(live, family));

        expected.push("-P FORWARD DROP".to_owned());
        actual.extend(
            live.nft
                .forward_policy_drops(family)
                .then(|| "-P FORWARD DROP".to_owned()),
        );
        actual.extend(
            live.nft
                .chain(family, "FORWARD")
                .iter()
                .map(ToString::to_string),
        );
        actual.extend(
            live.nft
                .redirects
                .iter()
                .filter(|rule| rule.affects(family))
                .map(ToString::to_string),
        );

        text += &format!("@@ {family}: {}\n", kinds.join(", "));
        let [expected, actual] = [expected, actual].map(|lines| lines.join("\n") + "\n");
        for hunk in similar::TextDiff::from_lines(&expected, &actual)
            .unified_diff()
            .context_radius(1)
            .iter_hunks()
        {
            for change in hunk.iter_changes() {
                text += &format!("{} {}", change.tag(), change.value());
            }
        }
    }
    text
}

fn chain_drift(policy: &Policy, live: &Listing, family: Family) -> Option<DriftKind> {
    let in_kernel = live.nft.chain(family, CHAIN);
    let Some(lines) = live.chain(family) else {
        return Some(if in_kernel.is_empty() {
            DriftKind::ChainMissing
        } else {
            DriftKind::HiddenRule
        });
    };
    if in_kernel.len() != lines.len()
        || in_kernel
            .iter()
            .zip(lines)
            .any(|(rule, line)| !rule.is_shown_by(line))
    {
        return Some(DriftKind::HiddenRule);
    }
    let expected: Vec<String> = policy.rules(family).iter().map(Rule::to_string).collect();
    if lines == expected {
        return None;
    }
    let (missing, extra) = (without(&expected, lines), without(lines, &expected));
    let alias = policy.aliases.get(family);
    let on_alias = |line: &&String| {
        port_accept(line)
            .and_then(|host| host.parse().ok())
            .is_some_and(|host| Some(host) == alias.map(ipnet::IpNet::from))
    };
    let edits = missing.len() + extra.len();
    Some(if live.is_guard(family) {
        DriftKind::Guard
    } else if edits == 0 {
        DriftKind::RulesReordered
    } else if edits > 1
        && !lines.is_empty()
        && live.is_closed(family) != (policy.posture == Posture::Closed)
    {
        DriftKind::OtherPosture
    } else if live.alias(family).is_some_and(|named| Some(named) != alias) {
        DriftKind::OtherAlias
    } else if missing.iter().chain(&extra).all(on_alias) {
        DriftKind::OtherPorts
    } else if missing.is_empty() {
        DriftKind::RuleAdded
    } else if extra.is_empty() {
        DriftKind::RuleRemoved
    } else {
        DriftKind::RuleChanged
    })
}

fn jump_drift(live: &Listing, family: Family) -> Vec<DriftKind> {
    let output = live.nft.chain(family, "OUTPUT");
    let jumps = live.nft.jumps(family).len();
    let first = output.first().is_some_and(|rule| rule.is_plain_jump());
    let inactive = live.nft.is_dormant(family) || (jumps > 0 && !live.nft.is_hooked(family));
    let checks = [
        (jumps == 0, DriftKind::JumpMissing),
        (jumps > 1, DriftKind::JumpDoubled),
        (jumps > 0 && !first, DriftKind::JumpNotFirst),
        (inactive, DriftKind::TableInactive),
    ];
    checks
        .into_iter()
        .filter_map(|(found, kind)| found.then_some(kind))
        .collect()
}

/// The ways in which a packet can leave without being judged by its real destination.
fn bypass_drift(live: &Listing, family: Family) -> impl Iterator<Item = DriftKind> {
    let forwards =
        !live.nft.forward_policy_drops(family) || !live.nft.chain(family, "FORWARD").is_empty();
    let redirects = live.nft.redirects.iter().any(|rule| rule.affects(family));
    forwards
        .then_some(DriftKind::ForwardingOpen)
        .into_iter()
        .chain(redirects.then_some(DriftKind::RedirectingRule))
}

/// The chain as iptables prints it. Where iptables omits part of a rule, nft's version is used.
fn complete_lines(live: &Listing, family: Family) -> Vec<String> {
    let in_kernel = live.nft.chain(family, CHAIN);
    let printed = live
        .chain(family)
        .filter(|lines| lines.len() == in_kernel.len())
        .unwrap_or_default();
    let shown = in_kernel
        .iter()
        .enumerate()
        .map(|(index, rule)| match printed.get(index) {
            Some(line) if rule.is_shown_by(line) => line.clone(),
            _ => rule.to_string(),
        });
    shown.collect()
}

/// The lines of `these` that `those` lack, counting repeats.
fn without<'a>(these: &'a [String], those: &[String]) -> Vec<&'a String> {
    let mut left: Vec<&String> = these.iter().collect();
    for line in those {
        if let Some(index) = left.iter().position(|candidate| *candidate == line) {
            left.remove(index);
        }
    }
    left
}
