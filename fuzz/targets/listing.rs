//! Any text as a guest's firewall listing. "No drift" must mean exactly the policy's rules.

#![no_main]

use lever_fuzz::policy::Posture;
use lever_fuzz::policy::{Aliases, CHAIN, Family, Listing, Policy, RawListing, Rule, diff, drift};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let mut parts = text.splitn(3, "---\n").map(str::to_owned);
    let [ipv4, ipv6, nft] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let Ok(live) = Listing::parse(&RawListing { ipv4, ipv6, nft }) else {
        return;
    };
    judge(&live, Posture::Closed);
    judge(&live, Posture::Open);
});

fn judge(live: &Listing, posture: Posture) {
    let aliases = Aliases {
        v4: [10, 0, 2, 2].into(),
        v6: Some([0xfec0, 0, 0, 0, 0, 0, 0, 2].into()),
    };
    let policy = Policy {
        posture,
        aliases,
        ports: vec![8443],
        resolvers: Vec::new(),
        on_link: Vec::new(),
        denied: Vec::new(),
    };

    let clean = drift(&policy, live).is_empty();
    assert_eq!(clean, diff(&policy, live).is_empty());
    for family in Family::BOTH {
        let rules = policy.rules(family);
        if clean {
            assert_eq!(
                live.chain(family).unwrap(),
                rules.iter().map(Rule::to_string).collect::<Vec<_>>()
            );
            assert_eq!(live.nft.chain(family, CHAIN).len(), rules.len());
            assert_eq!(live.nft.jumps(family), [1]);
            assert_eq!(live.aliases(), Some(aliases));
        }
        live.nft.stopped_by(family, &rules[rules.len() - 1]);
        live.nft
            .accepted_since(&Default::default(), aliases.get(family).unwrap());
    }
    live.aliases();
}
