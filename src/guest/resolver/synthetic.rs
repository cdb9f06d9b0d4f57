//! Gives each name an address of its own, so that a connection's address says which name it is for.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use crate::policy::guest_tables::SYNTHETIC;
use crate::policy::names::HostName;

/// The addresses that one name may get.
const CANDIDATES: u32 = 16;
/// A client may still remember an address until it has been unused for this long.
const REUSE_AFTER: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct SyntheticAddresses(HashMap<Ipv4Addr, (HostName, Instant)>);

impl SyntheticAddresses {
    /// Returns `None` if all of the name's candidates are in use.
    pub fn assign(&mut self, name: &HostName, now: Instant) -> Option<Ipv4Addr> {
        let holder = |address: &Ipv4Addr| self.0.get(address);
        let is_own = |address: &Ipv4Addr| holder(address).is_some_and(|(own, _)| own == name);
        let is_idle = |address: &Ipv4Addr| {
            holder(address).is_some_and(|&(_, used)| now - used >= REUSE_AFTER)
        };
        let address = candidates(name)
            .find(is_own)
            .or_else(|| candidates(name).find(|address| holder(address).is_none()))
            .or_else(|| candidates(name).find(is_idle))?;
        self.0.insert(address, (name.clone(), now));
        Some(address)
    }

    pub fn name_at(&mut self, address: Ipv4Addr, now: Instant) -> Option<HostName> {
        let (name, used) = self.0.get_mut(&address)?;
        *used = now;
        Some(name.clone())
    }
}

/// These depend only on the name. So after a restart, a remembered address is unlikely to stand for
/// another name.
fn candidates(name: &HostName) -> impl Iterator<Item = Ipv4Addr> {
    let first = BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as u32;
    (0..CANDIDATES).map(move |step| {
        SYNTHETIC.addr() | (SYNTHETIC.hostmask() & Ipv4Addr::from(first.wrapping_add(step)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_takes_no_address_that_is_in_use() {
        let (mut table, start) = (SyntheticAddresses::default(), Instant::now());
        let name = |index: u32| format!("n{index}.test").parse::<HostName>().unwrap();
        let first = table.assign(&name(0), start).unwrap();
        let given = Vec::from_iter((1..40_000).map(|index| table.assign(&name(index), start)));
        assert!(
            given
                .iter()
                .flatten()
                .all(|own| *own != first && SYNTHETIC.contains(own))
        );
        assert!(given[..4000].iter().all(Option::is_some) && given.contains(&None));
        assert_eq!(table.assign(&name(0), start), Some(first));
        assert_eq!(table.name_at(first, start), Some(name(0)));
        assert!(table.assign(&name(39_999), start + REUSE_AFTER).is_some());
    }
}
