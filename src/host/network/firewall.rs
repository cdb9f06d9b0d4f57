//! The guest's firewall: choosing its policy, verifying its rules, and replacing them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{addresses, proxy_process};
use crate::config::UncheckedConfig;
use crate::host::backend::RESTART;
use crate::host::instance::Instance;
use crate::policy::{
    self, Aliases, Drift, Endpoint, Family, Listing, Policy, Posture, restore_text,
};
use crate::protocol::control::{
    CommitResult, CommitRules, DeleteRules, FamilyRules, GuestState, PinAlias, ResolverState,
};
use crate::util::{files, progress};

/// The guest's rules, compared with a policy.
pub struct Inspection {
    pub policy: Policy,
    pub listing: Listing,
    pub drift: Vec<Drift>,
}

/// `egress.json`: the policy of the last bring-up.
#[derive(Serialize, Deserialize)]
struct SavedPolicy {
    version: u32,
    policy: Policy,
}

impl Inspection {
    fn new(policy: Policy, listing: Listing) -> Self {
        let drift = policy::drift(&policy, &listing);
        Self {
            policy,
            listing,
            drift,
        }
    }

    pub fn diff(&self) -> String {
        policy::diff(&self.policy, &self.listing)
    }
}

/// The policy that a config asks for, given the networks that the host is on now.
pub fn policy_for(
    config: &UncheckedConfig,
    aliases: Aliases,
    resolvers: Vec<Endpoint>,
) -> Result<Policy> {
    let resolvers = if config.egress == Posture::Open {
        resolvers
    } else {
        Vec::new()
    };
    Ok(Policy {
        posture: config.egress,
        aliases,
        ports: allowed_ports(config),
        resolvers,
        on_link: addresses::on_link()?,
        denied: config.denied_ranges(),
    })
}

/// The ports of the host's loopback that the jail may reach. The broker's is first, and the egress
/// proxy's is last.
pub(super) fn allowed_ports(config: &UncheckedConfig) -> Vec<u16> {
    let broker_port = config.broker.jail_port;
    let allowed = config.manager.allow_ports.iter();
    let others = allowed.filter(|&&port| port != broker_port);
    let ports = [&broker_port].into_iter().chain(others);
    let ports = ports.map(|port| port.get());
    ports.chain(proxy_process::port(config)).collect()
}

pub fn inspect(instance: &Instance, guest: &GuestState) -> Result<Inspection> {
    let listing = guest.listing()?;
    let aliases = aliases(instance, guest, &listing)?;
    let policy = policy_for(&instance.config, aliases, guest.resolvers.clone())?;
    Ok(Inspection::new(policy, listing))
}

/// As [`inspect`], but with the networks that the host was on at the last commit. Also returns
/// whether the host has changed networks since.
pub fn inspect_as_committed(instance: &Instance, guest: &GuestState) -> Result<(Inspection, bool)> {
    let Inspection {
        mut policy,
        listing,
        ..
    } = inspect(instance, guest)?;
    let mut has_moved = false;
    if let Some(saved) = load(&instance.config)? {
        has_moved = saved.on_link != policy.on_link;
        policy.on_link = saved.on_link;
    }
    Ok((Inspection::new(policy, listing), has_moved))
}

/// Replaces the rules with one transaction for each family, IPv6 first. Then checks the result.
pub fn commit(instance: &Instance, found: &Inspection) -> Result<()> {
    let listing = remove_redirects(instance, &found.listing)?;
    let request = CommitRules(Family::BOTH.map(|family| FamilyRules {
        family,
        transaction: restore_text(&found.policy.rules(family), &listing.nft.jumps(family)),
        activate_table: listing.nft.is_dormant(family),
    }));
    let result = instance.ask(request).context(
        "the commit was interrupted, so the firewall may be half-applied, with new IPv6 rules and \
         old IPv4 ones; run `lever apply` again",
    )?;
    let committed = match result {
        CommitResult::Committed(listing) => Listing::parse(&listing)?,
        CommitResult::Refused {
            family: Family::Ipv6,
            message,
        } => {
            bail!("the IPv6 commit failed, and nothing changed ({message})")
        }
        CommitResult::Refused {
            family: Family::Ipv4,
            message,
        } => bail!(
            "the IPv4 commit failed, so the firewall is half-applied: IPv6 has the new rules and \
             IPv4 the old; run `lever apply` again ({message})"
        ),
    };
    let after = Inspection::new(found.policy.clone(), committed);
    ensure!(
        after.drift.is_empty(),
        "the firewall still differs after its commit, so the jail is not used:\n{}",
        after.diff()
    );
    Ok(())
}

