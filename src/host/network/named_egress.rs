//! Keeps the two halves of egress by host name as the config says: the proxy on the host, and the
//! resolver in the guest.

use std::collections::{BTreeSet, HashSet};
use std::net::Ipv4Addr;

use anyhow::{Context, Result, ensure};

use super::firewall::{self, Inspection};
use super::{presets, proxy_process};
use crate::config;
use crate::host::backend::BootOptions;
use crate::host::instance::{GuestProgram, Instance};
use crate::policy::Posture;
use crate::policy::names::{AllowEntry, HostEntry};
use crate::protocol::control::{GuestState, ResolverSettings, ResolverState, SetUpNames};
use crate::util::progress;

/// Without a list, the guest's half only explains and counts what is blocked anyway. Then a guest
/// that cannot run it is still a usable jail.
pub(in crate::host) fn set_up_guest(
    instance: &Instance,
    guest: &GuestState,
    found: &Inspection,
) -> Result<()> {
    let tables = &found.listing.nft;
    let request = SetUpNames {
        count_drops: !tables.has_drops_table(),
        resolver: missing_settings(instance, guest, found)?,
        has_names_table: tables.has_names_table(),
    };
    if !request.count_drops && request.resolver.is_none() {
        return Ok(());
    }
    match instance
        .ask(request)
        .context("cannot set up the guest's resolver and its log")
    {
        Err(error) if !has_lists(instance) => {
            progress::warn(format_args!("{error:#}"));
            Ok(())
        }
        result => result,
    }
}

/// A line for each half that is not as the config says.
pub(in crate::host) fn drift(
    instance: &Instance,
    guest: &GuestState,
    found: &Inspection,
) -> Result<Vec<String>> {
    let config = &instance.config;
    let wanted = proxy_process::rules_for(config)?;
    let proxy = match instance.egress_proxy().live_rules() {
        Ok(Some(live))
            if (&live.openings, &live.denials) == (&wanted.openings, &wanted.denials) =>
        {
            None
        }
        Ok(None) if proxy_process::port(config).is_none() && !has_lists(instance) => None,
        Ok(None) if !proxy_process::is_needed(config) => None,
        Ok(None) => Some("the egress proxy is not running"),
        Ok(Some(_)) | Err(_) => Some("the egress proxy does not have the config's hosts"),
    };
    let is_behind = has_lists(instance) && missing_settings(instance, guest, found)?.is_some();
    let resolver = is_behind.then_some("the guest's resolver does not have the config's hosts");
    let faults = proxy.into_iter().chain(resolver);
    Ok(faults
        .map(|fault| format!("egress: {fault}; run `lever apply`"))
        .collect())
}

impl Instance {
    /// Makes `change` to the `allow_hosts` of the running jail. Other edits of the config wait for a
    /// bring-up, except that the proxy takes up new denials.
    pub fn change_allowed_hosts(&self, change: impl Fn(&mut Vec<AllowEntry>)) -> Result<()> {
        const NEEDS_APPLY: &str =
            "the file is changed, but the jail needs a bring-up first; run `lever apply`";
        let applied = || -> Result<Instance> {
            let applied = config::applied_in(&self.config.root)?;
            let mut applied = applied
                .filter(|own| own.egress == Posture::Closed)
                .context(NEEDS_APPLY)?;
            change(&mut applied.allow_hosts);
            let known = HashSet::<_>::from_iter(applied.deny_hosts.clone());
            let new = self
                .config
                .deny_hosts
                .iter()
                .filter(|own| !known.contains(own));
            applied.deny_hosts.extend(new.cloned());
            Instance::open(applied, BootOptions::default())
        };
        // This comes before the lock, which the guest can keep another command holding.
        applied()?.egress_proxy().enforce_if_running()?;
        let _lock = self.lock_running()?;
        let applied = applied()?;
        config::record_allowed_hosts(&applied.config)?;
        presets::refresh(&applied.config)?;
        applied.egress_proxy().enforce_if_running()?;
        ensure!(applied.egress_proxy().live_rules()?.is_some(), NEEDS_APPLY);
        let guest = applied.guest_state()?;
        set_up_guest(&applied, &guest, &firewall::inspect(&applied, &guest)?)
    }
}

fn has_lists(instance: &Instance) -> bool {
    !instance.config.allow_hosts.is_empty() || !instance.config.denied_names().is_empty()
}

/// The settings that the guest's resolver should have, unless it has them or is not wanted.
fn missing_settings(
    instance: &Instance,
    guest: &GuestState,
    found: &Inspection,
) -> Result<Option<ResolverSettings>> {
    let config = &instance.config;
    if !proxy_process::is_needed(config) && guest.resolver == ResolverState::NeverStarted {
        return Ok(None);
    }
    let alias_address = found.policy.aliases.v4;
    let settings = ResolverSettings {
        build: GuestProgram::get(config.backend)?.sha256.clone(),
        is_closed: config.egress == Posture::Closed,
        denied: config.denied_names(),
        addresses: listed_addresses(instance, alias_address)?,
        alias: instance.backend.profile().alias.to_owned(),
        alias_address,
        proxy_port: proxy_process::port(config),
    };
    let is_current = found.listing.nft.has_names_table()
        && guest.resolver == ResolverState::Running(settings.digest().into());
    Ok((!is_current).then_some(settings))
}

fn listed_addresses(instance: &Instance, alias: Ipv4Addr) -> Result<Vec<Ipv4Addr>> {
    let openings = proxy_process::rules_for(&instance.config)?.openings;
    let addresses =
        BTreeSet::from_iter(openings.iter().filter_map(|opening| match opening.hosts {
            HostEntry::Address(address, _) => Some(address),
            HostEntry::Names(..) => None,
        }));
    ensure!(
        !addresses.contains(&alias),
        "allow_hosts lists {alias}, which in the jail is the host itself; list that server's name"
    );
    Ok(addresses.into_iter().collect())
}
