//! Everything that a bring-up needs to know about a guest, read in one call.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

use super::{CALL_LIMIT, Jail};
use crate::host::instance::setup;
use crate::policy::{Aliases, Endpoint, LISTING_SCRIPT, Listing, Protocol};
use crate::util::process::Output;
use crate::util::text::section;

/// File systems through which a host can share its files.
const SHARED_TYPES: [&str; 8] = [
    "9p",
    "virtiofs",
    "fuse.sshfs",
    "nfs",
    "nfs4",
    "cifs",
    "vboxsf",
    "prl_fs",
];

/// Starting a program is slow under emulation, so files are read by the shell itself. A closed
/// chain blocks DNS, so no lookup is waited for under one.
const SCRIPT: &str = r#"
show() { [ ! -r "$1" ] || while IFS= read -r line; do printf '%s\n' "$line"; done <"$1"; }
echo @@boot; show /proc/sys/kernel/random/boot_id
echo @@kernel; show /proc/sys/kernel/osrelease
echo @@clock; date +%s
echo @@stamp; show /run/lever-stamp
echo @@agent; show /opt/lever/sha256
echo @@mounts; show /proc/1/mounts
echo @@foreign; for path in /Users /mnt/mac; do [ ! -e $path ] || echo $path; done
echo @@missing
for program in iptables ip6tables iptables-restore ip6tables-restore nft; do
    command -v $program >/dev/null || echo $program
done
echo @@alias
found=
while read -r address names; do
    case " $names " in *" $ALIAS "*) echo "$address"; found=1 ;; esac
done </etc/hosts
[ -n "$found" ] || case $(iptables -S LEVER_EGRESS 2>/dev/null) in
*"-A LEVER_EGRESS -j DROP") ;;
*) for database in ahostsv4 ahostsv6; do timeout 120 getent $database "$ALIAS" || break; done ;;
esac
echo @@resolvers
"#;

pub struct Survey {
    pub boot: String,
    pub kernel: String,
    /// How far the guest's clock is from the host's.
    pub clock_error_seconds: u64,
    pub stamp: String,
    pub agent: String,
    /// What the alias's name resolves to now, if it does.
    pub aliases: Option<Aliases>,
    pub resolvers: Vec<Endpoint>,
    text: String,
}

impl Survey {
    pub fn take(jail: &Jail) -> Result<Self> {
        Self::read(jail.call(&Self::script(jail), Vec::new(), CALL_LIMIT)?)
    }

    pub fn script(jail: &Jail) -> String {
        let profile = jail.backend.profile();
        let script = format!("set +e\n{SCRIPT}{}{LISTING_SCRIPT}", profile.resolvers);
        setup::with_inputs(&[("ALIAS", profile.alias)], &script)
    }

    /// Some backends exit 0 without running anything, so only a complete answer counts.
    pub fn read(output: Output) -> Result<Self> {
        let complete = output.code == 0 && section(&output.stdout, "end").is_some();
        ensure!(
            complete,
            "a command in the guest failed (exit code {}): {}",
            output.code,
            output.complaint()
        );
        let part = |name| section(&output.stdout, name).unwrap_or_default().trim();
        Ok(Self {
            boot: part("boot").to_owned(),
            kernel: part("kernel").to_owned(),
            clock_error_seconds: jiff::Timestamp::now()
                .as_second()
                .abs_diff(part("clock").parse().unwrap_or(0)),
            stamp: part("stamp").to_owned(),
            agent: part("agent").to_owned(),
            aliases: aliases(part("alias")),
            resolvers: parse_resolvers(part("resolvers"))?,
            text: output.stdout,
        })
    }

    pub fn listing(&self) -> Result<Listing> {
        if let Some(program) =
            section(&self.text, "missing").and_then(|missing| missing.lines().next())
        {
            bail!(
                "the guest has no `{program}`, so its firewall cannot be enforced; \
                 run `lever destroy`, then `lever apply`"
            );
        }
        Ok(Listing::parse(&self.text)?)
    }

