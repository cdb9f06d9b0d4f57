//! Counts refused packets by destination, in a fixed amount of memory.

use std::collections::HashMap;
use std::time::UNIX_EPOCH;

use crate::host::network::messages::{Cause, Refusal};
use crate::policy::Endpoint;

/// At least this many of the most recent destinations are kept, and at most twice as many.
const KEPT: usize = 1024;

#[derive(Default)]
pub struct Refusals {
    recent: HashMap<(Endpoint, Cause), Refusal>,
    older: HashMap<(Endpoint, Cause), Refusal>,
}

impl Refusals {
    pub fn count(&mut self, to: Endpoint, cause: Cause) {
        let key = (to, cause);
        let last = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        if let Some(refusal) = self.recent.get_mut(&key) {
            (refusal.packets, refusal.last) = (refusal.packets + 1, last);
            return;
        }
        let packets = self.older.remove(&key).map_or(0, |earlier| earlier.packets) + 1;
        if self.recent.len() == KEPT {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(
            key,
            Refusal {
                to,
                cause,
                packets,
                last,
            },
        );
    }

    pub fn list(&self) -> Vec<Refusal> {
        self.older
            .values()
            .chain(self.recent.values())
            .copied()
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Protocol;

    #[test]
    fn a_scan_uses_bounded_memory_and_keeps_the_count_of_a_busy_destination() {
        let to = |port| Endpoint {
            address: [192, 0, 2, 1].into(),
            protocol: Protocol::Tcp,
            port,
        };
        let mut refusals = Refusals::default();
        for port in 1..=10_000 {
            refusals.count(to(port), Cause::Dropped);
            refusals.count(to(0), Cause::Dropped);
        }
        let list = refusals.list();
        assert!((KEPT..=2 * KEPT).contains(&list.len()));
        let busy = list.iter().find(|refusal| refusal.to == to(0)).unwrap();
        assert_eq!(busy.packets, 10_000);
    }
}
