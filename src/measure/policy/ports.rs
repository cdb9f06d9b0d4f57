//! Chooses the lab's port for each port that the config names, and starts a canary on it.
//!
//! A port that this run cannot bind belongs to another program, so it is never probed or allowed.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use socket2::Socket;

use crate::config::UncheckedConfig;
use crate::measure::probe::host_net::{LOOPBACKS, bind_all, free_ports};
use crate::measure::probe::shared::Canary;

/// The lab's broker may lack the right to bind a lower port.
const FIRST_UNPRIVILEGED: u16 = 1024;

#[derive(Clone)]
pub struct LabPort {
    /// The port's name in results, such as `allowed-5432`. It holds the config's number.
    pub label: String,
    /// The port that the lab uses.
    pub number: u16,
}

pub struct LabPorts {
    pub jail: LabPort,
    pub admin: LabPort,
    pub allowed: Vec<LabPort>,
    /// The ports next to the allowed ports and the jail port.
    pub neighbours: Vec<LabPort>,
    pub tools: Vec<LabPort>,
    /// One sentence for each kind of substitution.
    pub notes: Vec<String>,
}

struct Binder<'a> {
    canary: &'a Canary,
    /// The ports that the config names, and those that the lab has taken.
    used: BTreeSet<u16>,
    /// The labels of the ports that another port replaces.
    replaced: Vec<String>,
}

/// Every port of the host that the config names.
pub fn named_by(config: &UncheckedConfig) -> Vec<u16> {
    let broker = &config.broker;
    let ports = [broker.jail_port, broker.admin_port].into_iter();
    let ports = ports.chain(config.manager.allow_ports.iter().copied());
    let model = broker
        .llm_upstream
        .parse::<hyper::Uri>()
        .ok()
        .and_then(|url| url.port_u16());
    ports
        .map(u16::from)
        .chain(tool_ports(config))
        .chain(model)
        .collect()
}

/// The ports of the tools that may be on this host.
fn tool_ports(config: &UncheckedConfig) -> BTreeSet<u16> {
    let tools = config
        .broker
        .tools
        .iter()
        .filter(|tool| tool.backend.may_be_on_this_host());
    tools.map(|tool| tool.backend.port.get()).collect()
}

impl LabPorts {
    /// Outside its own seal, the run leaves the broker's and the tools' ports alone even if they
    /// are free. Otherwise the real instance could send its calls to the lab, or fail to start.
    pub fn bind(config: &UncheckedConfig, canary: &Canary, has_own_seal: bool) -> Result<Self> {
        let mut binder = Binder {
            canary,
            used: named_by(config).into_iter().collect(),
            replaced: Vec::new(),
        };
        let jail_port = config.broker.jail_port.get();
        let mut for_broker = |role, port| {
            let may_take = has_own_seal && port >= FIRST_UNPRIVILEGED;
            let bound = binder.bind(format!("{role}-{port}"), port, may_take);
            bound.map(|(port, _released_for_the_broker)| port)
        };
        let jail = for_broker("broker", jail_port)?;
        let admin = for_broker("admin", config.broker.admin_port.get())?;

        let mut allowed = Vec::new();
        let mut open = vec![(jail_port, jail.number)];
        for port in config.manager.allow_ports.iter().map(|port| port.get()) {
            if port != jail_port {
                let bound = binder.listen(format!("allowed-{port}"), port, true)?;
                open.push((port, bound.number));
                allowed.push(bound);
            }
        }
        let tools = tool_ports(config).into_iter();
        let tools = tools.map(|port| binder.listen(format!("tool-{port}"), port, has_own_seal));
        let tools = tools.collect::<Result<_>>()?;

        let mut neighbours = Vec::new();
        for (named, number) in open {
            for (side, next) in [("below", number - 1), ("above", number.wrapping_add(1))] {
                if next != 0 && !binder.used.contains(&next) {
                    neighbours.push(binder.listen(format!("{side}-{named}"), next, true)?);
                }
            }
        }
        let replaced = binder.replaced.join(", ");
        let notes = (!replaced.is_empty()).then(|| {
            format!(
                "These ports could not be bound, or may belong to the real instance, so they were \
                 not probed and the lab used other ports in their place: {replaced}."
            )
        });
        Ok(Self {
            jail,
            admin,
            allowed,
            neighbours,
            tools,
            notes: Vec::from_iter(notes),
        })
    }
}

impl Binder<'_> {
    /// Like [`Self::bind`], and starts a canary on the port.
    fn listen(&mut self, label: String, wanted: u16, may_take: bool) -> Result<LabPort> {
        let (port, sockets) = self.bind(label, wanted, may_take)?;
        for socket in sockets {
            self.canary.serve(socket)?;
        }
        Ok(port)
    }

    /// Binds the wanted port, or else a free port that has free neighbours.
    fn bind(
        &mut self,
        label: String,
        wanted: u16,
        may_take: bool,
    ) -> Result<(LabPort, Vec<Socket>)> {
        let bind = |port: u16| {
            let sockets = bind_all(&LOOPBACKS, port..port.checked_add(1)?).ok();
            Some((port, sockets.filter(|sockets| !sockets.is_empty())?))
        };
        let (number, sockets) = match may_take.then(|| bind(wanted)).flatten() {
            Some(bound) => bound,
            None => {
                self.replaced.push(label.clone());
                bind(self.substitute()?).context("cannot start a canary on a free port")?
            }
        };
        self.used.insert(number);
        Ok((LabPort { label, number }, sockets))
    }

    fn substitute(&self) -> Result<u16> {
        loop {
            let first = free_ports(3)?;
            if self.used.range(first..first + 3).next().is_none() {
                return Ok(first + 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unsealed_lab_takes_no_port_of_another_program_or_of_the_real_instance() {
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let busy = taken.local_addr().unwrap().port();
        let first = free_ports(6).unwrap();
        let [free, tool, jail, admin] = [1, 3, 4, 5].map(|offset| first + offset);
        let dir = tempfile::tempdir().unwrap();
        let text = format!(
            "{{ name: a, backend: qemu, tree: t, manager: {{ allow_ports: [{busy}, {free}] }},
               broker: {{ jail_port: {jail}, admin_port: {admin},
               tools: [{{ name: n, external: true, gate: coarse, backend: '127.0.0.1:{tool}' }}] }} }}"
        );
        std::fs::write(dir.path().join("lever.yaml"), text).unwrap();
        let config = crate::config::load_unchecked(Some(dir.path())).unwrap();

        let ports = LabPorts::bind(&config, &Canary::default(), false).unwrap();
        let lists = [&ports.allowed, &ports.neighbours, &ports.tools];
        let all = lists
            .into_iter()
            .flatten()
            .chain([&ports.jail, &ports.admin]);
        let numbers = Vec::from_iter(all.map(|port| port.number));
        assert!(numbers.contains(&free) && numbers.contains(&(free + 1)));
        for port in [busy, tool, jail, admin] {
            assert!(!numbers.contains(&port), "{port}");
            assert!(ports.notes[0].contains(&format!("-{port}")), "{port}");
        }
    }
}
