//! Listing and changing the guest's firewall. The host decides the rules, and checks the listing.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use nix::unistd::{AccessFlags, access};

use super::{COMMAND_LIMIT, command};
use crate::policy::{CHAIN, Family, RawListing};
use crate::protocol::control::{
    CommitResult, CommitRules, DeleteRules, ROOT_PATH, RestoreRules, RunNft,
};
use crate::util::process::Cmd;

const PROGRAMS: [&str; 5] = [
    "iptables",
    "ip6tables",
    "iptables-restore",
    "ip6tables-restore",
    "nft",
];
/// The exit codes with which iptables rejects its input. Any other code means that it was cut short.
const REFUSAL_CODES: RangeInclusive<i32> = 1..=4;

pub fn missing_program() -> Option<&'static str> {
    let is_installed = |program: &str| {
        std::env::split_paths(ROOT_PATH)
            .any(|dir| access(&dir.join(program), AccessFlags::X_OK).is_ok())
    };
    PROGRAMS.into_iter().find(|program| !is_installed(program))
}

/// Runs the three programs in parallel. iptables fails if the chain is missing, which is not an error here.
pub fn list() -> Result<RawListing> {
    let chain = |family: Family| {
        let output = command(family.iptables())
            .args(["-S", CHAIN])
            .output(COMMAND_LIMIT);
        output.map(|output| output.stdout)
    };
    std::thread::scope(|scope| {
        let ipv4 = scope.spawn(|| chain(Family::Ipv4));
        let ipv6 = scope.spawn(|| chain(Family::Ipv6));
        let nft = nft_ruleset()?;
        let [ipv4, ipv6] =
            [ipv4, ipv6].map(|thread| thread.join().expect("listing does not panic"));
        Ok(RawListing {
            ipv4: ipv4?,
            ipv6: ipv6?,
            nft,
        })
    })
}

pub fn nft_ruleset() -> Result<String> {
    Ok(command("nft")
        .args(["-j", "list", "ruleset"])
        .run(COMMAND_LIMIT)?)
}

pub fn commit(CommitRules(families): CommitRules) -> Result<CommitResult> {
    for rules in families {
        let family = rules.family;
        let output = restore_command(family, rules.transaction).output(COMMAND_LIMIT)?;
        let message = format!("exit code {}: {}", output.code, output.stderr_tail());
        if REFUSAL_CODES.contains(&output.code) {
            return Ok(CommitResult::Refused {
                family,
                message: message.into(),
            });
        }
        ensure!(
            output.code == 0,
            "the {family} transaction ended with {message}"
        );
        if rules.activate_table {
            command("nft")
                .args(["add", "table", family.nft(), "filter"])
                .run(COMMAND_LIMIT)?;
        }
    }
    Ok(CommitResult::Committed(list()?))
}

pub fn delete_rules(DeleteRules(rules): DeleteRules) -> Result<RawListing> {
    for rule in rules {
        command("nft")
            .args(["-j", &rule.deletion()])
            .output(COMMAND_LIMIT)?;
    }
    list()
}

pub fn run_nft(RunNft(commands): RunNft) -> Result<()> {
    command("nft")
        .args(["-f", "-"])
        .input(commands)
        .run(COMMAND_LIMIT)?;
    Ok(())
}

pub fn restore_rules(request: RestoreRules) -> Result<()> {
    restore_command(request.family, request.transaction).run(COMMAND_LIMIT)?;
    Ok(())
}

fn restore_command(family: Family, transaction: String) -> Cmd {
    let program = format!("{}-restore", family.iptables());
    command(&program).arg("--noflush").input(transaction + "\n")
}
