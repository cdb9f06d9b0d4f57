//! Picks the broker's ports for a jail that `lever run` makes.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;

use anyhow::{Context, Result};

use crate::config::UncheckedConfig;
use crate::config::generated;

/// These are below the ports that Linux and macOS give to outgoing connections.
const PORTS: Range<u16> = 21_400..23_400;

/// Returns two ports that no program and no other jail uses.
pub fn free_pair(others: &[UncheckedConfig]) -> Result<[u16; 2]> {
    let is_promised = |port: u16| {
        others.iter().any(|other| {
            let own = [other.broker.jail_port, other.broker.admin_port];
            own.iter()
                .chain(&other.manager.allow_ports)
                .any(|own| *own == port)
        })
    };
    let mut pairs = PORTS.step_by(2).map(|port| [port, port + 1]);
    let pair = pairs.find(|pair| pair.iter().all(|&port| !is_promised(port) && is_free(port)));
    pair.context("there is no free port for the broker")
}

/// Moves a broker that is not running to other ports, if a program has taken those that Lever
/// picked. Returns whether the config has changed.
pub fn replace_taken_ports(config: &UncheckedConfig) -> Result<bool> {
    let own = [config.broker.jail_port, config.broker.admin_port].map(u16::from);
    if own.into_iter().all(is_free) || !own.iter().all(|port| PORTS.contains(port)) {
        return Ok(false);
    }
    let [jail_port, admin_port] = free_pair(&super::all()?)?;
    generated::set(&config.path, "broker.jail_port", jail_port.into())?;
    generated::set(&config.path, "broker.admin_port", admin_port.into())?;
    Ok(true)
}

fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}
