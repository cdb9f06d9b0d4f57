//! Requests that the helper carries out as guest root.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

use super::{GuestText, requests};
use crate::policy::names::NamePattern;
use crate::policy::{Aliases, Endpoint, Family, RawListing, RuleHandle};
use crate::util::crypto;

/// Where the tree is mounted in the guest.
pub const TREE_MOUNT: &str = "/lever";
/// Root's `PATH` in every guest call.
pub const ROOT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
/// A script in the guest that runs its arguments as the run user, with a fixed environment.
pub const AS_USER: &str = "/usr/local/sbin/lever-as-user";

requests!(SystemRequest in System {
    Inspect => GuestState,
    ListResolvers => Vec<Endpoint>,
    CommitRules => CommitResult,
    DeleteRules => RawListing,
    PinAlias => (),
    SetUpNames => (),
    SetClock => (),
    EndCommand => (),
    DescribeNetwork => NetworkFacts,
    ListRuleset => String,
    RunNft => (),
    RestoreRules => (),
});

/// Reads all that a bring-up needs to know, and changes nothing.
#[derive(Serialize, Deserialize)]
pub struct Inspect {
    /// The name by which the guest finds the host's loopback.
    pub alias: String,
    pub resolvers: ResolverSource,
}

#[derive(Serialize, Deserialize)]
pub struct GuestState {
    pub boot_id: GuestText,
    pub kernel: GuestText,
    /// The guest's clock, in seconds since 1970.
    pub clock: i64,
    /// Written by provisioning. Empty until this boot has been provisioned.
    pub stamp: GuestText,
    /// The SHA-256 of the `lever-agent` that containers run.
    pub agent_sha256: GuestText,
    /// The mounts whose type can share a host's files.
    pub shares: Vec<Share>,
    /// Directories in which a Mac's files would be shared, if they exist.
    pub mac_paths: Vec<GuestText>,
    /// Whether the first private copy of the tree has been completed.
    pub has_copy: bool,
    /// What the alias resolves to now, if it resolves.
    pub aliases: Option<Aliases>,
    pub resolvers: Vec<Endpoint>,
    pub firewall: FirewallState,
    pub resolver: ResolverState,
}

/// The state of Lever's resolver in this boot of the guest.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub enum ResolverState {
    NeverStarted,
    Dead,
    /// Holds the [`ResolverSettings::digest`] of the last set-up that finished.
    Running(GuestText),
}

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub source: GuestText,
    pub mount_point: GuestText,
    pub file_system: GuestText,
}

#[derive(Serialize, Deserialize)]
pub enum FirewallState {
    Listed(RawListing),
    /// The guest lacks this program, so it cannot have a firewall.
    MissingProgram(GuestText),
}

/// How to find where DNS queries are going at the point where the firewall sees them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum ResolverSource {
    /// Port 53 of this address.
    Fixed(IpAddr),
    /// The ports of this address to which Lima's `LIMADNS` chain redirects. They change at each start.
    LimaRedirects(IpAddr),
}

#[derive(Serialize, Deserialize)]
pub struct ListResolvers(pub ResolverSource);

/// Commits each family in turn, stops at the first failure, and then lists the rules.
#[derive(Serialize, Deserialize)]
pub struct CommitRules(pub [FamilyRules; 2]);

#[derive(Serialize, Deserialize)]
pub struct FamilyRules {
    pub family: Family,
    /// One transaction for `iptables-restore --noflush`.
    pub transaction: String,
    /// The `filter` table is dormant, and must be activated after the transaction.
    pub activate_table: bool,
}

#[derive(Serialize, Deserialize)]
pub enum CommitResult {
    Committed(RawListing),
    /// iptables rejected this family's transaction, so the family's rules are as they were.
    Refused {
        family: Family,
        message: GuestText,
    },
}

/// Deletes as many of these rules as it can. The listing in the reply shows what is left.
#[derive(Serialize, Deserialize)]
pub struct DeleteRules(pub Vec<RuleHandle>);

/// Replaces Lever's lines in `/etc/hosts`. With no addresses, it removes them.
#[derive(Serialize, Deserialize)]
pub struct PinAlias {
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

/// Sets up the guest's side of egress by host name, and of the egress log.
#[derive(Serialize, Deserialize)]
pub struct SetUpNames {
    /// Starts a new count of the packets that the firewall drops.
    pub count_drops: bool,
    /// Starts the resolver, or gives it these settings.
    pub resolver: Option<ResolverSettings>,
    pub has_names_table: bool,
}

#[derive(Serialize, Deserialize)]
pub struct ResolverSettings {
    /// The SHA-256 of the `lever-agent` that must be the resolver.
    pub build: String,
    /// If set, every name gets a synthetic address. Otherwise only the denied names do.
    pub is_closed: bool,
    pub denied: Vec<NamePattern>,
    /// The addresses that `allow_hosts` lists.
    pub addresses: Vec<Ipv4Addr>,
    pub alias: String,
    pub alias_address: Ipv4Addr,
    pub proxy_port: Option<u16>,
}

impl ResolverSettings {
    pub fn digest(&self) -> String {
        crypto::digest(&serde_json::to_vec(self).expect("there is no map"))
    }
}

/// Sets the clock, in seconds since 1970.
#[derive(Serialize, Deserialize)]
pub struct SetClock(pub i64);

/// Ends the process group of every process whose environment holds `marker`, given as `NAME=VALUE`.
#[derive(Serialize, Deserialize)]
pub struct EndCommand {
    pub marker: String,
}

#[derive(Serialize, Deserialize)]
pub struct DescribeNetwork;

/// The facts about a guest that decide which probes can be sent, and how.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NetworkFacts {
    /// The addresses of the guest and its gateways.
    pub addresses_in_use: Vec<IpAddr>,
    pub has_ipv6_route: bool,
    /// Guest root is only the root of a user namespace, as on OrbStack.
    pub is_user_namespace: bool,
    /// The name servers of systemd-resolved, and then those in `/etc/resolv.conf`.
    pub name_servers: Vec<IpAddr>,
}

/// Answers with the output of `nft -j list ruleset`.
#[derive(Serialize, Deserialize)]
pub struct ListRuleset;

/// Runs these nft commands as one transaction.
#[derive(Serialize, Deserialize)]
pub struct RunNft(pub String);

/// Runs one transaction of `iptables-restore --noflush`.
#[derive(Serialize, Deserialize)]
pub struct RestoreRules {
    pub family: Family,
    pub transaction: String,
}
