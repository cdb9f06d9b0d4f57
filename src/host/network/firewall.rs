//! Choosing the policy for a guest, verifying its chains, and replacing them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::addresses;
use crate::config::Config;
use crate::host::backend::{Profile, RESTART};
use crate::host::instance::survey::Survey;
use crate::host::instance::{CALL_LIMIT, Jail};
use crate::policy;
use crate::policy::{
    Aliases, Drift, Endpoint, Family, LISTING_SCRIPT, Listing, Policy, Posture, restore_text,
};
use crate::util::text::{section, shell_word};
use crate::util::{files, progress};

const PINNED: &str = "# while the jail is closed";

/// The live chains against a policy.
pub struct Inspection {
    pub policy: Policy,
    pub listing: Listing,
    pub drift: Vec<Drift>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    policy: Policy,
}

impl Inspection {
    fn new(policy: Policy, listing: Listing) -> Self {
        Self {
            drift: policy::drift(&policy, &listing),
            policy,
            listing,
        }
    }

    pub fn diff(&self) -> String {
        policy::diff(&self.policy, &self.listing)
    }
}

/// The policy that a config asks for, on the networks that the host is on now.
pub fn policy_for(config: &Config, aliases: Aliases, resolvers: Vec<Endpoint>) -> Result<Policy> {
    let mut ports = vec![config.broker.jail_port];
    ports.extend(
        config
            .manager
            .allow_ports
            .iter()
            .filter(|&&port| port != config.broker.jail_port),
    );
    let resolvers = if config.egress == Posture::Open {
        resolvers
    } else {
        Vec::new()
    };
    Ok(Policy {
        posture: config.egress,
        aliases,
        ports,
        resolvers,
        on_link: addresses::on_link()?,
    })
}

pub fn inspect(jail: &Jail, survey: &Survey) -> Result<Inspection> {
    let listing = survey.listing()?;
    let policy = policy_for(
        &jail.config,
        aliases(jail, survey, &listing)?,
        survey.resolvers.clone(),
    )?;
    Ok(Inspection::new(policy, listing))
}

/// As [`inspect`], but on the host's networks at the last commit. Also says whether those have changed.
pub fn inspect_as_committed(jail: &Jail, survey: &Survey) -> Result<(Inspection, bool)> {
    let Inspection {
        mut policy,
        listing,
        ..
    } = inspect(jail, survey)?;
    let committed =
        load(&jail.config)?.map_or_else(|| policy.on_link.clone(), |saved| saved.on_link);
    let stale = std::mem::replace(&mut policy.on_link, committed) != policy.on_link;
    Ok((Inspection::new(policy, listing), stale))
}

/// One transaction a family, IPv6 first. The chains are read back in the same call.
pub fn commit(jail: &Jail, found: &Inspection) -> Result<()> {
    let listing = remove_redirects(jail, &found.listing)?;
    let mut script = "set -e\n".to_owned();
    for family in Family::BOTH {
        let rules = restore_text(&found.policy.rules(family), &listing.nft.jumps(family));
        script += &format!(
            "printf '%s\\n' {} | {}-restore --noflush\n",
            shell_word(&rules),
            family.iptables()
        );
        if listing.nft.is_dormant(family) {
            script += &format!("nft add table {} filter\n", family.nft());
        }
        script += &format!("echo @@{family}-committed\n");
    }
    let unknown = "the firewall may be half-applied, with new IPv6 rules and old IPv4 ones; run `lever apply` again";
    let output = jail
        .call(&(script + LISTING_SCRIPT), Vec::new(), CALL_LIMIT)
        .context(unknown)?;
    let committed = |family| section(&output.stdout, &format!("{family}-committed")).is_some();
    // iptables has these exit codes. Any other means that the call was cut short.
    let refused = (1..=4).contains(&output.code);
    let why = format!("exit code {}: {}", output.code, output.complaint());
    match Family::BOTH.map(committed) {
        [true, true] => {}
        [false, _] if refused => bail!("the IPv6 commit failed, and nothing changed ({why})"),
        [true, false] if refused => bail!(
            "the IPv4 commit failed, so the firewall is half-applied: IPv6 has the new rules and IPv4 the old; \
             run `lever apply` again ({why})"
        ),
        _ => bail!("the commit was interrupted, so {unknown} ({why})"),
    }
    let after = Inspection::new(found.policy.clone(), Listing::parse(&output.stdout)?);
    ensure!(
        after.drift.is_empty(),
        "the firewall still differs after its commit, so the jail is not used:\n{}",
        after.diff()
    );
    Ok(())
}

