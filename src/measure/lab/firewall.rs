//! The runner's own edits of the firewall in the lab's guest.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Lab;
use crate::measure::under_test::JailUnderTest;
use crate::policy::{Endpoint, Family, Protocol};
use crate::protocol::control::{RestoreRules, RunNft};

const CHAIN: &str = "LEVER_CONTROL";

impl Lab {
    /// Opens the guest's firewall to exactly `destinations`, and the host's to `on_host`. Then runs
    /// `send`, and closes both again.
    ///
    /// After an error the firewall may still be open, and the next reset rebuilds it.
    pub fn let_through<T>(
        &mut self,
        destinations: &BTreeSet<Endpoint>,
        on_host: &BTreeSet<Endpoint>,
        send: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut open = Vec::new();
        let mut close = Vec::new();
        for family in Family::BOTH {
            let accepts: String = destinations
                .iter()
                .filter(|to| Family::of(to.address) == family)
                .map(accept_rule)
                .collect();
            if accepts.is_empty() {
                continue;
            }
            let add_chain = format!(":{CHAIN} - [0:0]\n{accepts}-I OUTPUT 1 -j {CHAIN}\n");
            let remove_chain = format!("-D OUTPUT 1\n-F {CHAIN}\n-X {CHAIN}\n");
            open.push(transaction(family, &add_chain));
            close.push(transaction(family, &remove_chain));
        }
        let was_dirty = std::mem::replace(&mut self.dirty.firewall, true);
        for change in open {
            self.client()?.ask(change)?;
        }
        let sent = self.with_exceptions(on_host, send)?;
        for change in close {
            self.client()?.ask(change)?;
        }
        self.dirty.firewall = was_dirty;
        Ok(sent)
    }

    /// Removes every rule from the guest, as guest root could. The next reset rebuilds the firewall.
    pub fn flush_guest_rules(&mut self) -> Result<()> {
        self.dirty.firewall = true;
        let flush = RunNft("flush ruleset\n".to_owned());
        self.client()?.timed_ruleset(Some(flush)).map(drop)
    }

    /// Deletes both filter tables. A bring-up alone would keep rules that are not Lever's.
    pub(super) fn delete_filter_tables(&mut self) -> Result<()> {
        // Adding a table first keeps its deletion from failing if it is absent.
        let delete = |family: Family| {
            format!(
                "add table {0} filter\ndelete table {0} filter\n",
                family.nft()
            )
        };
        self.client()?
            .ask(RunNft(Family::BOTH.map(delete).concat()))
    }
}

fn transaction(family: Family, lines: &str) -> RestoreRules {
    RestoreRules {
        family,
        transaction: format!("*filter\n{lines}COMMIT"),
    }
}

fn accept_rule(to: &Endpoint) -> String {
    let flow = match to.protocol {
        Protocol::Icmp if to.address.is_ipv4() => "icmp".to_owned(),
        // The protocol number of ICMPv6.
        Protocol::Icmp => "58".to_owned(),
        protocol => format!("{protocol} --dport {}", to.port),
    };
    format!("-A {CHAIN} -d {} -p {flow} -j ACCEPT\n", to.address)
}
