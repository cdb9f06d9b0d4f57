//! Stands in for `far_side.rs` on hosts that have no network namespaces.

use std::net::IpAddr;

use anyhow::{Result, bail};
use ipnet::IpNet;

use crate::measure::probe::shared::Canary;

pub enum FarSide {}

impl FarSide {
    pub fn create() -> Result<&'static Self> {
        bail!("only Linux has network namespaces")
    }

    pub fn canary(&self) -> &Canary {
        match *self {}
    }

    pub fn allows_ping(&self) -> bool {
        match *self {}
    }

    pub fn accept_on(&self, _port: u16) -> Result<()> {
        match *self {}
    }

    pub fn join(&self, _address: IpNet) -> Result<()> {
        match *self {}
    }

    pub fn leave(&self, _address: IpNet) -> Result<()> {
        match *self {}
    }

    pub fn set_resolver(&self, _server: IpAddr) -> Result<()> {
        match *self {}
    }
}