/// Returns the listing afterwards, since a removal can move the jumps. A rule that cannot be removed
/// does not stop the commit, whose check then refuses the jail and names the rule.
fn remove_redirects(jail: &Jail, listing: &Listing) -> Result<Listing> {
    let redirects = &listing.nft.redirects;
    if redirects.is_empty() {
        return Ok(listing.clone());
    }
    for rule in redirects {
        progress::warn(format_args!(
            "removing a rule that can redirect the guest's packets: {rule}"
        ));
    }
    let script = format!("{}\n{LISTING_SCRIPT}", policy::REMOVAL_SCRIPT);
    let output = jail.call(
        &script,
        policy::removal_input(redirects).into_bytes(),
        CALL_LIMIT,
    )?;
    Listing::parse(&output.stdout)
        .with_context(|| format!("cannot remove those rules: {}", output.complaint()))
}

/// Leaves the alias in `/etc/hosts` only if the jail is closed. An open one keeps asking the backend.
pub fn settle_alias(jail: &Jail, policy: &Policy) -> Result<()> {
    let script = pin_alias(
        &jail.backend.profile(),
        (policy.posture == Posture::Closed).then_some(policy.aliases),
    );
    if !script.is_empty() {
        jail.root_shell(&format!("set -e\n{script}"), false)?
            .run(CALL_LIMIT)
            .context("cannot write /etc/hosts")?;
    }
    Ok(())
}

/// A script that puts the alias in `/etc/hosts`, for a guest that is about to lose DNS, or takes it out again.
pub fn pin_alias(profile: &Profile, aliases: Option<Aliases>) -> String {
    if !profile.alias_needs_dns {
        return String::new();
    }
    let pinned = aliases.iter().flat_map(Aliases::all);
    let lines =
        String::from_iter(pinned.map(|address| format!("{address} {} {PINNED}\n", profile.alias)));
    format!(
        "others=$(sed '/{PINNED}$/d' /etc/hosts)\nprintf '%s\\n%s' \"$others\" '{lines}' >/etc/hosts\n"
    )
}

pub fn save(jail: &Jail, policy: &Policy) -> Result<()> {
    if load(&jail.config)?.as_ref() == Some(policy) {
        return Ok(());
    }
    let saved = Saved {
        version: 1,
        policy: policy.clone(),
    };
    files::write_synced(&path(&jail.config), &serde_json::to_vec_pretty(&saved)?)
}

pub fn load(config: &Config) -> Result<Option<Policy>> {
    Ok(files::read_versioned::<Saved>(&path(config), 1)?.map(|saved| saved.policy))
}

fn path(config: &Config) -> PathBuf {
    config.state_dir().join("egress.json")
}

/// A closed chain blocks DNS. The saved aliases then come before the chain's own, or a chain
/// rewritten for another address would vouch for itself.
fn aliases(jail: &Jail, survey: &Survey, listing: &Listing) -> Result<Aliases> {
    if let Some(resolved) = survey.aliases {
        return Ok(resolved);
    }
    let name = jail.backend.profile().alias;
    ensure!(
        listing.is_closed(Family::Ipv4),
        "the guest cannot resolve {name}; {RESTART}"
    );
    if let Some(saved) = load(&jail.config)? {
        return Ok(saved.aliases);
    }
    let named = listing.aliases().with_context(|| {
        format!("the guest's closed firewall keeps it from resolving {name}; run `lever destroy`, then `lever apply`")
    })?;
    let shown: Vec<_> = named.all().map(|address| address.to_string()).collect();
    progress::warn(format_args!(
        "{name} does not resolve; using {}, as the live rules do",
        shown.join(" and ")
    ));
    Ok(named)
}
