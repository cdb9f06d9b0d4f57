//! Sends probes from the guest, observes what happens to them, and judges the observations.
//!
//! A `probe` step is one [`Batch`]. It resolves the step's targets (`target`), installs a trace
//! around the firewall (`trace`), sends the probes (`send`), sends a control for each (`control_probe`),
//! and decides each verdict (`judge`). `in_guest` is the half that runs in the guest, `client` talks
//! to it, and `shared` holds the types that both halves use. A step with `layer: host` is
//! judged by other evidence, in `host_layer`.

mod batch;
pub(super) mod canaries;
pub(super) mod client;
mod control_probe;
pub(super) mod host_layer;
pub(super) mod host_net;
pub(super) mod host_ports;
pub(super) mod image;
#[cfg(target_os = "linux")]
pub mod in_guest;
mod judge;
mod send;
pub mod shared;
pub(super) mod target;
mod trace;

pub(super) use self::batch::Batch;