    /// Whatever keeps the tree at `/lever` from being the one thing that the host shares.
    pub fn mount_faults(&self) -> Vec<String> {
        let mut faults = self.extra_mounts();
        if self.shares().iter().all(|(_, point, _)| *point != "/lever") {
            faults.push(
                "mounts: the tree is not mounted at /lever; run `lever stop`, then `lever apply`"
                    .to_owned(),
            );
        }
        faults
    }

    /// What the host shares besides the tree.
    pub fn extra_mounts(&self) -> Vec<String> {
        let shared = self.shares();
        let tree = shared
            .iter()
            .find(|(_, point, _)| *point == "/lever")
            .map(|(share, ..)| *share);
        let others = shared.iter().filter(|(share, point, _)| {
            Some(*share) != tree || !std::path::Path::new(point).starts_with("/lever")
        });
        let mut faults: Vec<_> = others
            .map(|(_, point, kind)| format!("mounts: the guest has a {kind} share at {point}"))
            .collect();
        let foreign = section(&self.text, "foreign").unwrap_or_default().lines();
        faults.extend(
            foreign.map(|path| {
                format!("mounts: the guest has {path}, where a Mac's files are shared")
            }),
        );
        faults
    }

    /// The name, mount point and type of each share.
    fn shares(&self) -> Vec<(&str, &str, &str)> {
        let rows = section(&self.text, "mounts").unwrap_or_default().lines();
        let shared = rows.filter_map(|row| match row.split(' ').collect::<Vec<_>>()[..] {
            [share, point, kind, ..] if SHARED_TYPES.contains(&kind) => Some((share, point, kind)),
            _ => None,
        });
        shared.collect()
    }
}

/// Reads what a backend's `resolvers` script prints.
pub fn parse_resolvers(text: &str) -> Result<Vec<Endpoint>> {
    text.lines()
        .map(|line| resolver(line).with_context(|| format!("not a resolver: {line}")))
        .collect()
}

fn aliases(text: &str) -> Option<Aliases> {
    let addresses = text
        .lines()
        .filter_map(|line| line.split_whitespace().next()?.parse::<IpAddr>().ok());
    let (mut v4, mut v6) = (None, None);
    for address in addresses.map(|address| address.to_canonical()) {
        match address {
            IpAddr::V4(address) => v4 = v4.or(Some(address)),
            IpAddr::V6(address) => v6 = v6.or(Some(address)),
        }
    }
    Some(Aliases { v4: v4?, v6 })
}

fn resolver(line: &str) -> Option<Endpoint> {
    let [protocol, address, port] = line.split(' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let protocol = [Protocol::Udp, Protocol::Tcp]
        .into_iter()
        .find(|known| known.to_string() == protocol)?;
    Some(Endpoint {
        address: address.parse().ok()?,
        protocol,
        port: port.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(text: &str) -> Result<Survey> {
        Survey::read(Output {
            code: 0,
            stdout: text.to_owned(),
            stderr: String::new(),
        })
    }

    #[test]
    fn a_silent_success_is_no_answer() {
        assert!(survey("").is_err());
    }

    #[test]
    fn a_mapped_address_is_not_an_ipv6_alias() {
        let found = aliases("192.168.5.2 STREAM host\n::ffff:192.168.5.2 STREAM host").unwrap();
        assert_eq!(
            found,
            Aliases {
                v4: [192, 168, 5, 2].into(),
                v6: None
            }
        );
    }

    #[test]
    fn only_the_tree_may_be_shared() {
        let faults = |mounts: &str| {
            survey(&format!("@@mounts\n{mounts}\n@@end\n"))
                .unwrap()
                .mount_faults()
        };
        assert!(faults("/dev/vda / ext4 rw 0 0\nlever /lever 9p rw 0 0").is_empty());
        assert_eq!(
            faults("t /lever 9p rw 0 0\nmac /leverage virtiofs rw 0 0"),
            ["mounts: the guest has a virtiofs share at /leverage"]
        );
        for wrong in [
            "/dev/vda / ext4 rw 0 0",
            "a /lever 9p rw\nb /lever/x 9p rw",
            "a /lever 9p rw\nb /lever 9p rw",
        ] {
            assert_eq!(faults(wrong).len(), 1, "{wrong}");
        }
    }
}
