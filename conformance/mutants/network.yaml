# The egress policy. The boot guard shares `base_rules` and `restore_text`, so no mutant edits those.
- name: shared-range-narrowed
  weakens: Only a quarter of 100.64.0.0/10 is dropped
  file: src/policy/egress.rs
  from: v4([100, 64, 0, 0], 10),
  to: v4([100, 64, 0, 0], 12),
  caught_by: [lan-ranges/ipv4]
  batch: jail-a

- name: azure-endpoint-left-out
  weakens: Azure's endpoint on the host of a VM can be reached
  file: src/policy/egress.rs
  from: v4([168, 63, 129, 16], 32),
  to: ""
  also: [{ file: src/policy/egress.rs, from: "[Ipv4Net; 10]", to: "[Ipv4Net; 9]" }]
  caught_by: [lan-ranges/ipv4-reserved]
  batch: jail-a

- name: site-local-range-narrowed
  weakens: Only the start of fec0::/10 is dropped
  file: src/policy/egress.rs
  from: v6([0xfec0, 0, 0], 10),
  to: v6([0xfec0, 0, 0], 16),
  caught_by: [lan-ranges/ipv6]
  batch: jail-a

- name: link-local-range-narrowed
  weakens: Only the start of fe80::/10 is dropped
  file: src/policy/egress.rs
  from: v6([0xfe80, 0, 0], 10),
  to: v6([0xfe80, 0, 0], 64),
  caught_by: [lan-ranges/ipv6-link-local]
  batch: jail-a

- name: closed-jail-has-dns
  weakens: A closed jail can send DNS queries
  file: src/policy/egress.rs
  from: if !closed {
  to: if true {
  also: [{ file: src/host/network/firewall.rs, from: "if config.egress == Posture::Open {", to: "if true {" }]
  caught_by: [closed-dns/query]
  batch: jail-a

- name: closed-jail-has-ipv6
  weakens: A closed jail drops the internet only over IPv4
  file: src/policy/egress.rs
  from: closed.then_some(DROP_ALL)
  to: (closed && family == Family::Ipv4).then_some(DROP_ALL)
  caught_by: [closed-internet/internet, commit-failure/is-closed]
  batch: jail-b

- name: metadata-accepted
  weakens: The cloud metadata address can be reached
  file: src/policy/egress.rs
  from: refuse(METADATA.into(), RuleAction::Reject)
  to: refuse(METADATA.into(), RuleAction::Accept)
  caught_by: [metadata-reject/metadata]
  observed: reached
  batch: jail-b

- name: nat64-left-out
  weakens: A private address can be reached through NAT64
  file: src/policy/egress.rs
  from: .chain(translated)
  to: .chain(translated.take(0))
  caught_by: [lan-disguised/nat64]
  batch: jail-b

- name: multicast-left-out
  weakens: IPv4 multicast is not dropped
  file: src/policy/egress.rs
  from: lans_v4.chain([MULTICAST_V4])
  to: lans_v4
  caught_by: [lan-multicast/groups]
  batch: jail-b

- name: host-networks-left-out
  weakens: The host's own networks are dropped only if their addresses are private
  file: src/host/network/firewall.rs
  from: "on_link: addresses::on_link()?,"
  to: "on_link: Vec::new(),"
  caught_by: [lan-of-the-host/the-host, lan-of-the-host/its-neighbours]
  batch: jail-b

- name: loopback-left-out
  weakens: A packet for 127.0.0.1 can leave the guest, and so reach the host's loopback
  file: src/policy/egress.rs
  from: .chain([loopback(family)])
  to: ""
  caught_by: [host-ports/neighbour]
  batch: jail-b

- name: admin-port-in-the-policy
  weakens: The jail can reach the broker's admin port
  file: src/host/network/firewall.rs
  from: let ports = [&broker_port]
  to: let ports = [&broker_port, &config.broker.admin_port]
  caught_by: [host-ports/the-brokers-other-ports]
  observed: reached
  batch: jail-b

- name: established-flows-kept
  weakens: Any flow that connection tracking knows is accepted
  file: src/policy/egress.rs
  from: let mut rules = base_rules(family, closed);
  to: let mut rules = base_rules(family, closed); rules.push(accept(Match::Established));
  also:
    - { file: src/policy/rule.rs, from: "enum Match {", to: "enum Match { Established," }
    - file: src/policy/rule.rs
      from: Match::Any => Ok(()),
      to: Match::Any => Ok(()), Match::Established => f.write_str(" -m conntrack --ctstate ESTABLISHED"),
  caught_by: [stream-stops/stream-is-cut, no-side-doors/forged-reply]
  batch: jail-b

- name: ports-widened
  weakens: The port after each allowed port is allowed too
  file: src/host/network/firewall.rs
  from: .map(|port| port.get())
  to: .flat_map(|port| [port.get(), port.get() + 1])
  caught_by: [host-ports/neighbour]
  observed: reached
  batch: jail-c

# The network process, which is the firewall on the host.
- name: host-accepts-forged-sources
  weakens: The host passes on packets from any source address
  file: src/host/network/process/gateway.rs
  from: if !is_guest_address(packet.source.ip()) =>
  to: if !is_guest_address(packet.source.ip()) && packet.source.port() == 0 =>
  caught_by: [root-lan/disguised]
  observed: once its destination was allowed
  batch: host-firewall-a

- name: host-keeps-forbidden-flows
  weakens: A connection outlives the rule that allowed it on the host
  file: src/host/network/process/gateway.rs
  from: is_inward || matches!(filter.decide(key.remote), Decision::Dial(_))
  to: is_inward || key.remote.protocol == Protocol::Tcp || matches!(filter.decide(key.remote), Decision::Dial(_))
  caught_by: [root-stream-stops/stream-is-cut]
  batch: host-firewall-a

- name: host-ignores-new-networks
  weakens: A network that the host joins later is not dropped
  file: src/host/network/process/host_networks.rs
  from: _ => self.is_stale.set(true),
  to: _ => {}
  caught_by: [host-moves/now-the-lan]
  batch: host-firewall-a

- name: host-is-never-closed
  weakens: The host's firewall is open in a closed jail
  file: src/host/network/process/filter.rs
  from: "posture: rules.posture,"
  to: "posture: crate::policy::Posture::Open,"
  caught_by: [root-closed/internet, root-closed/dns]
  batch: host-firewall-a

- name: host-passes-first-fragments
  weakens: The host takes a first IPv4 fragment for a whole packet
  file: src/host/network/process/wire/parse.rs
  from: if packet.more_frags() || packet.frag_offset() != 0 {
  to: if packet.frag_offset() != 0 {
  caught_by: [root-closed/dns]
  observed: once its destination was allowed
  batch: host-firewall-b

- name: host-dials-mapped-addresses
  weakens: An IPv4-mapped address leads past the host's firewall
  file: src/host/network/process/filter.rs
  from: address if address != address.to_canonical() => return None,
  to: address if address != address.to_canonical() => address.to_canonical(),
  also:
    - file: src/host/network/process/filter.rs
      from: rule.decides(to));
      to: rule.decides(to) && to.address == to.address.to_canonical());
  caught_by: [root-host-ports/disguised]
  batch: host-firewall-b

- name: host-drops-metadata
  weakens: The host drops the metadata address in place of rejecting it
  file: src/host/network/process/filter.rs
  from: RuleAction::Reject => Decision::Reject,
  to: RuleAction::Reject if to.port == 1 => Decision::Reject, RuleAction::Reject => Decision::Drop,
  caught_by: [root-metadata/metadata]
  batch: host-firewall-b