/// Returns a new listing, because removing a rule can move the jumps in `OUTPUT`. If a rule cannot
/// be removed, the commit still goes ahead, and its check then refuses the jail and names the rule.
fn remove_redirects(instance: &Instance, listing: &Listing) -> Result<Listing> {
    let redirects = &listing.nft.redirects;
    if redirects.is_empty() {
        return Ok(listing.clone());
    }
    for rule in redirects {
        progress::warn(format_args!(
            "removing a rule that can redirect the guest's packets: {rule}"
        ));
    }
    let handles = redirects.iter().map(|redirect| redirect.rule.clone());
    let after = instance
        .ask(DeleteRules(handles.collect()))
        .context("cannot remove those rules")?;
    Ok(Listing::parse(&after)?)
}

/// Keeps the alias in `/etc/hosts` only while the jail is closed. An open jail can use DNS.
pub fn pin_alias_if_closed(instance: &Instance, policy: &Policy) -> Result<()> {
    pin_alias(
        instance,
        (policy.posture == Posture::Closed).then_some(policy.aliases),
    )
}

/// Puts the alias in `/etc/hosts` or, with `None`, takes it out. Does nothing on a backend whose
/// guests can resolve the alias without DNS.
pub fn pin_alias(instance: &Instance, aliases: Option<Aliases>) -> Result<()> {
    let profile = instance.backend.profile();
    if !profile.alias_needs_dns {
        return Ok(());
    }
    let request = PinAlias {
        name: profile.alias.to_owned(),
        addresses: aliases.iter().flat_map(Aliases::all).collect(),
    };
    instance.ask(request).context("cannot write /etc/hosts")
}

pub fn save(instance: &Instance, policy: &Policy) -> Result<()> {
    if load(&instance.config)?.as_ref() == Some(policy) {
        return Ok(());
    }
    let saved = SavedPolicy {
        version: 1,
        policy: policy.clone(),
    };
    files::write_synced(&path(&instance.config), &serde_json::to_vec_pretty(&saved)?)
}

pub fn load(config: &UncheckedConfig) -> Result<Option<Policy>> {
    Ok(files::read_versioned::<SavedPolicy>(&path(config), 1)?.map(|saved| saved.policy))
}

fn path(config: &UncheckedConfig) -> PathBuf {
    config.state_dir().join("egress.json")
}

/// The alias may not resolve if the firewall is closed, or if Lever's resolver is broken. Then use the
/// saved addresses, because taking them from the live rules would check those rules against themselves.
fn aliases(instance: &Instance, guest: &GuestState, listing: &Listing) -> Result<Aliases> {
    if let Some(resolved) = guest.aliases {
        return Ok(resolved);
    }
    let name = instance.backend.profile().alias;
    ensure!(
        listing.is_closed(Family::Ipv4) || guest.resolver != ResolverState::NeverStarted,
        "the guest cannot resolve {name}; {RESTART}"
    );
    if let Some(saved) = load(&instance.config)? {
        return Ok(saved.aliases);
    }
    let named = listing.aliases().with_context(|| {
        format!(
            "the guest's closed firewall keeps it from resolving {name}; run `lever destroy`, \
             then `lever apply`"
        )
    })?;
    let shown = Vec::from_iter(named.all().map(|address| address.to_string())).join(" and ");
    progress::warn(format_args!(
        "{name} does not resolve; using {shown}, as the live rules do"
    ));
    Ok(named)
}
